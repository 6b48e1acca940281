"""The coordinator's side: sites connect and stay connected, and the caller runs rounds among them."""

import asyncio
import ssl
from collections.abc import Iterable
from functools import partial
from itertools import filterfalse, islice
from typing import Any, Self

from secagg.encoding.base import validate_context
from secagg.errors import InputError, MalformedMessage, ProtocolViolation
from secagg.protocol.identity import Roster
from secagg.protocol.messages import PHASES
from secagg.transport.errors import ConnectTimeout, TransportError
from secagg.transport.events import Connected, Disconnected, Event, OnEvent, Reason, Refused
from secagg.transport.frames import NO_ROUND_TOKEN, Frame, Kind
from secagg.transport.hub.listener import HubConnection, Listener
from secagg.transport.hub.presence import PresenceTracker
from secagg.transport.hub.rounds import HubRound
from secagg.transport.hub.spool import Spool
from secagg.transport.limits import Deadlines, Limits, resolve_deadlines, resolve_limits
from secagg.transport.machines import ServerMachine
from secagg.transport.options import Pages
from secagg.transport.tls import File
from secagg.transport.websocket.messages import GOING_AWAY, NORMAL_CLOSURE
from secagg.validation import validate_float, validate_int, validate_type

_UNLIMITED_SECONDS = 1e9


class Hub:
    """The coordinator's WebSocket server. It listens inside `async with`.

    Entering raises `InputError` if `tls`, `fronts` or `port` is invalid, if `host` needs TLS, or if the hard limit on
    file descriptors is below one for each site. It raises `TransportError` if the port cannot be bound.

    Args:
        roster: The sites that may log in.
        host: The address to listen on. Without `tls` it must be a loopback address.
        port: The port to listen on, or 0 for a free one.
        tls: The server's TLS context, as returned by `server_tls`.
        limits: The hub's size, rate and time limits.
        on_event: Called with each event. If it raises, so does every call that waits on the hub.
        pages: Maps paths such as "/health" to functions that return the text for a plain GET. They need no login.
        fronts: What sites reach instead of the hub itself: the certificate file of a proxy that terminates TLS, or the
            loopback port of a tunnel.
        spool_directory: The directory for uploads that do not fit in memory. Defaults to the temporary directory.

    Attributes:
        url: The URL that the hub listens on, once entered.
        port: The port that the hub listens on, once entered.
        refusals: The reason of each site that refused the latest round whose cohort included it.

    Raises:
        InputError: `roster` is empty, `tls` or `limits` has the wrong type, or `spool_directory` does not exist.
    """

    url: str
    port: int

    def __init__(
        self,
        roster: Roster,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        tls: ssl.SSLContext | None = None,
        limits: Limits | None = None,
        on_event: OnEvent | None = None,
        pages: Pages | None = None,
        fronts: Iterable[int | File] = (),
        spool_directory: File | None = None,
    ) -> None:
        if not len(roster):
            raise InputError("the roster is empty")
        validate_type(tls, "tls", ssl.SSLContext | None, "a context from server_tls(certificate, key)")
        self.roster = roster
        self.limits = resolve_limits(limits, len(roster))
        self.refusals: dict[str, Reason] = {}
        self.port = port
        self._host = host
        self._tls = tls
        self._fronts = fronts
        self._on_event = on_event
        self._listener = Listener(roster, self.limits, pages or {}, self._handle_connection, self._emit_event)
        self._connections = self._listener.connections
        self._spool = Spool(self.limits, spool_directory)
        self._rounds: dict[str, HubRound[Any]] = {}
        self._final_payload: bytes | None = None
        self._finished_sites: set[str] = set()

    async def __aenter__(self) -> Self:
        self._presence = PresenceTracker(self._connections, self.limits, self._emit_event)
        self.port = await self._listener.open(self._host, self.port, self._tls, self._fronts)
        scheme = "wss" if self._tls else "ws"
        host = f"[{self._host}]" if ":" in self._host else self._host
        self.url = f"{scheme}://{host}:{self.port}"
        return self

    async def __aexit__(self, *_: object) -> None:
        """Stop listening. Unless `finish` was called, the sites keep reconnecting, and so find a restarted hub."""
        self._presence.fail_waiters(TransportError("the hub is closed"))
        await self._listener.close()

    @property
    def connected(self) -> list[str]:
        """The sites that are logged in now, in the roster's order."""
        return sorted(self._connections)

    async def wait_for(
        self, count: int, timeout: float | None = None, *, among: Iterable[str] | None = None
    ) -> list[str]:
        """Wait until `count` sites are connected. A site that missed a deadline does not count until it answers again.

        Args:
            count: The number of sites to wait for.
            timeout: The maximum wait in seconds, or None for no limit.
            among: The sites that count. Defaults to the whole roster.

        Returns:
            The sorted names of the sites in `among` that count.

        Raises:
            InputError: `count` exceeds the size of `among`, or `timeout` is negative.
            TransportError: Fewer than `count` sites are connected after `timeout` seconds, or the hub is closed.
        """
        expected = set(self.roster.names if among is None else among)
        validate_int(count, "the number of sites to wait for", maximum=len(expected))
        deadline = _compute_deadline(timeout)

        def get_deadline() -> float:
            # This runs after each login, so the scan is skipped or stopped as soon as the result is known.
            absent_sites = filterfalse(self._presence.is_available, expected)
            is_waiting = len(self._connections) < count or any(islice(absent_sites, len(expected) - count, None))
            return deadline if is_waiting else 0

        await self._presence.wait_until(get_deadline)
        present = set(filter(self._presence.is_available, expected))
        if len(present) < count:
            absent = ", ".join(sorted(expected - present))
            raise ConnectTimeout(f"{len(present)} of {count} sites connected within {timeout:g} s; not {absent:.400}")
        return sorted(present)

    async def run_round[Result](
        self, server: ServerMachine[Result], context: bytes = b"", deadlines: Deadlines | None = None
    ) -> Result:
        """Run one round. Rounds whose cohorts are disjoint may run concurrently.

        Args:
            server: A server state machine that has not been used.
            context: The bytes that each site of the cohort computes its input from, such as the model.
            deadlines: The maximum duration of each phase.

        Returns:
            The result of the last call of `server.advance`.

        Raises:
            InputError: An argument has the wrong type, the round of `server` has ended, or a site of its cohort is in
                another running round.
            RoundAborted: Too few sites replied in a phase. It names those that were missing or refused.
            StorageError: An upload cannot be written to the spool directory.
            TransportError: The hub is closed.
        """
        validate_context(context)
        deadlines = resolve_deadlines(deadlines)
        if server.phase not in PHASES:
            raise InputError("the round of `server` has ended: each round requires a new server")
        hub_round = HubRound(server, context, self._presence, self._spool, self._emit_event)
        if busy_sites := self._rounds.keys() & hub_round.cohort:
            raise InputError(f"{min(busy_sites)!r} is in another round that is still running")
        for name in hub_round.cohort:
            self._rounds[name] = hub_round
            self.refusals.pop(name, None)
        try:
            return await hub_round.run(deadlines)
        finally:
            for name in hub_round.cohort:
                del self._rounds[name]

    async def finish(self, final: bytes = b"", timeout: float = 600.0) -> list[str]:
        """End the run.

        Args:
            final: The payload that each site's `participate` returns.
            timeout: The maximum wait, in seconds, for the sites to confirm that they received it.

        Returns:
            The sorted names of the sites that confirmed.

        Raises:
            InputError: `final` is not bytes, a round is running, or `finish` has already been called.
        """
        validate_type(final, "final", (bytes, bytearray, memoryview), "bytes")
        if self._rounds or self._final_payload is not None:
            raise InputError("finish must be called once, after the last round has ended")
        deadline = _compute_deadline(timeout)
        self._final_payload = final
        for connection in self._connections.values():
            connection.send_body(Kind.FINISH, final)

        def get_deadline() -> float:
            names = self._connections or self._presence.reconnect_deadlines
            return min(deadline, self._presence.get_reconnect_deadline(names))

        await self._presence.wait_until(get_deadline)
        return sorted(self._finished_sites)

    async def ping(self, name: str) -> None:
        """Ping a site and wait for its pong, even during a silence that it announced for a timed step.

        The announced silence ends, so the `silence_seconds` timeout applies to the site from this call on.

        Args:
            name: The site.

        Raises:
            TransportError: The site is not connected, or its connection closed before the pong arrived.
        """
        connection = self._connections.get(name)
        if connection is None:
            raise TransportError(f"cannot ping {name!r}: it is not connected")
        connection.expect_silence(0)
        pong = await connection.ping()
        if not await pong:
            raise TransportError(f"the connection of {name!r} closed before its pong arrived")

    async def _handle_connection(self, connection: HubConnection) -> None:
        name = connection.site_name
        if name in self._connections:
            self._handle_disconnect(self._connections[name])
        self._connections[name] = connection
        connection.on_frame = partial(self._handle_frame, connection)
        connection.send_frame(Frame(Kind.WELCOME))
        hub_round = self._rounds.get(name)
        round_token = connection.login_request.round_token
        is_resuming = hub_round and hub_round.round_token == round_token and hub_round.has_site(name)
        if round_token != NO_ROUND_TOKEN and not is_resuming:
            connection.send_frame(Frame(Kind.END, round_token))
        if not self._presence.is_available(name):
            connection.send_frame(Frame(Kind.PROBE))
        elif hub_round:
            hub_round.resync_site(connection)
        if self._final_payload is not None:
            connection.send_body(Kind.FINISH, self._final_payload)
        self._emit_event(Connected(name))
        self._presence.notify_waiters()
        await connection.wait_closed()
        if self._connections.get(name) is connection:
            self._handle_disconnect(connection)

    def _handle_disconnect(self, connection: HubConnection) -> None:
        name = connection.site_name
        is_finished = connection.close_code == NORMAL_CLOSURE and self._final_payload is not None
        if is_finished:
            self._finished_sites.add(name)
        is_clean_close = connection.close_code in (NORMAL_CLOSURE, GOING_AWAY)
        may_reconnect = not (is_clean_close or isinstance(connection.error, ProtocolViolation))
        if hub_round := self._rounds.get(name):
            (hub_round.uploads.suspend_upload if may_reconnect else hub_round.uploads.discard_upload)(name)
        self._presence.remove_site(name, may_reconnect)
        cause = "it closed the connection" if is_clean_close else connection.close_cause
        self._emit_event(Disconnected(name, cause, is_finished))

    def _handle_frame(self, connection: HubConnection, frame: Frame) -> None:
        if frame.kind not in (Kind.REPLY, Kind.OFFER, Kind.REFUSAL, Kind.BUSY, Kind.READY):
            raise MalformedMessage(f"frame kind {frame.kind} is not valid from a site")
        name = connection.site_name
        hub_round = self._rounds.get(name)
        if frame.kind == Kind.READY and not self._presence.is_available(name):
            self._presence.mark_responsive(name)
            if hub_round:
                hub_round.resync_site(connection)
        elif frame.kind != Kind.READY and hub_round and hub_round.round_token == frame.round_token:
            hub_round.handle_frame(connection, frame)
        else:
            connection.count_unexpected_frame()

    def _emit_event(self, event: Event) -> None:
        if isinstance(event, Refused):
            self.refusals[event.site] = event.reason
        try:
            if self._on_event:
                self._on_event(event)
        except Exception as error:
            self._presence.fail_waiters(error)


def _compute_deadline(timeout: float | None) -> float:
    seconds = _UNLIMITED_SECONDS if timeout is None else validate_float(timeout, "timeout", 0)
    return asyncio.get_running_loop().time() + seconds
