"""The transport's frames over one WebSocket connection, as both sides use it."""

import asyncio
from collections.abc import Callable

from websockets.protocol import Protocol

from secagg.pages import keep_freed_pages
from secagg.protocol.messages import Buffer
from secagg.transport.frames import HEADER, NO_ROUND_TOKEN, Frame, Kind
from secagg.transport.limits import Limits
from secagg.transport.websocket.messages import MessageStream

MAX_FRAME_BYTES = 1 << 17  # smaller frames cost time, and larger ones cost memory for every connection
# Two such frames fit in one read of asyncio. The size is no multiple of 4 KiB, because a frame's copies would then lie
# at almost equal page offsets, where glibc's memcpy is several times slower on AMD Zen.
SENT_FRAME_BYTES = MAX_FRAME_BYTES - 2048

keep_freed_pages()


class Connection[Side: Protocol](MessageStream[Side]):
    """The peer's first message belongs to the login. Once `on_frame` is set, it receives each message as a frame."""

    def __init__(self, protocol: Side, limits: Limits) -> None:
        super().__init__(protocol, limits)
        self.on_frame: Callable[[Frame], None] | None = None
        self.chunk_bytes = min(SENT_FRAME_BYTES, limits.max_message_bytes) - HEADER.size
        self._first_message: asyncio.Future[bytes | None] = self.loop.create_future()
        self._send_tasks: dict[asyncio.Task[None], bytes] = {}  # to the round token of each body

    async def receive_first_message(self) -> bytes | None:
        """Return the peer's first message, or None if the connection closes before it arrives."""
        return await self._first_message

    def apply_peer_limit(self, max_message_bytes: int) -> None:
        self.chunk_bytes = min(self.chunk_bytes, max_message_bytes - HEADER.size)

    def send_frame(self, frame: Frame) -> None:
        """Write one frame without waiting. It is dropped unless the connection is open."""
        self.send_message(frame.encode())

    def send_body(
        self, kind: Kind, body: bytes, round_token: bytes = NO_ROUND_TOKEN, step: int = 0, start: int = 0
    ) -> None:
        """Send `body` from offset `start`: the first chunk now, and the others as fast as the peer reads them."""
        view = memoryview(body).cast("B")
        chunk_bytes = self.chunk_bytes

        def send_chunk(offset: int) -> None:
            self.send_frame(Frame(kind, round_token, step, len(view), offset, view[offset : offset + chunk_bytes]))

        async def send_remaining_chunks() -> None:
            for offset in range(start + chunk_bytes, len(view), chunk_bytes):
                await self._writable.wait()
                if not self.is_open:
                    return
                send_chunk(offset)
                await asyncio.sleep(0)  # `wait` yields to other tasks only if the write buffer is full

        send_chunk(start)
        if self.is_open and start + chunk_bytes < len(view):
            task = self.loop.create_task(send_remaining_chunks())
            self._send_tasks[task] = round_token
            task.add_done_callback(self._send_tasks.pop)

    def cancel_sends(self, round_token: bytes) -> None:
        """Stop sending the bodies of one round."""
        for task, task_round_token in self._send_tasks.items():
            if task_round_token == round_token:
                task.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if not self._first_message.done():
            self._first_message.set_result(None)
        for task in self._send_tasks:
            task.cancel()

    def _handle_message(self, message: Buffer) -> None:
        if self.on_frame:
            self.on_frame(Frame.decode(message))
        elif self._first_message.done():
            self.count_unexpected_frame()
        else:
            self._first_message.set_result(bytes(message))
