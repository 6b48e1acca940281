"""Both sides accept fragmented WebSocket messages (RFC 6455 §5.4), within the limits."""

import itertools
import os
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed

from secagg import MalformedMessage
from secagg.transport import Disconnected, Limits, Rejected
from secagg.transport.frames import Frame, Kind
from secagg.transport.websocket.messages import MAX_SHORT_FRAGMENTS, SHORT_FRAGMENT_BYTES
from tests.support.network import receive_frame, wait_until

INVALID_FRAGMENTS = pytest.mark.parametrize(
    ("fragments", "cause"),
    [
        pytest.param([bytes(4096)] * 3, "exceeds limit", id="total size"),
        pytest.param([b"x"] * (MAX_SHORT_FRAGMENTS + 1), "fragments below", id="short"),
        pytest.param([b""] * (MAX_SHORT_FRAGMENTS + 1), "fragments below", id="empty"),
        pytest.param(["te", "xt"], "text message", id="text"),
    ],
)
SMALL_MESSAGES = Limits(max_message_bytes=8192)


def split_message(message, fragment_bytes):
    return [bytes(fragment) for fragment in itertools.batched(message, fragment_bytes, strict=False)]


async def test_hub_accepts_fragmented_login_and_upload(network):
    network.vector_length = 10_000
    await network.start_hub()
    await network.connect_sites("abcd")
    socket, challenge = await network.open_socket()
    await socket.send(split_message(network.encode_login(socket, challenge, network.identities["e"]), 7))
    await receive_frame(socket, Kind.WELCOME)
    round_task = network.spawn_task(network.run_round())
    upload = await network.advance_to_upload(socket, "e")
    await socket.send(split_message(upload.encode(), SHORT_FRAGMENT_BYTES))
    await wait_until(lambda: "e" in network.uploaders)
    await socket.close()
    await round_task


async def test_site_accepts_fragmented_messages_with_interleaved_pings(network):
    async def generate_fragments(message):
        for fragment in split_message(message, 17):
            yield fragment
            await socket.ping()

    site, socket = await network.connect_to_fake_hub()
    payload = os.urandom(3 * 1024)
    for offset in range(0, len(payload), 1024):  # the short fragments are counted per message
        frame = Frame(Kind.FINISH, size=len(payload), offset=offset, chunk=payload[offset : offset + 1024])
        with suppress(ConnectionClosed):
            await socket.send(generate_fragments(frame.encode()))
    assert await site == payload


@INVALID_FRAGMENTS
async def test_hub_rejects_invalid_fragments(network, fragments, cause):
    await network.start_hub(limits=SMALL_MESSAGES)
    socket = await network.log_in("e")
    with suppress(ConnectionClosed):
        await socket.send(fragments)
    await wait_until(lambda: network.get_events(Disconnected))
    assert cause in network.get_events(Disconnected)[0].cause


@INVALID_FRAGMENTS
async def test_site_rejects_invalid_fragments(network, fragments, cause):
    site, socket = await network.connect_to_fake_hub(limits=SMALL_MESSAGES)
    with suppress(ConnectionClosed):
        await socket.send(fragments)
    with pytest.raises(MalformedMessage, match=cause):
        await site


async def test_fragments_count_towards_limit_before_login(network):
    await network.start_hub()
    socket, _ = await network.open_socket()
    with suppress(ConnectionClosed):
        await socket.send([bytes(1024)] * 20)
    await socket.wait_closed()
    assert ["before logging in" in event.cause for event in network.get_events(Rejected)] == [True]
