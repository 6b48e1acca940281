"""Upload counts: what a site stores and reports, and how a resumed coordinator uses them."""

import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest

from secagg import BudgetExhausted, Client, MalformedMessage, MemoryStore, Phase, ProtocolViolation, RoundAborted, plan
from secagg.dp import Ledger, SqliteStore
from secagg.dp.budget.costs import RunCost
from secagg.dp.budget.overruns import update_overruns
from secagg.fl.cli import main
from secagg.fl.client.participation import NoFinalModel, Participation
from secagg.fl.client.site import Site
from secagg.fl.config.sections import LocalTraining
from secagg.fl.rounds.queries import UploadCountQuery
from secagg.fl.rounds.requests import RunSchedule, UploadCountRequest, pack_final_message, parse_request
from secagg.fl.rounds.train import Context, RoundConfig
from secagg.transport import PhaseEnded, Reason, Refused
from tests.support.deployment import COORDINATOR, NAMES

REFUSAL = Refused(None, "a", Reason.BUDGET)
SCHEDULE = RunSchedule("record", 5.0, 0.5, 10, 1e-5)


def record_upload(participation, run_id="run", is_noisy=True):
    participation.begin_round(RoundConfig(round=1, training=LocalTraining(), run_id=run_id), is_noisy)
    participation.handle_event(PhaseEnded(None, Phase.UPLOAD, 0, 0, 0))


def query_count(participation, run_id="run", known_count=0):
    return query_step_counts(participation, run_id, known_count).used


def query_step_counts(participation, run_id="run", known_count=0, schedule=SCHEDULE):
    query = UploadCountQuery(run_id, {"a": known_count}, schedule)
    request = query.request("a")
    query.receive("a", participation.create_reply(parse_request(request)).receive(request, None))
    return query.advance()["a"]


@pytest.fixture
def deployment(in_process, tmp_path):
    deployment = in_process(tmp_path)
    deployment.site_overrides = []
    deployment.coordinator_overrides += [
        "aggregation.num_rounds=6",
        "network.wait_seconds=2",
        "security.secure_aggregation.dropouts=0",
    ]
    return deployment


def test_counts_are_durable_and_separate_for_each_run():
    store = MemoryStore()
    participation = Participation(store, "a", False)
    for run_id in ("run", "other", "run"):
        record_upload(participation, run_id)
    restarted = Participation(store, "a", False)
    assert [query_count(restarted, run_id) for run_id in ("run", "other", "unknown")] == [2, 1, 0]


def test_count_includes_uploads_from_before_counting_began():
    store = MemoryStore()
    Ledger(store, unit="record", epsilon=9, delta=1e-5).charge(RunCost("ledger", 5, 0.5, 10, 1e-5), plan(5))
    participation = Participation(store, "a", True)
    assert query_count(participation, "ledger") == 1
    assert query_count(participation, known_count=20) == 20
    record_upload(participation)
    assert query_count(Participation(store, "a", True)) == 21


def test_site_reports_steps_that_its_budget_can_pay_for():
    store = MemoryStore()
    run = RunCost("first", 5, 0.5, 10, 1e-5)
    Ledger(store, unit="record", epsilon=run.epsilon, delta=1e-5).charge(run, plan(5))
    participation = Participation(store, "a", True)
    assert query_step_counts(participation, "first") == (1, 9)
    assert query_step_counts(participation, "second") == (0, 9)
    assert query_step_counts(participation, schedule=replace(SCHEDULE, unit="client")) == (0, 10)
    assert query_step_counts(participation, schedule=replace(SCHEDULE, noise_multiplier=4.0)) == (0, 0)
    with pytest.raises(NoFinalModel, match="exceeds the budget"):
        participation.read_final_model(pack_final_message("run", b""))


@pytest.mark.parametrize("unit", ["client", "record"])
def test_new_coordinator_ends_run_at_steps_that_sites_have_left(in_process, tmp_path, unit, caplog, secagg):
    deployment = in_process(tmp_path)
    privacy = f"enabled: true, unit: {unit}, target_epsilon: 3" + (", sampling_rate: 0.5" if unit == "record" else "")
    deployment.coordinator_overrides = [
        "aggregation.num_rounds=6",
        "local_training=null",
        f"security.differential_privacy={{{privacy}}}",
    ]
    deployment.site_overrides = [f"policy.privacy={{unit: {unit}, epsilon: 3, step_seconds: 60, max_records: 16}}"]
    output_directory = deployment.get_log_path(COORDINATOR).parent
    deployment.train_until_round(2)
    shutil.rmtree(output_directory)
    summary = deployment.train("study=<b>second</b>")
    assert (summary.rounds, summary.stopped, len(summary.history)) == (4, "budget", 4)
    assert "6 rounds remain, and some sites have the privacy budget for fewer: a: 4" in caplog.text
    ledger = secagg("ledger", tmp_path / "a/state.db")
    assert [(study["name"], study["steps_used"]) for study in ledger["studies"]] == [("", 2), ("<b>second</b>", 4)]
    assert 2.99 < ledger["epsilon"] <= 3
    shutil.rmtree(output_directory)
    with pytest.raises((BudgetExhausted, NoFinalModel), match=r"cannot pay for a round|exceeds the budget"):
        deployment.train()


def test_site_rejects_unprintable_study_name():
    round_config = RoundConfig(round=1, training=LocalTraining()).model_copy(update={"study": "\x1b[2J"})
    with pytest.raises(ProtocolViolation, match="printable"):
        Context.unpack(Context(round_config, b"").pack())


def test_malformed_messages_are_rejected():
    query = UploadCountQuery("run", {"a": 0}, SCHEDULE)
    participation = Participation(MemoryStore(), "a", False)
    request = query.request("a")
    for malformed in (request[:-1], request.replace(b"run\x00", b"run\xff"), request.replace(b"\xa3run", b"\xa0")):
        with pytest.raises(MalformedMessage):
            parse_request(malformed)
    with pytest.raises(MalformedMessage, match="has 1 bytes"):
        query.receive("a", b"\x01")
    with pytest.raises(MalformedMessage, match="run_id"):
        participation.read_final_model(pack_final_message("", b"model"))


def test_final_model_is_refused_only_after_refusals_without_upload():
    store = MemoryStore()
    participation = Participation(store, "a", False)
    payload = pack_final_message("run", b"model")
    assert participation.read_final_model(payload) == b"model"
    participation.handle_event(REFUSAL)
    with pytest.raises(NoFinalModel, match="refused: budget"):
        participation.read_final_model(payload)
    record_upload(Participation(store, "a", False), is_noisy=False)  # as by an earlier process
    assert participation.read_final_model(payload) == b"model"


def test_upload_to_another_run_does_not_count_for_final_model():
    participation = Participation(MemoryStore(), "a", False)
    record_upload(participation, "other")
    participation.handle_event(REFUSAL)
    with pytest.raises(NoFinalModel):
        participation.read_final_model(pack_final_message("run", b"model"))


def test_absent_site_is_reported_at_upper_bound_until_it_answers(deployment):
    deployment.train_and_restore_backup(1, 2)
    summary = deployment.train("aggregation.min_available_clients=4", names=NAMES[:4])
    assert summary.site_epsilons["a"] < 7.99 < summary.site_epsilons["e"] == summary.epsilon
    assert summary.unverified_sites == ["e"] and "since a restart: e" in str(summary)
    with ExitStack() as stack:
        assert deployment.open_coordinator(stack).epsilon == summary.epsilon
    epsilons = deployment.train().site_epsilons
    assert epsilons["e"] < epsilons["a"] == summary.site_epsilons["a"]


def test_inflated_count_excludes_only_its_own_site(deployment, monkeypatch):
    deployment.train_until_round(1)
    monkeypatch.setattr(Participation, "_read_count", lambda self, run_id: 2**64 - 1 if self._name == "e" else 0)
    summary = deployment.train("aggregation.min_available_clients=4")
    assert deployment.count_uploads() == [6, 6, 6, 6, 1]
    assert summary.site_epsilons["a"] < summary.site_epsilons["e"] <= 8


def test_site_without_count_is_not_in_cohort(deployment, monkeypatch):
    deployment.train_until_round(1)
    create_client = Site.create_client

    def create_client_without_count_support(site, message):
        if site.identity.name == "e" and isinstance(parse_request(message), UploadCountRequest):
            return Client(site.identity, site.roster, site.store, site.round_policy)
        return create_client(site, message)

    monkeypatch.setattr(Site, "create_client", create_client_without_count_support)
    with pytest.raises(RoundAborted, match="no upload count came from e"):
        deployment.train("aggregation.min_available_clients=5")
    deployment.train("aggregation.min_available_clients=4")
    assert deployment.count_uploads() == [6, 6, 6, 6, 1]


def test_ledger_shows_overruns(tmp_path, secagg, capsys):
    state_path = tmp_path / "state.db"
    store = SqliteStore(state_path)
    Ledger(store, unit="client", epsilon=3, delta=1e-5)
    assert "overruns" not in secagg("ledger", state_path)
    update_overruns(store, lambda overruns: replace(overruns, uncovered_count=2))
    assert secagg("ledger", state_path)["overruns"]["uncovered_count"] == 2
    assert main(["ledger", str(state_path)]) == 0
    assert capsys.readouterr().out.splitlines()[1].startswith("overruns 2 that may have depended on the data")
