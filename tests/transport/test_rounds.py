"""Rounds among sites that follow the transport specification."""

import asyncio
import logging
import os
import threading
import time

import numpy as np
import pytest

from secagg import BudgetExhausted, InputError, Phase, Policy, RoundAborted, StorageError, Update
from secagg.protocol.messages import PHASES
from secagg.transport import Deadlines, Disconnected, Limits, PhaseEnded, Reason, Refused, TransportError
from tests.support.network import (
    LONG_DEADLINES,
    PLAIN_SITE,
    PlainClient,
    PlainServer,
    echo_context,
    parametrize_scheme,
    wait_until,
)


async def test_rounds_return_exact_sum_and_finish_delivers_payload(network):
    hub = await network.start_hub()
    await network.connect_sites()
    assert await hub.wait_for(5) == network.names
    await network.run_round(context=b"first")
    await network.run_round(context=b"second")
    assert await hub.finish(b"final") == network.names
    assert await asyncio.gather(*network.site_tasks.values()) == [b"final"] * 5

    assert [event.is_finished for event in network.get_events(Disconnected)] == [True] * 5
    hub_events = network.get_events(PhaseEnded)
    assert [event.phase for event in hub_events] == [*PHASES, *PHASES]
    assert all(event.answered == tuple(network.names) and not event.missing for event in hub_events)
    site_events = [event for name in network.names for event in network.get_events(PhaseEnded, name)]
    assert sum(event.bytes_in for event in hub_events) == sum(event.bytes_out for event in site_events)
    assert sum(event.bytes_out for event in hub_events) == sum(event.bytes_in for event in site_events)


@pytest.mark.parametrize("limited_side", ["hub", "site"])
async def test_bodies_larger_than_message_limit_are_chunked(network, limited_side):
    network.vector_length = 100_001
    model = os.urandom(300_001)
    limits = {limited_side: Limits(max_message_bytes=4096)}
    hub = await network.start_hub(limits=limits.get("hub"))
    await network.connect_sites(limits=limits.get("site"))
    await network.run_round(context=model)
    await hub.finish(model)
    assert await network.site_tasks["a"] == model


async def test_disjoint_cohorts_run_concurrently(network):
    hub = await network.start_hub()
    barrier = threading.Barrier(5, timeout=30)
    await network.connect_sites(compute=echo_context, new_client=lambda request: PlainClient(request, barrier.wait))
    long_context = os.urandom(600_000)
    first_round = network.spawn_task(hub.run_round(PlainServer("ab"), b"short", LONG_DEADLINES))
    await asyncio.sleep(0)
    with pytest.raises(InputError, match="'b' is in another round"):
        await hub.run_round(PlainServer("bc"))
    assert await hub.run_round(PlainServer("cde"), long_context, LONG_DEADLINES) == dict.fromkeys("cde", long_context)
    assert await first_round == dict.fromkeys("ab", b"short")


@pytest.mark.parametrize(
    ("error", "reason"),
    [(BudgetExhausted("spent"), Reason.BUDGET), (RuntimeError("row 7"), Reason.FAILED), (None, Reason.FAILED)],
)
async def test_refusal_ends_wait_and_site_stays_connected(network, error, reason):
    def compute(client, context):
        if context != b"bad":
            return network.compute_update(client, context)
        if error:
            raise error
        return Update(np.zeros(3), context=context)  # the wrong shape

    hub = await network.start_hub()
    await network.connect_sites("abcd")
    await network.connect_sites("e", compute=compute)
    await network.run_round("abcd", b"bad")
    assert hub.refusals == {"e": reason}
    assert [event.error for event in network.get_events(Refused)] == [None]
    assert isinstance(network.get_events(Refused, "e")[0].error, type(error) if error else InputError)
    await network.run_round()
    assert not hub.refusals


async def test_stop_iteration_in_compute_refuses_round(network):
    hub = await network.start_hub()
    await network.connect_sites("abcd")
    await network.connect_sites("e", compute=lambda *_: next(iter([])))
    await network.run_round("abcd")
    assert hub.refusals == {"e": Reason.FAILED}


async def test_policy_violation_aborts_before_compute(network):
    hub = await network.start_hub()
    computed = []
    for name in network.names:
        network.start_site(
            name, lambda *_: computed.append(1), lambda _, name=name: network.create_client(name, Policy(colluders=2))
        )
    await hub.wait_for(5)
    with pytest.raises(RoundAborted, match="advertise"):
        await network.run_round()
    assert hub.refusals == dict.fromkeys(network.names, Reason.POLICY)
    assert not computed


@pytest.mark.parametrize("failing_callback", ["compute", "on_event"])
async def test_storage_error_ends_site_before_upload(network, failing_callback):
    def raise_storage_error(event, *_):
        if failing_callback == "compute" or (isinstance(event, PhaseEnded) and event.phase is Phase.UPLOAD):
            raise StorageError("the disk is full")

    await network.start_hub()
    await network.connect_sites("abcd")
    await network.connect_sites("e", **{failing_callback: raise_storage_error})
    await network.run_round("abcd")
    with pytest.raises(StorageError, match="disk is full"):
        await network.site_tasks["e"]


async def test_hub_callback_error_reaches_caller(network):
    def log_event(event):
        if isinstance(event, PhaseEnded) and event.phase is Phase.UNMASK:
            raise StorageError("the disk is full")

    await network.start_hub(on_event=log_event)
    await network.connect_sites()
    with pytest.raises(StorageError, match="disk is full"):
        await network.run_round()


async def test_straggler_work_is_neither_queued_nor_reused(network):
    release = threading.Event()
    started = []

    def compute(client, context):
        started.append(context)
        assert release.wait(30)
        return Update(context)

    hub = await network.start_hub(limits=Limits(probe_seconds=1000))
    await network.connect_sites("a", compute=compute, new_client=PlainClient)
    first = network.spawn_task(hub.run_round(PlainServer("a"), b"1", LONG_DEADLINES))
    await wait_until(lambda: started)
    first.cancel()
    await asyncio.wait([first])
    for context in (b"2", b"3"):
        assert await hub.run_round(PlainServer("a"), context, Deadlines(upload=0.05)) == {}
    assert [event.missing for event in network.get_events(PhaseEnded)] == [("a",), ("a",)]
    last = network.spawn_task(hub.run_round(PlainServer("a"), b"4", LONG_DEADLINES))
    await asyncio.sleep(0.2)
    assert started == [b"1"]
    release.set()
    assert await last == {"a": b"4"}
    assert started == [b"1", b"4"]


async def test_compute_longer_than_silence_timeout_keeps_connection(network):
    def compute(client, context):
        time.sleep(1.3)
        return network.compute_update(client, context)

    limits = Limits(ping_seconds=0.05, silence_seconds=1)
    await network.start_hub(limits=limits)
    await network.connect_sites(compute=compute, limits=limits)
    await network.run_round()
    assert not network.get_events(Disconnected)


async def test_wait_for_timeout_lists_absent_sites(network):
    hub = await network.start_hub()
    await network.connect_sites("abc")
    with pytest.raises(TransportError, match=r"3 of 5 sites .* not d, e"):
        await hub.wait_for(5, 0.01)


async def test_debug_logging_contains_no_payload(network, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "secagg.transport")
    await network.start_hub()
    await network.connect_sites()
    await network.run_round(context=b"the model")
    assert not [record for record in caplog.records if record.name != "asyncio"]


@parametrize_scheme("ws")
async def test_waiting_does_not_scan_every_absent_site(network, monkeypatch):
    def record_scan(names, **options):
        first_names.append(next(iter(names), None))
        return get_reconnect_deadline(names, **options)

    hub = await network.start_hub(limits=Limits(reconnect_seconds=0.01))
    await network.connect_sites("de", **PLAIN_SITE)
    first_names = []
    get_reconnect_deadline = hub._presence.get_reconnect_deadline
    monkeypatch.setattr(hub._presence, "get_reconnect_deadline", record_scan)
    assert sorted(await hub.run_round(PlainServer("abcde"))) == ["d", "e"]
    assert first_names[0] == "d"
    scanned_names = []
    monkeypatch.setattr(hub._presence, "is_available", scanned_names.append)  # None counts as absent
    network.spawn_task(hub.wait_for(2, among="abc"))
    await asyncio.sleep(0)
    assert len(scanned_names) == 2
