"""Runs a party until it finishes, fails, or receives SIGINT or SIGTERM."""

import asyncio
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from secagg.errors import SecAggError, StorageError
from secagg.fl.audit.log import AuditLog
from secagg.fl.audit.schema import EntryKind


class SignalInterrupt(SecAggError):
    """The process received SIGINT or SIGTERM."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}")
        self.exit_status = 128 + signal_number


def run_with_audit_log[Result](coroutine: Coroutine[Any, Any, Result], log: AuditLog) -> Result:
    """Run `coroutine` and return its result. If it raises `SecAggError` or is stopped, append "end" to `log`.

    Raises:
        SignalInterrupt: SIGINT or SIGTERM cancelled `coroutine`.
    """
    try:
        return asyncio.run(_run_until_signal(coroutine))
    except SecAggError as error:
        with suppress(StorageError):  # Report the original error, even if the log cannot be written.
            log.append(EntryKind.END, outcome="stopped" if isinstance(error, SignalInterrupt) else "failed")
        raise


async def _run_until_signal[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    loop = asyncio.get_running_loop()
    task = asyncio.create_task(coroutine)
    received_signals = []

    def handle_signal(signal_number: int) -> None:
        received_signals.append(signal_number)
        task.cancel()
        loop.remove_signal_handler(signal_number)
        # A second signal terminates the process immediately. That is safe too, since all state is durable.
        signal.signal(signal_number, signal.SIG_DFL)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signal_number, handle_signal, signal_number)
    await asyncio.wait([task])
    if received_signals and task.cancelled():
        raise SignalInterrupt(received_signals[0])
    return task.result()
