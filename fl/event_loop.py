"""Runs a coroutine from blocking code, also where an event loop is already running, as in a notebook."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def run_coroutine[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Return the result of `coroutine`, from a new event loop. A `KeyboardInterrupt` cancels it."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_in_thread(coroutine)
    return asyncio.run(coroutine)


def _run_in_thread[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)

    async def wait_for_task() -> Result:
        return await task

    with ThreadPoolExecutor(1, "secagg-loop") as thread:
        try:
            return thread.submit(asyncio.run, wait_for_task(), loop_factory=lambda: loop).result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise
