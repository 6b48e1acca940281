"""A round returns the exact sum despite connection failures and process restarts."""

import asyncio
import itertools
import os
import random

import pytest

from secagg import Phase
from secagg.protocol.messages import PHASES
from secagg.transport import Connected, Disconnected, Limits, PhaseBegan, PhaseEnded, Reason, TransportError
from secagg.transport.frames import Frame, Kind
from tests.support.network import LONG_DEADLINES, PLAIN_SITE, PlainServer, receive_frame, wait_until

SHORT_BACKOFF = Limits(backoff_seconds=0.02)


async def connect_through_faulty_proxy(network, byte_limits, names="e", upload_memory_bytes=1 << 30, **options):
    """Connect all sites. Each connection of a site in `names` closes after the next pair of `byte_limits`, if any."""
    port = await network.start_tcp_server(
        lambda *streams: network.forward_to_hub(*streams, next(byte_limits, (None, None)))
    )
    limits = Limits(reconnect_seconds=1000, upload_memory_bytes=upload_memory_bytes, spill_seconds=0.01)
    hub = await network.start_hub(fronts=[port], limits=limits)
    await network.connect_sites([name for name in network.names if name not in names])
    await network.connect_sites(names, url=network.format_url(port), limits=SHORT_BACKOFF, **options)
    return hub


@pytest.mark.parametrize("upload_memory_bytes", [0, 1 << 30], ids=["file", "memory"])
async def test_upload_cut_at_90_percent_resumes(network, upload_memory_bytes):
    network.vector_length = 500_000
    upload_bytes = network.create_server().round.vector_bytes
    byte_limits = itertools.chain([(upload_bytes * 9 // 10, None)], itertools.repeat((upload_bytes // 5, None)))
    hub = await connect_through_faulty_proxy(network, byte_limits, upload_memory_bytes=upload_memory_bytes)
    hub._spool._reserved_bytes = 1  # as if another upload were in progress
    await network.run_round()
    assert len(network.get_events(Connected, "e")) == 2
    assert [event.phase for event in network.get_events(PhaseEnded, "e")] == list(PHASES)


async def test_first_reply_resumes_after_each_cut(network):
    hub = await connect_through_faulty_proxy(network, itertools.repeat((400_000, None)), **PLAIN_SITE)
    context = os.urandom(1_000_000)
    assert await hub.run_round(PlainServer("e"), context, LONG_DEADLINES) == {"e": context}
    assert len(network.get_events(Connected, "e")) >= 3


async def test_partial_upload_of_restarted_site_is_discarded(network):
    hub = await network.start_hub()
    round_task = network.spawn_task(hub.run_round(PlainServer("e"), deadlines=LONG_DEADLINES))
    socket = await network.log_in("e")
    token = (await receive_frame(socket, Kind.REQUEST)).round_token
    await socket.send(Frame(Kind.REPLY, token, 0, 4096, 0, bytes(2048)).encode())
    await (await socket.ping())
    socket.transport.abort()
    await wait_until(lambda: not hub.connected)

    socket = await network.log_in("e")
    await socket.send(Frame(Kind.OFFER, token, 0, 4096).encode())
    assert (await receive_frame(socket, Kind.PROCEED)).offset == 0
    await socket.send(Frame(Kind.REPLY, token, 0, 4096, 0, b"x" * 4096).encode())
    assert await round_task == {"e": b"x" * 4096}


async def test_context_download_resumes_at_offset(network):
    byte_limits = itertools.repeat((None, 600_000))  # each connection closes before the download is complete
    await connect_through_faulty_proxy(network, byte_limits)
    await network.run_round(context=os.urandom(1_500_000))
    assert len(network.get_events(Connected, "e")) >= 3


async def test_random_disconnects_drop_no_site(network):
    rng = random.Random(1)
    byte_limits = iter(lambda: (rng.randrange(2500, 6000), rng.randrange(2500, 9000)), None)
    await connect_through_faulty_proxy(network, byte_limits, "abcde")
    for _ in range(8):
        await network.run_round(context=b"model")
    assert len(network.get_events(Disconnected)) >= 5


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("event_type", [PhaseBegan, PhaseEnded])
async def test_round_resumes_after_disconnect_in_any_phase(network, phase, event_type):
    def abort_connection(event):
        if isinstance(event, event_type) and event.phase is phase:
            hub._connections["e"].transport.abort()

    hub = await network.start_hub()
    await network.connect_sites("abcd")
    await network.connect_sites("e", on_event=abort_connection)
    await network.run_round()
    assert not any(event.missing for event in network.get_events(PhaseEnded))


async def test_restarted_site_reports_lost_round_and_joins_next(network):
    hub = await network.start_hub()
    gate = network.create_gate()
    await network.connect_sites(compute=gate.compute)
    round_task = network.spawn_task(network.run_round("abcd"))
    await wait_until(lambda: network.get_events(PhaseBegan)[2:])
    network.site_tasks["e"].cancel()
    await wait_until(lambda: "e" not in hub.connected)
    network.start_site("e")
    await wait_until(lambda: hub.refusals)
    gate.set()
    await round_task
    assert hub.refusals == {"e": Reason.LOST}
    await network.run_round()


async def test_absent_site_is_dropped_after_reconnect_timeout(network):
    await network.start_hub(limits=Limits(reconnect_seconds=0.1))
    await network.connect_sites("abcd")
    (await network.log_in("e")).transport.abort()
    await network.run_round("abcd")
    assert network.get_events(PhaseEnded)[0].missing == ("e",)


async def test_sites_reconnect_after_hub_restart_during_round(network):
    first_hub = await network.start_hub()
    gate = network.create_gate()
    await network.connect_sites(compute=gate.compute, limits=SHORT_BACKOFF)
    round_task = network.spawn_task(network.run_round())
    await wait_until(lambda: any(event.phase is Phase.UPLOAD for event in network.get_events(PhaseBegan)))
    await first_hub.__aexit__()
    with pytest.raises(TransportError, match="closed"):
        await round_task
    gate.set()
    hub = await network.start_hub(port=first_hub.port)
    await network.run_round()
    await hub.finish(b"done")
    assert await asyncio.gather(*network.site_tasks.values()) == [b"done"] * 5


async def test_disconnected_site_receives_final_payload(network):
    await connect_through_faulty_proxy(network, iter([(None, 100_000)]))
    final_payload = os.urandom(400_000)
    assert await network.hub.finish(final_payload) == network.names
    assert await network.site_tasks["e"] == final_payload


async def test_site_backs_off_until_give_up_timeout(network):
    async def close_connection(reader, writer):
        writer.close()

    with pytest.raises(TransportError, match=r"no hub at 127\.0\.0\.1:\d+ for 0.4 s"):
        await network.start_site(
            "a",
            url=network.format_url(await network.start_tcp_server(close_connection)),
            limits=Limits(give_up_seconds=0.4),
        )
    assert 1 <= len(network.get_events(Disconnected, "a")) <= 6
