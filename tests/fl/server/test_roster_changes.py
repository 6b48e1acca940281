"""A run continues under another roster, and what it reports stays true."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from secagg import Identity, Roster
from secagg.fl.audit.log import AuditFailure, AuditLog
from secagg.fl.audit.verification import VerifiedLog
from secagg.fl.cli import main
from secagg.fl.keyfiles import load_roster_history, save_roster
from tests.support.deployment import COORDINATOR, NAMES
from tests.support.in_process import InProcessDeployment


def create_roster(site_count):
    return Roster.of(Identity.generate(f"site-{index}") for index in range(site_count))


def test_run_keeps_model_and_each_sites_epsilon_through_roster_changes(tmp_path, secagg):
    deployment = InProcessDeployment(tmp_path)
    deployment.train_until_round(1)
    deployment.change_roster(new_keys="bf")
    deployment.train_until_round(2)
    deployment.change_roster(removed="ac")
    summary = deployment.train()
    assert ["".join(record.included) for record in summary.history] == ["abcde", "abcdef", "bdef"]
    for name in "abcdef":
        spent = secagg("ledger", tmp_path / name / "state.db")["epsilon"]
        assert spent < summary.site_epsilons[name] if name in "ac" else spent == summary.site_epsilons[name]
    assert summary.site_epsilons["f"] < summary.site_epsilons["b"] < summary.epsilon <= 8
    assert summary.unverified_sites == ["a", "c"]
    result = secagg(
        "audit", *map(deployment.get_log_path, (COORDINATOR, *"abcdef")), "--roster", deployment.roster_path
    )
    assert result["shared_rounds"] == 3
    assert [len(log["rosters"]) for log in result["logs"]] == [3, 2, 3, 2, 3, 3, 2]


def test_summary_states_weakest_threat_model_of_any_roster(tmp_path):
    deployment = InProcessDeployment(tmp_path)
    deployment.train_until_round(1)
    for _ in range(2):
        with ExitStack() as stack:
            run_plan = deployment.open_coordinator(stack, roster=create_roster(30)).run_plan
        assert (run_plan.plan.colluders, run_plan.compute_guarantee(1).colluders) == (3, 1)
        assert "1 colluding site learns one sum a round; a sum holds at least 2 honest" in run_plan.exposure


def test_released_checkpoint_resumes_under_another_roster(tmp_path):
    deployment = InProcessDeployment(tmp_path)
    shutil.copytree(Path(__file__).parents[1] / "storage/format_1/output", tmp_path / "output")
    with ExitStack() as stack:
        coordinator = deployment.open_coordinator(stack, roster=create_roster(30))
    assert coordinator.progress.completed_rounds == 1
    assert coordinator.run_plan.compute_guarantee(1).colluders == 1


def test_replaced_key_cannot_sign_for_later_roster_and_is_reported(tmp_path, capsys):
    deployment = InProcessDeployment(tmp_path)
    stolen_identity, previous_roster = deployment.identities["a"], deployment.roster
    deployment.change_roster(new_keys="a")
    for name, roster in (("previous", previous_roster), ("current", deployment.roster)):
        with AuditLog(tmp_path / name, roster, stolen_identity) as log:
            log.start()
    with pytest.raises(AuditFailure, match="'a' did not sign"):
        VerifiedLog(tmp_path / "current", load_roster_history(deployment.roster_path))
    assert main(["audit", str(tmp_path / "previous"), f"--roster={deployment.roster_path}"]) == 0
    assert "has since been replaced" in capsys.readouterr().out


def test_roster_is_kept_when_its_file_is_replaced_by_hand(tmp_path):
    deployment = InProcessDeployment(tmp_path)
    with deployment.open_resources("a"):
        save_roster(deployment.roster_path, create_roster(5))
    assert [roster.names for roster in load_roster_history(deployment.roster_path)[1:]] == [tuple(NAMES)]
