"""`secagg ledger`: the list of studies, and the privacy statement."""

from dataclasses import replace

import pytest

from secagg import Identity, Roster, plan
from secagg.dp import Ledger, SqliteStore
from secagg.dp.budget.costs import RunCost
from secagg.dp.budget.overruns import update_overruns
from secagg.dp.budget.studies import StudyLabel
from secagg.fl.audit.log import AuditLog
from secagg.fl.cli import main
from tests.fl.test_report import ReportPage

MARKUP = "<script>alert('{{ 7*7 }}')</script><b>病院"
DAY_SECONDS = 86_400


@pytest.fixture
def state_path(tmp_path):
    """A ledger in which a second study uses the steps that a pilot left, and a third pays for its own."""
    run = RunCost("first", 4.0, 0.1, 5, 1e-5)
    charges = [("pilot", run)] * 2 + [(MARKUP, replace(run, run_id="second"))] * 3
    charges.append(("third", replace(run, run_id="third")))
    store = SqliteStore(tmp_path / "state.db")
    for day, (name, cost) in enumerate(charges, 1):
        ledger = Ledger(store, unit="record", epsilon=3, delta=1e-5, clock=lambda day=day: day * DAY_SECONDS)
        ledger.charge(cost, plan(5), StudyLabel(name, "record-level-dp"))
    return store.path


def write_log(directory, charged_rounds):
    identity = Identity.generate("clinic")
    with AuditLog(directory / "output/audit.jsonl", Roster.of([identity]), identity) as log:
        log.start()
        log.append("charge", rounds=charged_rounds)
        return log.head


def read_statement(secagg, state_path):
    path = state_path.with_name("statement.html")
    assert secagg("ledger", state_path, "--statement", path)["statement"] == str(path)
    return ReportPage(path)


def test_ledger_lists_each_study(state_path, secagg, capsys):
    result = secagg("ledger", state_path)
    pilot, second, third = result["studies"]
    assert [pilot[key] for key in ("name", "first_date", "last_date", "unit", "steps_used")] == [
        "pilot", "1970-01-02", "1970-01-03", "record", 2
    ]  # fmt: skip
    assert (second["name"], second["epsilon"], second["runs"][0]["noise_multiplier"]) == (MARKUP, 0, 4)
    assert pilot["epsilon"] == third["epsilon"] < result["epsilon"] < 2 * pilot["epsilon"]
    assert main(["ledger", str(state_path)]) == 0
    text = capsys.readouterr().out
    assert "'pilot': 1970-01-02 to 1970-01-03, per record, cost ε = " in text and "2 of 5 steps" in text
    assert "unused  4 paid steps" in text


def test_statement_cites_records_and_escapes_names(state_path, secagg):
    head = write_log(state_path.parent, 6)
    update_overruns(SqliteStore(state_path), lambda overruns: replace(overruns, uncovered_count=2))
    page = read_statement(secagg, state_path)
    assert "script" not in page.tags
    for text in (
        MARKUP,
        head,
        "clinic",
        "ε = 3, δ = 1e-05",
        "20.09",
        "1 in 100,000",
        "not trusted",
        "2 that may have depended",
    ):
        assert text in page.text
    assert "The log ends" not in page.text


def test_statement_reports_missing_log_and_lowered_budget(state_path, secagg):
    Ledger(SqliteStore(state_path), unit="record", epsilon=0.01, delta=1e-5)
    text = read_statement(secagg, state_path).text
    assert "No audit log was found" in text and "lowered to ε = 0.01" in text and "|ε = 0.01, δ" not in text
    assert "So far the site has spent" in text and "however the coordinator chose" not in text


def test_statement_rejects_ledger_older_than_log(state_path, secagg):
    write_log(state_path.parent, 7)
    path = state_path.with_name("statement.html")
    assert "would understate ε" in secagg("ledger", state_path, "--statement", path, status=1)
    assert not path.exists()


def test_statement_rejects_modified_log(state_path, secagg):
    write_log(state_path.parent, 6)
    log_path = state_path.with_name("modified.jsonl")
    log_path.write_text((state_path.parent / "output/audit.jsonl").read_text().replace("clinic", "other"))
    arguments = "ledger", state_path, "--log", log_path, "--statement", state_path.with_name("statement.html")
    assert "hash chain is broken" in secagg(*arguments, status=1)


def test_statement_does_not_replace_state_file(state_path, secagg):
    assert "own records" in secagg("ledger", state_path, "--statement", state_path, status=2)
