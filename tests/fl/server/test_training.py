"""FedAvg and its private forms, through the real coordinator and sites on loopback."""

import asyncio
import copy
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import secagg
from secagg import InputError, PolicyViolation
from secagg.dp import Ledger
from secagg.fl import Federation, SitePolicy, Task, load_config, simulate
from secagg.fl.config.site_policy import BudgetSettings
from secagg.fl.model_serialization import serialize_model
from secagg.fl.model_state import ModelState
from secagg.fl.simulation import SimulatedSite

DP = "security.differential_privacy"
PLAINTEXT = "security.secure_aggregation.enabled=false"
CLIENT_DP = (f"{DP}.enabled=true", f"{DP}.noise_multiplier=2")
RECORD_DP = (*CLIENT_DP, f"{DP}.unit=record", f"{DP}.sampling_rate=0.5")


def make_config(*overrides, rounds=1):
    return load_config(overrides=["simulation.dropout_rate=0", f"aggregation.num_rounds={rounds}", *overrides])


def make_task(sizes=(5, 10, 20, 40, 400), norm_type=nn.BatchNorm1d):
    torch.manual_seed(0)
    shards = []
    for index, size in enumerate(sizes):
        inputs = torch.randn(size, 4) + index / 4
        shards.append(TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1]).long()))
    return Task(nn.Sequential(nn.Linear(4, 6), norm_type(6), nn.Linear(6, 2)), shards, shards[-1])


def run_federation(config, task, site_type=SimulatedSite, policy=None):
    federation = Federation(config, task, site_type=site_type)
    if policy:
        for name, site in federation.sites.items():
            federation.sites[name] = site_type(site.identity, site.roster, secagg.MemoryStore(), site.task, policy)
    return asyncio.run(federation.run()), federation.sites


def flatten_model(task):
    return ModelState.from_module(task.model).flatten_floats()


@pytest.mark.parametrize("mode", [(), (PLAINTEXT,)], ids=["secure", "plaintext"])
def test_round_equals_plain_fedavg_within_error_bound(mode):
    task = make_task()
    states = []
    for shard in task.train:  # full batches, so that shuffling changes only the rounding
        model = copy.deepcopy(task.model)
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        for _ in range(3):
            optimizer.zero_grad()
            task.loss(model(shard.tensors[0]), shard.tensors[1]).backward()
            optimizer.step()
        states.append(model.state_dict())

    summary, sites = run_federation(make_config("local_training.batch_size=400", *mode), task)
    for name, actual in task.model.state_dict().items():
        expected = np.average([state[name].double() for state in states], 0, [len(shard) for shard in task.train])
        assert np.abs(actual.numpy() - expected).max() <= summary.history[0].error_bound + 1e-6  # float32 training
    assert summary.history[0].error_bound <= 8 * 2**-22
    assert all(serialize_model(site.task.model) == serialize_model(task.model) for site in sites.values())


def test_secure_mean_of_sent_changes_is_within_error_bound_and_one_cast():
    class RecordingSite(SimulatedSite):
        def train_model(self, round_config):
            self.sent_update = super().train_model(round_config)
            return self.sent_update

    task = make_task()
    initial_model = flatten_model(task)
    summary, sites = run_federation(make_config(), task, RecordingSite)
    changes = [np.append(site.sent_update["update"], site.sent_update["statistics"]) for site in sites.values()]
    expected = np.average(changes, 0, [len(shard) for shard in task.train])
    cast_error = np.spacing(abs(expected).astype("f4")) + np.spacing(abs(initial_model + expected).astype("f4"))
    assert (abs(flatten_model(task) - (initial_model + expected)) <= summary.history[0].error_bound + cast_error).all()


def test_fraction_fit_samples_new_cohort_each_round():
    summary = simulate(make_config("aggregation.fraction_fit=0.5", rounds=6), make_task([8] * 10))
    assert {len(record.included) for record in summary.history} == {5}
    assert len({tuple(record.included) for record in summary.history}) > 1


def test_straggler_is_dropped_at_deadline():
    class SlowSite(SimulatedSite):
        def train_model(self, round_config):
            while self.identity.name == "site-2" and not federation.coordinator.history:
                time.sleep(0.05)
            return super().train_model(round_config)

    simulate(make_config(), make_task())  # torch's first step is slow at every site
    federation = Federation(make_config("network.upload_seconds=3"), make_task(), site_type=SlowSite)
    [record] = asyncio.run(federation.run()).history
    assert record.missing == {"site-2": "upload"} and len(record.included) == 4


def test_round_completes_without_site_whose_update_is_nan():
    task = make_task()
    task.train[1].tensors[0][0, 0] = float("nan")
    [record] = simulate(make_config(), task).history
    assert list(record.missing) == ["site-1"] and np.isfinite(flatten_model(task)).all()


def test_failed_run_reports_cause_and_keeps_model():
    task = make_task()
    initial_model = serialize_model(task.model)
    with pytest.raises(InputError, match="exceeds the bound"):
        simulate(make_config("security.secure_aggregation.bound=1e-6"), task)
    assert serialize_model(task.model) == initial_model


@pytest.mark.parametrize(
    ("overrides", "policy", "cause"),
    [
        ([PLAINTEXT], SitePolicy(), "plaintext"),
        ([PLAINTEXT], SitePolicy(allow_plaintext=True, privacy=BudgetSettings(unit="client", epsilon=9)), "plaintext"),
        ([], SitePolicy(privacy=BudgetSettings(unit="client", epsilon=9)), "encoding"),
        (
            CLIENT_DP,
            SitePolicy(privacy=BudgetSettings(unit="client", epsilon=9, min_noise_multiplier=3)),
            "noise multiplier",
        ),
        (["security.secure_aggregation.server=curious"], SitePolicy(), "trusts the server"),
        (["local_training.epochs=101"], SitePolicy(), "max_epochs"),
        (["aggregation.selection=PowerOfChoice"], SitePolicy(), "allow_reweighting"),
    ],
)
def test_site_policy_rejects_round(overrides, policy, cause):
    with pytest.raises(PolicyViolation, match=cause):
        run_federation(make_config(*overrides, rounds=2), make_task(), policy=policy)


@pytest.mark.parametrize("mode", [CLIENT_DP, RECORD_DP], ids=["client", "record"])
def test_reported_epsilon_bounds_each_site_ledger(mode):
    summary, sites = run_federation(
        make_config(*mode, "simulation.dropout_rate=0.5", rounds=8), make_task(norm_type=nn.LayerNorm)
    )
    ledgers = {name: Ledger.read(site.store).spent for name, site in sites.items()}
    assert all(0 < ledgers[name].epsilon <= summary.site_epsilons[name] <= summary.epsilon for name in sites)
    rate = 0.5 if mode is RECORD_DP else 1
    expected = secagg.dp.epsilon(noise_multiplier=2, sampling_rate=rate, steps=8, delta=1e-5)
    assert summary.epsilon == pytest.approx(expected, rel=1e-3) and "not trusted" in str(summary)
    assert all(record.training_loss is None for record in summary.history)


@pytest.mark.parametrize(("mode", "variance_factor"), [((), 5 / 3), ((PLAINTEXT,), 1)], ids=["distributed", "central"])
def test_client_level_noise_has_expected_standard_deviation(mode, variance_factor):
    task = Task(nn.Linear(4, 2000), make_task().train)
    initial_model = flatten_model(task)
    summary = simulate(make_config(*CLIENT_DP, f"{DP}.l2_norm_clip=0.5", *mode), task)
    assert np.std(flatten_model(task) - initial_model) == pytest.approx(2 * 0.5 * variance_factor**0.5 / 5, rel=0.05)
    assert ("server is trusted" in str(summary)) == bool(mode)


def test_training_stops_at_coordinator_or_site_budget():
    epsilon_budget = secagg.dp.epsilon(noise_multiplier=2, steps=3, delta=1e-5) + 0.01
    site_policy = SitePolicy(privacy=BudgetSettings(unit="client", epsilon=epsilon_budget))
    for overrides, policy in [([f"{DP}.target_epsilon={epsilon_budget}"], None), ([], site_policy)]:
        task = make_task()
        summary, sites = run_federation(make_config(*CLIENT_DP, *overrides, rounds=10), task, policy=policy)
        assert (summary.rounds, summary.stopped) == (3, "budget") and summary.epsilon <= epsilon_budget
        assert serialize_model(sites["site-0"].task.model) == serialize_model(task.model)


@pytest.mark.parametrize(
    "mode", [(), (PLAINTEXT,), ("compression.bits=16",)], ids=["distributed", "central", "16 bits"]
)
def test_site_with_training_error_still_uploads_under_dp(mode, caplog):
    task = make_task((1, 0, 20, 40, 400))  # BatchNorm raises for one example
    task.train[2].tensors[0][0, 0] = float("nan")
    [record] = simulate(make_config(*CLIENT_DP, *mode), task).history
    assert len(record.included) == 5 and np.isfinite(flatten_model(task)).all()
    assert caplog.text.count("sends only noise") == 3


@pytest.mark.parametrize("mode", [CLIENT_DP, RECORD_DP])
def test_invalid_task_is_rejected_before_budget_is_spent(mode):
    with pytest.raises(InputError, match="shapes cannot be multiplied"):
        Federation(make_config(*mode), Task(nn.Linear(5, 2), make_task().train))


def test_negligible_noise_is_reported_as_infinite_epsilon():
    assert simulate(make_config(*CLIENT_DP, f"{DP}.noise_multiplier=0.01"), make_task()).epsilon == float("inf")


def test_record_level_dp_refuses_batchnorm_by_name():
    with pytest.raises(InputError, match=r"layer '1' \(BatchNorm1d\)"):
        simulate(make_config(*RECORD_DP), make_task())


@pytest.mark.parametrize(("balanced", "bias_difference"), [("false", np.log(9)), ("true", np.log(9 * 11 / 91))])
def test_balance_classes_removes_label_frequencies_from_bias(balanced, bias_difference):
    task = Task(nn.Linear(1, 2), [TensorDataset(torch.zeros(100, 1), (torch.arange(100) < 90).long())] * 3)
    settings = ["local_training.epochs=100", "local_training.batch_size=100", "local_training.learning_rate=2"]
    simulate(make_config(*settings, f"local_training.balance_classes={balanced}"), task)
    assert task.model.bias.diff().item() == pytest.approx(bias_difference, abs=1e-3)


def test_training_supports_tied_frozen_bfloat16_weights_and_custom_dataset():
    class OneHotDataset(torch.utils.data.Dataset):
        def __len__(self):
            return 60

        def __getitem__(self, index):
            return torch.eye(3, dtype=torch.bfloat16)[index % 3], index % 3

    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).bfloat16()
    model[1].weight = model[0].weight
    model[0].bias.requires_grad = False
    frozen_bias = model[0].bias.clone()
    summary = simulate(make_config("simulation.alpha=100", rounds=15), Task(model, OneHotDataset(), OneHotDataset()))
    assert summary.accuracy == 1 and torch.equal(model[0].bias, frozen_bias)
