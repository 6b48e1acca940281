"""Binary WebSocket messages over an asyncio transport, with keepalive pings and limits on the peer.

It drives the sans-I/O protocol objects of `websockets`, and uses only their public API.
"""

import asyncio
import logging
from contextlib import suppress
from typing import cast

from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Request, Response
from websockets.protocol import Protocol, State
from websockets.typing import Subprotocol

from secagg.errors import MalformedMessage, ProtocolViolation
from secagg.transport.limits import Limits

SUBPROTOCOL = Subprotocol("secagg.v2")
PREVIOUS_SUBPROTOCOL = Subprotocol("secagg.v1")  # recognized only to report the mismatch
NORMAL_CLOSURE = CloseCode.NORMAL_CLOSURE
GOING_AWAY = CloseCode.GOING_AWAY
CLOSE_SECONDS = 2.0
WRITE_BUFFER_BYTES = 1 << 15
MAX_BACKLOG_BYTES = 8 << 20
UNEXPECTED_FRAME_WINDOW_SECONDS = 10.0
# Each fragment costs a parser step, so a message may have only a few short ones.
SHORT_FRAGMENT_BYTES = 256
MAX_SHORT_FRAGMENTS = 64
_PING_BYTES = 4

# websockets logs payloads at DEBUG. This logger is outside the hierarchy, so no configuration can enable that level.
LOGGER = logging.Logger("secagg.transport", logging.WARNING)
LOGGER.parent = logging.getLogger("secagg.transport")


class MessageStream[Side: Protocol](asyncio.Protocol):
    """One WebSocket connection. Each message is handled as it is parsed, since a queue costs memory per connection.

    Subclasses implement `_handle_handshake` and `_handle_message`. An error in either aborts the connection.

    Attributes:
        bytes_received: All bytes read so far, after TLS decryption.
        error: Why this side aborted the connection, if it did.
        silence_end: The loop time at which the current timed step ends.
    """

    transport: asyncio.Transport

    def __init__(self, protocol: Side, limits: Limits) -> None:
        self.limits = limits
        self.loop = asyncio.get_running_loop()
        self.bytes_received = 0
        self.error: Exception | None = None
        self.silence_end = 0.0
        self._protocol = protocol
        self._closed = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._has_close_frame = False  # whether `close` sent one, or the peer did
        self._close_timer: asyncio.TimerHandle | None = None
        self._fragments = bytearray()
        self._short_fragment_count = 0
        self._ping_count = 0
        self._pong_waiters: list[tuple[int, asyncio.Future[bool]]] = []
        self._last_frame_time = self.loop.time()
        self._window_start_time = self.loop.time()
        self._unexpected_frame_count = 0

    @property
    def is_open(self) -> bool:
        return self._protocol.state is State.OPEN and not self.transport.is_closing()

    @property
    def close_code(self) -> int | None:
        """The code in the peer's close frame, 1006 if it sent none, or None until the connection is closed."""
        return self._protocol.close_code

    @property
    def close_cause(self) -> str:
        """Why the connection closed. It contains no text from the peer."""
        return str(self.error or f"the connection closed (code {self.close_code})")[:200]

    def send_message(self, message: bytes) -> None:
        """Write one message without waiting. It is dropped unless the connection is open."""
        if self.is_open:
            self._protocol.send_binary(message)
            self._flush_output()
            self._check_backlog()

    async def ping(self) -> asyncio.Future[bool]:
        """Wait for the end of an expected silence, and send a ping.

        Returns:
            A future that is true when the pong arrives, and false if the connection closes first.
        """
        while self.silence_end > self.loop.time():
            await asyncio.sleep(self.silence_end - self.loop.time())
        waiter = self.loop.create_future()
        if self.is_open:
            self._pong_waiters.append((self._send_ping(), waiter))
        else:
            waiter.set_result(False)
        return waiter

    def expect_silence(self, seconds: float) -> None:
        """Suspend pings and the silence timeout for the next `seconds`."""
        self.silence_end = self.loop.time() + seconds

    def count_unexpected_frame(self) -> None:
        """Count a frame that advanced no round, and raise `ProtocolViolation` above `max_stray_frames` per window."""
        if self.loop.time() - self._window_start_time > UNEXPECTED_FRAME_WINDOW_SECONDS:
            self._window_start_time = self.loop.time()
            self._unexpected_frame_count = 0
        self._unexpected_frame_count += 1
        if self._unexpected_frame_count > self.limits.max_stray_frames:
            raise ProtocolViolation(
                f"a flood of frames that advance no round: more than max_stray_frames={self.limits.max_stray_frames} "
                f"in {UNEXPECTED_FRAME_WINDOW_SECONDS:g} s"
            )

    def abort(self, error: Exception) -> None:
        """Close without a closing handshake. The first `error` becomes the cause."""
        self.error = self.error or error
        self.transport.abort()

    async def close(self, code: int) -> None:
        """Run the closing handshake, which may take up to `CLOSE_SECONDS`."""
        if self.is_open:
            self._has_close_frame = True
            self._protocol.send_close(code)
            self._flush_output()
        self._start_close_timer()
        await self.wait_closed()

    async def wait_closed(self) -> None:
        await self._closed.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(WRITE_BUFFER_BYTES)
        self._ping_timer = self.loop.call_later(self.limits.ping_seconds, self._send_keepalive)
        self._silence_timer = self.loop.call_later(self.limits.silence_seconds, self._check_silence)

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.receive_eof()
        self._ping_timer.cancel()
        self._silence_timer.cancel()
        if self._close_timer:
            self._close_timer.cancel()
        self._fragments = bytearray()
        self._resolve_pong_waiters(self._ping_count, False)
        self._closed.set()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        self._receive_plaintext(data)

    def eof_received(self) -> None:
        """Returning None makes asyncio close the transport, after it has written what is buffered."""
        self._start_close_timer()

    def _receive_plaintext(self, data: bytes | memoryview) -> None:
        self.bytes_received += len(data)
        if self.error and self.transport.is_closing():
            return
        try:
            self._protocol.receive_data(cast(bytes, data))  # it only appends `data` to its buffer
            self._flush_output()
            for event in self._protocol.events_received():
                self._last_frame_time = self.loop.time()
                if isinstance(event, Frame):
                    self._handle_websocket_frame(event)
                    event.data = b""  # the parser refers to its last frame until the next one is complete
                else:
                    self._handle_handshake(event)
            if self._protocol.close_expected():
                self._raise_if_parser_failed()
                self._start_close_timer()
        except Exception as error:
            self.abort(error)

    def _handle_handshake(self, message: Request | Response) -> None:
        raise NotImplementedError

    def _handle_message(self, message: bytes | bytearray | memoryview) -> None:
        raise NotImplementedError

    def _handle_websocket_frame(self, frame: Frame) -> None:
        if frame.opcode is Opcode.BINARY and frame.fin:
            self._handle_message(frame.data)
        elif frame.opcode in (Opcode.BINARY, Opcode.CONT):
            self._handle_fragment(frame)
        elif frame.opcode is Opcode.TEXT:
            raise MalformedMessage("received a text message; expected a binary one")
        else:
            self.count_unexpected_frame()
            self._check_backlog()  # the protocol has replied to a ping with a pong
            if frame.opcode is Opcode.CLOSE:
                self._has_close_frame = True
            elif frame.opcode is Opcode.PONG and len(frame.data) == _PING_BYTES:
                self._resolve_pong_waiters(int.from_bytes(frame.data), True)

    def _handle_fragment(self, frame: Frame) -> None:
        """Reassemble a message. The protocol has checked the fragments' order, and their total size."""
        self._fragments += frame.data
        if frame.fin:
            message = self._fragments
            self._fragments = bytearray()
            self._short_fragment_count = 0
            self._handle_message(message)
        elif len(frame.data) < SHORT_FRAGMENT_BYTES:
            self._short_fragment_count += 1
            if self._short_fragment_count > MAX_SHORT_FRAGMENTS:
                raise MalformedMessage(
                    f"a message has more than {MAX_SHORT_FRAGMENTS} fragments below {SHORT_FRAGMENT_BYTES} bytes"
                )

    def _raise_if_parser_failed(self) -> None:
        """Raise `MalformedMessage` if the protocol started to close by itself, which it does on invalid data."""
        if self._protocol.state is State.CLOSING and not self._has_close_frame:
            self._protocol.receive_eof()  # `close_exc` is available only in the closed state
            close_frame = self._protocol.close_exc.sent
            reason = close_frame.reason if close_frame else ""
            raise MalformedMessage(f"invalid WebSocket data: {reason:.100}")

    def _flush_output(self) -> None:
        for data in self._protocol.data_to_send():
            if self.transport.is_closing():
                return
            if data:
                self._write_plaintext(data)
            else:  # empty data means the end of the stream
                self._write_eof()

    def _write_plaintext(self, data: bytes) -> None:
        self.transport.write(data)

    def _write_eof(self) -> None:
        if self.transport.can_write_eof():
            with suppress(OSError):
                self.transport.write_eof()
        else:
            self.transport.close()  # asyncio's TLS cannot be half-closed

    def _start_close_timer(self) -> None:
        if not (self._close_timer or self._closed.is_set()):
            self._close_timer = self.loop.call_later(CLOSE_SECONDS, self.transport.abort)

    def _send_ping(self) -> int:
        self._ping_count += 1
        self._protocol.send_ping(self._ping_count.to_bytes(_PING_BYTES))
        self._flush_output()
        return self._ping_count

    def _resolve_pong_waiters(self, last_ping_number: int, has_pong: bool) -> None:
        """A pong also answers all earlier pings (RFC 6455 §5.5.3)."""
        while self._pong_waiters and self._pong_waiters[0][0] <= last_ping_number:
            _, waiter = self._pong_waiters.pop(0)
            if not waiter.done():
                waiter.set_result(has_pong)

    def _send_keepalive(self) -> None:
        # Pings that queued up during a timed step, or behind a full write buffer, would arrive as a flood.
        delay = self.silence_end - self.loop.time()
        if delay <= 0:
            delay = self.limits.ping_seconds
            if self.is_open and self._writable.is_set():
                self._send_ping()
        self._ping_timer = self.loop.call_later(delay, self._send_keepalive)

    def _check_backlog(self) -> None:
        if not self.transport.is_closing() and self.transport.get_write_buffer_size() > MAX_BACKLOG_BYTES:
            self.abort(ProtocolViolation(f"the peer does not read: more than {MAX_BACKLOG_BYTES} bytes are unsent"))

    def _check_silence(self) -> None:
        # Any frame resets the timeout, since a pong can be queued behind a long body.
        deadline = max(self._last_frame_time, self.silence_end) + self.limits.silence_seconds
        if self.loop.time() >= deadline:
            self.abort(TimeoutError(f"no frame was received for silence_seconds={self.limits.silence_seconds:g}"))
        else:
            self._silence_timer = self.loop.call_at(deadline, self._check_silence)
