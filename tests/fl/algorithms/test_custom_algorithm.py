"""The how-to guide's FedYogi runs from a user's own module."""

import asyncio
import sys

import numpy as np
import pytest

from secagg import InputError
from secagg.fl import Config, Federation, load_config, simulate
from secagg.fl.model_serialization import serialize_model
from secagg.fl.storage.checkpoint import Checkpoint
from secagg.fl.tasks import digits
from tests.support.docs import read_python_blocks

SOURCE = read_python_blocks("docs/custom-algorithm.md")[0].strip()
SETTING = "aggregation.algorithm=fedyogi:FedYogi"


@pytest.fixture(autouse=True)
def user_directory(tmp_path, monkeypatch):
    (tmp_path / "fedyogi.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("fedyogi", None)


def test_guide_is_under_forty_lines():
    assert len(SOURCE.splitlines()) < 40


def test_custom_algorithm_trains_from_command_line(secagg):
    fedyogi = secagg("simulate", "--rounds", 10, "--set", SETTING)
    assert fedyogi["accuracy"] > 0.8
    stalled = secagg("simulate", "--rounds", 2, "--set", SETTING, "--set", "aggregation.server_learning_rate=1e-9")
    assert stalled["accuracy"] < 0.3


def test_custom_algorithm_keeps_state_between_rounds():
    module = {}
    exec(SOURCE, module)
    algorithm = module["FedYogi"](Config())
    state = {}
    steps = [algorithm.compute_step(np.array([1.0]), state)[0] for _ in range(2)]
    assert steps == pytest.approx([0.01 * 0.1 / 0.101, 0.01 * 0.19 / (0.02**0.5 + 1e-3)], rel=1e-3)


def test_custom_algorithm_leaves_record_level_epsilon_unchanged():
    privacy = "security.differential_privacy={enabled: true, unit: record, sampling_rate: 0.2, noise_multiplier: 2}"
    builtin = simulate(load_config(overrides=[privacy, "aggregation.num_rounds=2"]))
    custom = simulate(load_config(overrides=[privacy, "aggregation.num_rounds=2", SETTING]))
    assert custom.epsilon == builtin.epsilon


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("FedYogi", "expected one of FedAvg.*or module:Class"),
        ("absent:FedYogi", "cannot be imported"),
        ("fedyogi:Absent", "has no class Absent"),
        ("collections:OrderedDict", "must be a subclass"),
        ("fedyogi:Algorithm", "compute_step"),
    ],
)
def test_invalid_algorithm_reference_names_cause(name, message):
    with pytest.raises(InputError, match=message):
        simulate(load_config(overrides=[f"aggregation.algorithm={name}"]))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("return None", "returned NoneType; expected a real NumPy array"),
        ("return change[:-1]", r"returned float\d+ of shape \(9609,\); expected .*\(9610,\)"),
        ("return change * np.nan", "returned NaN or infinity"),
        ("return np.full(change.shape, 1e300)", "exceeds the range of float32"),
        ("state['name'] = 'text'; return change", r"stored str in state\['name'\]"),
    ],
)
def test_invalid_step_is_rejected_before_model_changes(tmp_path, statement, message):
    (tmp_path / "fedyogi.py").write_text(f"{SOURCE.partition('settings =')[0]}{statement}\n")
    task = digits()
    initial_weights = serialize_model(task.model)
    with pytest.raises(InputError, match=message):
        simulate(load_config(overrides=[SETTING]), task)
    assert serialize_model(task.model) == initial_weights


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("FedNova", ["security.differential_privacy={enabled: true, noise_multiplier: 2}"], "extends FedNova"),
        ("Median", [], "extends a robust rule"),
    ],
)
def test_class_reference_rejects_settings_that_its_base_class_cannot_run(name, overrides, message):
    with pytest.raises(InputError, match=message):
        simulate(load_config(overrides=[f"aggregation.algorithm=secagg.fl.algorithms:{name}", *overrides]))


def test_numbers_in_state_can_be_checkpointed(tmp_path):
    statement = "state['count'] = state.get('count', 0) + 1; return change"
    (tmp_path / "fedyogi.py").write_text(f"{SOURCE.partition('settings =')[0]}{statement}\n")
    federation = Federation(load_config(overrides=[SETTING, "aggregation.num_rounds=2"]), digits())
    asyncio.run(federation.run())
    Checkpoint({}, federation.coordinator.progress.arrays, {}).write(tmp_path / "checkpoint")
    assert Checkpoint.read(tmp_path / "checkpoint").arrays == {"count": 2}


def test_plan_rejects_missing_algorithm(tmp_path, secagg):
    (tmp_path / "coordinator.yaml").write_text("coordinator: {aggregation: {algorithm: 'absent:FedYogi'}}")
    assert "cannot be imported" in secagg("plan", "coordinator.yaml", status=2)


@pytest.mark.parametrize("name", ["trimmed_mean", "TRIMMEDMEAN"])
def test_builtin_algorithm_name_ignores_case_and_underscores(name):
    overrides = [f"aggregation.algorithm={name}", "security.secure_aggregation.colluders=1"]
    assert load_config(overrides=overrides).aggregation.algorithm == "TrimmedMean"
