"""One-message rounds and narrow lanes in a training run, when sites miss rounds."""

import copy

import pytest
import torch
from torch import nn

from secagg import Roster, RoundAborted, Server
from secagg.fl import Coordinator, CoordinatorCallback, Federation, Normalize, RoundRecord, SiteCallback, Task
from secagg.fl.event_loop import run_coroutine
from secagg.fl.rounds.train import CohortSample
from secagg.transport import PhaseBegan, TransportError
from tests.support.plain_fedavg import assert_same_state, make_config, make_datasets, run_parties, train_plain_fedavg

RECORD_DP = "security.differential_privacy={enabled: true, unit: record, sampling_rate: 0.5, noise_multiplier: 2}"
DP_SGD = (RECORD_DP, "local_training={batch_size: 4}")
ONE_MESSAGE = "security.secure_aggregation.dropouts=0"


class MissedUploads(SiteCallback):
    """Withholds each upload whose index, from 0, is in `indices`."""

    def __init__(self, indices):
        self.indices = indices
        self.upload_count = 0

    def on_reply(self, client, phase, request, reply):
        if phase == "upload":
            self.upload_count += 1
            if self.upload_count - 1 in self.indices:
                raise ConnectionError


def make_federation(*overrides, model=None, sizes=(5, 6, 7, 8, 9), missed=(), on_event=lambda event: None):
    """The first site withholds the uploads in `missed`."""
    torch.manual_seed(0)
    config = make_config(*overrides)
    federation = Federation(config, Task(model or nn.Linear(3, 3), make_datasets(3, sizes=sizes)), on_event)
    next(iter(federation.sites.values())).callbacks.append(MissedUploads(missed))
    return federation


def test_dp_sgd_takes_one_message_after_first_round():
    events = []
    run_coroutine(make_federation(*DP_SGD, "aggregation.num_rounds=3", on_event=events.append).run())
    phases = [event.phase for event in events if isinstance(event, PhaseBegan) and isinstance(event.machine, Server)]
    assert phases == ["advertise", "upload", "upload", "upload"]


def test_aborted_dp_step_is_charged_and_retried_without_missing_site():
    overrides = (
        "aggregation.num_rounds=12",
        "aggregation.max_retries=0",
        "security.differential_privacy.spare_rounds=5",
    )
    federation = make_federation(*DP_SGD, *overrides, missed=range(100))
    summary = run_coroutine(federation.run())
    assert (summary.rounds, summary.stopped) == (12, "finished")
    assert [index for index, record in enumerate(summary.history) if record.aborted] == [0, 2, 5, 10]
    assert federation.coordinator.progress.charged_round_counts["site-1"] == 16
    assert federation.sites["site-1"].round_policy.ledger.account.rounds == 16


def test_dp_aborts_end_run_if_too_few_sites_remain():
    overrides = ("aggregation.min_available_clients=5", "security.differential_privacy.spare_rounds=5")
    federation = make_federation(*DP_SGD, *overrides, missed=range(100))
    with pytest.raises((RoundAborted, ConnectionError)):
        run_coroutine(federation.run())
    assert len(federation.coordinator.history) == 2


def test_retry_without_dp_keeps_its_cohort():
    """Each cohort is a sample of 4 from 12 sites, and every site misses its first upload."""
    overrides = (ONE_MESSAGE, "aggregation.fraction_fit=0.34", "security.secure_aggregation.colluders=1")
    federation = make_federation(*overrides, "aggregation.num_rounds=1", sizes=[5] * 12)
    for site in federation.sites.values():
        site.callbacks.append(MissedUploads([0]))
    first, second = run_coroutine(federation.run()).history
    assert first.aborted and second.included == first.cohort


def test_default_run_uploads_four_bytes_a_value_and_survives_loss_of_large_site():
    model = nn.Sequential(nn.Linear(3, 3), nn.Flatten(), nn.Linear(3, 3))
    model.unused = nn.Parameter(torch.zeros(100_000))
    models = []
    federation = make_federation(
        "aggregation.num_rounds=3",
        "local_training.batch_size=50000",
        model=model,
        sizes=(50_000, 50, 50, 50, 50),
        missed=[2],
        on_event=lambda event: isinstance(event, RoundRecord) and models.append(copy.deepcopy(model)),
    )
    _, second, third = run_coroutine(federation.run()).history
    assert second.bytes_in / (5 * 100_024) <= 4.1
    assert len(third.included) == 4 and third.error_bound <= 8 * 2**-22
    remaining_data = [site.data for site in federation.sites.values()][1:]
    assert_same_state(model, train_plain_fedavg(models[1], remaining_data, round_count=1), 3e-6)


def restart_coordinator(federation, progress, *overrides, roster=None):
    coordinator = federation.coordinator
    config = make_config("aggregation.min_available_clients=4", "network.wait_seconds=0.3", *overrides)
    return Coordinator(config, roster or coordinator.roster, coordinator.task, progress=progress)


class SavedProgress(CoordinatorCallback):
    """Keeps a copy of the progress of each checkpoint."""

    def __init__(self):
        self.copies = []

    def on_progress(self, coordinator):
        self.copies.append(copy.deepcopy(coordinator.progress))

    on_cohort_retained = on_progress


def run_until_abort(federation):
    saved = SavedProgress()
    federation.coordinator.callbacks.append(saved)
    with pytest.raises((RoundAborted, ConnectionError)):
        run_coroutine(federation.run())
    return saved.copies


@pytest.mark.parametrize("checkpoint_index", [0, -1], ids=["crash in the round", "stop after the abort"])
def test_restarted_coordinator_waits_for_cohort_of_released_sum(checkpoint_index):
    federation = make_federation(ONE_MESSAGE, "aggregation.max_retries=0", missed=[0])
    progress = run_until_abort(federation)[checkpoint_index]
    sites = list(federation.sites.values())
    with pytest.raises(TransportError, match="repeated with the same sites"):
        run_parties(restart_coordinator(federation, progress, ONE_MESSAGE), sites[1:])
    summary, _ = run_parties(restart_coordinator(federation, progress, ONE_MESSAGE), sites)
    assert summary.history[0].included == list(federation.sites) and progress.retained_sample is None


def test_repeat_of_wrapped_sum_tolerates_no_dropout_after_restart():
    """The large site misses round 1, so the narrow lanes of round 2 wrap. It then misses both repeats."""
    model = nn.Linear(3, 3)
    model.unused = nn.Parameter(torch.zeros(1000))
    overrides = ("aggregation.max_retries=0", "local_training.batch_size=5000")
    federation = make_federation(*overrides, model=model, sizes=(5000, 5, 5, 5, 5), missed=[0, 2, 3])
    progress = run_until_abort(federation)[-1]
    assert progress.completed_rounds == 1
    summary, _ = run_parties(restart_coordinator(federation, progress), federation.sites.values())
    aborted, repeated = summary.history
    assert aborted.aborted and repeated.included == list(federation.sites)


def test_removing_site_from_roster_releases_retained_cohort(caplog):
    federation = make_federation(ONE_MESSAGE, "aggregation.max_retries=0", missed=[0])
    progress = run_until_abort(federation)[-1]
    roster = Roster.of([site.identity for site in federation.sites.values()][1:])
    restart_coordinator(federation, progress, ONE_MESSAGE, roster=roster)
    assert progress.retained_sample is None and "repeated without 'site-0'" in caplog.text


def test_aborted_normalization_retains_its_cohort():
    model = nn.Sequential(Normalize([-9] * 3, [9] * 3), nn.Linear(3, 3))
    federation = make_federation(ONE_MESSAGE, model=model, missed=[0])
    assert run_until_abort(federation)[-1].retained_sample.cohort == list(federation.sites)


def test_last_abort_of_retained_cohort_says_how_to_continue():
    federation = make_federation(ONE_MESSAGE, "aggregation.max_retries=1", missed=[0, 1])
    with pytest.raises(RoundAborted, match=r"site-0.*remove the missing ones from the roster"):
        run_parties(federation.coordinator, federation.sites.values())


def test_repeat_of_normalization_tolerates_no_dropout():
    model = nn.Sequential(Normalize([-9] * 3, [9] * 3), nn.Linear(3, 3))
    federation = make_federation(model=model, missed=[0])
    federation.coordinator.progress.retained_sample = CohortSample(list(federation.sites))
    with pytest.raises(RoundAborted, match=r"Normalize layer.*remove the missing ones"):
        run_parties(federation.coordinator, federation.sites.values())


def test_retained_cohort_omits_site_that_dropped_out():
    federation = make_federation("aggregation.num_rounds=1", missed=[0])
    saved = SavedProgress()
    federation.coordinator.callbacks.append(saved)
    run_coroutine(federation.run())
    assert [progress.retained_sample for progress in saved.copies] == [CohortSample(list(federation.sites)[1:]), None]


def test_abort_before_upload_retains_no_cohort():
    class MissedKey(SiteCallback):
        def on_reply(self, client, phase, request, reply):
            raise ConnectionError

    federation = make_federation(ONE_MESSAGE, "aggregation.max_retries=0")
    federation.sites["site-0"].callbacks.append(MissedKey())
    assert run_until_abort(federation)[-1].retained_sample is None
