import numpy as np
import pytest
import torch
from scipy.stats import entropy
from torch import nn
from torch.utils.data import ConcatDataset, TensorDataset

from secagg.fl.heterogeneity import heterogeneity_gap
from secagg.fl.model_serialization import serialize_model
from secagg.fl.partition import class_counts, split
from secagg.fl.task import Task

CONSTANT_INPUT_DATA = TensorDataset(torch.zeros(600, 1), torch.arange(600) % 4)


def create_regression_task(*counts):
    torch.manual_seed(0)
    inputs = [torch.randn(count, 5) for count in counts]
    shards = [TensorDataset(x, x @ torch.randn(5, 1) + torch.randn(len(x), 1)) for x in inputs]
    return Task(nn.Linear(5, 1, bias=False), loss=nn.functional.mse_loss), shards


def compute_min_squared_error(*shards):
    inputs = np.concatenate([shard.tensors[0] for shard in shards], dtype=float)
    targets = np.concatenate([shard.tensors[1] for shard in shards], dtype=float)
    return np.linalg.lstsq(inputs, targets)[1].item()


def test_gap_matches_least_squares_optima_and_preserves_model():
    task, shards = create_regression_task(30, 200, 1500)
    initial_weights = serialize_model(task.model)
    gap = heterogeneity_gap(task, shards)
    assert gap.gamma == pytest.approx(
        (compute_min_squared_error(*shards) - sum(map(compute_min_squared_error, shards))) / 1730, rel=1e-4
    )
    assert gap.converged and serialize_model(task.model) == initial_weights


def test_equal_shards_have_zero_gap_and_unconverged_fit_is_reported():
    task, shards = create_regression_task(50)
    gap = heterogeneity_gap(task, shards * 3, passes=3)
    assert gap.gamma == pytest.approx(0, abs=1e-5) and "estimate" in str(gap)


@pytest.mark.parametrize("alpha", [0.1, 100])
def test_gap_with_constant_inputs_is_mutual_information_of_site_and_class(alpha):
    torch.manual_seed(0)
    shards = split(CONSTANT_INPUT_DATA, 5, alpha, seed=0)
    counts = class_counts(shards)
    information = entropy(counts.sum(0)) - np.average(entropy(counts, axis=1), weights=counts.sum(1))
    assert heterogeneity_gap(Task(nn.Linear(1, 4)), shards).gamma == pytest.approx(information, abs=1e-4)
    assert (information > 0.5) == (alpha < 1)


def test_class_counts_accepts_any_dataset():
    sparse = TensorDataset(torch.zeros(3, 1), torch.tensor([-1, 10**9, 10**9]))
    empty = TensorDataset(torch.zeros(0, 1), torch.zeros(0))
    assert class_counts([sparse, ConcatDataset([sparse] * 2), empty]).tolist() == [[1, 2], [2, 4], [0, 0]]
