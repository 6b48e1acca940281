"""Fuzz targets for the transport: a proxy's reply, both ends of a WebSocket, frames, logins and a sum's outcome."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import cache, partial
from typing import Any

from websockets.client import ClientProtocol
from websockets.server import ServerProtocol
from websockets.uri import parse_uri

from secagg import wire
from secagg.protocol.index_set import IndexSet
from secagg.transport import Limits, TransportError
from secagg.transport.frames import NO_ROUND_TOKEN, DownloadBuffer, Frame, Kind, pack_milliseconds, unpack_milliseconds
from secagg.transport.login import Challenge, Login, LoginRequest
from secagg.transport.sums.outcome import SumOutcome
from secagg.transport.websocket.client import ClientConnection
from secagg.transport.websocket.connection import Connection
from secagg.transport.websocket.messages import LOGGER, SUBPROTOCOL
from secagg.transport.websocket.proxy import _ResponseReader
from secagg.transport.websocket.server import ServerConnection
from specs.fuzz import Target
from specs.fuzz.rounds import CLIENT_NAME, SCENARIO

_FRAME_SEPARATOR = b"|||"
_CHALLENGE = Challenge(bytes(32), 1 << 20)
_READ_BYTES = 100  # so that headers and frames span several reads


class _NullTransport(asyncio.Transport):
    """Discards what is written."""

    _is_closing = False

    def write(self, data: Any) -> None:
        pass

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        pass

    def get_write_buffer_size(self) -> int:
        return 0

    def can_write_eof(self) -> bool:
        return False

    def is_closing(self) -> bool:
        return self._is_closing

    def close(self) -> None:
        self._is_closing = True

    abort = close


class _HubConnection(ServerConnection):
    def _handle_open(self) -> None:
        pass


@cache
def _get_event_loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def _create_stream_target(read_stream: Callable[[bytes], Coroutine[Any, Any, object]], seeds: list[bytes]) -> Target:
    """`ConnectionError` is the documented error of an attempt to connect, after which a site tries again."""

    def read_input(data: bytes) -> object:
        try:
            return _get_event_loop().run_until_complete(read_stream(data))
        except ConnectionError as error:
            raise TransportError(str(error)) from None

    return Target(read_input, seeds)


def _deliver_stream(protocol: asyncio.Protocol, data: bytes) -> None:
    for start in range(0, len(data), _READ_BYTES):
        protocol.data_received(data[start : start + _READ_BYTES])
    protocol.connection_lost(None)


def _read_frames(connection: Connection[Any], data: bytes) -> None:
    """Raise the exception that aborted `connection`, since it catches all of them."""
    frames: list[Frame] = []
    connection.on_frame = frames.append
    _deliver_stream(connection, data)
    if connection.error or not frames:
        raise connection.error or ConnectionError("the stream has no frame")


def _create_client_protocol() -> ClientProtocol:
    protocol = ClientProtocol(parse_uri("ws://127.0.0.1"), subprotocols=[SUBPROTOCOL], logger=LOGGER)
    protocol.key = "A" * 22 + "=="  # the seed's response is valid for this key
    return protocol


def _record_websocket_streams() -> list[bytes]:
    """Return all that a site and a hub send: a handshake, a message, a fragmented one, a ping, a pong and a close."""
    client = _create_client_protocol()
    request = client.connect()
    client.send_request(request)
    server = ServerProtocol(subprotocols=[SUBPROTOCOL])
    server.send_response(server.accept(request))
    response = b"".join(server.data_to_send())
    client.receive_data(response)
    message = Frame(Kind.REPLY, size=4, chunk=b"body").encode()
    for protocol in (client, server):
        protocol.send_binary(message)
        protocol.send_binary(message[:9], fin=False)
        protocol.send_continuation(message[9:], fin=True)
        protocol.send_ping(b"ping")
        protocol.send_pong(bytes(4))
        protocol.send_close(1000)
    return [b"".join(client.data_to_send()), response + b"".join(server.data_to_send())]


async def _read_proxy_reply(data: bytes) -> int:
    reader = _ResponseReader()
    _deliver_stream(reader, data)
    return await reader.read_status()


async def _read_site_stream(data: bytes) -> None:
    connection = _HubConnection(Limits(), None, {"/health": lambda: "ok"})
    connection.connection_made(_NullTransport())
    _read_frames(connection, data)


async def _read_hub_stream(data: bytes) -> None:
    connection = ClientConnection(_create_client_protocol(), Limits())
    connection.connection_made(_NullTransport())
    handshake = asyncio.create_task(connection.run_handshake(), eager_start=True)
    try:
        _read_frames(connection, data)
    finally:
        await handshake


def create_frame_target() -> Target:
    def decode_frames(data: bytes) -> None:
        download = DownloadBuffer("the limit", 1 << 16)
        for frame in map(Frame.decode, data.split(_FRAME_SEPARATOR)):
            if frame.kind in (Kind.BUSY, Kind.DEADLINE):
                unpack_milliseconds(frame.chunk)
            download.add(frame)

    chunks = [Frame(Kind.CONTEXT, size=2048, offset=offset, chunk=bytes(1024)).encode() for offset in (0, 1024)]
    duration = pack_milliseconds(1)
    deadline = Frame(Kind.DEADLINE, size=len(duration), chunk=duration)
    return Target(decode_frames, [Frame(Kind.WELCOME).encode(), deadline.encode(), _FRAME_SEPARATOR.join(chunks)])


def create_login_target() -> Target:
    request = LoginRequest(CLIENT_NAME, bytes(32), SCENARIO.roster.digest, 1 << 20, NO_ROUND_TOKEN, 0)
    seed = wire.pack(Login.sign_challenge(SCENARIO.identities[CLIENT_NAME], _CHALLENGE, request))
    return Target(
        lambda data: wire.unpack(Login, data).find_close_code(_CHALLENGE, SCENARIO.roster, [bytes(32)]), [seed]
    )


def create_outcome_target() -> Target:
    return Target(
        lambda data: list(IndexSet(wire.unpack(SumOutcome, data).included, len(SCENARIO.roster))),
        [wire.pack(SumOutcome(b"\x07", "upload", 2, 3))],
    )


TARGETS: dict[str, Callable[[], Target]] = {
    "proxy-reply": partial(_create_stream_target, _read_proxy_reply, [b"HTTP/1.1 200 OK\r\nVia: 1.1 proxy\r\n\r\n"]),
    "site-stream": lambda: _create_stream_target(_read_site_stream, _record_websocket_streams()[:1]),
    "hub-stream": lambda: _create_stream_target(_read_hub_stream, _record_websocket_streams()[1:]),
    "frame": create_frame_target,
    "challenge": partial(Target, partial(wire.unpack, Challenge), [wire.pack(_CHALLENGE)]),
    "login": create_login_target,
    "outcome": create_outcome_target,
}
