"""Tracks which sites are connected to the hub and responsive, and until when the others are awaited."""

import asyncio
import math
from collections.abc import Callable, Iterable

from secagg.transport.events import OnEvent, ResponsivenessChanged
from secagg.transport.frames import Frame, Kind
from secagg.transport.hub.listener import HubConnection
from secagg.transport.limits import Limits


class PresenceTracker:
    """All times are those of the event loop's clock."""

    def __init__(self, connections: dict[str, HubConnection], limits: Limits, emit_event: OnEvent) -> None:
        self.connections = connections
        self.reconnect_deadlines: dict[str, float] = {}
        self._probe_deadlines: dict[str, float] = {}  # of the unresponsive sites
        self._limits = limits
        self._emit_event = emit_event
        self._loop = asyncio.get_running_loop()
        self._initial_deadline = self._loop.time() + limits.reconnect_seconds  # sites reconnect to a restarted hub
        self._waiters: set[asyncio.Future[None]] = set()
        self._error: Exception | None = None

    def is_available(self, name: str) -> bool:
        return name in self.connections and name not in self._probe_deadlines

    def remove_site(self, name: str, may_reconnect: bool) -> None:
        connection = self.connections.pop(name)
        start = max(connection.silence_end, self._loop.time())  # a site reconnects only after its timed step
        self.reconnect_deadlines[name] = start + self._limits.reconnect_seconds if may_reconnect else -math.inf
        self.notify_waiters()

    def mark_unresponsive(self, names: Iterable[str]) -> None:
        """Send PROBE to each available site in `names`. It is unavailable until it sends READY."""
        for name in filter(self.is_available, names):
            self._probe_deadlines[name] = self._loop.time() + self._limits.probe_seconds
            self.connections[name].send_frame(Frame(Kind.PROBE))
            self._emit_event(ResponsivenessChanged(name, False))

    def mark_responsive(self, name: str) -> None:
        del self._probe_deadlines[name]
        self._emit_event(ResponsivenessChanged(name, True))
        self.notify_waiters()

    def get_reconnect_deadline(self, names: Iterable[str], skip_unresponsive: bool = False) -> float:
        """Return the time after which none of `names` is awaited, or infinity if one is connected.

        With `skip_unresponsive`, a site that missed a deadline is awaited only for `probe_seconds` after that.
        """
        max_deadline = -math.inf
        for name in names:
            is_connected = name in self.connections
            deadline = math.inf if is_connected else self.reconnect_deadlines.get(name, self._initial_deadline)
            if skip_unresponsive:
                deadline = min(deadline, self._probe_deadlines.get(name, math.inf))
            max_deadline = max(max_deadline, deadline)
            if max_deadline == math.inf:
                break
        return max_deadline

    def notify_waiters(self) -> None:
        for waiter in self._waiters:
            _resolve_waiter(waiter)

    def fail_waiters(self, error: Exception) -> None:
        """Make every current and later wait raise `error`, which occurred where no caller could catch it."""
        self._error = self._error or error
        self.notify_waiters()

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    async def wait_until(self, get_deadline: Callable[[], float]) -> None:
        """Sleep until the time `get_deadline()`, which is evaluated again after each `notify_waiters`."""
        while not self._error:
            deadline = get_deadline()
            if deadline <= self._loop.time():
                return
            waiter = self._loop.create_future()
            timer = self._loop.call_at(deadline, _resolve_waiter, waiter)
            self._waiters.add(waiter)
            try:
                await waiter
            finally:
                timer.cancel()
                self._waiters.remove(waiter)
        self.raise_if_failed()


def _resolve_waiter(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
