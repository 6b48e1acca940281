"""A site's state across connections: the reconnection loop, the current round, and the final payload."""

import asyncio
import errno
import logging
import random
from collections.abc import Callable
from functools import partial

from secagg.encoding.base import Update
from secagg.errors import MalformedMessage, ProtocolViolation
from secagg.protocol.policy import TimedStep
from secagg.transport.errors import ConnectTimeout, LoginRefused, TransportError
from secagg.transport.events import Connected, Disconnected, Event, OnEvent, Reason, Refused
from secagg.transport.frames import NO_ROUND_TOKEN, DownloadBuffer, Frame, Kind
from secagg.transport.limits import Limits
from secagg.transport.login import LoginCloseCode
from secagg.transport.machines import ClientMachine
from secagg.transport.site.connector import Connector
from secagg.transport.site.rounds import SiteRound
from secagg.transport.site.worker import Worker
from secagg.transport.websocket.client import ClientConnection
from secagg.transport.websocket.messages import GOING_AWAY, NORMAL_CLOSURE

INITIAL_BACKOFF_SECONDS = 0.05
_logger = logging.getLogger("secagg.transport")


class SiteSession[Machine: ClientMachine]:
    """One call of `participate`. Create it on the event loop that runs it."""

    def __init__(
        self,
        name: str,
        connector: Connector,
        new_client: Callable[[bytes], Machine],
        compute: Callable[[Machine, bytes], Update | TimedStep],
        limits: Limits,
        on_event: OnEvent | None,
    ) -> None:
        self._name = name
        self._connector = connector
        self._limits = limits
        self._on_event = on_event or _log_refusal
        self._loop = asyncio.get_running_loop()
        self._worker = Worker(name, new_client, compute, self._emit_event, self._fail_session)
        self._round: SiteRound[Machine] | None = None
        self._final_buffer = DownloadBuffer("max_context_bytes", limits.max_context_bytes)
        self._final_payload: bytes | None = None
        self._error: BaseException | None = None
        self._finished = asyncio.Event()
        self._probe_task: asyncio.Task[None] | None = None
        self._last_login: ClientConnection | None = None  # the latest connection that received WELCOME

    async def run(self) -> bytes:
        connection_task = asyncio.create_task(self._maintain_connection())
        try:
            try:
                await self._finished.wait()
            finally:
                self._end_round()
                self._cancel_probe_reply()
                connection_task.cancel()
                await asyncio.wait([connection_task])
            if not self._error:
                await self._worker.wait_idle()  # so that the caller may modify what `compute` uses
        finally:
            self._worker.close()
        if self._error:
            raise self._error
        return self._final_payload or b""

    async def _maintain_connection(self) -> None:
        delay = INITIAL_BACKOFF_SECONDS
        last_contact_time = self._loop.time()
        timeout = self._limits.give_up_seconds
        try:
            while not self._finished.is_set():
                previous_login = self._last_login
                start_time = self._loop.time()
                cause = await self._run_connection()
                if self._last_login is not previous_login:
                    last_contact_time = self._loop.time()
                    # Keep backing off from a hub that disconnects immediately.
                    if last_contact_time - start_time > delay:
                        delay = INITIAL_BACKOFF_SECONDS
                self._emit_event(Disconnected(self._name, cause))
                if self._loop.time() - last_contact_time >= timeout:
                    raise ConnectTimeout(f"no hub at {self._connector.address} for {timeout:g} s: {cause}")
                await asyncio.sleep(delay * random.SystemRandom().uniform(0.5, 1))
                delay = min(2 * delay, self._limits.backoff_seconds)
        except Exception as error:
            self._fail_session(error)

    async def _run_connection(self) -> str:
        """Connect, log in, and wait until the connection is lost. Return the cause, or raise if it is permanent."""
        try:
            connection = await self._connector.connect()
        except OSError as error:
            if error.errno == errno.EMFILE and not self._last_login:  # later, a shortage may be transient
                raise TransportError(
                    "cannot connect: this process has no free file descriptor; raise `ulimit -n`"
                ) from None
            return f"{str(error) or type(error).__name__:.200}"
        try:
            round_token = self._round.round_token if self._round else NO_ROUND_TOKEN
            context_received = self._round.context_buffer.received_bytes if self._round else 0
            handle_frame = partial(self._handle_frame, connection)
            await self._connector.log_in(connection, round_token, context_received, handle_frame)
            await connection.wait_closed()
        except TimeoutError:
            return f"the hub sent no challenge within {self._limits.login_seconds:g} s"
        except asyncio.CancelledError:
            await connection.close(GOING_AWAY if self._final_payload is None else NORMAL_CLOSURE)
            raise
        finally:
            if not connection.transport.is_closing():
                connection.transport.abort()
        if connection.error and not isinstance(connection.error, TimeoutError):
            raise connection.error
        if connection.close_code not in tuple(LoginCloseCode):
            return connection.close_cause
        close_code = LoginCloseCode(connection.close_code)
        # The hub may not yet have detected that this site's previous connection is lost.
        if close_code is LoginCloseCode.ALREADY_CONNECTED and self._last_login:
            return str(close_code)
        raise LoginRefused(f"{self._connector.address} refused {self._name!r}: {close_code!s}", close_code)

    def _handle_frame(self, connection: ClientConnection, frame: Frame) -> None:
        if self._finished.is_set():
            return
        is_first_frame = connection is not self._last_login
        if (frame.kind == Kind.WELCOME) != is_first_frame:
            raise ProtocolViolation("WELCOME must be the hub's first frame, and must be sent only once")
        if frame.kind == Kind.WELCOME:
            self._last_login = connection
            self._emit_event(Connected(self._name))
        elif frame.kind == Kind.FINISH:
            self._end_round()
            self._final_payload = self._final_buffer.add(frame)
            if self._final_payload is not None:
                self._finished.set()
        elif frame.kind == Kind.PROBE:
            connection.count_unexpected_frame()  # limits the rate of repeats
            self._cancel_probe_reply()
            self._probe_task = asyncio.create_task(self._reply_to_probe(connection))
        elif frame.kind in (Kind.REQUEST, Kind.CONTEXT, Kind.PROCEED, Kind.END, Kind.DEADLINE):
            self._handle_round_frame(connection, frame)
        else:
            raise MalformedMessage(f"frame kind {frame.kind} is not valid from a hub")

    async def _reply_to_probe(self, connection: ClientConnection) -> None:
        """Send READY at the time at which this site could start a new round, which the hub can observe anyway.

        A timed step blocks this loop until its reply time, so READY does not reveal when its work ended.
        """
        await self._worker.wait_idle()
        connection.send_frame(Frame(Kind.READY))

    def _cancel_probe_reply(self) -> None:
        if self._probe_task:
            self._probe_task.cancel()

    def _handle_round_frame(self, connection: ClientConnection, frame: Frame) -> None:
        if self._round and self._round.round_token == frame.round_token:
            if frame.kind == Kind.END:
                self._end_round()
            else:
                self._round.handle_frame(connection, frame)
        elif frame.kind not in (Kind.REQUEST, Kind.DEADLINE) or frame.offset:
            connection.count_unexpected_frame()
        elif frame.step > 0:
            connection.count_unexpected_frame()
            if frame.kind == Kind.REQUEST:
                connection.send_body(Kind.REFUSAL, Reason.LOST.encode(), frame.round_token)
        else:
            if self._round:
                connection.count_unexpected_frame()  # a hub sends END before it starts the next round
            self._end_round()
            self._round = SiteRound(frame.round_token, self._worker, self._limits)
            self._round.handle_frame(connection, frame)

    def _end_round(self) -> None:
        if self._round:
            self._round.stop()
        self._round = None

    def _emit_event(self, event: Event) -> bool:
        """Call `on_event`, and return whether the session continues."""
        try:
            self._on_event(event)
        except Exception as error:
            self._fail_session(error)
        return self._error is None

    def _fail_session(self, error: BaseException) -> None:
        self._error = self._error or error
        self._finished.set()


def _log_refusal(event: Event) -> None:
    """The default `on_event`. The hub learns only the reason, so the error would otherwise be reported nowhere."""
    if isinstance(event, Refused):
        _logger.warning("%r refused a round (%s)", event.site, event.reason, exc_info=event.error)
