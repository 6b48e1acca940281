"""The start-up check's warm-up does not reject a valid task."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from secagg.dp import Clock
from secagg.fl import Task
from secagg.fl.client.task_check import validate_client_level_task


def test_float16_model_with_zero_gradients_passes_client_level_check():
    model = nn.Linear(2, 3, dtype=torch.float16)
    initial_weight = model.weight.detach().clone()
    data = TensorDataset(torch.tensor([[0, 1]] * 8, dtype=torch.float16), torch.arange(8) % 3)
    validate_client_level_task(Task(model, data), data, Clock())
    assert torch.equal(model.weight, initial_weight)
