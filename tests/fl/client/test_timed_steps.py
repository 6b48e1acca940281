"""Each row of the table of reply times in specs/privacy.md §8, for a deployed site."""

import asyncio
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

import secagg
from secagg import InputError, StepOverrun, dp
from secagg.fl import Coordinator, Site, SitePolicy, load_config
from secagg.fl.model_serialization import serialize_model
from secagg.transport import Limits
from tests.support.clocks import SkippingClock
from tests.support.sites import (
    CLIENT_BUDGET,
    IDENTITIES,
    RECORD_BUDGET,
    ROSTER,
    ListDataset,
    advance_to_upload,
    make_context,
    make_data,
    make_encoding,
    make_site,
    make_task,
)

RAGGED_RECORDS = [(torch.zeros(length, 4), 0) for length in (1, 2)]


class ManualClock(dp.Clock):
    """Moves only in waits and when a test moves it. With `is_stalled` set, it stops waiting for a job."""

    def __init__(self):
        self.time = 0.0
        self.is_stalled = threading.Event()

    def get_time(self):
        return self.time

    def wait_until(self, deadline, cancellation=None, job=None):
        while job and not self.is_stalled.wait(0.001):
            if job.done():
                return
        self.time = max(self.time, deadline)


class Harness:
    """A site whose loss calls `on_loss`, once the site has started."""

    def __init__(self, budget, data=None, store=None):
        self.clock = ManualClock()
        self.on_loss = lambda: None
        self.unit = budget["unit"]
        self.site = make_site(make_task(data, loss=self.compute_loss), budget, store, clock=self.clock)
        self.context = make_context(self.site.task.model, epochs=100)
        self.round_number = 0
        self.updates = []

    def compute_loss(self, outputs, targets):
        self.on_loss()
        return nn.functional.cross_entropy(outputs, targets)

    def delay_each_call(self, seconds):
        self.on_loss = lambda: setattr(self.clock, "time", self.clock.time + seconds)

    def run_step(self, **encoding_options):
        """Return the announced reply time, and the actual one."""
        self.round_number += 1
        encoding = make_encoding(self.unit, **encoding_options)
        client, request = advance_to_upload(self.site, encoding, self.context, self.round_number)
        step = self.site.compute_update(client, self.context)
        start_time = self.clock.time
        step.run(lambda update: self.updates.append(update) or client.receive(request, update))
        return step.seconds, self.clock.time - start_time

    @property
    def overruns(self):
        return dp.read_overruns(self.site.store)


def test_late_step_on_fixed_shapes_waits_for_the_next_multiple_and_is_counted():
    harness = Harness(RECORD_BUDGET | {"step_seconds": 2})
    assert harness.run_step() == (2, 2)
    harness.delay_each_call(4.5)  # as on a busy machine, which slows the 4 calls that look for the cause too
    assert harness.run_step() == (2, 24)
    assert harness.overruns == dp.Overruns(late_count=1)


def test_late_step_is_uncovered_if_chosen_weights_slow_the_real_rows():
    class SlowPathHarness(Harness):
        def compute_loss(self, outputs, targets):
            is_slow = self.round_number and torch.func.debug_unwrap(targets).any()
            self.clock.time += 3 if is_slow else 0.1
            return super().compute_loss(outputs, targets)

        round_number = 0

    harness = SlowPathHarness(RECORD_BUDGET | {"step_seconds": 2})
    with pytest.raises(StepOverrun):
        harness.run_step()
    assert harness.overruns == dp.Overruns(uncovered_count=1, exceeded_seconds=2)


def test_late_step_is_uncovered_if_a_record_loads_slowly():
    class SlowDataset(ListDataset):
        on_load = None

        def __getitem__(self, index):
            if self.on_load and index == 7:
                self.on_load()
            return super().__getitem__(index)

    data = SlowDataset(make_data(40))
    harness = Harness(RECORD_BUDGET, data)
    data.on_load = lambda: setattr(harness.clock, "time", harness.clock.time + 5)
    with pytest.raises(StepOverrun):
        harness.run_step()
    assert harness.overruns.uncovered_count == 1


def test_non_finite_weights_are_refused_at_the_record_level():
    harness = Harness(RECORD_BUDGET)
    model = make_task().model
    model[2].bias.data[0] = float("inf")
    harness.context = make_context(model)
    with pytest.raises(secagg.PolicyViolation, match=r"NaN or infinity in '2\.bias'"):
        harness.run_step()


@pytest.mark.parametrize("step_seconds", [None, 0.5])
def test_reply_time_grows_with_the_announced_sampling_rate(step_seconds):
    class SlowHarness(Harness):
        def compute_loss(self, outputs, targets):
            self.clock.time += 0.01 * len(torch.func.debug_unwrap(targets))
            return super().compute_loss(outputs, targets)

    harness = SlowHarness(RECORD_BUDGET | {"max_records": 2000, "step_seconds": step_seconds})
    low_rate_seconds, _ = harness.run_step(sampling_rate=0.01)
    harness.site.round_policy = harness.site.policy.create_round_policy(secagg.MemoryStore())
    high_rate_seconds, actual_seconds = harness.run_step(sampling_rate=1.0)
    assert 1 < low_rate_seconds < 3
    assert 40 < high_rate_seconds == pytest.approx(actual_seconds)
    assert harness.overruns == dp.Overruns()


def test_late_step_whose_work_may_vary_leaves_the_study_until_step_seconds_is_raised():
    budget = RECORD_BUDGET | {"step_seconds": 2}
    harness = Harness(budget, ListDataset(make_data(40)))
    assert harness.run_step() == (2, 2)
    harness.delay_each_call(2.5)
    with pytest.raises(StepOverrun, match="ε does not cover"):
        harness.run_step()
    assert harness.clock.time == 6
    assert harness.overruns == dp.Overruns(uncovered_count=1, exceeded_seconds=2)
    for setting in (2, None):
        with pytest.raises(InputError, match="`step_seconds: 8`"):
            Harness(budget | {"step_seconds": setting}, store=harness.site.store)
    assert Harness(budget | {"step_seconds": 8}, store=harness.site.store).overruns.uncovered_count == 1


@pytest.mark.parametrize(("call_seconds", "uncovered_count"), [(0, 0), (0.1, 1)])
def test_failing_call_makes_lateness_depend_on_the_data(call_seconds, uncovered_count):
    def raise_error():
        harness.clock.time += call_seconds
        raise ValueError

    harness = Harness(RECORD_BUDGET | {"step_seconds": 2})
    harness.on_loss = raise_error
    try:
        assert harness.run_step() == (2, 2)
    except StepOverrun:
        assert uncovered_count
    assert harness.overruns.uncovered_count == uncovered_count


def test_call_that_fails_after_random_draws_is_not_repeated():
    def raise_error():
        torch.rand(1)  # as dropout does
        raise ValueError

    harness = Harness(RECORD_BUDGET)
    harness.on_loss = raise_error
    with pytest.raises(StepOverrun):
        harness.run_step()
    assert harness.overruns.uncovered_count == 1
    assert dp.Ledger.read(harness.site.store).rounds == 0


@pytest.mark.parametrize("budget", [RECORD_BUDGET, CLIENT_BUDGET], ids=["record", "client"])
def test_device_failure_leaves_the_study_without_an_upload(budget):
    def raise_error():
        raise torch.AcceleratorError("device-side assert triggered")

    harness = Harness(budget)
    harness.on_loss = raise_error
    with pytest.raises(StepOverrun):
        harness.run_step()
    assert harness.overruns.uncovered_count == 1
    assert dp.Ledger.read(harness.site.store).rounds == 0


@pytest.mark.parametrize(
    ("budget", "uncovered_count"), [(RECORD_BUDGET, 0), (CLIENT_BUDGET, 1)], ids=["record", "client"]
)
def test_process_crash_is_recorded_if_the_work_varies(budget, uncovered_count):
    harness = Harness(budget)
    crashed_store = secagg.MemoryStore()
    harness.on_loss = lambda: crashed_store.values.update(harness.site.store.values)
    harness.run_step()
    assert harness.overruns == dp.Overruns()
    assert Harness(budget, store=crashed_store).overruns == dp.Overruns(uncovered_count=uncovered_count)


@pytest.mark.parametrize(
    ("records", "options", "cause"),
    [([], {}, "is empty"), (RAGGED_RECORDS, {"variable_shapes": True}, "differ in shape")],
)
def test_data_whose_work_cannot_be_timed_needs_step_seconds(records, options, cause):
    task = make_task(ListDataset(records), loss=lambda outputs, _: outputs.sum())
    with pytest.raises(InputError, match=rf"{cause}.*`step_seconds: \d+`"):
        make_site(task, RECORD_BUDGET | options)
    make_site(task, RECORD_BUDGET | options | {"step_seconds": 10})


def test_only_the_settings_select_the_loop_over_records():
    budget = RECORD_BUDGET | {"step_seconds": 10}
    with pytest.raises(InputError, match="`variable_shapes: true`"):
        make_site(make_task(ListDataset(RAGGED_RECORDS), loss=lambda outputs, _: outputs.sum()), budget)
    for variable_shapes, call_count in ((False, 1), (True, RECORD_BUDGET["max_records"])):
        harness = Harness(budget | {"variable_shapes": variable_shapes}, ListDataset(make_data(40)))
        calls = []
        harness.on_loss = lambda calls=calls: calls.append(None)
        harness.run_step()
        assert len(calls) == call_count


def test_step_seconds_below_one_gradient_and_upload_is_refused_for_varying_work():
    class SlowHarness(Harness):
        def compute_loss(self, outputs, targets):
            self.clock.time += 1
            return super().compute_loss(outputs, targets)

    with pytest.raises(InputError, match=r"step_seconds=1\.01 is below the 1 s of one gradient and its upload"):
        SlowHarness(RECORD_BUDGET | {"step_seconds": 1.01}, ListDataset(make_data(40)))
    SlowHarness(RECORD_BUDGET | {"step_seconds": 1.1}, ListDataset(make_data(40)))
    SlowHarness(RECORD_BUDGET | {"step_seconds": 0.001})  # fixed work extends the step to a multiple


class TimedDataset(ListDataset):
    """Each load advances `clock` by `load_seconds`, and the first one also by `first_load_seconds`."""

    def __init__(self, clock, load_seconds, first_load_seconds=0):
        super().__init__(make_data(40))
        self.clock = clock
        self.load_seconds = load_seconds
        self.first_load_seconds = first_load_seconds

    def __getitem__(self, index):
        self.clock.time += self.load_seconds + (0 if self.read_count else self.first_load_seconds)
        return super().__getitem__(index)


def test_mean_load_time_above_threshold_needs_step_seconds():
    clock = ManualClock()
    make_site(make_task(TimedDataset(clock, 0.49e-3)), RECORD_BUDGET, clock=clock)
    with pytest.raises(InputError, match=r"a record takes 0\.51 ms to load.*`step_seconds: \d+`"):
        make_site(make_task(TimedDataset(clock, 0.51e-3)), RECORD_BUDGET, clock=clock)


def test_further_timing_passes_discard_repeated_preemption():
    class PreemptedDataset(TimedDataset):
        def __getitem__(self, index):
            if index == 7 and clock.time < 0.5:
                clock.time += 0.05
            return super().__getitem__(index)

    clock = ManualClock()
    clock.time = 0
    make_site(make_task(PreemptedDataset(clock, 0.1e-3)), RECORD_BUDGET, clock=clock)
    assert 0.5 < clock.time < 1


def test_second_timing_pass_discards_transient_load_delay():
    clock = ManualClock()
    make_site(make_task(TimedDataset(clock, 0.1e-3, first_load_seconds=5)), RECORD_BUDGET, clock=clock)
    assert clock.time > 5


@pytest.mark.parametrize(("load_seconds", "is_covered"), [(0.9e-3, True), (1.1e-3, False)])
def test_late_step_is_uncovered_if_loading_exceeds_allowance(load_seconds, is_covered):
    data = TimedDataset(ManualClock(), 0)
    harness = Harness(RECORD_BUDGET, data)
    data.clock = harness.clock
    data.load_seconds = load_seconds
    harness.delay_each_call(1)
    with nullcontext() if is_covered else pytest.raises(StepOverrun):
        harness.run_step()
    assert harness.overruns.uncovered_count == (0 if is_covered else 1)


@pytest.mark.parametrize("budget", [RECORD_BUDGET, CLIENT_BUDGET], ids=["record", "client"])
def test_upload_deadline_within_reply_time_is_refused_before_any_charge(budget):
    data = ListDataset(make_data(40))
    harness = Harness(budget | {"step_seconds": 20}, data)
    data.read_count = 0
    harness.context = make_context(harness.site.task.model, upload_seconds=20)
    with pytest.raises(secagg.PolicyViolation, match=r"replies after 20 s.*network\.upload_seconds is 20"):
        harness.run_step()
    assert data.read_count == 0
    assert dp.Ledger.read(harness.site.store).rounds == 0
    harness.context = make_context(harness.site.task.model, upload_seconds=21)
    assert harness.run_step() == (20, 20)


def test_more_records_than_max_records_are_refused():
    with pytest.raises(InputError, match=r"61 records, but policy\.privacy\.max_records is 60"):
        make_site(make_task(make_data(61)), RECORD_BUDGET)


def test_client_level_training_stops_and_sends_its_progress():
    harness = Harness(CLIENT_BUDGET)
    harness.delay_each_call(1)
    assert harness.run_step() == (20, 20)
    assert np.abs(harness.updates[0].values["update"]).max() > 0.1
    assert harness.overruns == dp.Overruns()


def test_client_level_upload_starts_at_the_same_time_after_any_training():
    start_times = set()
    for call_seconds in (0, 0.01, 1):
        harness = Harness(CLIENT_BUDGET)
        harness.delay_each_call(call_seconds)
        client, _ = advance_to_upload(harness.site, make_encoding("client"), harness.context)
        harness.site.compute_update(client, harness.context).run(
            lambda _, clock=harness.clock: start_times.add(clock.time)
        )
    assert start_times == {18}


def test_client_level_batch_that_does_not_end_gives_zeros_on_time():
    harness = Harness(CLIENT_BUDGET)
    may_finish = threading.Event()
    harness.on_loss = lambda: (harness.clock.is_stalled.set(), may_finish.wait(60))
    try:
        assert [harness.run_step(), harness.run_step()] == [(20, 20)] * 2
    finally:
        may_finish.set()
    assert not any(update.values["update"].any() for update in harness.updates)
    assert harness.overruns == dp.Overruns(uncovered_count=2)


def test_client_level_step_seconds_below_one_batch_is_refused():
    class SlowHarness(Harness):
        def compute_loss(self, outputs, targets):
            self.clock.time += 30
            return super().compute_loss(outputs, targets)

    with pytest.raises(InputError, match=r"one batch takes 30 s.*`step_seconds: 1024`"):
        SlowHarness(CLIENT_BUDGET)


def test_start_up_check_leaves_the_model_unchanged():
    task = make_task()
    task.model.insert(1, nn.BatchNorm1d(6))
    before = serialize_model(task.model)
    make_site(task, CLIENT_BUDGET)
    assert serialize_model(task.model) == before


async def run_training(overrides, budget, clock_type, **join_options):
    coordinator = Coordinator(load_config(overrides=overrides), ROSTER, make_task(test=make_data(100)))
    policy = SitePolicy(privacy=budget, allow_compression=True)
    sites = [
        Site(identity, ROSTER, secagg.MemoryStore(), make_task(), policy, clock=clock_type()) for identity in IDENTITIES
    ]
    async with coordinator.create_hub("127.0.0.1", 0) as hub:
        site_runs = [site.join(hub.url, **join_options) for site in sites]
        summary, *_ = await asyncio.gather(coordinator.run(hub), *site_runs)
    assert {serialize_model(site.task.model) for site in sites} == {serialize_model(coordinator.task.model)}
    return summary


@pytest.mark.parametrize("compression", [[], ["compression={keep: 0.9, prune: 0.2}"]], ids=["full", "compressed"])
@pytest.mark.parametrize("budget", [RECORD_BUDGET, CLIENT_BUDGET], ids=["record", "client"])
def test_deployed_sites_finish_a_run(budget, compression):
    privacy = f"{{enabled: true, unit: {budget['unit']}, noise_multiplier: 0.6}}"
    overrides = [f"security.differential_privacy={privacy}", "aggregation.num_rounds=12", *compression]
    if budget["unit"] == "record":
        overrides += ["security.differential_privacy.sampling_rate=0.9", "local_training.learning_rate=2"]
    summary = asyncio.run(run_training(overrides, budget | {"epsilon": 80}, SkippingClock))
    assert summary.rounds == 12
    assert budget["unit"] == "client" or summary.accuracy > 0.6  # noise that hides one of three sites ruins the model


def test_connection_survives_a_step_longer_than_the_silence_timeout():
    overrides = ["security.differential_privacy={enabled: true, noise_multiplier: 9}", "aggregation.num_rounds=1"]
    events = []
    limits = Limits(silence_seconds=2, ping_seconds=0.25)
    budget = CLIENT_BUDGET | {"step_seconds": 3}
    overrides.append("network.silence_seconds=2")
    summary = asyncio.run(run_training(overrides, budget, dp.Clock, limits=limits, on_event=events.append))
    assert summary.history[0].included == list("abc")
    assert not [event for event in events if isinstance(event, secagg.transport.Disconnected)]
