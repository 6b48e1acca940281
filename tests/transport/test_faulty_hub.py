"""A site against a hub that violates the transport specification."""

import pytest

from secagg import MalformedMessage, PolicyViolation, ProtocolViolation
from secagg.transport import Disconnected, Limits, Refused
from secagg.transport.frames import Frame, Kind
from tests.support.network import receive_frame, wait_until

ROUND_TOKEN = b"t" * 16


def encode_request(body, step=0):
    return Frame(Kind.REQUEST, ROUND_TOKEN, step, len(body), 0, body).encode()


@pytest.mark.parametrize(("kind", "limit"), [(Kind.REQUEST, "max_request_bytes"), (Kind.CONTEXT, "max_context_bytes")])
async def test_site_refuses_oversized_round(network, kind, limit):
    site, socket = await network.connect_to_fake_hub()
    if kind is Kind.CONTEXT:
        await socket.send(encode_request(network.create_server().request("a")))
    await socket.send(Frame(kind, ROUND_TOKEN, 0, 1 << 50, 0, bytes(2000)).encode())
    assert (await receive_frame(socket, Kind.REFUSAL)).chunk == b"policy"
    assert limit in str(network.get_events(Refused, "a")[0].error)
    assert not site.done()


@pytest.mark.parametrize(
    ("messages", "error", "cause"),
    [
        ([Frame(Kind.FINISH, size=1 << 50, chunk=bytes(2000)).encode()], PolicyViolation, "max_context_bytes"),
        ([bytes(2 << 20)], MalformedMessage, "exceeds limit"),
        ([b"junk"], MalformedMessage, "shorter than"),
        ([Frame(Kind.END, ROUND_TOKEN).encode()] * 2500, ProtocolViolation, "flood"),
    ],
    ids=["declared size", "oversized", "garbage", "flood"],
)
async def test_invalid_framing_raises_from_participate(network, messages, error, cause):
    async def send_messages():
        for message in messages:
            await socket.send(message)

    site, socket = await network.connect_to_fake_hub()
    network.spawn_task(send_messages())
    with pytest.raises(error, match=cause):
        await site


async def test_duplicate_request_does_not_end_round(network):
    _, socket = await network.connect_to_fake_hub()
    server = network.create_server()
    for _ in range(3):
        await socket.send(encode_request(server.request("a")))
    server.receive("a", (await receive_frame(socket, Kind.REPLY)).chunk)
    await socket.send(encode_request(network.create_server().request("a")))
    await (await socket.ping())
    assert "a" not in server.waiting
    assert not network.get_events(Refused, "a")


async def test_site_detects_silent_hub(network):
    _, socket = await network.connect_to_fake_hub(limits=Limits(ping_seconds=0.05, silence_seconds=0.5))
    socket.transport.pause_reading()
    await wait_until(lambda: network.get_events(Disconnected, "a"))
    assert "no frame was received" in network.get_events(Disconnected, "a")[0].cause
    socket.transport.abort()
