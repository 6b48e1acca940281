"""A run reports its true ε, and overwrites no earlier result."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from secagg.dp import ClientLevel, Ledger, SqliteStore
from secagg.encoding.tensors import Layout
from secagg.fl.audit.verification import VerifiedLog
from secagg.fl.cli import main
from tests.support.deployment import COORDINATOR, NAMES, Deployment
from tests.support.in_process import InProcessDeployment

CLIENT_DP = "security.differential_privacy={enabled: true, target_epsilon: 3}"
RECORD_DP = "security.differential_privacy={enabled: true, target_epsilon: 3, unit: record, sampling_rate: 0.5}"
NO_EPOCHS = "local_training.epochs="
PLAINTEXT = "security.secure_aggregation.enabled=false"
TRUST_STATEMENT = "the coordinator is trusted not to attack"


def read_json_result(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def read_files(directory):
    return {path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("settings", "policy", "last_round"),
    [
        ([CLIENT_DP], ["policy.privacy={unit: client, epsilon: 10, step_seconds: 60}"], 35),
        ([CLIENT_DP], [], 4),
        ([RECORD_DP, NO_EPOCHS], ["policy.privacy={unit: record, epsilon: 10, max_records: 20}"], 4),
        ([RECORD_DP, NO_EPOCHS], [], 4),
        ([CLIENT_DP, PLAINTEXT], ["policy.allow_plaintext=true"], 4),
    ],
    ids=["client budget", "client none", "record budget", "record none", "central"],
)
def test_restored_coordinator_stops_at_target_epsilon(tmp_path, settings, policy, last_round):
    deployment = InProcessDeployment(tmp_path)
    round_count = last_round + 5
    deployment.coordinator_overrides = [*settings, f"aggregation.num_rounds={round_count}"]
    deployment.site_overrides = policy
    deployment.train_and_restore_backup(2, last_round)
    summary = deployment.train()
    assert deployment.count_uploads() == [round_count] * 5
    assert (summary.rounds, summary.stopped) == (7, "budget")
    assert [record.aborted for record in summary.history] == [None] * 7
    assert 2.99 < summary.epsilon <= 3
    with deployment.open_resources("a") as resources:
        assert resources.spent is None or resources.spent.epsilon == summary.epsilon


def test_restored_coordinator_reports_epsilon_without_further_round(tmp_path):
    deployment = InProcessDeployment(tmp_path)
    deployment.coordinator_overrides = [CLIENT_DP, "aggregation.num_rounds=4"]
    deployment.site_overrides = []
    deployment.train_and_restore_backup(1, 4)
    with ExitStack() as stack:
        assert deployment.open_coordinator(stack).epsilon > 2.99
    summary = deployment.train()
    assert summary.rounds == 1
    assert VerifiedLog(deployment.get_log_path(COORDINATOR), [deployment.roster]).epsilon == summary.epsilon > 2.99


def test_run_without_completed_round_fails_and_keeps_models(tmp_path):
    budget = "policy.privacy={unit: client, epsilon: 3, step_seconds: 0.3}"
    settings = [CLIENT_DP, "aggregation.num_rounds=1"]
    with Deployment(tmp_path) as deployment:
        parties = [deployment.serve(*settings), *(deployment.join(name, budget) for name in NAMES)]
        assert deployment.wait_for_exit(*parties) == [0] * 6
        paths = [deployment.get_log_path(name).with_name("model.safetensors") for name in NAMES]
        models = [path.read_bytes() for path in paths]

        hub = deployment.serve(*settings, f"output={tmp_path / 'second'}")
        sites = [deployment.join(name, budget) for name in NAMES]
        assert deployment.wait_for_exit(hub, *sites) == [1] * 6
    assert [path.read_bytes() for path in paths] == models
    assert not (tmp_path / "second/model.safetensors").exists()
    assert all("budget" in party.text_lines[-1] for party in (hub, *sites))
    logs = [tmp_path / "second/audit.jsonl", *map(deployment.get_log_path, NAMES)]
    assert {VerifiedLog(log, [deployment.roster]).outcome for log in logs} == {"failed"}


def test_site_that_refused_every_round_fails_and_keeps_model(tmp_path):
    with Deployment(tmp_path) as deployment:
        model_path = deployment.get_log_path("e").with_name("model.safetensors")
        model_path.parent.mkdir()
        model_path.write_bytes(b"earlier")
        hub = deployment.serve("aggregation.num_rounds=1")
        sites = [deployment.join(name) for name in NAMES[:4]]
        refusing_site = deployment.join("e", "policy.max_values=1")
        assert deployment.wait_for_exit(hub, *sites, refusing_site) == [0] * 5 + [1]
    assert model_path.read_bytes() == b"earlier"
    assert "sent no update" in refusing_site.text_lines[-1]
    assert all(TRUST_STATEMENT in party.events[-1]["privacy"] for party in (hub, *sites))


@pytest.mark.parametrize(
    "command", ["simulate --rounds=1 --epochs=1", "leakage --steps=1"], ids=["simulate", "leakage"]
)
def test_second_command_keeps_earlier_results(tmp_path, command):
    assert main([*command.split(), f"--output={tmp_path}", "--seed=0"]) == 0
    earlier_files = read_files(tmp_path)
    assert main([*command.split(), f"--output={tmp_path}", "--seed=1"]) == 0
    assert earlier_files < read_files(tmp_path)


def test_roster_remove_keeps_earlier_roster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in ("keygen a", "keygen b", "roster add a.pub b.pub"):
        assert main(command.split()) == 0
    earlier_files = read_files(tmp_path)
    assert main(["roster", "remove", "a"]) == 0
    assert earlier_files < read_files(tmp_path)


@pytest.mark.parametrize("command", ["simulate --rounds=1 --epochs=1 --output=.", "plan coordinator.yaml"])
def test_summary_without_dp_states_trust(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "coordinator.yaml").write_text("coordinator:\n  network: {port: 0}\n")
    assert main(command.split()) == 0
    text = capsys.readouterr().out
    assert TRUST_STATEMENT in text and "can isolate one site's update" in text
    assert main([*command.split(), "--json"]) == 0
    assert TRUST_STATEMENT in read_json_result(capsys)["privacy"]
    assert command.startswith("plan") or TRUST_STATEMENT in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("round_count", [1, 2, 3, 40])
def test_plan_rounds_bounds_up_and_states_clipping(tmp_path, capsys, round_count):
    arguments = ["plan", str(Deployment(tmp_path).config), "--values=10", f"--set={CLIENT_DP}"]
    arguments.append(f"--set=aggregation.num_rounds={round_count}")
    assert main([*arguments, "--json"]) == 0
    fields = read_json_result(capsys)
    assert main(arguments) == 0
    text = capsys.readouterr().out
    assert float(text.split("at most ")[1].split()[0]) >= fields["error_bound"]
    assert float(text.split("multiplier ")[1].split(";")[0]) >= fields["noise_multiplier"]
    assert "clipped to norm 1" in text


def test_calibrated_noise_fits_ledger(capsys):
    assert main(["calibrate", "--epsilon=3", "--steps=40", "--json"]) == 0
    encoding = ClientLevel(Layout.of(0.0), 1, read_json_result(capsys)["noise_multiplier"])
    assert 2.999 < encoding.guarantee(None, rounds=40, delta=1e-5).epsilon <= 3


def test_ledger_states_training_without_budget(tmp_path, capsys):
    deployment = InProcessDeployment(tmp_path, private=False)
    state_path = tmp_path / "a/state.db"
    deployment.train("aggregation.num_rounds=1")
    Ledger(SqliteStore(state_path), unit="client", epsilon=3, delta=1e-5)
    assert main(["ledger", str(state_path)]) == 0
    assert "which ε does not cover" in capsys.readouterr().out


def test_join_requires_privacy_before_importing_torch(tmp_path):
    deployment = Deployment(tmp_path)
    script = "import sys; sys.modules['torch'] = None; from secagg.fl.cli import main; sys.exit(main())"
    arguments = ["join", deployment.url, f"--settings={deployment.get_settings_path('a')}", "--set=policy.privacy="]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert result.returncode == 2 and "privacy: none" in result.stderr
