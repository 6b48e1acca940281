"""A site whose audit log cannot be written refuses a round before its ledger is charged."""

import resource
from contextlib import ExitStack

import pytest

from secagg import StorageError, dp
from secagg.fl import RoundRecord
from secagg.fl.audit.log import AuditLog
from tests.support.deployment import NAMES
from tests.support.in_process import InProcessDeployment


@pytest.mark.parametrize("dropouts", [0, 1])
def test_site_is_not_charged_for_round_after_log_was_moved(tmp_path, dropouts):
    deployment = InProcessDeployment(tmp_path)

    def move_logs(event):
        if isinstance(event, RoundRecord):
            for name in NAMES:
                deployment.get_log_path(name).move(tmp_path / f"{name}.moved")

    with pytest.raises(StorageError, match="moved, replaced or deleted"):
        deployment.train(
            f"security.secure_aggregation.dropouts={dropouts}",
            prepare=lambda coordinator: coordinator.listeners.append(move_logs),
        )
    assert [dp.Ledger.read(dp.SqliteStore(tmp_path / name / "state.db")).rounds for name in NAMES] == [1] * len(NAMES)


def test_validate_writable_detects_write_error_and_leaves_log_unchanged(tmp_path):
    roster = InProcessDeployment(tmp_path).roster
    with AuditLog(tmp_path / "log", roster) as log, ExitStack() as stack:
        log.start()
        expected = log.path.read_bytes()
        size_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, size_limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(expected) + 100, size_limits[1]))
        log.validate_writable(100)
        assert log.path.read_bytes() == expected
        with pytest.raises(StorageError, match="cannot write"):
            log.validate_writable(101)
        assert log.path.read_bytes() == expected
