"""Small versions of the studies in docs/measurements.md: real secure federations, on the digits."""

from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.studies import convergence, hospitals
from benchmarks.studies.convergence import create_least_squares_task, create_step_limited_site_type, track_convergence
from benchmarks.studies.federations import create_mlp_task, get_site_index, run_federation
from benchmarks.studies.poisoning import create_attacker_type, measure_backdoor_success
from secagg.errors import PolicyViolation
from secagg.fl import Task
from secagg.fl.config.site_policy import SitePolicy
from secagg.fl.simulation import SimulatedSite
from secagg.fl.tasks import digits

ONE_COLLUDER = {"secure_aggregation": {"colluders": 1}}
digits = cache(digits)


@pytest.fixture(autouse=True)
def use_single_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def create_digits_task():
    return create_mlp_task(digits().train, digits().test, hidden_size=32, seed=0)


def test_heterogeneous_hospitals_approach_central_accuracy():
    baseline = hospitals.train_centrally(create_digits_task(), epochs=100)
    assert baseline > 95
    assert (
        hospitals.train_federated(create_digits_task(), alpha=0.5, seed=0) > baseline - 2.5
    )  # an image is 0.28 points


@cache
def get_convergence_errors(algorithm, steps):
    images, labels = digits().train.tensors
    data = TensorDataset(nn.functional.avg_pool2d(images.view(-1, 1, 8, 8), 2).flatten(1), labels)
    return track_convergence(
        *create_least_squares_task(data, len(steps), 0),
        create_step_limited_site_type(steps),
        algorithm=algorithm,
        num_rounds=64,
    )[0]


def test_fednova_error_is_inversely_proportional_to_round_count():
    assert convergence.fit_log_slope(get_convergence_errors("FedNova", (10, 6, 2))) < -0.8


def test_fedavg_with_uneven_steps_does_not_reach_optimum():
    fedavg_errors = get_convergence_errors("FedAvg", (10, 6, 2))
    assert fedavg_errors[-1] > 5 * get_convergence_errors("FedNova", (10, 6, 2))[-1]
    assert fedavg_errors[-1] > 0.7 * fedavg_errors[31]


def create_orthogonal_task(sizes):
    """Return a task in which site `i` has a constant gradient of -1 on weight `i`, and 0 on the others."""
    model = nn.Linear(len(sizes), 1, bias=False)
    nn.init.zeros_(model.weight)
    shards = [
        TensorDataset(row.expand(size, -1), torch.zeros(size))
        for row, size in zip(torch.eye(len(sizes)), sizes, strict=True)
    ]
    return Task(model, shards, loss=lambda outputs, targets: -outputs.mean())


@pytest.mark.parametrize(("algorithm", "steps"), [("FedAvg", [8, 4, 1]), ("FedNova", [2.9] * 3)])
def test_fednova_weights_sites_by_record_count_only(algorithm, steps):
    task = create_orthogonal_task([1, 4, 5])
    training = {"epochs": 8, "learning_rate": 0.1}
    run_federation(
        task,
        create_step_limited_site_type([8, 4, 1]),
        aggregation={"algorithm": algorithm, "num_rounds": 1},
        local_training=training,
    )
    assert task.model.weight[0].tolist() == pytest.approx(0.1 * np.array([0.1, 0.4, 0.5]) * steps, abs=1e-5)


def test_time_budget_stops_local_training():
    task = create_orthogonal_task([1, 1, 1])
    training = {"epochs": 50, "learning_rate": 0.3, "time_budget_seconds": 1e-9}
    run_federation(task, aggregation={"num_rounds": 1}, local_training=training)
    assert task.model.weight[0].tolist() == pytest.approx([0.1] * 3, abs=1e-5)


def test_power_of_choice_prefers_fast_sites_and_weights_by_inverse_probability():
    class MixedSpeedSite(SimulatedSite):
        def train_model(self, round_config):
            values = super().train_model(round_config)
            self.training_seconds = 1 if get_site_index(self) < 3 else 100
            return values

    sizes = np.array([1, 2, 3, 4, 5, 6])
    task = create_orthogonal_task(sizes)
    aggregation = {"selection": "PowerOfChoice", "fraction_fit": 0.5, "num_rounds": 30}
    summary = run_federation(
        task, MixedSpeedSite, aggregation=aggregation, local_training={"epochs": 1, "learning_rate": 1}
    )
    first, *later = (np.isin([f"site-{index}" for index in range(6)], record.included) for record in summary.history)
    counts = np.sum(later, axis=0)
    probabilities = np.repeat([8 / 9, 1 / 9], 3)
    assert first.all()
    assert counts[:3].sum() >= 2 * counts[3:].sum() > 0
    assert task.model.weight[0].tolist() == pytest.approx(sizes / sizes.sum() * (1 + counts / probabilities), rel=1e-4)


def train_fifteen_clients(algorithm, site_type, secure=True):
    task = create_digits_task()
    groups = {} if algorithm == "FedAvg" else {"group_size": 3}
    summary = run_federation(
        task,
        site_type,
        aggregation={"algorithm": algorithm, "num_rounds": 8, "server_momentum": 0.5, **groups},
        local_training={"learning_rate": 0.2},
        security={"secure_aggregation": {"enabled": secure, "colluders": 1, "bound": 1e6}},
        simulation={"sites": 15, "alpha": 5},
    )
    return summary.accuracy, measure_backdoor_success(task)


def test_flipped_update_degrades_fedavg():
    assert train_fifteen_clients("FedAvg", create_attacker_type(-50, attacker_count=1))[0] < 0.6


@pytest.mark.parametrize(("rule", "secure"), [("Krum", True), ("TrimmedMean", True), ("Median", True), ("Krum", False)])
def test_robust_rule_tolerates_flipped_update(rule, secure):
    assert train_fifteen_clients(rule, create_attacker_type(-50, attacker_count=1), secure)[0] > 0.88


def test_scaled_backdoor_succeeds_against_fedavg_but_not_krum():
    site_type = create_attacker_type(10, backdoor=True, attacker_count=1)
    assert train_fifteen_clients("FedAvg", site_type)[1] > 0.5 > 0.2 > train_fifteen_clients("Krum", site_type)[1]


@pytest.mark.parametrize(
    ("aggregation", "policy_options", "expected_message"),
    [
        ({"algorithm": "Median"}, {}, "tolerates 1 colluders; the policy requires 2"),
        ({"algorithm": "Median"}, {"colluders": 1, "honest": 3}, "may have only 2 honest inputs"),
        ({"selection": "PowerOfChoice", "fraction_fit": 0.2}, {"colluders": 1}, "allow_reweighting"),
    ],
)
def test_site_rejects_round_that_violates_policy(aggregation, policy_options, expected_message):
    class StrictSite(SimulatedSite):
        def __init__(self, identity, roster, store, task, policy):
            super().__init__(identity, roster, store, task, SitePolicy(**policy_options))

    aggregation = aggregation | {"num_rounds": 2, "max_retries": 0}
    with pytest.raises(PolicyViolation, match=expected_message):
        run_federation(create_orthogonal_task([1] * 20), StrictSite, aggregation=aggregation, security=ONE_COLLUDER)
