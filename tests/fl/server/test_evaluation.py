"""Evaluation at the sites, the best round's model, and early stopping."""

import copy
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import ConcatDataset, default_collate

import secagg
from secagg.fl import Federation, RoundRecord, SiteCallback, SitePolicy, Task, simulate
from secagg.fl.evaluation import compute_sums, create_sums_encoding
from secagg.fl.event_loop import run_coroutine
from secagg.fl.rounds.requests import PlaintextRequest
from secagg.fl.rounds.train import Context, RoundConfig
from tests.support.clocks import SkippingClock
from tests.support.plain_fedavg import (
    assert_same_state,
    create_parties,
    make_config,
    make_datasets,
    run_parties,
    train_plain_fedavg,
)

TRAIN_SETS = make_datasets(3)
TEST_SETS = make_datasets(3, sizes=(11, 3, 20, 6), scale=2)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(5)


def compute_pooled_metrics(model, datasets):
    inputs, targets = default_collate(list(ConcatDataset(datasets)))
    logits = model(inputs).detach()
    return {
        "loss": float(cross_entropy(logits, targets)),
        "accuracy": float((logits.argmax(1) == targets).double().mean()),
    }


def create_deployment(tests, *overrides, **options):
    model = nn.Linear(3, 3)
    site_tasks = [Task(copy.deepcopy(model), train, test) for train, test in zip(TRAIN_SETS, tests, strict=True)]
    return create_parties(make_config(*overrides), Task(model), site_tasks, **options)


@pytest.mark.parametrize("overrides", [(), ("security.secure_aggregation.dropouts=0",)])
def test_site_metrics_equal_those_of_pooled_data(overrides):
    model = nn.Linear(3, 3)
    expected_models = [train_plain_fedavg(model, TRAIN_SETS, round_count=count) for count in (1, 2)]
    summary = simulate(make_config(*overrides), Task(model, TRAIN_SETS, TEST_SETS))
    for record, expected in zip(summary.history, expected_models, strict=True):
        assert record.site_metrics == pytest.approx(compute_pooled_metrics(expected, TEST_SETS), abs=1e-4)
    assert summary.loss == summary.site_metrics["loss"] and not summary.metrics
    assert_same_state(model, expected_models[1])
    assert "on the sites' test sets" in str(summary)


def test_evaluated_model_is_not_sent_again():
    model = nn.Sequential(nn.Linear(3, 20_000), nn.AdaptiveAvgPool1d(3))
    summary = simulate(make_config(), Task(model, TRAIN_SETS, TEST_SETS))
    assert summary.history[1].bytes_out < 1.05 * len(TRAIN_SETS) * 4 * 80_000


def test_sites_without_test_set_are_left_out():
    coordinator, sites = create_deployment([*TEST_SETS[:3], None])
    summary, _ = run_parties(coordinator, sites)
    assert summary.site_metrics == pytest.approx(compute_pooled_metrics(coordinator.task.model, TEST_SETS[:3]), 1e-5)


@pytest.mark.parametrize("others", [None, []])
def test_only_test_set_is_not_evaluated(others, caplog):
    summary, _ = run_parties(*create_deployment([TEST_SETS[0], others, others, others]))
    assert summary.rounds == 2 and summary.loss is None
    assert caplog.text.count("too few to hide") == 1


def test_no_reply_holds_metrics_of_a_site():
    class ReplyRecorder(SiteCallback):
        def on_reply(self, client, phase, request, reply):
            replies.append(bytes(reply))

    replies = []
    coordinator, sites = create_deployment(TEST_SETS, callbacks=[ReplyRecorder()])
    summary, _ = run_parties(coordinator, sites)
    assert summary.site_metrics
    codec = create_sums_encoding(coordinator.task).codec(coordinator.run_plan.plan)
    for site in sites:
        sums = compute_sums(site.task, site.task.test)
        unmasked = np.zeros(codec.length, f"<u{codec.bits // 8}")
        codec.encode(secagg.Update(sums), unmasked, os.urandom)
        words = [*unmasked.view("<u8"), *(value for array in sums.values() for value in array.flat)]
        markers = [word.tobytes() for word in words if word.tobytes().count(0) <= 5]  # others occur by chance
        assert len(markers) >= 2 and not any(marker in reply for marker in markers for reply in replies)


def test_run_with_dp_sends_no_metrics():
    policy = SitePolicy(privacy={"unit": "client", "epsilon": 9, "step_seconds": 60})
    privacy = "security.differential_privacy={enabled: true, noise_multiplier: 8}"
    for options in ({}, {"policy": policy, "clock": SkippingClock()}):
        summary, _ = run_parties(*create_deployment(TEST_SETS, privacy, **options))
        assert summary.rounds == 2 and not any(record.evaluation_number for record in summary.history)


@pytest.mark.parametrize(
    "policy",
    [
        SitePolicy(privacy={"unit": "client", "epsilon": 9, "step_seconds": 60}),
        SitePolicy(privacy="none", allow_plaintext=True),
    ],
)
def test_site_refuses_metrics_under_budget_or_in_plaintext(policy):
    coordinator, [site, *_] = create_deployment(TEST_SETS, policy=policy)
    round_config = RoundConfig(round=1, training=coordinator.config.local_training, evaluate=True)
    client = site.create_client(b"" if policy.budget else PlaintextRequest(False).encode())
    with pytest.raises(secagg.PolicyViolation, match="asks for metrics"):
        site.compute_update(client, Context.create(round_config, site.model).pack())


@pytest.mark.parametrize(("setting", "best_round"), [("minimize=loss", 1), ("maximize=loss", 4)])
def test_best_model_and_early_stopping(setting, best_round, tmp_path):
    """The test labels contradict the training labels, so the test loss rises in each round."""
    train_sets = [[(inputs, 0) for inputs, _ in data] for data in TRAIN_SETS]
    model = nn.Linear(3, 3)
    nn.init.zeros_(model.weight)
    expected = train_plain_fedavg(model, train_sets, round_count=best_round)
    config = make_config("aggregation.num_rounds=4", "aggregation.early_stopping_rounds=2", f"aggregation.{setting}")
    federation = Federation(config, Task(model, train_sets, [(torch.zeros(3), 1)] * 2))
    summary = run_coroutine(federation.run())
    assert (summary.rounds, summary.stopped) == ((3, "early") if best_round == 1 else (4, "finished"))
    assert summary.best_round == best_round
    federation.coordinator.save_models(tmp_path)
    for weights in (summary.best_weights, safetensors.torch.load_file(tmp_path / "best.safetensors")):
        torch.testing.assert_close(weights, dict(expected.state_dict()), rtol=0, atol=2e-5)


def test_unknown_monitored_metric_is_rejected():
    with pytest.raises(secagg.InputError, match="'auroc'; expected one of loss, accuracy"):
        simulate(make_config("aggregation.maximize=auroc"), Task(nn.Linear(3, 3), TRAIN_SETS))


def test_request_stop_ends_run_with_current_model():
    coordinator, sites = create_deployment(TEST_SETS, "aggregation.num_rounds=50")
    coordinator.listeners.append(lambda event: isinstance(event, RoundRecord) and coordinator.request_stop())
    summary, outcomes = run_parties(coordinator, sites)
    assert (summary.rounds, summary.stopped) == (1, "early") and not any(outcomes)
    assert_same_state(sites[0].task.model, coordinator.task.model, 0)
