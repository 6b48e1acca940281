"""The hub aborts each kind of invalid traffic, and the other sites finish long before any deadline."""

import asyncio
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed

from secagg import StorageError
from secagg.transport import Disconnected, Limits, Reason, Rejected
from secagg.transport.frames import Frame, Kind
from tests.support.network import parametrize_scheme, receive_frame, wait_until

LONG_TIMEOUTS = {"login_seconds": 1000, "reconnect_seconds": 1000, "silence_seconds": 1000}


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"\xc1garbage", "bad Login"),
        (b"\x92\x96" + b"\x91" * 5000, "bad Login"),
        (bytes(100_000), "bytes before logging in"),
        ("text", "text message"),
    ],
    ids=["garbage", "nested", "oversized", "text"],
)
async def test_hub_rejects_invalid_first_message(network, message, cause):
    await network.start_hub(limits=Limits(**LONG_TIMEOUTS))
    await network.connect_sites()
    socket, _ = await network.open_socket()
    with suppress(ConnectionClosed):
        await socket.send(message)
    await network.run_round()
    await socket.wait_closed()
    assert [cause in event.cause for event in network.get_events(Rejected)] == [True]


def encode_reply(request, size, chunk=b"", kind=Kind.REPLY):
    return Frame(kind, request.round_token, request.step, size, 0, chunk).encode()


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (lambda request: [b"junk"], "shorter than its header"),
        (lambda request: [encode_reply(request, 0, kind=Kind.FINISH)], "not valid from a site"),
        (lambda request: [bytes(2 << 20)], "exceeds limit"),
        (lambda request: [encode_reply(request, 1 << 60, kind=Kind.OFFER)], "exceeds this phase's limit"),
        (lambda request: [encode_reply(request, 100, b"x")], "non-final chunk"),
        (lambda request: [encode_reply(request, 3, b"why", Kind.REFUSAL)], "no known reason"),
        (lambda request: [Frame(Kind.REPLY).encode()] * 2500, "flood"),
        (lambda request: [None] * 2500, "flood"),
    ],
    ids=["garbage", "kind", "oversized", "declared size", "short chunk", "reason", "flood", "pongs"],
)
async def test_hub_aborts_site_with_invalid_framing(network, messages, cause):
    await network.start_hub(limits=Limits(**LONG_TIMEOUTS))
    await network.connect_sites("abcd")
    socket = await network.log_in("e")
    round_task = network.spawn_task(network.run_round("abcd"))
    with suppress(ConnectionClosed):
        for message in messages(await receive_frame(socket, Kind.REQUEST)):
            await (socket.send(message) if message else socket.pong())
    await round_task
    [event] = network.get_events(Disconnected)
    assert event.site == "e"
    assert cause in event.cause


async def test_deeply_nested_reply_drops_sender(network):
    hub = await network.start_hub()
    await network.connect_sites("abcd")
    socket = await network.log_in("e")
    round_task = network.spawn_task(network.run_round("abcd"))
    await socket.send(encode_reply(await receive_frame(socket, Kind.REQUEST), 202, b"\x02\x93" + b"\x91" * 200))
    await round_task
    assert hub.refusals == {"e": Reason.PROTOCOL}


async def open_idle_connection(network, tls):
    reader, writer = await asyncio.open_connection("127.0.0.1", network.hub.port, ssl=tls)
    network.abort_at_exit(writer)

    async def wait_closed():
        with suppress(OSError):
            await reader.read()

    return network.spawn_task(wait_closed())


async def test_idle_connections_time_out(network):
    await network.start_hub(limits=Limits(login_seconds=0.5))
    socket, _ = await network.open_socket()
    await asyncio.gather(
        await open_idle_connection(network, None),
        await open_idle_connection(network, network.site_tls),
        socket.wait_closed(),
    )
    assert any("no login within" in event.cause for event in network.get_events(Rejected))


@pytest.mark.parametrize("completes_tls", [True, False])
async def test_idle_connections_are_bounded_and_do_not_block_logins(network, completes_tls):
    await network.start_hub(limits=Limits(max_anonymous=5, **LONG_TIMEOUTS))
    idle_connections = [
        await open_idle_connection(network, network.site_tls if completes_tls else None) for _ in range(30)
    ]
    await asyncio.gather(*idle_connections[:20])
    await network.connect_sites()
    await network.run_round()


async def test_hub_aborts_silent_site(network):
    await network.start_hub(limits=Limits(ping_seconds=0.05, silence_seconds=0.5, reconnect_seconds=0.01))
    (await network.log_in("e")).transport.pause_reading()
    await wait_until(lambda: network.get_events(Disconnected))
    assert "no frame was received" in network.get_events(Disconnected)[0].cause


async def test_slow_upload_is_aborted_and_excluded_from_sum(network):
    network.vector_length = 100_000
    await network.start_hub(limits=Limits(min_upload_rate=100_000, trickle_seconds=0.7, **LONG_TIMEOUTS))
    await network.connect_sites("abcd")
    socket = await network.log_in("e")
    round_task = network.spawn_task(network.run_round("abcd"))
    upload = await network.advance_to_upload(socket, "e")
    with suppress(ConnectionClosed):
        for offset in range(0, upload.size, 1024):
            await socket.send(upload._replace(offset=offset, chunk=upload.chunk[offset : offset + 1024]).encode())
            await asyncio.sleep(0.05)
    await round_task
    assert ["slower than" in event.cause for event in network.get_events(Disconnected)] == [True]


async def start_stalled_upload(network, **options):
    """Let site e reserve the upload memory and then stall, before the other sites upload."""
    network.vector_length = 100_000
    gate = network.create_gate()
    await network.start_hub(limits=Limits(upload_memory_bytes=0, spill_seconds=0.01, trickle_seconds=1000), **options)
    await network.connect_sites("abcd", compute=gate.compute)
    socket = await network.log_in("e")
    round_task = network.spawn_task(network.run_round("abcd"))
    upload = await network.advance_to_upload(socket, "e")
    await socket.send(upload._replace(chunk=upload.chunk[:200_000]).encode())
    gate.set()
    return socket, round_task


async def test_stalled_upload_does_not_block_others(network, tmp_path):
    socket, round_task = await start_stalled_upload(network, spool_directory=tmp_path)
    await wait_until(lambda: len(set(network.uploaders)) == 4)
    assert not list(tmp_path.iterdir())
    await socket.close()
    await round_task


@parametrize_scheme("ws")
async def test_full_spool_disk_raises_storage_error(network, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: FullDisk())
    _, round_task = await start_stalled_upload(network)
    with pytest.raises(StorageError, match=r"cannot store an upload .* No space"):
        await round_task


class FullDisk:
    def write(self, data=b""):
        raise OSError(28, "No space left on device")

    close = write
