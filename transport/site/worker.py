"""Runs the caller's code outside the event loop, for one round at a time."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

from secagg.encoding.base import Update
from secagg.errors import StorageError
from secagg.protocol.policy import TimedStep
from secagg.transport.events import Event
from secagg.transport.machines import ClientMachine

# Hundreds of simulated sites on one event loop would contend for the GIL and starve the loop. So their calls are
# serialized by a lock. A call that exceeds its time slice releases the lock and continues concurrently.
TIME_SLICE_SECONDS = 0.2
_loop_locks: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()


class Worker[Machine: ClientMachine]:
    """The caller's callbacks, and the two threads that run them: one computes the input while the other replies.

    `emit_event` reports an event, and returns whether the session continues. `fail_session` ends it with an error.
    """

    def __init__(
        self,
        name: str,
        new_client: Callable[[bytes], Machine],
        compute: Callable[[Machine, bytes], Update | TimedStep],
        emit_event: Callable[[Event], bool],
        fail_session: Callable[[BaseException], None],
    ) -> None:
        self.name = name
        self.new_client = new_client
        self.compute = compute
        self.emit_event = emit_event
        self.fail_session = fail_session
        self._executor = ThreadPoolExecutor(2, "secagg-site")
        self._jobs: list[Future[Any]] = []
        self._loop_lock = _loop_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())

    async def call_serialized[Value](self, function: Callable[..., Value], *arguments: object) -> Value:
        await self._loop_lock.acquire()
        is_locked = True

        def release_lock() -> None:
            nonlocal is_locked
            if is_locked:
                is_locked = False
                self._loop_lock.release()

        timer = asyncio.get_running_loop().call_later(TIME_SLICE_SECONDS, release_lock)
        try:
            return await self.call_in_thread(function, *arguments)
        finally:
            timer.cancel()
            release_lock()

    async def call_in_thread[Value](self, function: Callable[..., Value], *arguments: object) -> Value:
        results: list[Value] = []  # kept out of the job, so that `_jobs` holds no vector

        def run_job() -> None:
            try:
                results.append(function(*arguments))
            except StopIteration as error:  # a future cannot hold StopIteration, and would never finish
                raise RuntimeError("an iterator was exhausted (StopIteration)") from error

        job = self._executor.submit(run_job)
        self._jobs.append(job)
        await asyncio.wrap_future(job)
        return results.pop()

    async def wait_idle(self) -> None:
        """Wait for the jobs that earlier rounds left running, since a thread cannot be stopped."""
        while self._jobs:
            job = self._jobs[-1]
            if not job.done():
                await asyncio.gather(asyncio.wrap_future(job), return_exceptions=True)
            if job not in self._jobs:  # a concurrent call removed it
                continue
            self._jobs.remove(job)
            if not job.cancelled() and isinstance(error := job.exception(), StorageError):
                self.fail_session(error)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
