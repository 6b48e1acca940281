"""The WebSocket layer: back-pressure, pings, invalid handshakes and proxies."""

import ast
import asyncio
import itertools
import ssl
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from secagg import InputError, transport
from secagg.transport import Disconnected, Limits, Rejected, TransportError
from secagg.transport.frames import Kind
from secagg.transport.hub import listener
from secagg.transport.websocket.connection import MAX_FRAME_BYTES
from tests.support.network import parametrize_scheme, receive_frame, wait_until

SINGLE_ATTEMPT = Limits(give_up_seconds=1e-9)


def test_only_websocket_package_imports_websockets():
    root = Path(transport.__file__).parent
    directories = set()
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom) and ast.unparse(node).split()[1].startswith("websockets"):
                directories.add(path.parent)
    assert directories == {root / "websocket"}


async def test_long_body_waits_for_slow_reader(network):
    hub = await network.start_hub()
    socket = await network.log_in("e")
    socket.transport.pause_reading()
    network.spawn_task(hub.finish(bytes(32 << 20)))
    await asyncio.sleep(0.3)
    assert hub._connections["e"].transport.get_write_buffer_size() <= 2 * MAX_FRAME_BYTES
    socket.transport.resume_reading()
    while not (await receive_frame(socket, Kind.FINISH)).is_last:
        pass


@parametrize_scheme("ws")
async def test_large_roster_uses_shorter_frames_in_both_directions(network, monkeypatch):
    monkeypatch.setattr(listener, "LARGE_ROSTER_SIZE", len(network.roster))
    hub = await network.start_hub()
    _, challenge = await network.open_socket()
    assert challenge.max_message_bytes == listener.LARGE_ROSTER_FRAME_BYTES
    socket = await network.log_in("e")
    network.spawn_task(hub.finish(bytes(MAX_FRAME_BYTES)))
    assert len(await socket.recv()) == listener.LARGE_ROSTER_FRAME_BYTES


async def test_hub_ping_ignores_announced_silence(network):
    hub = await network.start_hub()
    socket = await network.log_in("e")
    hub._connections["e"].expect_silence(1000)
    await hub.ping("e")
    socket.transport.abort()
    with pytest.raises(TransportError, match="closed before its pong"):
        await hub.ping("e")
    with pytest.raises(TransportError, match="not connected"):
        await hub.ping("a")


async def test_no_ping_is_sent_during_announced_silence(network):
    hub = await network.start_hub(limits=Limits(ping_seconds=0.01, silence_seconds=0.2))
    await network.log_in("e")
    connection = hub._connections["e"]
    connection.expect_silence(1000)
    await asyncio.sleep(0.1)  # for a pong that is already in transit
    previous_bytes = connection.bytes_received
    await asyncio.sleep(0.4)
    assert connection.bytes_received == previous_bytes
    assert not network.get_events(Disconnected)


@pytest.mark.parametrize(
    ("request_bytes", "status", "cause"),
    [
        (b"junk\r\n\r\n", b"", "no valid WebSocket handshake"),
        (b"GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n", b"426", "no valid WebSocket handshake"),
        (b"GET / HTTP/1.1\r\n\r\n\xff\xff", b"", "the HTTP request is followed by invalid data"),
        (b"GET /failing HTTP/1.1\r\n\r\n", b"500", None),
    ],
)
async def test_hub_survives_failed_http_request(network, request_bytes, status, cause):
    hub = await network.start_hub(pages={"/failing": lambda: 1 / 0})
    reader, writer = await asyncio.open_connection("127.0.0.1", hub.port, ssl=network.site_tls)
    writer.write(request_bytes)
    assert (await reader.read())[9:12] == status
    writer.close()
    await network.connect_sites("a")
    await wait_until(lambda: cause is None or network.get_events(Rejected))
    assert [event.cause for event in network.get_events(Rejected)] == ([cause] if cause else [])


@parametrize_scheme("wss")
@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (b"HTTP/1.0 407 Proxy Authentication Required\r\n\r\n", "no hub that supports .* HTTP status 407"),
        (b"HTTP/1.1 503 Service Unavailable\r\n\r\n", "no hub at .* HTTP status 503"),
        (b"junk\r\n\r\n", "no hub at .* no valid HTTP response"),
        (b"", "no hub at .* no valid HTTP response"),
        (b"HTTP/1.1 200 OK\r\n\r\n", "no hub at"),
    ],
)
async def test_proxy_failure_is_reported(network, response, cause):
    async def reject_tunnel(reader, writer):
        requests.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(response)
        writer.close()

    requests = []
    await network.start_hub()
    port = await network.start_tcp_server(reject_tunnel)
    with pytest.raises(TransportError, match=cause):
        await network.start_site("a", proxy=f"http://user:p%40ss@127.0.0.1:{port}", limits=SINGLE_ATTEMPT)
    assert b"\r\nProxy-Authorization: Basic dXNlcjpwQHNz\r\n" in requests[0]


@parametrize_scheme("wss")
async def test_https_proxy_carries_round(network, certificates, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates.ca))  # a proxy is verified against the system's authorities
    await network.start_hub()
    port = await network.start_tcp_server(network.run_http_tunnel, network.hub_tls)
    await network.connect_sites(proxy=f"https://127.0.0.1:{port}")
    await network.run_round()


@parametrize_scheme("wss")
async def test_socks_proxy_requires_python_socks(network, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_socks", None)
    hub = await network.start_hub()
    with pytest.raises(InputError, match="python-socks"):
        await network.start_site("a", proxy=f"socks5://127.0.0.1:{hub.port}")


@parametrize_scheme("wss")
async def test_socks5_proxy_carries_round(network):
    async def run_socks_tunnel(reader, writer):
        """Accept a request for an IPv4 address without authentication (RFC 1928), and connect it to the hub."""
        _, method_count = await reader.readexactly(2)
        await reader.readexactly(method_count)
        writer.write(b"\5\0")
        network.proxy_requests.append(await reader.readexactly(10))
        writer.write(b"\5\0\0\1" + bytes(6))
        await network.forward_to_hub(reader, writer)

    pytest.importorskip("python_socks")
    hub = await network.start_hub()
    await network.connect_sites(proxy=f"socks5://127.0.0.1:{await network.start_tcp_server(run_socks_tunnel)}")
    await network.run_round()
    assert network.proxy_requests == [b"\5\1\0\1\x7f\0\0\1" + hub.port.to_bytes(2)] * 5


@parametrize_scheme("wss")
async def test_socks5h_proxy_receives_credentials_and_host_name_and_may_refuse(network):
    async def refuse_tunnel(reader, writer):
        """Select password authentication (RFC 1929), accept it, and answer the request with "not allowed"."""
        for response in (b"\5\2", b"\1\0", b"\5\2\0\1" + bytes(6)):
            requests.append(await reader.read(1000))
            writer.write(response)

    pytest.importorskip("python_socks")
    requests = []
    hub = await network.start_hub()
    proxy = f"socks5h://user:p%40ss@127.0.0.1:{await network.start_tcp_server(refuse_tunnel)}"
    with pytest.raises(TransportError, match="cannot connect through the SOCKS proxy"):
        await network.start_site("a", url=f"wss://localhost:{hub.port}", proxy=proxy, limits=SINGLE_ATTEMPT)
    assert requests[1:] == [b"\1\4user\4p@ss", b"\5\1\0\3\x09localhost" + hub.port.to_bytes(2)]


@parametrize_scheme("wss")
@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_round_survives_split_and_corrupted_tls_records(network, version):
    async def forward_upstream(reader, writer):
        hub_reader, hub_writer = await asyncio.open_connection("127.0.0.1", hub.port)
        network.abort_at_exit(hub_writer)
        network.spawn_task(copy_downstream(hub_reader, writer))
        while data := bytearray(await reader.read(997)):
            if next(read_counts) == 100:
                data[-1] ^= 1
            hub_writer.write(data)
            await asyncio.sleep(0)

    async def copy_downstream(hub_reader, writer):
        with suppress(OSError):
            while data := await hub_reader.read(1 << 16):
                writer.write(data)
        writer.transport.abort()

    read_counts = itertools.count()
    network.vector_length = 50_000
    network.site_tls.maximum_version = version
    hub = await network.start_hub()
    await network.connect_sites("abcd")
    await network.connect_sites("e", url=network.format_url(await network.start_tcp_server(forward_upstream)))
    await network.run_round()
    assert [event.cause for event in network.get_events(Disconnected)] == ["invalid TLS data"]
    assert await hub.finish() == network.names
