"""The robust rules, the server optimizers, FedProx and Power-of-Choice, each against its definition."""

import itertools
import struct
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import trim_mean
from torch import nn
from torch.utils.data import TensorDataset

from secagg.errors import MalformedMessage
from secagg.fl import Config, Task
from secagg.fl.algorithms import FedAdam, FedAvg, Krum, Median, TrimmedMean
from secagg.fl.algorithms.selection import MAX_PROBABILITY_RATIO, sample_by_speed
from secagg.fl.client.training import train_epochs
from secagg.fl.config.sections import LocalTraining
from secagg.fl.rounds.queries import create_poll
from secagg.fl.rounds.train import RoundConfig


def make_random_rows(row_count):
    return np.random.default_rng(row_count).normal(size=(row_count, 20)).astype(np.float32)


def make_algorithm(algorithm_type, **settings):
    aggregation = {"algorithm": algorithm_type.__name__, **settings}
    security = {"secure_aggregation": {"colluders": 1}}
    return algorithm_type(Config.model_validate({"aggregation": aggregation, "security": security}))


@pytest.mark.parametrize("row_count", [1, 2, 7, 8])
def test_median_matches_numpy(row_count):
    rows = make_random_rows(row_count)
    assert make_algorithm(Median, poisoned=0).combine_rows(rows) == pytest.approx(np.median(rows, axis=0))


@pytest.mark.parametrize("poisoned_count", [0, 1, 3])
def test_trimmed_mean_matches_scipy(poisoned_count):
    rows = make_random_rows(8)
    actual = make_algorithm(TrimmedMean, poisoned=poisoned_count).combine_rows(rows)
    assert actual == pytest.approx(trim_mean(rows, poisoned_count / 8), abs=1e-6)


@pytest.mark.parametrize(("row_count", "poisoned_count"), [(3, 0), *itertools.product(range(9, 16), [1, 3])])
def test_krum_averages_rows_with_lowest_scores(row_count, poisoned_count):
    rows = make_random_rows(row_count)

    def compute_score(index):
        distances = sorted(np.sum((rows[index] - other) ** 2) for other in np.delete(rows, index, axis=0))
        return sum(distances[: row_count - poisoned_count - 2])

    kept_indices = sorted(range(row_count), key=compute_score)[: row_count - poisoned_count]
    actual = make_algorithm(Krum, poisoned=poisoned_count).combine_rows(rows)
    assert actual == pytest.approx(rows[kept_indices].mean(axis=0), abs=1e-6)


@pytest.mark.parametrize("algorithm_type", [Krum, TrimmedMean, Median])
@pytest.mark.parametrize("poisoned_value", [-50, np.finfo(np.float32).max])
def test_min_row_count_tolerates_identical_poisoned_rows(algorithm_type, poisoned_value):
    algorithm = make_algorithm(algorithm_type, poisoned=3)
    rows = make_random_rows(algorithm.config.aggregation.min_row_count)
    rows[:3] = poisoned_value
    result = algorithm.combine_rows(rows)
    assert (rows[3:].min(axis=0) <= result).all()
    assert (result <= rows[3:].max(axis=0)).all()


def compute_server_steps(algorithm_type, changes, **settings):
    algorithm = make_algorithm(algorithm_type, **settings)
    state = {}
    return np.array([algorithm.compute_step(change, state) for change in changes])


def test_fedavg_step_equals_mean_change():
    assert (compute_server_steps(FedAvg, make_random_rows(3)) == make_random_rows(3)).all()


def test_server_momentum_matches_torch_sgd_on_negated_change():
    changes = make_random_rows(5)
    weights = torch.zeros(20)
    optimizer = torch.optim.SGD([weights], lr=0.5, momentum=0.9)
    for change in changes:
        weights.grad = torch.tensor(-change)
        optimizer.step()
    steps = compute_server_steps(FedAvg, changes, server_learning_rate=0.5, server_momentum=0.9)
    assert steps.sum(axis=0) == pytest.approx(weights.numpy(), abs=1e-5)


def test_fedadam_initializes_second_moment_to_tau_squared_without_bias_correction():
    changes = make_random_rows(2) / 100
    first, second = changes
    second_moment = 0.99 * 1e-6 + 0.01 * first**2
    expected = [
        0.01 * 0.1 * first / (np.sqrt(second_moment) + 1e-3),
        0.01 * (0.09 * first + 0.1 * second) / (np.sqrt(0.99 * second_moment + 0.01 * second**2) + 1e-3),
    ]
    assert compute_server_steps(FedAdam, changes) == pytest.approx(np.array(expected), abs=1e-8)


def minimize_quadratic(proximal_mu=0, weight_decay=0, should_stop=lambda step_count: False):
    """Return the weight and the step count after gradient descent on (w - 3)² from w = 1."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    data = TensorDataset(torch.ones(1, 1), torch.full((1, 1), 3.0))
    settings = LocalTraining(epochs=60, learning_rate=0.1, weight_decay=weight_decay)
    round_config = RoundConfig(round=1, training=settings, proximal_mu=proximal_mu)
    step_count, _ = train_epochs(Task(model, loss=nn.functional.mse_loss), data, round_config, should_stop)
    return model.weight.item(), step_count


@pytest.mark.parametrize("mu", [0, 2, 6])
def test_fedprox_minimizes_loss_plus_proximal_term(mu):
    assert minimize_quadratic(mu) == (pytest.approx((6 + mu) / (2 + mu), abs=1e-4), 60)


def test_weight_decay_shrinks_weights():
    assert minimize_quadratic(weight_decay=2) == (pytest.approx(1.5, abs=1e-4), 60)


def test_training_takes_one_step_after_immediate_timeout():
    assert minimize_quadratic(should_stop=lambda step_count: True) == (pytest.approx(1.4), 1)


def enumerate_samples(seconds, candidate_count, cohort_size, grid_size=400):
    """Yield equally likely samples: each set of candidates, with the sampler's one random number on a grid."""
    for candidates, index in itertools.product(itertools.combinations(seconds, candidate_count), range(grid_size)):
        rng = SimpleNamespace(random=lambda index=index: (index + 0.5) / grid_size)
        yield sample_by_speed({name: seconds[name] for name in candidates}, cohort_size, rng)


@pytest.mark.parametrize("durations", [[1, 1.2, 2, 5, 40], [0, 0, 0, 3, 3], [1, 1, 1, 1, 1]])
@pytest.mark.parametrize(("candidate_count", "cohort_size"), [(4, 1), (4, 2), (5, 4), (3, 3)])
def test_power_of_choice_is_unbiased(durations, candidate_count, cohort_size):
    seconds = dict(zip("abcde", durations, strict=True))
    samples = list(enumerate_samples(seconds, candidate_count, cohort_size))
    weights = [np.mean([sample.factors.get(name, 0) / sample.divisor for sample in samples]) for name in seconds]
    assert weights == pytest.approx([1 / 5] * 5, rel=0.03)
    assert {len(sample.cohort) for sample in samples} == {cohort_size}
    factors = [factor for sample in samples for factor in sample.factors.values()]
    assert min(factors) * MAX_PROBABILITY_RATIO >= 1 - 1e-9
    assert max(factors) <= 1


def test_power_of_choice_reduces_mean_round_duration():
    seconds = dict(zip("abcdef", [1, 1.5, 2, 3, 6, 20], strict=True))
    uniform_seconds = np.mean([max(pair) for pair in itertools.combinations(seconds.values(), 2)])
    samples = enumerate_samples(seconds, 4, 2, grid_size=50)
    assert np.mean([max(map(seconds.get, sample.cohort)) for sample in samples]) < 0.6 * uniform_seconds


@pytest.mark.parametrize("reply", [b"", bytes(9), *(struct.pack("<d", value) for value in (-1, np.nan, np.inf))])
def test_poll_rejects_invalid_duration(reply):
    with pytest.raises(MalformedMessage, match="not a number of seconds"):
        create_poll(["a", "b"], 1).receive("a", reply)
