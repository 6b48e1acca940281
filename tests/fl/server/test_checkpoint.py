"""Checkpoints and audit logs of a model with frozen weights, running statistics and evaluation at the sites."""

import json
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

from secagg import StorageError
from secagg.crypto.primitives import sha256
from secagg.fl import RoundRecord, Task
from secagg.fl.audit.comparison import compare_logs
from secagg.fl.audit.verification import VerifiedLog
from secagg.fl.model_serialization import copy_state_dict
from secagg.fl.rounds.progress import Progress
from secagg.fl.server.checkpoint import restore_model
from secagg.fl.storage.checkpoint import Checkpoint
from tests.support.deployment import COORDINATOR, NAMES
from tests.support.in_process import InProcessDeployment

FROZEN_BYTES = 4 * 64 * 512


class PartlyFrozenModel(nn.Module):
    """Each instance has other frozen weights. The sites find that training changes `call_count`."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 2)
        self.body = nn.Linear(512, 64).requires_grad_(False)
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, inputs):
        self.call_count += self.training
        return self.head(self.body(inputs))


def create_task(seed=None):
    if seed is None:
        return Task(PartlyFrozenModel())
    inputs = torch.randn(8, 512, generator=torch.Generator().manual_seed(seed))
    data = TensorDataset(inputs, (inputs[:, 0] > 0).long())
    return Task(PartlyFrozenModel(), data, data)


@pytest.fixture
def deployment(tmp_path):
    deployment = InProcessDeployment(tmp_path, private=False)
    deployment.create_task = create_task
    deployment.coordinator_overrides.append("local_training.learning_rate=0.01")
    return deployment


def test_frozen_weights_are_written_once_and_restored_with_best_model(deployment, tmp_path):
    coordinators = []
    file_ids = []

    def observe_run(coordinator):
        def record_file_id(event):
            if hasattr(event, "model_digest"):
                file_ids.extend((path.name, path.stat().st_mtime_ns) for path in tmp_path.glob("output/constants-*"))

        coordinators.append(coordinator)
        coordinator.listeners.append(record_file_id)

    first_summary = deployment.train("aggregation.num_rounds=2", prepare=observe_run)
    assert len(file_ids) == 2 and len(set(file_ids)) == 1
    assert (tmp_path / "output/checkpoint.safetensors").stat().st_size < FROZEN_BYTES / 10
    with ExitStack() as stack:
        resumed = deployment.open_coordinator(stack)
    torch.testing.assert_close(resumed.task.model.state_dict(), coordinators[0].task.model.state_dict(), rtol=0, atol=0)
    assert resumed.model.statistic_names == ("call_count",)
    for field in ("best_round", "best_value", "best_model"):
        assert getattr(resumed.progress, field) == getattr(coordinators[0].progress, field) not in (0, None, b"")
    assert resumed.history == first_summary.history

    summary = deployment.train()
    logs = [VerifiedLog(deployment.get_log_path(name), [deployment.roster]) for name in (COORDINATOR, *NAMES)]
    assert compare_logs(logs) == 6  # three rounds, and their evaluations
    assert logs[0].counts["model_changes"] == 1
    for log in logs:
        assert log.model == summary.model_digest == sha256(log.path.with_name("model.safetensors").read_bytes()).hex()
    best_weights = safetensors.torch.load_file(tmp_path / "output/best.safetensors")
    torch.testing.assert_close(best_weights, summary.best_weights)


def test_run_stops_and_can_resume_after_output_directory_is_deleted(deployment, tmp_path):
    def delete_output_directory(event):
        if isinstance(event, RoundRecord):
            shutil.rmtree(tmp_path / "output")
            coordinators[0].save_progress()

    def observe_run(coordinator):
        coordinators.append(coordinator)
        coordinator.listeners.append(delete_output_directory)

    coordinators = []
    with pytest.raises(StorageError, match="moved, replaced or deleted"):
        deployment.train(prepare=observe_run)
    with ExitStack() as stack:
        assert deployment.open_coordinator(stack).progress.completed_rounds == 1


def test_resume_rejects_damaged_or_missing_constants(deployment, tmp_path):
    deployment.train_until_round(1)
    [path] = tmp_path.glob("output/constants-*")
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(StorageError, match="checksum is wrong"), ExitStack() as stack:
        deployment.open_coordinator(stack)
    path.unlink()
    with pytest.raises(StorageError, match=f"needs {path.name}"), ExitStack() as stack:
        deployment.open_coordinator(stack)


def test_initial_weights_apply_until_first_completed_round(deployment, tmp_path):
    expected = PartlyFrozenModel().state_dict()
    safetensors.torch.save_file(expected, tmp_path / "initial.safetensors")
    for settings in ([], ["initial_weights=initial.safetensors"]):
        with ExitStack() as stack:
            coordinator = deployment.open_coordinator(stack, *settings)
    torch.testing.assert_close(coordinator.task.model.state_dict(), expected)
    assert len(list(tmp_path.glob("output/constants-*"))) == 1
    entries = map(json.loads, deployment.get_log_path(COORDINATOR).read_text().splitlines())
    assert [entry["kind"] for entry in entries] == ["start", "start"]


def test_flat_arrays_of_version_1_are_reordered_by_name(tmp_path):
    model = nn.Sequential(nn.Linear(2, 1), nn.Linear(1, 1).requires_grad_(False), nn.Linear(1, 1))
    progress = Progress(arrays={"velocity": np.arange(5.0), "clip": np.array([7.0])})
    restore_model(Checkpoint(copy_state_dict(model), {}, {}, version=1), tmp_path, model, progress)
    assert {name: array.tolist() for name, array in progress.arrays.items()} == {
        "velocity": [2, 0, 1, 4, 3],
        "clip": [7],
    }
