"""The built-in SGD takes the steps of torch's optimizer."""

import copy

import pytest
import torch
from torch import nn

from secagg.fl.client.sgd import Sgd


@pytest.mark.parametrize(("momentum", "weight_decay", "is_sparse"), [(0, 0, True), (0.9, 0, True), (0.9, 0.1, False)])
def test_steps_equal_those_of_torch(momentum, weight_decay, is_sparse):
    """The second layer has a gradient only in odd steps, so its momentum starts late and pauses."""
    model = nn.Sequential(nn.Embedding(5, 3, sparse=is_sparse), nn.Linear(3, 3))
    expected_model = copy.deepcopy(model)
    optimizers = {
        model: Sgd(list(model.parameters()), 0.1, momentum, weight_decay),
        expected_model: torch.optim.SGD(expected_model.parameters(), 0.1, momentum, weight_decay=weight_decay),
    }
    for module, optimizer in optimizers.items():
        for step in range(5):
            optimizer.zero_grad()
            module[: 1 + step % 2](torch.tensor([step, 0])).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=0, atol=0)
