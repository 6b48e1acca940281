"""An event loop on a dedicated thread, which a timed step can block without stalling the caller's loop."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent import futures
from contextlib import suppress
from typing import Any

from secagg.transport.websocket.messages import CLOSE_SECONDS


class LoopThread:
    """Create it on the caller's loop, and call `run` once."""

    def __init__(self) -> None:
        self._caller_loop = asyncio.get_running_loop()
        self._cancellation = futures.Future[None]()
        self._interrupt: Callable[[], None] = lambda: None

    async def run[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        """Run `coroutine` on the new loop and return its result. Cancelling this call cancels `coroutine`."""
        outcome = futures.Future[Result]()
        threading.Thread(target=self._run_loop, args=(coroutine, outcome), name="secagg-site-loop").start()
        result = asyncio.wrap_future(outcome)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            self._cancellation.set_result(None)
            self._interrupt()
            with suppress(Exception):
                await asyncio.wait_for(result, CLOSE_SECONDS)  # for the closing handshake
            raise

    def set_interrupt(self, interrupt: Callable[[], None]) -> None:
        """Register the function that unblocks the loop on cancellation, replacing the previous one."""
        self._interrupt = interrupt
        if self._cancellation.done():
            interrupt()

    def call_on_caller_loop[Argument](self, function: Callable[[Argument], object], argument: Argument) -> None:
        """Call `function` on the caller's loop, wait for it, and propagate its error.

        Raises:
            concurrent.futures.CancelledError: `run` was cancelled first, so the call may not have been made.
        """

        async def call_function() -> None:
            function(argument)

        if self._cancellation.done():
            raise futures.CancelledError
        job = asyncio.run_coroutine_threadsafe(call_function(), self._caller_loop)
        futures.wait([job, self._cancellation], return_when=futures.FIRST_COMPLETED)
        job.cancel()  # has no effect on a finished job
        job.result()

    def _run_loop[Result](self, coroutine: Coroutine[Any, Any, Result], outcome: futures.Future[Result]) -> None:
        async def run_until_cancelled() -> Result:
            task = asyncio.create_task(coroutine)
            asyncio.wrap_future(self._cancellation).add_done_callback(lambda _: task.cancel())
            return await task

        with suppress(futures.InvalidStateError):  # the caller has stopped waiting
            try:
                outcome.set_result(asyncio.run(run_until_cancelled()))
            except asyncio.CancelledError:
                outcome.cancel()
            except BaseException as error:
                outcome.set_exception(error)
