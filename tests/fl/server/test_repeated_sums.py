"""Without DP, two sums for one model have the same sites or none in common, so no difference isolates a site."""

from contextlib import ExitStack
from itertools import chain, combinations

import numpy as np
import pytest
import torch
from torch import nn

from secagg import InputError, Phase, Roster, RoundAborted, Server
from secagg.encoding.quantized import QuantizedCodec
from secagg.fl import Coordinator, Federation, Normalize, SiteCallback, Task
from secagg.fl.audit.comparison import compare_logs
from secagg.fl.audit.verification import VerifiedLog
from secagg.fl.event_loop import run_coroutine
from secagg.fl.rounds.train import CohortSample
from secagg.fl.storage.checkpoint import Checkpoint
from secagg.transport import PhaseBegan, PhaseEnded, TransportError
from tests.support.deployment import COORDINATOR, NAMES, create_regression_task
from tests.support.in_process import InProcessDeployment
from tests.support.plain_fedavg import assert_same_state, make_config, make_datasets, run_parties, train_plain_fedavg

ONE_ROUND = ("aggregation.num_rounds=1", "aggregation.max_retries=3")
MEDIAN = ("aggregation.algorithm=Median", "security.secure_aggregation.colluders=1")
SHORT_TIMEOUT = "network.wait_seconds=1"
# For the first sites of a cohort of 4 or 5: the first is not in the sum, and too few of the others unmask it.
UNMASK_ABORT = (Phase.UPLOAD, Phase.UNMASK)
UPLOAD_ABORT = (Phase.UPLOAD, Phase.UPLOAD)
ONE_DROPOUT = (Phase.UPLOAD,)


class ScheduledDropouts(SiteCallback):
    """Withholds replies, and records the sites of each sum that all the requested replies would complete.

    `schedule[attempt][group]` has the phases in which the first sites of that secure round drop out.
    """

    def __init__(self, *schedule):
        self.schedule = schedule
        self.sums = []
        self._servers = {}
        self._phases = {}
        self._uploaders = {}

    def handle_event(self, event):
        server = getattr(event, "machine", None)
        if not isinstance(server, Server):
            return
        number, names = server.round.number, server.round.names
        servers = self._servers.setdefault(number, [])
        if server not in servers:
            attempt_index = len(self._servers) - 1
            groups = self.schedule[attempt_index] if attempt_index < len(self.schedule) else ()
            phases = groups[len(servers)] if len(servers) < len(groups) else ()
            self._phases |= {(number, name): phase for name, phase in zip(names, phases, strict=False)}
            servers.append(server)
        if isinstance(event, PhaseEnded) and event.phase is Phase.UPLOAD:
            self._uploaders[server] = event.answered
            if server.round.plan.is_one_message:
                self.sums.append(set(names))
        if isinstance(event, PhaseBegan) and event.phase is Phase.UNMASK:
            self.sums.append(set(self._uploaders[server]))

    def on_reply(self, client, phase, request, reply):
        if self._phases.get((client.round.number, client.identity.name)) is phase:
            raise ConnectionError

    def assert_no_partial_overlap(self):
        assert len(self.sums) > len(set(map(frozenset, self.sums))), "no sum was repeated"
        for first, second in combinations(self.sums, 2):
            assert first == second or first.isdisjoint(second)


def make_federation(dropouts, *overrides, model=None, site_count=5):
    torch.manual_seed(0)
    task = Task(model or nn.Linear(3, 3), make_datasets(3, sizes=[6] * site_count))
    federation = Federation(make_config(*ONE_ROUND, *overrides), task, dropouts.handle_event)
    for site in federation.sites.values():
        site.callbacks.append(dropouts)
    return federation


def restart_coordinator(federation, dropouts, *overrides, roster=None):
    coordinator = federation.coordinator
    config = make_config(*ONE_ROUND, *overrides)
    return Coordinator(
        config,
        roster or coordinator.roster,
        coordinator.task,
        progress=coordinator.progress,
        listeners=[dropouts.handle_event],
    )


def run_until_abort(federation):
    with pytest.raises(RoundAborted, match="remove the missing ones from the roster"):
        run_parties(federation.coordinator, federation.sites.values())


def test_retry_after_unmask_abort_sums_exactly_its_uploaders():
    dropouts = ScheduledDropouts([UNMASK_ABORT], [ONE_DROPOUT])
    model = nn.Linear(3, 3)
    federation = make_federation(dropouts, model=model)
    expected = train_plain_fedavg(model, [site.data for site in federation.sites.values()][1:], round_count=1)
    history = run_coroutine(federation.run()).history
    dropouts.assert_no_partial_overlap()
    assert [bool(record.aborted) for record in history] == [True, True, False]
    assert_same_state(model, expected)


def test_round_after_retry_tolerates_dropouts_again():
    dropouts = ScheduledDropouts([UNMASK_ABORT], [], [(Phase.SHARE,)])
    history = run_coroutine(make_federation(dropouts, "aggregation.num_rounds=2").run()).history
    assert [(len(record.cohort), len(record.included)) for record in history] == [(5, 0), (4, 4), (5, 4)]


@pytest.mark.parametrize("phase", [Phase.UPLOAD, Phase.CONFIRM])
def test_retry_after_earlier_abort_tolerates_dropouts(phase):
    dropouts = ScheduledDropouts([(phase, phase)], [ONE_DROPOUT])
    _, retry = run_coroutine(make_federation(dropouts).run()).history
    assert len(retry.included) == 4


def test_restart_after_unmask_abort_waits_for_its_uploaders():
    dropouts = ScheduledDropouts([UNMASK_ABORT])
    federation = make_federation(dropouts, "aggregation.max_retries=0")
    run_until_abort(federation)
    sites = list(federation.sites.values())
    with pytest.raises(TransportError, match=r"not site-4.*repeated with the same sites"):
        run_parties(restart_coordinator(federation, dropouts, SHORT_TIMEOUT), sites[:4])
    run_parties(restart_coordinator(federation, dropouts), sites)
    dropouts.assert_no_partial_overlap()


def test_normalization_is_repeated_with_its_uploaders_before_training_with_all_sites():
    dropouts = ScheduledDropouts([UNMASK_ABORT])
    model = nn.Sequential(Normalize([-9] * 3, [9] * 3), nn.Linear(3, 3))
    federation = make_federation(dropouts, model=model)
    run_until_abort(federation)
    coordinator = restart_coordinator(federation, dropouts, "aggregation.min_fit_clients=5")
    summary, _ = run_parties(coordinator, federation.sites.values())
    assert [record.aborted for record in summary.history] == [None]
    names = list(federation.sites)
    assert dropouts.sums == [set(names[1:]), set(names[1:]), set(names)]


def test_normalization_under_robust_rule_retains_one_cohort():
    model = nn.Sequential(Normalize([-9] * 3, [9] * 3), nn.Linear(3, 3))
    federation = make_federation(ScheduledDropouts([[Phase.UNMASK] * 6]), *MEDIAN, model=model, site_count=12)
    run_until_abort(federation)
    assert federation.coordinator.progress.retained_sample == CohortSample(list(federation.sites))


def test_retry_after_unusable_scale_keeps_its_sites():
    dropouts = ScheduledDropouts([ONE_DROPOUT], [(None, Phase.UPLOAD)])
    federation = make_federation(dropouts, "compression.bits=16")
    federation.coordinator.progress.arrays["clip"] = np.array([0.05])  # far below the updates' norms
    summary = run_coroutine(federation.run())
    dropouts.assert_no_partial_overlap()
    assert summary.history[-1].included == list(federation.sites)[1:]


def test_round_after_probe_tolerates_dropouts():
    dropouts = ScheduledDropouts([], *[[ONE_DROPOUT]] * 12)
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3))
    [record] = run_coroutine(make_federation(dropouts, "compression.bits=16", model=model).run()).history
    assert len(record.included) == 4


def test_probe_reveals_only_weighted_norm(monkeypatch):
    def record_aggregate(codec, total, included):
        aggregates.append((codec.encoding.probe, decode(codec, total, included)))
        return aggregates[-1][1]

    aggregates = []
    decode = QuantizedCodec.decode
    monkeypatch.setattr(QuantizedCodec, "decode", record_aggregate)
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3))
    overrides = ("compression.bits=16", "security.secure_aggregation.min_examples=2")
    run_coroutine(make_federation(ScheduledDropouts(), *overrides, model=model).run())
    *probes, result = [aggregate for _, aggregate in aggregates]
    assert [is_probe for is_probe, _ in aggregates] == [True] * len(probes) + [False]
    assert result.total_weight == 5 * 6 and all(values.any() for values in result.sum.values())
    assert probes[-1].norm == pytest.approx(result.norm, rel=0.01)
    for probe in probes:
        assert probe.total_weight == 5 * 2 and not any(values.any() for values in probe.sum.values())


def test_site_with_too_many_examples_does_not_set_scale_of_probe():
    task = Task(nn.Linear(3, 3), make_datasets(3, sizes=[900, 6, 6, 6, 6]))
    dropouts = ScheduledDropouts()
    config = make_config(*ONE_ROUND, "compression.bits=16", "security.secure_aggregation.max_examples=10")
    run_coroutine(Federation(config, task, dropouts.handle_event).run())
    assert set(map(len, dropouts.sums)) == {4}


def drop_site(index):
    return [(*[None] * index, Phase.UPLOAD)]


def test_repeat_continues_while_different_sites_drop_out():
    dropouts = ScheduledDropouts([UNMASK_ABORT], drop_site(1), drop_site(2), drop_site(3))
    history = run_coroutine(make_federation(dropouts, "aggregation.max_retries=1").run()).history
    dropouts.assert_no_partial_overlap()
    assert [bool(record.aborted) for record in history] == [True, True, True, True, False]


def test_repeat_ends_when_one_site_exceeds_max_retries():
    dropouts = ScheduledDropouts([UNMASK_ABORT], drop_site(1), drop_site(2), drop_site(1))
    federation = make_federation(dropouts, "aggregation.max_retries=1")
    with pytest.raises(RoundAborted, match=r"'site-2' missed 2 of this round's attempts.*max_retries is 1"):
        run_parties(federation.coordinator, federation.sites.values())


def test_repeat_ends_after_ten_times_max_retries():
    dropouts = ScheduledDropouts(*map(drop_site, range(12)))
    overrides = ("aggregation.max_retries=1", "security.secure_aggregation.dropouts=0")
    federation = make_federation(dropouts, *overrides, site_count=12)
    run_until_abort(federation)
    assert len(federation.coordinator.history) == 11


def test_aborts_without_sum_count_in_total():
    dropouts = ScheduledDropouts([UPLOAD_ABORT], [(None, None, *UPLOAD_ABORT)])
    federation = make_federation(dropouts, "aggregation.max_retries=1")
    with pytest.raises(RoundAborted, match="max_retries is 1"):
        run_parties(federation.coordinator, federation.sites.values())


def test_missed_attempts_of_earlier_round_do_not_count():
    dropouts = ScheduledDropouts(*[[UNMASK_ABORT], drop_site(1), []] * 2)
    federation = make_federation(dropouts, "aggregation.max_retries=1", "aggregation.num_rounds=2")
    assert run_coroutine(federation.run()).rounds == 2


@pytest.mark.parametrize(("site_count", "fraction"), [(12, 1), (15, 1), (24, 0.5)])
def test_robust_retry_repeats_summed_groups_and_resamples_other_sites(site_count, fraction):
    """One group finishes, one aborts while unmasking, and one has no sum. Then each loses a site."""
    dropouts = ScheduledDropouts([ONE_DROPOUT, UPLOAD_ABORT, UNMASK_ABORT], [ONE_DROPOUT] * 3)
    federation = make_federation(dropouts, *MEDIAN, f"aggregation.fraction_fit={fraction}", site_count=site_count)
    history = run_coroutine(federation.run()).history
    dropouts.assert_no_partial_overlap()
    assert [bool(record.aborted) for record in history] == [True, True, False]
    assert federation.coordinator.progress.retained_sample is None


def test_robust_retry_after_unusable_scale_keeps_its_groups():
    dropouts = ScheduledDropouts([ONE_DROPOUT] * 3)
    federation = make_federation(dropouts, *MEDIAN, "compression.bits=16", site_count=12)
    federation.coordinator.progress.arrays["clip"] = np.array([0.008])
    run_coroutine(federation.run())
    dropouts.assert_no_partial_overlap()


def abort_robust_run(site_count):
    """Return the federation after an attempt in which only two groups finished, and the names in one of them."""
    dropouts = ScheduledDropouts([(), (), *[UPLOAD_ABORT] * 2])
    federation = make_federation(dropouts, *MEDIAN, "aggregation.max_retries=0", site_count=site_count)
    run_until_abort(federation)
    return federation, dropouts, sorted(dropouts.sums[0])


def test_robust_retry_omits_whole_group_of_absent_site():
    federation, dropouts, group = abort_robust_run(16)
    sites = [site for name, site in federation.sites.items() if name != group[0]]
    overrides = ("aggregation.min_available_clients=15", "network.wait_seconds=2")
    summary, _ = run_parties(restart_coordinator(federation, dropouts, *MEDIAN, *overrides), sites)
    dropouts.assert_no_partial_overlap()
    assert summary.history[0].included == sorted(federation.sites.keys() - group)


def test_robust_retry_waits_until_sites_form_enough_groups():
    federation, dropouts, group = abort_robust_run(13)
    sites = [site for name, site in federation.sites.items() if name != group[0]]
    with pytest.raises(TransportError, match=f"not {group[0]}.*remove the missing ones"):
        run_parties(restart_coordinator(federation, dropouts, *MEDIAN, SHORT_TIMEOUT), sites)


@pytest.mark.parametrize(
    ("site_count", "groups", "expected_groups"),
    [
        (17, [range(4), range(4, 8)], [range(4), range(4, 8)]),
        (13, [range(4), range(4, 8)], [range(4, 8)]),
        (13, [range(4), range(4, 9)], []),
    ],
    ids=["enough other groups", "its group is needed", "every site is needed"],
)
def test_removing_site_releases_only_groups_that_round_needs(site_count, groups, expected_groups, caplog):
    dropouts = ScheduledDropouts()
    federation = make_federation(dropouts, *MEDIAN, site_count=site_count)
    names = list(federation.sites)
    groups, expected_groups = ([[names[index] for index in group] for group in x] for x in (groups, expected_groups))
    progress = federation.coordinator.progress
    progress.retained_sample = CohortSample(list(chain(*groups)), groups=groups)
    roster = Roster.of([site.identity for site in federation.sites.values()][1:])
    restart_coordinator(federation, dropouts, *MEDIAN, roster=roster)
    expected = CohortSample(list(chain(*expected_groups)), groups=expected_groups) if expected_groups else None
    assert progress.retained_sample == expected
    assert (f"without '{names[0]}'" in caplog.text) == (groups != expected_groups)


def save_retained_sample(deployment, sample, has_checkpoint):
    with ExitStack() as stack:
        coordinator = deployment.open_coordinator(stack)
        coordinator.progress.allocate_round_number()
        coordinator.progress.retained_sample = sample
        [callback] = coordinator.callbacks
        (callback.on_progress if has_checkpoint else callback.on_cohort_retained)(coordinator)


@pytest.mark.parametrize("has_checkpoint", [False, True], ids=["pending sum", "checkpoint"])
def test_retained_groups_survive_restart(tmp_path, has_checkpoint):
    deployment = InProcessDeployment(tmp_path, private=False)
    sample = CohortSample(NAMES[:4], groups=[NAMES[:2], NAMES[2:4]])
    save_retained_sample(deployment, sample, has_checkpoint)
    with ExitStack() as stack:
        assert deployment.open_coordinator(stack).progress.retained_sample == sample


@pytest.mark.parametrize("has_checkpoint", [False, True], ids=["pending sum", "checkpoint"])
def test_changed_setup_does_not_discard_retained_cohort_of_first_round(tmp_path, has_checkpoint):
    deployment = InProcessDeployment(tmp_path, private=False)
    save_retained_sample(deployment, CohortSample(NAMES[:4]), has_checkpoint)
    with ExitStack() as stack, pytest.raises(InputError, match=r"colluders.*unused sum"):
        deployment.open_coordinator(stack, "security.secure_aggregation.colluders=2")


def create_task_with_test_set(seed=0):
    task = create_regression_task(seed=seed)
    return Task(task.model, task.train, task.train, loss=task.loss)


def test_kill_during_evaluation_does_not_repeat_it(tmp_path, monkeypatch):
    def should_crash(event):
        if isinstance(event, PhaseEnded) and event.phase is Phase.UNMASK:
            unmasked_rounds.append(event.machine.round)
        if len(unmasked_rounds) == 2:  # a killed process writes no further checkpoint
            monkeypatch.setattr(Coordinator, "save_progress", lambda _: None)
        return len(unmasked_rounds) == 2

    unmasked_rounds = []
    deployment = InProcessDeployment(tmp_path, private=False)
    deployment.create_task = create_task_with_test_set
    deployment.train_until_event(should_crash)
    monkeypatch.undo()
    with ExitStack() as stack:
        assert deployment.open_coordinator(stack).progress.best_round == 1
    first, second = deployment.train("aggregation.num_rounds=2").history
    assert [first.number, first.evaluation_number] == [secure_round.number for secure_round in unmasked_rounds]
    assert not first.site_metrics and second.site_metrics
    logs = [VerifiedLog(deployment.get_log_path(name), [deployment.roster]) for name in (COORDINATOR, *NAMES)]
    assert compare_logs(logs) == 4 and logs[0].rounds == 2


def create_deployment_with_site_evaluation(directory):
    """Only the sites have a test set, so their metrics select the best round."""
    deployment = InProcessDeployment(directory, private=False)
    deployment.create_task = lambda seed=None: (
        create_regression_task() if seed is None else create_task_with_test_set(seed)
    )
    return deployment


def test_evaluated_round_writes_model_once(tmp_path, monkeypatch):
    def record_write(checkpoint, path):
        written_rounds.append(checkpoint.metadata["progress"]["rounds"])
        write(checkpoint, path)

    written_rounds = []
    write = Checkpoint.write
    monkeypatch.setattr(Checkpoint, "write", record_write)
    deployment = create_deployment_with_site_evaluation(tmp_path)
    summary = deployment.train()
    assert written_rounds == [0, 1, 2, 3, 3]  # the start, each round, and the end
    deployment.get_log_path(COORDINATOR).unlink()
    with ExitStack() as stack:
        assert deployment.open_coordinator(stack).progress.last_record.site_metrics == summary.site_metrics != {}


def test_restart_restores_last_evaluation_from_log(tmp_path):
    deployment = create_deployment_with_site_evaluation(tmp_path)
    deployment.train_until_round(2)
    with ExitStack() as stack:
        coordinator = deployment.open_coordinator(stack)
    progress, (first, second) = coordinator.progress, coordinator.history
    assert not second.metrics and second.loss < first.loss
    assert (progress.last_record, progress.best_round, progress.best_value) == (second, 2, second.loss)
    assert progress.best_model == coordinator.model.get_snapshot().data


def test_restart_after_interrupted_evaluation_keeps_its_round(tmp_path):
    def should_crash(event):
        if isinstance(event, PhaseEnded) and event.phase is Phase.UNMASK:
            unmask_events.append(event)
        return len(unmask_events) == 4  # the evaluation of round 2

    unmask_events = []
    deployment = create_deployment_with_site_evaluation(tmp_path)
    deployment.train_until_event(should_crash)
    history = deployment.train().history
    assert [(record.round, bool(record.site_metrics)) for record in history] == [(1, True), (2, False), (3, True)]
    logs = [VerifiedLog(deployment.get_log_path(name), [deployment.roster]) for name in (COORDINATOR, *NAMES)]
    assert compare_logs(logs) == 6
