"""Stored state whose checksum is valid, and whose fields are not, causes a typed error."""

from dataclasses import replace

import pytest
from torch import nn

from secagg import MemoryStore, StorageError, dp, wire
from secagg.dp.budget import overruns
from secagg.fl import Config, Task
from secagg.fl.audit.log import AuditFailure, AuditLog
from secagg.fl.server.durability import RESUME_ENTRY_KINDS, open_durable_coordinator
from secagg.fl.storage.checkpoint import Checkpoint
from secagg.fl.storage.output import CHECKPOINT_FILE_NAME
from secagg.testing import Scenario

ROSTER = Scenario(tuple("abcd")).roster


def open_run(directory, *entries):
    with AuditLog(directory / "audit.jsonl", ROSTER, retained_kinds=RESUME_ENTRY_KINDS) as log:
        open_durable_coordinator(Config(), ROSTER, Task(nn.Linear(1, 1)), log)
        for kind, fields in entries:
            log.append(kind, **fields)


@pytest.mark.parametrize("changes", [{"progress": {}}, {"exhausted": 0}, {"record": {"round": 1}}])
def test_resume_rejects_invalid_checkpoint_metadata(tmp_path, changes):
    open_run(tmp_path)
    checkpoint = Checkpoint.read(tmp_path / CHECKPOINT_FILE_NAME)
    replace(checkpoint, metadata=checkpoint.metadata | changes).write(tmp_path / CHECKPOINT_FILE_NAME)
    with pytest.raises(StorageError, match=f"is damaged: .*{next(iter(changes))}"):
        open_run(tmp_path)


def test_resume_rejects_checkpoint_without_variable(tmp_path):
    open_run(tmp_path)
    checkpoint = Checkpoint.read(tmp_path / CHECKPOINT_FILE_NAME)
    checkpoint.metadata["progress"]["rounds"] = 1
    del checkpoint.model["bias"]
    checkpoint.write(tmp_path / CHECKPOINT_FILE_NAME)
    with pytest.raises(StorageError, match="no tensor 'bias'"):
        open_run(tmp_path)


@pytest.mark.parametrize(
    ("entry", "error_type", "cause"),
    [
        (("announcement", {}), AuditFailure, "number=None"),
        (("charge", {"number": "1"}), StorageError, "not an integer"),
        (("round", {}), StorageError, "record .* is damaged"),
    ],
)
def test_resume_rejects_invalid_log_entry(tmp_path, entry, error_type, cause):
    open_run(tmp_path, entry)
    with pytest.raises(error_type, match=cause):
        open_run(tmp_path)


@pytest.mark.parametrize("count", [-1, 2**64 - 1])
def test_overrun_count_out_of_range_is_rejected(count):
    store = MemoryStore()
    store.values[overruns.KEY] = wire.pack((overruns.FORMAT_VERSION, dp.Overruns(uncovered_count=count)))
    with pytest.raises(StorageError, match="uncovered_count"):
        dp.read_overruns(store)
