"""Keeps a run in its output directory, as a checkpoint and an audit log, so that it can resume after a stop."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from secagg.errors import InputError, StorageError
from secagg.fl.audit.log import AuditLog
from secagg.fl.audit.recorder import HubRecorder
from secagg.fl.config.coordinator import Config
from secagg.fl.rounds.progress import Progress
from secagg.fl.rounds.results import RoundRecord, Summary
from secagg.fl.server.checkpoint import (
    CheckpointWriter,
    describe_setup,
    pack_round_record,
    read_checkpoint,
    read_progress,
    read_setup,
    restore_model,
    restore_retained_sample,
    unpack_round_record,
)
from secagg.fl.server.coordinator import Coordinator, CoordinatorCallback
from secagg.fl.storage.files import remove_temp_files
from secagg.fl.storage.output import CHECKPOINT_FILE_NAME
from secagg.fl.task import Task
from secagg.protocol.identity import Roster
from secagg.transport import Event

RESUME_ENTRY_KINDS = ("start", "charge", "round", "model")  # the log's `retained_kinds`


class DurabilityCallback(CoordinatorCallback):
    """Writes the checkpoint, the audit log's entries and the final model, in the directory of `log`.

    Attributes:
        logged_model: The digest of the latest model in the log.
    """

    def __init__(self, log: AuditLog, setup: dict[str, Any]) -> None:
        self._log = log
        self._checkpoint_writer = CheckpointWriter(log.path.with_name(CHECKPOINT_FILE_NAME), setup)
        self._hub_recorder = HubRecorder(log)
        self._is_evaluating = False
        self.logged_model: str | None = None

    def on_progress(self, coordinator: Coordinator) -> None:
        # A checkpoint precedes the sites' evaluation, and the log's round entry holds the result.
        if not self._is_evaluating:
            self._checkpoint_writer.write(coordinator.progress, coordinator.model)

    def on_cohort_retained(self, coordinator: Coordinator) -> None:
        self._checkpoint_writer.write_retained_sample(coordinator.progress)

    def on_model(self, coordinator: Coordinator, model: bytes) -> None:
        digest = _get_sent_digest(coordinator)
        self._is_evaluating = coordinator.progress.last_record.evaluation_number is not None
        self._hub_recorder.evaluated_model = digest if self._is_evaluating else None
        if not self._is_evaluating:
            self.record_model(digest)

    def on_charge(self, coordinator: Coordinator, sites: list[str]) -> None:
        round_number = coordinator.progress.last_round_number
        self._log.append("charge", number=round_number, sites=sites, epsilon=coordinator.epsilon)

    def on_finish(self, coordinator: Coordinator, summary: Summary) -> None:
        if summary.site_metrics:  # the final checkpoint must not depend on the log
            self.on_progress(coordinator)
        file_digest = coordinator.save_models(self._log.path.parent)
        digest = _get_sent_digest(coordinator)
        self.record_model(digest)
        self._log.end(summary.stopped, file_digest, digest)

    def record_model(self, digest: str) -> None:
        """Log `digest` if it changed outside a round: when a constant becomes a statistic, or after an upgrade."""
        if self.logged_model not in (None, digest):
            self._log.append("model", model=digest)
        self.logged_model = digest

    def record_event(self, event: Event | RoundRecord) -> None:
        """Append `event` to the audit log, if the log holds events of its kind."""
        if isinstance(event, RoundRecord):
            self._log.append("round", record=pack_round_record(event))
            self.logged_model = event.model_digest or self.logged_model
            self._is_evaluating = False
        else:
            self._hub_recorder(event)


def open_durable_coordinator(config: Config, roster: Roster, task: Task, log: AuditLog) -> Coordinator:
    """Return a coordinator that saves its run in the directory of `log`, and resumes from a checkpoint there.

    The roster may differ from that of the saved run. Each site is counted by its name.

    Raises:
        InputError: The settings or the model differ from those of the saved run.
        StorageError: The checkpoint or the log is missing, damaged or outdated.
    """
    path = log.path.with_name(CHECKPOINT_FILE_NAME)
    remove_temp_files(path.parent)
    if log.head and not path.exists():
        raise StorageError(f"{path} is missing, although its log exists: restore it, or use another output")
    setup = describe_setup(config, task.model)
    progress = None
    last_round_number = 0
    if path.exists():
        checkpoint = read_checkpoint(path)
        saved_progress = read_progress(checkpoint, roster)
        last_round_number = saved_progress.last_round_number
        restore_retained_sample(path, saved_progress)
        if _can_resume(read_setup(checkpoint), setup, saved_progress, path.parent):
            progress = saved_progress
            _restore_site_metrics(progress, log)
            if progress.completed_rounds:
                restore_model(checkpoint, path, task.model, progress)
    callback = DurabilityCallback(log, setup)
    coordinator = Coordinator(
        config, roster, task, progress=progress, listeners=[callback.record_event], callbacks=[callback]
    )
    progress = coordinator.progress
    progress.last_round_number = last_round_number
    if log.head:  # otherwise the log is new, or was moved away
        callback.logged_model = _reconcile_log(coordinator, log, path)
    # Without DP no checkpoint precedes a round, and the clock may have been set back since the last one.
    progress.last_round_number = max(last_round_number, log.last_announced_round)
    coordinator.save_progress()
    log.retained_entries.clear()
    digest = _get_sent_digest(coordinator)
    callback.record_model(digest)
    log.start(run_id=progress.run_id, secure=config.is_secure, rounds=progress.completed_rounds, model=digest)
    return coordinator


def _get_sent_digest(coordinator: Coordinator) -> str:
    return coordinator.model.get_snapshot().digest


def _can_resume(saved_setup: dict[str, Any], setup: dict[str, Any], progress: Progress, directory: Path) -> bool:
    """Return False if the setup changed before anything was summed or charged, so that the run starts again."""
    changed_key = next((key for key in saved_setup if setup.get(key) != saved_setup[key]), None)
    has_begun = progress.completed_rounds or any(progress.charged_round_counts.values())
    if changed_key and (has_begun or progress.retained_sample):
        cause = "" if has_begun else ". Its first round has an unused sum, which must be repeated with the same sites"
        raise InputError(
            f"the run in {directory} began with {changed_key} = {saved_setup[changed_key]!r}, and now it is "
            f"{setup.get(changed_key)!r}: change it back, or start a new run with another output{cause}"
        )
    return changed_key is None


def _restore_site_metrics(progress: Progress, log: AuditLog) -> None:
    """Take the last record from `log`, if the checkpoint was written before the sites evaluated that round."""
    last_entry = next((entry for entry in reversed(log.retained_entries) if entry["kind"] == "round"), None)
    if last_entry and progress.last_record.evaluation_number is not None:
        record = unpack_round_record(last_entry.get("record", {}))
        if record.number == progress.last_record.number:
            progress.last_record = record


def _reconcile_log(coordinator: Coordinator, log: AuditLog, checkpoint_path: Path) -> str | None:
    """Restore the history, and return the log's latest model digest, or None before the first completed round.

    The checkpoint is written first, so a crash leaves the log at most one round behind.
    """
    progress = coordinator.progress
    logged_rounds = 0
    logged_model: str | None = None
    for entry in log.retained_entries:
        if entry["kind"] == "round":
            record = unpack_round_record(entry.get("record", {}))
            coordinator.history.append(record)
            logged_rounds = record.round if record.aborted is None else record.round - 1
            logged_model = record.model_digest or logged_model
        logged_model = entry.get("model", logged_model)
        logged_rounds = entry.get("rounds", logged_rounds)
        round_number = entry.get("number", 0)
        if not (isinstance(logged_rounds, int) and isinstance(round_number, int)):
            raise StorageError(f"{log.path} is damaged: `rounds` or `number` of an entry is not an integer")
        if logged_rounds > progress.completed_rounds or round_number > progress.last_round_number:
            raise StorageError(f"{checkpoint_path} is older than its log: it would omit rounds and their privacy cost")
    if logged_rounds + 1 == progress.completed_rounds == progress.last_record.round:
        logged_model = progress.last_record.model_digest or _get_sent_digest(coordinator)
        record = replace(progress.last_record, model_digest=logged_model, epsilon=coordinator.epsilon)
        coordinator.history.append(record)
        log.append("round", record=pack_round_record(record))
    elif logged_rounds != progress.completed_rounds:
        raise StorageError(f"{log.path} is truncated after round {logged_rounds}: restore it, or move it away")
    return logged_model if progress.completed_rounds else None
