"""Rounds without dropouts, in which a site's first request may be the upload request."""

import asyncio
import os

import pytest

from secagg import Client, MemoryStore, Phase, Policy, RoundAborted, Session, StorageError, ThreatModel, dp
from secagg.transport import Deadlines, Limits, PhaseBegan, PhaseEnded, Reason
from secagg.transport.frames import Kind
from secagg.transport.hub import Hub
from tests.support.clocks import SkippingClock
from tests.support.network import LONG_DEADLINES, parametrize_scheme, wait_until

pytestmark = parametrize_scheme("ws")


class SessionNetwork:
    """Adds a session for each party to `network`, and records which sites computed an input."""

    def __init__(self, network):
        self.network = network
        self.hub_session = Session()
        self.sessions = {name: Session() for name in network.names}
        self.policies = {}
        self.computing_sites = []
        self.step_seconds = None

    async def start(self, hub_limits=None, **options):
        """Connect all sites, and run the round in which they advertise their keys."""
        self.hub = await self.network.start_hub(limits=hub_limits)
        for name in self.network.names:
            self.network.start_site(name, self.compute, lambda _, name=name: self.create_client(name), **options)
        await self.hub.wait_for(5)
        await self.run_round()

    def create_client(self, name):
        network = self.network
        policy = self.policies.get(name)
        return Client(
            network.identities[name], network.roster, network.stores[name], policy, session=self.sessions[name]
        )

    def compute(self, client, context):
        def compute_update(_=None):
            self.computing_sites.append(client.identity.name)
            return self.network.compute_update(client, context)

        assert client.round
        if self.step_seconds is None:
            return compute_update()
        return dp.FixedTimeStep(MemoryStore(), self.step_seconds, compute_update, clock=SkippingClock())

    async def run_round(self, included="abcde", context=b"model", deadlines=LONG_DEADLINES):
        """Run a round and check its sum. Return each phase with the sites that it involved."""
        self.network.events.clear()
        self.computing_sites.clear()
        options = {"threat": ThreatModel(dropouts=0), "session": self.hub_session, "cohort": included}
        await self.network.run_round(included, context, deadlines, **options)
        return [(event.phase, "".join(event.sites)) for event in self.network.get_events(PhaseBegan)]


@pytest.fixture
def parties(network):
    return SessionNetwork(network)


@pytest.mark.parametrize("vector_length", [100, 200_000])
async def test_later_rounds_need_one_round_trip(parties, monkeypatch, vector_length):
    def record_frame(hub, connection, frame):
        frame_kinds.add(frame.kind)
        handle_frame(hub, connection, frame)

    frame_kinds = set()
    handle_frame = Hub._handle_frame
    monkeypatch.setattr(Hub, "_handle_frame", record_frame)
    parties.network.vector_length = vector_length
    await parties.start(Limits(upload_memory_bytes=0, spill_seconds=0.01))
    frame_kinds.clear()
    assert await parties.run_round(context=os.urandom(4 * vector_length)) == [(Phase.UPLOAD, "abcde")]
    assert frame_kinds == {Kind.REPLY}


async def test_site_without_key_computes_nothing_and_advertises_in_retry(parties):
    await parties.start()
    parties.sessions["e"] = Session()
    with pytest.raises(RoundAborted) as abort:
        await parties.run_round()
    assert (abort.value.keyless, abort.value.missing) == (("e",), ())
    assert sorted(parties.computing_sites) == list("abcd")
    assert await parties.run_round() == [(Phase.ADVERTISE, "e"), (Phase.UPLOAD, "abcde")]


async def test_policy_is_checked_before_compute(parties):
    await parties.start()
    parties.policies["e"] = Policy(colluders=2)
    with pytest.raises(RoundAborted, match="refused by e: policy") as abort:
        await parties.run_round()
    assert abort.value.is_released
    assert "e" not in parties.computing_sites
    assert await parties.run_round("abcd") == [(Phase.UPLOAD, "abcd")]


async def test_no_request_is_sent_if_charge_fails(parties):
    def fail_to_charge(event):
        if isinstance(event, PhaseBegan):
            raise StorageError("the disk is full")

    await parties.start()
    parties.hub._on_event = fail_to_charge
    with pytest.raises(StorageError):
        await parties.run_round()
    await asyncio.gather(*map(parties.hub.ping, parties.network.names))
    assert all(len(parties.network.get_events(PhaseBegan, name)) == 2 for name in parties.network.names)


async def test_upload_is_resent_after_disconnect_without_recomputing(parties):
    def abort_connection(event):
        if isinstance(event, PhaseEnded) and event.phase is Phase.UPLOAD and event.machine.identity.name == "e":
            parties.hub._connections["e"].transport.abort()

    parties.network.vector_length = 100_000
    await parties.start(on_event=abort_connection)
    await parties.run_round()
    assert sorted(parties.computing_sites) == list("abcde")


async def test_timed_steps_of_fast_rounds_are_not_a_flood(parties):
    parties.step_seconds = 100
    await parties.start(Limits(max_stray_frames=3), dedicated_thread=True, limits=Limits(max_stray_frames=3))
    for _ in range(6):
        assert await parties.run_round() == [(Phase.UPLOAD, "abcde")]


async def test_timed_step_beyond_deadline_does_not_start(parties):
    await parties.start(dedicated_thread=True)
    parties.step_seconds = 5000
    with pytest.raises(RoundAborted):
        await parties.run_round(deadlines=Deadlines(upload=600))
    assert parties.hub.refusals == dict.fromkeys("abcde", Reason.POLICY)
    await parties.hub.finish()
    await wait_until(lambda: all(task.done() for task in parties.network.site_tasks.values()))
    assert not parties.computing_sites
