import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from torch import nn
from torch.utils.data import TensorDataset

from secagg.crypto import masks
from secagg.errors import InputError
from secagg.fl.cli import main
from secagg.fl.leakage import audit
from secagg.fl.leakage.server_view import capture_server_view
from secagg.fl.model_serialization import serialize_model
from secagg.fl.task import Task
from secagg.fl.tasks import digits

UPDATES = list(np.random.default_rng(0).normal(size=(5, 10_000)).astype(np.float32))


def test_plain_update_and_small_sum_leak_but_masked_upload_does_not(tmp_path, capsys):
    assert main(["leakage", "--steps=80", "--json", f"--output={tmp_path}"]) == 0
    result = json.loads(capsys.readouterr().out)
    views = result["views"]
    assert views["plain update"]["error"] < 0.05 and views["plain update"]["rank"] == 0
    assert views["secure sum"]["correlation"] > 0.9
    assert all(views[name]["error"] > 0.3 for name in ("masked upload", "DP sum", "chance"))
    assert result["epsilon"] == pytest.approx(3, rel=1e-3) and imread(tmp_path / "leakage.png").std() > 0.1


def test_audit_detects_missing_masks_and_noise(monkeypatch):
    monkeypatch.setattr(masks, "_mask_shard", lambda shard: shard.lanes)
    monkeypatch.setattr("secagg.dp.noisy.add_discrete_gaussian", lambda *arguments: None)
    torch.manual_seed(0)
    views = audit(digits(), steps=80).views
    assert views["masked upload"].error.max() < 0.05 and views["DP sum"].correlation.mean() > 0.9


def test_server_view_is_recorded_from_real_rounds():
    view = capture_server_view(UPDATES, epsilon=3)
    np.testing.assert_allclose(view.secure_mean, np.mean(UPDATES, axis=0), atol=1e-5)
    assert np.abs(np.corrcoef(view.masked_uploads, UPDATES)[:5, 5:]).max() < 0.07  # seven standard deviations
    assert np.std(view.private_mean - view.secure_mean) > 1.39 * 98 / 5  # noise multiplier × clip / sites


@pytest.mark.parametrize("shape", [(7,), (3, 4, 4)])
def test_audit_supports_other_models_and_preserves_them(shape):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(np.prod(shape), 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    initial_weights = serialize_model(model)
    data = TensorDataset(torch.rand(20, *shape), torch.rand(20, 1))
    result = audit(Task(model, [data, data], loss=nn.functional.mse_loss), examples=2, steps=2)
    assert all(view.candidates.shape == (10, *shape) for view in result.views.values())
    assert replace(result, originals=result.originals[:1]).picture().startswith(b"\x89PNG")
    assert model.training and serialize_model(model) == initial_weights


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (None, "needs a task with `train`"),
        (torch.rand(8, 4), "needs 15 examples"),
        (torch.ones(20, 4, dtype=torch.int64), "floating-point"),
        (torch.ones(20, 4), "nothing to invert"),
    ],
)
def test_audit_rejects_unusable_data(inputs, cause):
    data = None if inputs is None else TensorDataset(inputs, torch.zeros(len(inputs), dtype=torch.int64))
    with pytest.raises(InputError, match=cause):
        audit(Task(nn.Linear(4, 2), data))


@pytest.mark.parametrize("flag", ["--sites=1", "--steps=0", "--epsilon=-1", "--task-arg=site", "--weights=absent"])
def test_leakage_command_rejects_invalid_flag(flag, tmp_path):
    assert main(["leakage", flag, f"--output={tmp_path}"]) == 2
    assert not list(tmp_path.iterdir())


def test_dense_first_layer_reveals_example_without_optimization():
    torch.manual_seed(0)
    assert audit(digits(), steps=1).views["plain update"].error.max() < 1e-4
