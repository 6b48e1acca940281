"""The arguments and the output directory of the Python `simulate`."""

import subprocess
import sys

import pytest
import safetensors.torch
import torch
from sklearn.datasets import load_digits
from torch import nn

from secagg import InputError
from secagg.fl import Task, load_config, simulate, tasks
from secagg.fl.heterogeneity import heterogeneity_gap
from tests.support.plain_fedavg import make_config, make_datasets


def test_output_receives_model_and_report(tmp_path):
    model = nn.Linear(3, 3)
    simulate(make_config(f"output={tmp_path}/run"), Task(model, make_datasets(3)))
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "run/model.safetensors"), model.state_dict())
    assert "site-3" in (tmp_path / "run/report.html").read_text(encoding="utf-8")


def test_output_of_deployment_is_rejected(tmp_path):
    (tmp_path / "audit.jsonl").touch()
    with pytest.raises(InputError, match="belongs to a deployment"):
        simulate(make_config(f"output={tmp_path}"), Task(nn.Linear(3, 3), make_datasets(3)))
    assert [path.name for path in tmp_path.iterdir()] == ["audit.jsonl"]


def test_arguments_of_wrong_type_are_rejected():
    with pytest.raises(InputError, match="config must be a result of load_config, not a Task"):
        simulate(Task(nn.Linear(3, 3)))
    with pytest.raises(InputError, match=r"task must be a secagg\.fl\.Task, not a function"):
        simulate(None, tasks.digits)
    for overrides in ("aggregation.num_rounds=2", {"aggregation.num_rounds": 2}):
        with pytest.raises(InputError, match="overrides must be a list"):
            load_config(overrides=overrides)


def test_digits_are_those_of_scikit_learn():
    images, classes = load_digits(return_X_y=True)
    table = tasks._read_digits()
    assert (table[:, :-1] == images).all() and (table[:, -1] == classes).all()


def test_default_simulation_avoids_slow_imports():
    program = (
        "import sys; from secagg.fl import load_config, simulate;"
        "simulate(load_config(overrides=['aggregation.num_rounds=1']));"
        "print(sys.modules.keys() & {'scipy.special', 'sklearn', 'torch._dynamo'})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_gap_accepts_model_with_computed_weight():
    model = nn.Linear(3, 3)
    model.scaled_weight = 2 * model.weight  # as pruning leaves one; `copy.deepcopy` rejects it
    assert heterogeneity_gap(Task(model), make_datasets(3), passes=2).shared > 0
