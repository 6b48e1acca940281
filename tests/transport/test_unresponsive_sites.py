"""A site that misses a deadline is skipped until it answers."""

import asyncio
import threading

import pytest

from secagg import MemoryStore, Phase, RoundAborted, ThreatModel, dp
from secagg.fl.rounds.queries import create_poll
from secagg.transport import Deadlines, Limits, PhaseBegan, ResponsivenessChanged, TransportError
from secagg.transport.frames import Frame, Kind
from tests.support.network import (
    LONG_DEADLINES,
    PlainClient,
    PlainServer,
    parametrize_scheme,
    receive_frame,
    wait_until,
)

pytestmark = parametrize_scheme("ws")
LIMITS = Limits(probe_seconds=0.01, silence_seconds=1000, reconnect_seconds=1000)


async def miss_deadline(network):
    assert await network.hub.run_round(PlainServer("e"), deadlines=Deadlines(upload=0.05)) == {}


async def start_frozen_site(network):
    """Let site e miss a deadline in `compute`, which blocks until the returned event is set."""
    gate = network.create_gate()
    has_started = threading.Event()

    def compute(client, context):
        has_started.set()
        return gate.compute(network.create_client("e"), context)

    await network.start_hub(limits=LIMITS)
    await network.connect_sites("abcd")
    await network.connect_sites(
        "e",
        compute=compute,
        new_client=lambda request: PlainClient(request) if request == b"plain" else network.create_client("e"),
    )
    while not has_started.is_set():
        await miss_deadline(network)
        await asyncio.sleep(0.05)
    return gate


async def test_site_with_blocked_compute_is_skipped_until_it_answers(network):
    gate = await start_frozen_site(network)
    hub = network.hub
    await network.run_round("abcd")
    hub._connections["e"].transport.abort()  # a new connection does not unblock it
    await wait_until(lambda: "e" not in hub.connected)
    await wait_until(lambda: "e" in hub.connected)
    await network.run_round("abcd")
    assert await hub.wait_for(4) == list("abcd")
    with pytest.raises(TransportError, match=r"not e$"):
        await hub.wait_for(5, 0.01)

    gate.set()
    assert await hub.wait_for(5) == network.names
    await network.run_round()
    assert network.get_events(ResponsivenessChanged)[-2:] == [
        ResponsivenessChanged("e", is_responsive) for is_responsive in (False, True)
    ]


async def test_stopped_process_is_sent_nothing_until_it_answers(network):
    hub = await network.start_hub(limits=LIMITS)
    await network.connect_sites("abcd")
    socket = await network.log_in("e")
    socket.transport.pause_reading()
    await miss_deadline(network)
    for _ in range(3):
        await network.run_round("abcd", b"model")
    socket.transport.resume_reading()
    await receive_frame(socket, Kind.PROBE)
    await socket.send(Frame(Kind.READY).encode())
    await hub.wait_for(5)
    network.spawn_task(hub.finish())
    assert Frame.decode(await socket.recv()).kind == Kind.FINISH


async def test_round_waits_for_unresponsive_site_that_it_needs(network):
    gate = await start_frozen_site(network)
    round_task = network.spawn_task(network.run_round(threat=ThreatModel(dropouts=0)))
    await asyncio.sleep(0.2)
    assert not round_task.done()
    gate.set()
    await round_task


async def test_probe_is_not_answered_before_reply_time_of_timed_step(network):
    class GatedClock(dp.Clock):
        def wait_until(self, *_):
            is_waiting.set()
            assert reply_time.wait(30)

    def create_step(client, context):
        update = network.compute_update(network.create_client("e"), context)
        return dp.FixedTimeStep(MemoryStore(), 100, lambda _: update, clock=GatedClock())

    is_waiting = threading.Event()
    reply_time = network.create_gate()
    hub = await network.start_hub(limits=LIMITS)
    await network.connect_sites("e", compute=create_step, new_client=PlainClient, dedicated_thread=True)
    round_task = network.spawn_task(hub.run_round(PlainServer("e"), deadlines=LONG_DEADLINES))
    await wait_until(is_waiting.is_set)  # the work is done
    round_task.cancel()
    await asyncio.wait([round_task])
    hub._presence.mark_unresponsive("e")
    with pytest.raises(TransportError):
        await hub.wait_for(1, 0.2)
    reply_time.set()
    assert await hub.wait_for(1) == ["e"]


async def test_abort_names_missing_and_refusing_sites(network):
    await network.start_hub(limits=Limits(reconnect_seconds=0.01))
    await network.connect_sites("abc")
    await network.connect_sites("d", new_client=lambda _: 1 / 0)
    with pytest.raises(RoundAborted, match=r"refused by d: failed .* no reply from 'd', 'e'"):
        await network.run_round()
    with pytest.raises(RoundAborted, match="no reply from 'e'"):  # this machine names no site itself
        await network.hub.run_round(create_poll("e", 1))


async def test_phase_began_lists_only_remaining_sites(network):
    await network.start_hub(limits=Limits(reconnect_seconds=0.01))
    await network.connect_sites("abcd")
    await network.run_round("abcd")
    sites = {event.phase: "".join(event.sites) for event in network.get_events(PhaseBegan)}
    assert (sites[Phase.ADVERTISE], sites[Phase.UPLOAD]) == ("abcde", "abcd")
