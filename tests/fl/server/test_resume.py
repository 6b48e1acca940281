"""A durable coordinator resumes after a crash, and rejects files or settings that would understate ε."""

import errno
import os
import resource
import time
from contextlib import ExitStack

import numpy as np
import pytest
import safetensors.numpy
import torch

from secagg import Identity, InputError, Phase, Roster, StorageError
from secagg.fl.audit.comparison import compare_logs
from secagg.fl.audit.verification import VerifiedLog
from secagg.fl.storage.checkpoint import Checkpoint
from secagg.fl.storage.output import CHECKPOINT_FILE_NAME, save_model
from secagg.transport import PhaseEnded, TransportError
from tests.support.deployment import COORDINATOR, NAMES, create_regression_task
from tests.support.in_process import InProcessDeployment


def train_until_phase_ends(deployment, phase):
    deployment.train_until_event(lambda event: isinstance(event, PhaseEnded) and event.phase is phase)


def get_checkpoint_path(deployment):
    return deployment.get_log_path(COORDINATOR).with_name(CHECKPOINT_FILE_NAME)


def verify_log(deployment, name=COORDINATOR):
    return VerifiedLog(deployment.get_log_path(name), [deployment.roster])


def compare_all_logs(deployment):
    return compare_logs([verify_log(deployment, name) for name in (COORDINATOR, *NAMES)])


@pytest.fixture
def deployment(tmp_path):
    """A private run that crashed after its first round."""
    deployment = InProcessDeployment(tmp_path)
    deployment.train_until_round(1)
    return deployment


def test_crash_within_round_counts_towards_epsilon(deployment):
    train_until_phase_ends(deployment, Phase.UPLOAD)
    summary = deployment.train()
    assert [record.round for record in summary.history] == [1, 2, 3]
    assert Checkpoint.read(get_checkpoint_path(deployment)).metadata["progress"]["asked"] == dict.fromkeys(NAMES, 4)
    with deployment.open_resources("a") as resources:
        assert resources.spent.epsilon == summary.epsilon
    assert compare_all_logs(deployment) == 4


def test_resume_keeps_saved_calibration(deployment, monkeypatch):
    noise_multiplier, rounds_per_site = Checkpoint.read(get_checkpoint_path(deployment)).metadata["noise"]
    monkeypatch.setattr("secagg.fl.config.run_plan.noise_for", lambda **_: noise_multiplier / 2)
    coordinators = []
    summary = deployment.train(prepare=coordinators.append)
    assert summary.rounds == 3
    assert coordinators[0].run_plan.noise_multiplier == noise_multiplier
    assert Checkpoint.read(get_checkpoint_path(deployment)).metadata["noise"] == [noise_multiplier, rounds_per_site]


def test_round_numbers_stay_unique_after_crash_and_clock_rollback(tmp_path, monkeypatch):
    deployment = InProcessDeployment(tmp_path, private=False)
    deployment.train("aggregation.num_rounds=1")
    monkeypatch.setattr(time, "time_ns", lambda: 0)
    train_until_phase_ends(deployment, Phase.SHARE)
    assert [record.aborted for record in deployment.train().history] == [None] * 3
    assert len(set(verify_log(deployment).round_numbers.values())) == 4


def test_checkpoint_keeps_cohort_of_interrupted_one_message_round(tmp_path):
    deployment = InProcessDeployment(tmp_path, private=False)
    deployment.coordinator_overrides.append("security.secure_aggregation.dropouts=0")
    train_until_phase_ends(deployment, Phase.UPLOAD)
    with ExitStack() as stack:
        assert deployment.open_coordinator(stack).progress.retained_sample.cohort == list(NAMES)


def test_crash_after_unmasking_repeats_round_with_same_sites(tmp_path):
    deployment = InProcessDeployment(tmp_path, private=False)
    train_until_phase_ends(deployment, Phase.UNMASK)
    pending_path = get_checkpoint_path(deployment).with_name("pending-sum.json")
    pending_data = pending_path.read_bytes()
    with pytest.raises(TransportError, match="repeated with the same sites"):
        deployment.train("network.wait_seconds=0.3", names=NAMES[1:])
    assert deployment.train("aggregation.num_rounds=1").history[0].included == list(NAMES)
    assert not pending_path.exists()

    pending_path.write_bytes(pending_data)  # as after a crash between the checkpoint and the deletion
    with ExitStack() as stack:
        assert deployment.open_coordinator(stack).progress.retained_sample is None
    pending_path.write_bytes(pending_data[:-9])
    with pytest.raises(StorageError, match=r"pending-sum\.json cannot be read"), ExitStack() as stack:
        deployment.open_coordinator(stack)


def test_crash_before_unmasking_retains_no_cohort(tmp_path):
    deployment = InProcessDeployment(tmp_path, private=False)
    train_until_phase_ends(deployment, Phase.CONFIRM)
    with ExitStack() as stack:
        assert deployment.open_coordinator(stack).progress.retained_sample is None


def test_one_message_round_writes_one_checkpoint(tmp_path, monkeypatch):
    saved_rounds = []
    monkeypatch.setattr(Checkpoint, "write", lambda self, _: saved_rounds.append(self.metadata["progress"]["rounds"]))
    InProcessDeployment(tmp_path, private=False).train("security.secure_aggregation.dropouts=0")
    assert saved_rounds == [0, 1, 2, 3]


def test_site_without_ledger_rejects_missing_state(tmp_path):
    deployment = InProcessDeployment(tmp_path, private=False)
    deployment.train("aggregation.num_rounds=1")
    (deployment.directory / "a" / "state.db").unlink()
    with pytest.raises(StorageError, match="has forgotten rounds"), deployment.open_resources("a"):
        pass


def test_resume_rejects_changed_setup(deployment):
    checkpoint_path = get_checkpoint_path(deployment)
    expected = checkpoint_path.read_bytes()
    changes = [
        (["security.differential_privacy.target_epsilon=2"], {}, "target_epsilon = 8.0, and now it is 2.0"),
        (["security.differential_privacy.enabled=false"], {}, "differential_privacy.enabled"),
        (["security.secure_aggregation.enabled=false"], {}, "secure_aggregation.enabled"),
        (["aggregation.num_rounds=30"], {}, "num_rounds"),
        (["study=second"], {}, "study = '', and now it is 'second'.*another output"),
        ([], {"task": create_regression_task(inputs=9)}, "the model's layout"),
    ]
    for settings, options, cause in changes:
        with pytest.raises(InputError, match=cause), ExitStack() as stack:
            deployment.open_coordinator(stack, *settings, **options)
    assert checkpoint_path.read_bytes() == expected
    assert deployment.train("local_training.learning_rate=0.1", "network.phase_seconds=99").rounds == 3


def test_setup_may_change_before_first_charge(tmp_path):
    deployment = InProcessDeployment(tmp_path)
    other_roster = Roster.of(map(Identity.generate, NAMES))
    with ExitStack() as stack:
        deployment.open_coordinator(
            stack, "security.differential_privacy.target_epsilon=1", task=create_regression_task(9), roster=other_roster
        )
    assert deployment.train().epsilon > 5
    assert verify_log(deployment).rounds == 3


def test_resume_logs_round_that_is_only_in_checkpoint(deployment):
    log_path = deployment.get_log_path(COORDINATOR)
    *lines, last_line = log_path.read_bytes().splitlines(keepends=True)
    log_path.write_bytes(b"".join(lines) + last_line[:50])
    temp_file = log_path.with_name(".0123456789abcdef.tmp")
    temp_file.touch()
    summary = deployment.train()
    assert [record.round for record in summary.history] == [1, 2, 3]
    assert summary.history[0].model_digest.encode() in last_line
    assert verify_log(deployment).rounds == 3
    assert not temp_file.exists()


def test_resume_rejects_outdated_damaged_or_missing_files(deployment):
    checkpoint_path = get_checkpoint_path(deployment)
    log_path = deployment.get_log_path(COORDINATOR)
    state_path = deployment.directory / "a" / "state.db"
    outdated = {path: path.read_bytes() for path in (checkpoint_path, log_path, state_path)}
    deployment.train()
    checkpoint = checkpoint_path.read_bytes()
    for path, data, cause in [
        (checkpoint_path, outdated[checkpoint_path], "older than its log"),
        (checkpoint_path, checkpoint[:-1] + bytes([checkpoint[-1] ^ 1]), "checksum"),
        (checkpoint_path, checkpoint.replace(b'\\"rounds\\": 3', b'\\"rounds\\": 4'), "checksum"),
        (checkpoint_path, checkpoint[:-9], "cannot be read"),
        (checkpoint_path, checkpoint.replace(b'"version":"2"', b'"version":"3"'), "has format 3"),
        (checkpoint_path, safetensors.numpy.save({}), "not a secagg checkpoint"),
        (checkpoint_path, None, "is missing"),
        (log_path, outdated[log_path], "truncated after round 1"),
        (state_path, outdated[state_path], "holds 1 charges"),
        (state_path, None, "holds 0 charges"),
    ]:
        original = path.read_bytes()
        if data:
            path.write_bytes(data)
        else:
            path.unlink()
        with pytest.raises(StorageError, match=cause):
            deployment.train()
        path.write_bytes(original)
    with pytest.raises(InputError, match=r"privacy is `none`"), deployment.open_resources("a", "policy.privacy=none"):
        pass
    log_path.unlink()
    assert deployment.train().rounds == 3
    assert verify_log(deployment).first_round == 4


def test_full_disk_leaves_files_unchanged(deployment, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def read_output_files():
        return {path: path.read_bytes() for path in get_checkpoint_path(deployment).parent.iterdir()}

    with ExitStack() as stack, monkeypatch.context() as patch:
        coordinator = deployment.open_coordinator(stack)
        [durability] = coordinator.callbacks
        expected = read_output_files()
        patch.setattr(os, "fsync", raise_disk_full)
        for write in (coordinator.save_progress, durability._log.start):
            with pytest.raises(StorageError, match=r"cannot write .*No space left"):
                write()
    assert read_output_files() == expected
    assert deployment.train().rounds == 3


def test_run_ended_by_site_budgets_does_not_resume(tmp_path):
    deployment = InProcessDeployment(tmp_path)
    deployment.site_overrides = ["policy.privacy={unit: client, epsilon: 4, step_seconds: 60}"]
    summary = deployment.train()
    assert (summary.stopped, summary.rounds) == ("budget", 1)
    deployment.site_overrides = ["policy.privacy={unit: client, epsilon: 8, step_seconds: 60}"]
    assert deployment.train().as_json() == summary.as_json()


@pytest.mark.parametrize("setting", ["aggregation.algorithm=FedAdam", "compression.bits=16"])
def test_resume_restores_algorithm_and_compression_state(tmp_path, setting):
    deployment = InProcessDeployment(tmp_path, private=False)
    deployment.site_overrides = ["policy.allow_compression=true"]
    coordinators = []
    deployment.train(setting, "aggregation.num_rounds=2", prepare=coordinators.append)
    expected = coordinators[0].progress.arrays
    with ExitStack() as stack:
        restored = deployment.open_coordinator(stack, setting).progress.arrays
    assert restored.keys() == expected.keys() != set()
    for name, array in restored.items():
        np.testing.assert_array_equal(array, expected[name], strict=True)
    assert deployment.train(setting).rounds == 3
    assert compare_all_logs(deployment) >= 3


def test_checkpoint_round_trips_any_dtype_and_shape(tmp_path):
    model = {"half": torch.ones(2, dtype=torch.bfloat16), "count": torch.tensor(3), "empty": torch.ones(0)}
    Checkpoint(model, {"scalar": np.array(0.5), "mask": np.ones((3, 2), bool).T}, {}).write(tmp_path / "file")
    checkpoint = Checkpoint.read(tmp_path / "file")
    torch.testing.assert_close(checkpoint.model, model)
    assert (checkpoint.arrays["scalar"], checkpoint.arrays["mask"].shape) == (0.5, (2, 3))


def test_checkpoint_has_default_mode_and_survives_failed_write(tmp_path):
    path = tmp_path / "checkpoint"
    (tmp_path / "other").touch()
    Checkpoint({}, {}, {"version": "first"}).write(path)
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode
    size_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, size_limits[1]))
    try:
        with pytest.raises(StorageError, match=r"cannot write .*too large"):
            Checkpoint({"weight": torch.zeros(1000)}, {}, {}).write(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, size_limits)
    assert Checkpoint.read(path).metadata == {"version": "first"}
    assert sorted(file.name for file in tmp_path.iterdir()) == ["checkpoint", "other"]


def test_resume_removes_temporary_directory_of_killed_write(deployment):
    temp_directory = get_checkpoint_path(deployment).with_name(f".{'0' * 16}.tmp")
    temp_directory.mkdir()
    (temp_directory / CHECKPOINT_FILE_NAME).touch()
    with ExitStack() as stack:
        deployment.open_coordinator(stack)
    assert not temp_directory.exists()


def test_save_model_keeps_earlier_model(tmp_path):
    for model in (b"first", b"second", b"second"):
        save_model(tmp_path, model)
    assert [path.read_bytes() for path in sorted(tmp_path.iterdir())] == [b"first", b"second"]
