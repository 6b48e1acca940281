"""The fixed reply time, which hides the duration of a private step from the server (specs/privacy.md §8)."""

import logging
import math
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from secagg.dp.budget.overruns import track_open_step, update_overruns
from secagg.encoding.base import Update
from secagg.errors import BudgetExhausted, ProtocolViolation, StepOverrun, StorageError
from secagg.protocol.store import Store
from secagg.validation import validate_float

MAX_STEP_SECONDS = 86_400.0
# Public constants: several times the durations on a current processor with an SSD.
_SECONDS_PER_VALUE = 5e-8
_SECONDS_PER_MASKED_VALUE = 4e-9
_SECONDS_PER_NEIGHBOUR = 2e-4
_STORAGE_SECONDS = 0.025
_logger = logging.getLogger(__name__)


class Clock:
    """The system's monotonic clock. A test can inject a subclass that does not wait."""

    def get_time(self) -> float:
        """Read the clock.

        Returns:
            Monotonic time in seconds.
        """
        return time.monotonic()

    def wait_until[Result](
        self,
        deadline: float,
        cancellation: futures.Future[None] | None = None,
        job: futures.Future[Result] | None = None,
    ) -> None:
        """Block until the deadline, or until one of the futures is done.

        Args:
            deadline: A time on the scale of `get_time`.
            cancellation: Ends the wait when the caller is stopping.
            job: Ends the wait when background work, such as training, is complete.
        """
        timeout = max(deadline - self.get_time(), 0)
        awaited: list[futures.Future[Any]] = [future for future in (cancellation, job) if future]
        if awaited:
            futures.wait(awaited, timeout, futures.FIRST_COMPLETED)
        else:
            time.sleep(timeout)


def estimate_upload_seconds(value_count: int, neighbour_count: int) -> float:
    """Return a data-independent time limit for clipping, noising, masking and charging one upload."""
    mask_seconds = _SECONDS_PER_NEIGHBOUR + value_count * _SECONDS_PER_MASKED_VALUE
    return _STORAGE_SECONDS + value_count * _SECONDS_PER_VALUE + (neighbour_count + 1) * mask_seconds


def round_up_to_multiple(seconds: float, interval: float) -> float:
    """Return the smallest positive multiple of `interval` that is at least `seconds`."""
    return interval * max(1, math.ceil(seconds / interval))


class FixedTimeStep:
    """One upload whose reply is released `seconds` after its computation starts.

    The host validates the round first, and sends and reads nothing while `run` executes.

    Args:
        store: Where overruns are recorded; the store of the site's ledger.
        seconds: The reply time.
        compute: Returns the update. It may read the data, and receives this step.
        data_dependent: Whether the data can make the step late. `compute` may set the attribute of this name.
        clock: The source of time. By default, the system clock.

    Raises:
        InputError: `seconds` is not from 1e-6 to 86,400.
    """

    def __init__(
        self,
        store: Store,
        seconds: float,
        compute: Callable[[FixedTimeStep], Update],
        *,
        data_dependent: bool = True,
        clock: Clock | None = None,
    ) -> None:
        self.seconds = validate_float(seconds, "step_seconds", 1e-6, MAX_STEP_SECONDS)
        self.data_dependent = data_dependent
        self.clock = clock or Clock()
        self.start_time = math.nan
        self.is_late = False
        self.cancellation = futures.Future[None]()
        self._store = store
        self._compute = compute

    def run(self, encode: Callable[[Update], bytes]) -> bytes:
        """Compute and encode the update, and return at the reply time. Errors are delayed until that time too.

        A late step that is not `data_dependent` is counted, and returns at the next multiple of `seconds`.

        Postcondition: the call ends at the reply time, or the store records an overrun, unless the step is
        cancelled (specs/privacy.md §8).

        Args:
            encode: Converts the result of `compute` to the reply.

        Returns:
            The result of `encode`.

        Raises:
            StepOverrun: The step was late or failed, and the data may be the cause. The site must leave the study.
            CancelledError: `cancel` was called.
        """
        self.start_time = self.clock.get_time()
        try:
            with self._track_open_step():
                reply = encode(self._compute(self))
        except ProtocolViolation, BudgetExhausted, StorageError:  # these depend only on public values
            self._wait_for_reply_time()
            raise
        except Exception as error:
            raise self._record_fatal_overrun(f"failed with {type(error).__name__}") from error
        self._wait_for_reply_time()
        return reply

    def cancel(self) -> None:
        """End the wait, from any thread, because the site is stopping. `run` then raises `CancelledError`."""
        with suppress(futures.InvalidStateError):
            self.cancellation.set_result(None)

    def record_uncovered(self, exceeded_seconds: float = 0.0) -> None:
        """Record durably that ε does not cover this step's timing.

        Args:
            exceeded_seconds: The reply time that the site must exceed in order to join a study again, or 0.
        """
        update_overruns(self._store, lambda overruns: overruns.add_uncovered(1, exceeded_seconds))

    def _is_overrun_data_dependent(self) -> bool:
        """Return whether the data may have caused the overrun. Called only for a late step."""
        return self.data_dependent

    def _get_crash_seconds(self) -> float | None:
        """Return the `exceeded_seconds` to record if the process is killed, or None if the data cannot be the cause."""
        return self.seconds if self.data_dependent else None

    def _track_open_step(self) -> AbstractContextManager[None]:
        crash_seconds = self._get_crash_seconds()
        return nullcontext() if crash_seconds is None else track_open_step(self._store, crash_seconds)

    def _wait_for_reply_time(self) -> None:
        elapsed = self.clock.get_time() - self.start_time
        self.is_late = elapsed > self.seconds
        if self.is_late:
            if self._is_overrun_data_dependent():
                raise self._record_fatal_overrun(f"took {elapsed:.3g} s")
            _logger.warning(
                "a step took %.3g s, so its reply waits for the next multiple of %g s", elapsed, self.seconds
            )
            update_overruns(self._store, lambda overruns: replace(overruns, late_count=overruns.late_count + 1))
            elapsed = self.clock.get_time() - self.start_time
        self._wait_for_next_multiple(elapsed)

    def _record_fatal_overrun(self, cause: str) -> StepOverrun:
        self._raise_if_cancelled()
        self.record_uncovered(self.seconds)
        self._wait_for_next_multiple(self.clock.get_time() - self.start_time)
        return StepOverrun(
            f"a step with a reply time of {self.seconds:g} s {cause}, and the data may be the cause. This site "
            "has left the study, and has recorded that its ε does not cover this event"
        )

    def _wait_for_next_multiple(self, elapsed: float) -> None:
        self.clock.wait_until(self.start_time + round_up_to_multiple(elapsed, self.seconds), self.cancellation)
        self._raise_if_cancelled()

    def _raise_if_cancelled(self) -> None:
        if self.cancellation.done():
            raise futures.CancelledError
