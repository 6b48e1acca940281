"""The commands that need no deployment."""

import json
import subprocess
import sys
from importlib.metadata import PackageNotFoundError

import pytest

import secagg
from secagg.dp import ClientLevel, Ledger, SqliteStore
from secagg.fl.cli import main

CUSTOM_TASK_SOURCE = """
import torch
from secagg.fl import Task

def create_linear_task(slope):
    x = torch.linspace(-1, 1, 200)[:, None]
    data = torch.utils.data.TensorDataset(x, float(slope) * x)
    return Task(torch.nn.Linear(1, 1), data, data, torch.nn.functional.mse_loss)
"""


@pytest.fixture
def run_command(capsys):
    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()][-1]

    return run


def test_demo_reaches_95_percent_accuracy_despite_dropouts(run_command):
    result = run_command("simulate")
    assert result["accuracy"] >= 0.95 and result["dropouts"] > 0
    assert (result["rounds"], result["epsilon"], result["aborted"]) == (30, None, 0)


def test_private_demo_learns_within_target_epsilon(run_command):
    result = run_command("simulate", "--epsilon", 8, "--rounds", 40)
    assert result["accuracy"] > 0.8 and 7.9 < result["epsilon"] <= 8
    assert (result["unit"], result["delta"], result["server"]) == ("record", 1e-5, "malicious")


def test_task_is_imported_from_working_directory(run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "custom_task.py").write_text(CUSTOM_TASK_SOURCE)
    result = run_command(
        "simulate",
        "--task",
        "custom_task:create_linear_task",
        "--task-arg",
        "slope=2",
        "--rounds",
        10,
        "--output",
        "out",
    )
    assert result["accuracy"] is None and result["loss"] < 1e-3
    assert (tmp_path / "out/model.safetensors").is_file()


def test_simulate_rejects_output_directory_of_deployment(tmp_path, capsys):
    (tmp_path / "audit.jsonl").touch()
    assert main(["simulate", "--output", str(tmp_path)]) == 2 and "deployment" in capsys.readouterr().err


def test_summary_states_absence_of_dp(capsys):
    assert main(["simulate", "--rounds", "1"]) == 0
    assert "no differential privacy" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("simulate --task nowhere:task", "cannot be imported"),
        ("simulate --task json", "module:function"),
        ("simulate --task os:getcwd", "must return"),
        ("simulate --task-arg colour=red", "colour"),
        ("simulate --sites 2", "cohort of at least 3"),
        ("simulate --set output=~no-such-user/run", "home directory"),
        ("simulate --rounds 0", "num_rounds"),
        ("simulate --set aggregation.num_round=3", "num_rounds"),
        ("epsilon --noise-multiplier nan --steps 1", "noise"),
        ("calibrate --epsilon -1 --steps 1", "epsilon"),
    ],
)
def test_invalid_input_exits_with_status_2_and_cause(arguments, cause, capsys):
    assert main(arguments.split()) == 2
    assert cause in capsys.readouterr().err


def test_epsilon_and_calibrate_are_inverses(run_command):
    schedule = "--sampling-rate", 0.01, "--steps", 10_000, "--delta", "1e-5"
    noise = run_command("calibrate", "--epsilon", 5, *schedule)["noise_multiplier"]
    assert 4.97 < run_command("epsilon", "--noise-multiplier", noise, *schedule)["epsilon"] <= 5
    assert run_command("epsilon", "--noise-multiplier", noise, "--method", "RDP", *schedule)["epsilon"] > 5
    assert run_command("epsilon", "--noise-multiplier", 0, "--steps", 1)["epsilon"] == "inf"


def test_ledger_shows_spent_budget(run_command, tmp_path):
    ledger = Ledger(SqliteStore(tmp_path / "state"), unit="client", epsilon=9, delta=1e-5)
    ledger.charge(ClientLevel(secagg.Layout.of(0.0), 1, 1).cost, secagg.plan(5))
    result = run_command("ledger", tmp_path / "state")
    assert (round(result["epsilon"], 3), result["rounds"], result["budget"]["epsilon"]) == (4.377, 1, 9)
    assert main(["ledger", str(tmp_path / "absent")]) == 1 and not (tmp_path / "absent").exists()


def test_non_training_commands_work_without_torch():
    script = """
import sys
sys.modules["torch"] = None
import secagg, secagg.dp, secagg.transport
from secagg.fl.cli import main
assert secagg.simulate_round([[1.0], [2.0], [4.0]]).sum == 7
assert main("epsilon --noise-multiplier 1 --steps 1".split()) == main("calibrate --epsilon 1 --steps 1".split()) == 0
sys.exit(main(["simulate"]))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 1 and "pip install '.[fl]'" in process.stderr


def test_demo_without_scikit_learn_names_the_extra(monkeypatch, capsys):
    def raise_not_found(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr("secagg.fl.tasks.distribution", raise_not_found)
    assert main(["simulate"]) == 1
    assert "needs scikit-learn: in secagg's checkout, run `pip install '.[fl]'`" in capsys.readouterr().err
