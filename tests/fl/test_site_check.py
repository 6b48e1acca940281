"""`check_site_privacy` accepts `Site`, and detects the removal of each of its countermeasures."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import secagg.testing
from secagg import InputError
from secagg.dp import FixedTimeStep
from secagg.dp.mechanisms import record_level
from secagg.dp.mechanisms.padding import CallPlan
from secagg.fl import Site, SitePolicy, Task
from secagg.fl.client import client_steps, record_steps, training_rounds
from secagg.fl.client.record_check import RecordScan
from secagg.fl.client.timed_step import TorchStep
from secagg.fl.simulation import SimulatedSite
from secagg.testing import Counterexample
from tests.support.sites import CLIENT_BUDGET, RECORD_BUDGET, ListDataset, make_data, make_task

BUDGETS = {"record": RECORD_BUDGET, "client": CLIENT_BUDGET}


def add_record(data, inputs, target):
    return TensorDataset(
        torch.cat([data.tensors[0], torch.tensor([inputs])]), torch.cat([data.tensors[1], torch.tensor([target])])
    )


def check_pair(budget, data, neighbour, max_examples=0, **options):
    policy = SitePolicy(privacy=budget)
    secagg.testing.check_site_privacy(make_task(data), neighbour, policy, max_examples=max_examples, **options)


@pytest.mark.parametrize("unit", BUDGETS)
@pytest.mark.parametrize("counts", [(32, 33), (0, 1), (0, 60)])
def test_site_passes(unit, counts):
    check_pair(BUDGETS[unit], *map(make_data, counts), max_examples=6, seed=counts[1])


@pytest.mark.parametrize(
    "record",
    [([math.nan] * 4, 0), ([0.0] * 4, 99), ([1e-41] * 4, 1), ([3e38] * 4, 2)],
    ids=["NaN", "invalid label", "denormal", "huge"],
)
def test_site_passes_with_extreme_record(record):
    check_pair(RECORD_BUDGET, make_data(20), add_record(make_data(20), *record))


@pytest.mark.parametrize("budget", [RECORD_BUDGET, RECORD_BUDGET | {"step_seconds": 9}], ids=["derived", "given"])
def test_site_passes_with_unloadable_record(budget):
    check_pair(budget, ListDataset(make_data(20)), ListDataset([OSError("corrupt"), *make_data(20)]))


def test_site_passes_with_added_group():
    first, second = (make_task(make_data(count), groups=np.arange(count).clip(max=20) // 2) for count in (20, 70))
    policy = SitePolicy(privacy={"unit": "group", "epsilon": 3, "max_groups": 11})
    secagg.testing.check_site_privacy(first, second, policy, max_examples=0)


def test_site_passes_with_convolution_dropout_and_regression_loss():
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.GroupNorm(1, 3), nn.Dropout(), nn.Flatten(), nn.Linear(18, 1))
    inputs = torch.randn(9, 2, 8)
    first, second = (TensorDataset(inputs[:count], inputs[:count, 0, :1]) for count in (8, 9))
    for budget in BUDGETS.values():
        task = Task(model, first, loss=nn.functional.mse_loss)
        secagg.testing.check_site_privacy(task, second, SitePolicy(privacy=budget), max_examples=0)


def remove_layout_check(monkeypatch):
    monkeypatch.setattr(training_rounds, "validate_layout", lambda *_: None)


def remove_request_check(monkeypatch):
    monkeypatch.setattr(secagg.Client, "validate_upload", lambda *_: None)


def remove_declared_capacity(monkeypatch):
    monkeypatch.setattr(record_steps, "_validate_capacity", lambda budget, count: count)


def remove_fixed_call_shape(monkeypatch):
    pad_sample = record_level.pad_sample

    def fit_calls_to_sample(sample, count, plan, entropy):
        return pad_sample(sample, count, CallPlan(plan.call_count, max(len(sample), 1)), entropy)

    monkeypatch.setattr(record_level, "pad_sample", fit_calls_to_sample)


def remove_padding(monkeypatch):
    pad_sample = record_level.pad_sample
    monkeypatch.setattr(
        record_level,
        "pad_sample",
        lambda sample, count, plan, entropy: pad_sample(sample, count, CallPlan(0, 8), entropy),
    )


def remove_synthetic_record(monkeypatch):
    monkeypatch.setattr(record_steps.RecordSteps, "_has_fixed_work", False)
    monkeypatch.setattr(record_steps.RecordSteps, "_get_step_seconds", lambda *_: 1.0)


def remove_exclusion_of_failing_records(monkeypatch):
    monkeypatch.setattr(
        RecordScan, "usable_indices", property(lambda scan: np.arange(len(scan.losses) + bool(scan.first_error)))
    )


def remove_denormal_flush(monkeypatch):
    monkeypatch.setattr(TorchStep, "run", FixedTimeStep.run)


def remove_reply_time(monkeypatch):
    create_step = client_steps.ClientSteps.create_step

    def create_unscheduled_step(steps, secure_round, train, finish):
        step = create_step(steps, secure_round, train, finish)
        step.run = lambda encode: encode(finish(client_steps.train_or_return_none(train)))
        return step

    monkeypatch.setattr(client_steps.ClientSteps, "create_step", create_unscheduled_step)


def remove_early_stop(monkeypatch):
    monkeypatch.setattr(client_steps.ClientSteps, "should_stop", lambda _: False)


def remove_zero_update(monkeypatch):
    def train_or_raise(train):
        change = train()["update"]
        if not np.isfinite(change).all():
            raise InputError("training gave NaN")
        return change

    monkeypatch.setattr(client_steps, "train_or_return_none", train_or_raise)


def remove_wait_in_abandoned_rounds(monkeypatch):
    """Trains as soon as the round is announced, and still uploads at the reply time."""

    def create_eager_step(steps, secure_round, train, finish):
        start_time = steps._clock.get_time()
        steps._clock.on_call = lambda shape: None  # hides the pongs, so that only reply times can differ
        change = client_steps.train_or_return_none(train)

        def wait_and_finish(step):
            step.start_time = start_time
            return finish(change)

        return FixedTimeStep(steps._store, 1e4, wait_and_finish, clock=steps._clock)

    monkeypatch.setattr(client_steps.ClientSteps, "create_step", create_eager_step)


def remove_silence(monkeypatch):
    """Runs the step concurrently with the event loop, which then answers pings."""
    compute_update = Site.compute_update

    def compute_with_step_in_client(site, client, context):
        step = compute_update(site, client, context)
        receive = client.receive
        client.receive = lambda request, update: (
            step.run(lambda update: receive(request, update)) if update else receive(request)
        )
        return secagg.Update(0)

    monkeypatch.setattr(
        secagg.transport.site, "compute_with_reply_time", lambda compute, _, *arguments: compute(*arguments)
    )
    monkeypatch.setattr(Site, "compute_update", compute_with_step_in_client)


PAIR = make_data(32), make_data(33)
EMPTY_PAIR = make_data(0), make_data(1)


@pytest.mark.parametrize(
    ("apply_mutation", "unit", "pair", "observation"),
    [
        (remove_layout_check, "record", PAIR, "had to refuse"),
        (remove_layout_check, "client", PAIR, "had to refuse"),
        (remove_request_check, "client", PAIR, "had to refuse"),
        (remove_declared_capacity, "record", PAIR, "model calls"),
        (remove_fixed_call_shape, "record", PAIR, "model calls"),
        (remove_padding, "record", (make_data(1), make_data(60)), "model calls"),
        (remove_synthetic_record, "record", EMPTY_PAIR, "model calls"),
        (remove_exclusion_of_failing_records, "record", (PAIR[0], add_record(PAIR[0], [0.0] * 4, 99)), "model calls"),
        (remove_denormal_flush, "record", EMPTY_PAIR, "weights=denormal"),
        (remove_reply_time, "client", PAIR, "upload reply"),
        (remove_early_stop, "client", PAIR, "upload reply"),
        (remove_zero_update, "client", EMPTY_PAIR, "refusal|upload reply"),
        (remove_wait_in_abandoned_rounds, "client", PAIR, "reply: .* at .* s on task"),
        (remove_silence, "client", PAIR, "pongs during the work"),
    ],
)
def test_mutant_gives_counterexample(apply_mutation, unit, pair, observation, monkeypatch):
    apply_mutation(monkeypatch)
    with pytest.raises(Counterexample, match=observation):
        check_pair(BUDGETS[unit], *pair)


def test_site_without_reply_time_gives_counterexample():
    with pytest.raises(Counterexample, match=r"on task\.train, but"):
        check_pair(CLIENT_BUDGET, *PAIR, make_site=SimulatedSite)


def test_vacuous_check_is_rejected():
    with pytest.raises(InputError, match="with a budget"):
        check_pair("none", *PAIR)
    with pytest.raises(InputError, match="nothing was checked"):
        check_pair(CLIENT_BUDGET | {"epsilon": 1e-9}, *PAIR)
