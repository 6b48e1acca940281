"""A site's client-level steps: training that is stopped before the reply time (specs/privacy.md §8)."""

import logging
import math
from collections.abc import Callable
from concurrent import futures

import numpy as np
import torch

from secagg.dp import Clock, FixedTimeStep
from secagg.dp.budget.timing import estimate_upload_seconds
from secagg.encoding.base import Update
from secagg.encoding.tensors import Array
from secagg.fl.batches import get_device
from secagg.fl.client.task_check import validate_client_level_task
from secagg.fl.client.timed_step import TorchStep, build_step_seconds_error, raise_if_device_failed
from secagg.fl.config.site_policy import BudgetSettings
from secagg.fl.data import Data
from secagg.fl.task import Task, TaskError
from secagg.protocol.rounds import Round
from secagg.protocol.store import Store

type Train = Callable[[], dict[str, Array]]

_MIN_UPLOAD_FRACTION = 0.1
_MAX_UPLOAD_FRACTION = 0.25
_SUGGESTED_EPOCHS = 3
_log = logging.getLogger(__name__)


def train_or_return_none(train: Train) -> Array | None:
    """Return the change, or None if training fails. A coordinator can choose a model that fails on some data only."""
    try:
        change = train()["update"]
    except (Exception, SystemExit) as error:
        raise_if_device_failed(error)
        cause = error.__cause__ if isinstance(error, TaskError) and error.__cause__ else error
        _log.warning("training raised %s, so this site sends only noise", type(cause).__name__)
        return None
    if np.isfinite(change).all():
        return change
    _log.warning("training gave NaN or infinity, so this site sends only noise")
    return None


class ClientSteps:
    """Checks the task, and trains on a thread of its own so that no batch can delay a reply.

    Raises:
        InputError: `budget.step_seconds` is missing or too short, or training could only yield noise.
    """

    def __init__(self, task: Task, data: Data, budget: BudgetSettings, store: Store, clock: Clock) -> None:
        batch_seconds, epoch_seconds = validate_client_level_task(task, data, clock)
        if budget.step_seconds is None:
            cause = "a client-level budget needs a fixed reply time, since the training time reveals the record count"
            raise build_step_seconds_error(cause, _SUGGESTED_EPOCHS * epoch_seconds)
        if batch_seconds > budget.step_seconds * (1 - _MAX_UPLOAD_FRACTION):
            cause = f"one batch takes {batch_seconds:.3g} s, so step_seconds={budget.step_seconds:g} yields only noise"
            raise build_step_seconds_error(cause, _SUGGESTED_EPOCHS * epoch_seconds)
        self._step_seconds = budget.step_seconds
        self._device = get_device(task.model)
        self._store = store
        self._clock = clock
        self._thread = futures.ThreadPoolExecutor(1, "secagg-training", torch.set_flush_denormal, (True,))
        self._job: futures.Future[Array | None] | None = None
        self._stop_time = math.inf
        self._last_batch_time = 0.0
        self._max_batch_seconds = 0.0

    @property
    def is_training(self) -> bool:
        """Whether a batch of an earlier step is still running, and so still uses the model."""
        return self._job is not None and not self._job.done()

    def create_step(
        self, secure_round: Round, train: Train | None, finish: Callable[[Array | None], Update]
    ) -> FixedTimeStep:
        """Return the step of an admitted round.

        Args:
            secure_round: The round.
            train: Trains the model, and calls `should_stop` after each batch. None if the model is still in use.
            finish: Turns the change, or None for zeros, into the update.
        """
        seconds = self._step_seconds
        estimate = estimate_upload_seconds(secure_round.codec.length, secure_round.plan.neighbours)
        upload_seconds = min(max(estimate, _MIN_UPLOAD_FRACTION * seconds), _MAX_UPLOAD_FRACTION * seconds)

        def compute_update(step: FixedTimeStep) -> Update:
            upload_time = step.start_time + seconds - upload_seconds
            change = self._train_until(train, step, upload_time, upload_seconds) if train else None
            training_step.missed_job = self._job if self.is_training else None
            # Starting the upload early would make it punctual for small data sets only.
            self._clock.wait_until(upload_time, step.cancellation)
            if step.cancellation.done():
                raise futures.CancelledError
            return finish(change)

        training_step = _TrainingStep(self._store, seconds, compute_update, data_dependent=False, clock=self._clock)
        return training_step

    def should_stop(self) -> bool:
        """Whether another batch might not end in time. Call it once after each batch."""
        if self._device.type != "cpu":  # the batch may still be running
            torch.accelerator.synchronize(self._device)
        now = self._clock.get_time()
        self._max_batch_seconds = max(self._max_batch_seconds, now - self._last_batch_time)
        self._last_batch_time = now
        if now + self._max_batch_seconds < self._stop_time:
            return False
        _log.warning("training stops early to reply within step_seconds=%g", self._step_seconds)
        return True

    def wait_until_idle(self) -> None:
        """Block until no batch is running."""
        futures.wait([self._job] if self._job else [])

    def _train_until(self, train: Train, step: FixedTimeStep, deadline: float, margin: float) -> Array | None:
        self._stop_time = deadline - margin
        self._last_batch_time = step.start_time
        self._max_batch_seconds = 0.0
        self._job = self._thread.submit(train_or_return_none, train)
        self._clock.wait_until(deadline, step.cancellation, self._job)
        if self._job.done():
            return self._job.result()
        _log.warning("a batch did not end within step_seconds=%g, so this site sends only noise", self._step_seconds)
        return None


class _TrainingStep(TorchStep):
    missed_job: futures.Future[Array | None] | None = None  # training that was still running when the upload began

    def run(self, encode: Callable[[Update], bytes]) -> bytes:
        try:
            return super().run(encode)
        finally:
            if self.missed_job and (self.is_late or not self.missed_job.done()):
                self.record_uncovered()  # its load can show in the latency of what the site sends

    def _get_crash_seconds(self) -> float:
        return 0.0  # the memory of a batch depends on the record count
