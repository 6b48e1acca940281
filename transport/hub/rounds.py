"""One round at the hub: it sends each phase's requests, and collects replies until the phase's deadline."""

import asyncio
import math
import os
from collections import deque
from collections.abc import Iterable

from secagg.errors import MalformedMessage, ProtocolViolation, RoundAborted
from secagg.protocol.messages import Buffer, Phase
from secagg.protocol.server import Server
from secagg.transport.errors import TransportError
from secagg.transport.events import OnEvent, PhaseBegan, PhaseEnded, Reason, Refused
from secagg.transport.frames import NO_ROUND_TOKEN, Frame, Kind, pack_milliseconds, unpack_milliseconds
from secagg.transport.hub.listener import HubConnection
from secagg.transport.hub.presence import PresenceTracker
from secagg.transport.hub.spool import Spool, UploadBuffer
from secagg.transport.hub.uploads import UploadReceiver
from secagg.transport.limits import Deadlines
from secagg.transport.machines import ServerMachine
from secagg.transport.websocket.connection import MAX_FRAME_BYTES

_REASONS = {reason.encode(): reason for reason in Reason}


class HubRound[Result]:
    """Only `run` calls the state machine. The hub calls the other methods when a site connects, leaves or sends."""

    def __init__(
        self,
        server: ServerMachine[Result],
        context: bytes,
        presence: PresenceTracker,
        spool: Spool,
        emit_event: OnEvent,
    ) -> None:
        self.round_token = os.urandom(len(NO_ROUND_TOKEN))
        # With a session, the first phase of a `Server` may involve only a part of the cohort.
        self.cohort = tuple(server.round.names if isinstance(server, Server) else server.waiting)
        self.uploads = UploadReceiver(spool, presence)
        self._max_dropouts = server.round.plan.dropouts if isinstance(server, Server) else len(self.cohort)
        self._server = server
        self._context = context
        self._presence = presence
        self._spool = spool
        self._emit_event = emit_event
        self._active_sites = set(self.cohort)
        self._context_recipients = set(self.cohort)  # the sites that may still need the context
        self._steps = dict.fromkeys(self.cohort, -1)  # the index of each site's latest request
        self._reply_limit = 0
        self._bytes_in = 0
        self._bytes_out = 0
        self._phase_deadline = 0.0
        self._is_uploading = False
        self._pending_requests: dict[str, bytes] = {}
        self._busy_sites: set[str] = set()
        self._replies: deque[tuple[str, Buffer | UploadBuffer]] = deque()
        self._refusals: dict[str, Reason] = {}

    async def run(self, deadlines: Deadlines) -> Result:
        try:
            requests = self._build_requests()
            while True:
                await self._run_phase(requests, deadlines.get_seconds(self._server.phase))
                self._presence.raise_if_failed()  # `on_event` may have failed to log the phase
                result, requests = await asyncio.to_thread(self._advance_server)
                if result is not None:
                    return result
        except RoundAborted as error:
            self._add_dropouts_to_error(error)
            raise
        finally:
            self._drop_sites(self.cohort)
            for _, reply in self._replies:
                if isinstance(reply, UploadBuffer):
                    reply.discard()
            self._spool.free_idle_buffers()

    def resync_site(self, connection: HubConnection) -> None:
        """Send a site that has just become available its pending request and the rest of the context."""
        name = connection.site_name
        is_resuming = connection.login_request.round_token == self.round_token
        if not is_resuming:  # a restarted site would offer other bytes
            self.uploads.discard_upload(name)
        self._send_request(connection)
        is_starting = name in self._pending_requests and self._steps[name] == 0
        if name in self._context_recipients and (is_resuming or is_starting):
            self._send_context(connection)

    def has_site(self, name: str) -> bool:
        return name in self._active_sites

    def handle_frame(self, connection: HubConnection, frame: Frame) -> None:
        name = connection.site_name
        if frame.kind == Kind.REFUSAL and name in self._active_sites:
            reason = _REASONS.get(bytes(frame.chunk))
            if reason is None:
                raise MalformedMessage("a REFUSAL frame has no known reason")
            self._record_refusal(name, reason)
        elif name not in self._pending_requests or frame.step != self._steps[name]:
            connection.count_unexpected_frame()
        elif frame.kind == Kind.BUSY:
            self._handle_busy(connection, frame)
        elif frame.size > self._reply_limit:
            raise MalformedMessage(f"a reply of {frame.size} bytes exceeds this phase's limit of {self._reply_limit}")
        elif len(frame.chunk) == frame.size <= MAX_FRAME_BYTES and not self.uploads.is_receiving(name):
            self.uploads.discard_upload(name)
            self._enqueue_reply(name, frame.chunk, frame.size)
        elif upload := self.uploads.handle_frame(connection, frame):
            self._enqueue_reply(name, upload, upload.size)

    def _handle_busy(self, connection: HubConnection, frame: Frame) -> None:
        seconds = unpack_milliseconds(frame.chunk)
        remaining = self._phase_deadline - connection.loop.time()
        if connection.site_name in self._busy_sites:
            connection.count_unexpected_frame()
        self._busy_sites.add(connection.site_name)
        if seconds <= remaining:
            connection.expect_silence(seconds)
            return
        cause = (
            f"its step takes {seconds:g} s, and the upload deadline is in {remaining:.3g} s: "
            "raise the deadline (network.upload_seconds)"
        )
        self._record_refusal(connection.site_name, Reason.POLICY, TransportError(cause))

    def _build_requests(self) -> dict[str, bytes]:
        return {name: self._server.request(name) for name in self._server.waiting}

    def _advance_server(self) -> tuple[Result | None, dict[str, bytes]]:
        result = self._server.advance()
        requests = self._build_requests() if result is None else {}
        return result, requests

    async def _run_phase(self, requests: dict[str, bytes], timeout: float) -> None:
        loop = asyncio.get_running_loop()
        phase = self._server.phase
        recipients = tuple(name for name in requests if name in self._active_sites)
        self._emit_event(PhaseBegan(self._server, phase, recipients))
        self._presence.raise_if_failed()  # send no request of a phase that `on_event` failed to log
        start_time = loop.time()
        self._reply_limit = self._server.reply_limit
        self._phase_deadline = start_time + timeout
        self._is_uploading = phase is Phase.UPLOAD
        # Available sites come first, so that `get_reconnect_deadline` need not scan the others after each reply.
        for name in sorted(recipients, key=self._presence.is_available, reverse=True):
            self._pending_requests[name] = requests[name]
            self._steps[name] += 1
            if self._presence.is_available(name):
                connection = self._presence.connections[name]
                self._send_request(connection)
                if self._steps[name] == 0:
                    self._send_context(connection)
        answered = await self._collect_replies()
        self._spool.free_idle_buffers()
        if phase is Phase.UPLOAD:
            self._context_recipients.clear()
        event = PhaseEnded(
            self._server,
            phase,
            seconds=loop.time() - start_time,
            bytes_in=self._bytes_in,
            bytes_out=self._bytes_out,
            answered=tuple(sorted(answered)),
            missing=tuple(name for name in requests if name not in answered),
        )
        self._bytes_in = 0
        self._bytes_out = 0
        self._emit_event(event)

    async def _collect_replies(self) -> set[str]:
        """Deliver replies until none is pending, and return the sites whose replies the server accepted."""
        answered = set()
        while self._pending_requests or self._replies:
            await self._presence.wait_until(
                lambda: -math.inf if self._replies or self.uploads.storage_error else self._get_reply_deadline()
            )
            if self.uploads.storage_error:
                raise self.uploads.storage_error
            if asyncio.get_running_loop().time() >= self._get_reply_deadline():
                late_sites = list(self._pending_requests)
                self._drop_sites(late_sites)  # replies that arrived in time are still delivered
                self._presence.mark_unresponsive(late_sites)
            for _ in range(len(self._replies)):
                name, reply = self._replies.popleft()
                if await self._deliver_reply(name, reply):
                    answered.add(name)
        return answered

    def _get_reply_deadline(self) -> float:
        """Return when the pending sites are dropped. Unresponsive ones are awaited only if the round needs them."""
        spare_count = self._max_dropouts - (len(self.cohort) - len(self._active_sites))
        are_required = 0 <= spare_count < len(self._pending_requests)
        deadline = self._presence.get_reconnect_deadline(self._pending_requests, skip_unresponsive=not are_required)
        return min(self._phase_deadline, deadline)

    def _send_request(self, connection: HubConnection) -> None:
        request = self._pending_requests.get(connection.site_name)
        if request is None:
            return
        step = self._steps[connection.site_name]
        if self._is_uploading:
            remaining = self._phase_deadline - connection.loop.time()
            connection.send_body(Kind.DEADLINE, pack_milliseconds(remaining), self.round_token, step)
        connection.send_body(Kind.REQUEST, request, self.round_token, step)
        self._bytes_out += len(request)

    def _send_context(self, connection: HubConnection) -> None:
        start = 0
        if connection.login_request.round_token == self.round_token:
            start = min(connection.login_request.context_received, len(self._context))
        connection.send_body(Kind.CONTEXT, self._context, self.round_token, start=start)
        self._bytes_out += len(self._context) - start

    def _enqueue_reply(self, name: str, reply: Buffer | UploadBuffer, size: int) -> None:
        del self._pending_requests[name]
        self._bytes_in += size
        self._replies.append((name, reply))
        self._presence.notify_waiters()

    async def _deliver_reply(self, name: str, reply: Buffer | UploadBuffer) -> bool:
        """Pass `reply` to the server, and return whether it was accepted."""
        is_accepted = False
        try:
            if isinstance(reply, UploadBuffer):
                await asyncio.to_thread(self._server.receive, name, await reply.read_all())
            else:
                self._server.receive(name, reply)  # a short reply costs less than a thread switch
            is_accepted = True
        except ProtocolViolation as error:
            self._record_refusal(name, Reason.PROTOCOL, error)
        finally:
            if isinstance(reply, UploadBuffer):
                reply.discard(reuse=is_accepted)
        return is_accepted

    def _record_refusal(self, name: str, reason: Reason, error: Exception | None = None) -> None:
        self._refusals[name] = reason
        self._drop_sites([name])
        self._emit_event(Refused(self._server, name, reason, error))

    def _drop_sites(self, names: Iterable[str]) -> None:
        for name in self._active_sites.intersection(names):
            self._active_sites.remove(name)
            self._context_recipients.discard(name)
            self._pending_requests.pop(name, None)
            self.uploads.discard_upload(name)
            if self._presence.is_available(name) and self._steps[name] >= 0:
                connection = self._presence.connections[name]
                connection.cancel_sends(self.round_token)
                connection.send_frame(Frame(Kind.END, self.round_token))
        self._presence.notify_waiters()

    def _add_dropouts_to_error(self, error: RoundAborted) -> None:
        """Name the refusals, which no machine knows, and the missing sites if the machine did not."""
        error.missing = error.missing or tuple(sorted(set(self.cohort) - self._active_sites))
        if self._refusals:
            refusals = ", ".join(f"{name}: {reason}" for name, reason in sorted(self._refusals.items()))
            error.cause += f"; refused by {refusals:.400}"
