"""A secure sum without training."""

import asyncio
import queue
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from secagg import (
    FixedPoint,
    InputError,
    Layout,
    Phase,
    Policy,
    PolicyViolation,
    RoundAborted,
    StorageError,
    ThreatModel,
    wire,
)
from secagg.dp import ClientLevel, Ledger, PrivatePolicy
from secagg.dp.budget.overruns import read_overruns
from secagg.dp.budget.timing import Clock
from secagg.transport import (
    Limits,
    PhaseEnded,
    Reason,
    TransportError,
    collect_sum,
    collect_sum_async,
    contribute,
    contribute_async,
    next_round_number,
)
from secagg.transport.sums import upload_history
from secagg.transport.sums.upload_history import UploadHistory
from tests.support.network import parametrize_scheme

ENCODING = FixedPoint(Layout.of({"w": np.zeros(3)}), 8.0, (1, 5))


async def start_collecting(network, encoding=ENCODING, **options):
    url = asyncio.Future()
    task = network.spawn_task(
        collect_sum_async(network.roster, encoding, tls=network.hub_tls, on_listening=url.set_result, **options)
    )
    return await url, task


def start_contribution(network, url, name, values, **options):
    return network.spawn_task(
        contribute_async(
            url, network.identities[name], network.roster, values, network.stores[name], tls=network.site_tls, **options
        )
    )


def test_blocking_calls_return_weighted_mean_twice_with_same_stores(network):
    for again in (False, True):
        urls = queue.Queue()
        with ThreadPoolExecutor(6) as threads:
            result = threads.submit(
                collect_sum, network.roster, ENCODING, tls=network.hub_tls, on_listening=urls.put, wait=30
            )
            url = urls.get(timeout=30)
            sites = []
            for weight, name in enumerate(network.names, 1):
                identity = network.identities[name]
                values = {"w": np.full(3, weight / 2)}
                store = network.stores[name]
                call = partial(contribute, url, identity, network.roster, values, store, tls=network.site_tls)
                sites.append(threads.submit(call, weight=weight, again=again))
        assert [site.result() for site in sites] == [network.names] * 5
        np.testing.assert_allclose(result.result().mean["w"], 55 / 30, rtol=0, atol=result.result().error_bound)


async def test_invalid_input_raises_at_its_site_and_aborts_sum(network):
    url, result = await start_collecting(network)
    sites = {
        name: start_contribution(network, url, name, {"w": np.full(3, 9.0 if name in "de" else 1.0)})
        for name in network.names
    }
    with pytest.raises(RoundAborted, match="refused by d: failed, e: failed"):
        await result
    with pytest.raises(InputError, match="tensor 'w'"):
        await sites["e"]
    with pytest.raises(RoundAborted, match="upload"):
        await sites["a"]


@parametrize_scheme("ws")
async def test_sum_without_dropouts_never_shrinks_its_cohort(network):
    async def run_sum(last_value, again):
        events.clear()
        url, result = await start_collecting(network, threat=ThreatModel(dropouts=0), on_event=events.append)
        inputs = dict.fromkeys("abcd", 1.0) | {"e": last_value}
        sites = [
            start_contribution(network, url, name, {"w": np.full(3, inputs[name])}, again=again) for name in inputs
        ]
        return (await asyncio.gather(result, *sites, return_exceptions=True))[0]

    events = []
    abort = await run_sum(9.0, again=False)
    assert (abort.missing, abort.is_released) == (("e",), True)
    assert "a retry must keep the same sites" in str(abort)
    assert [event.phase for event in events if isinstance(event, PhaseEnded)] == [Phase.ADVERTISE, Phase.UPLOAD]
    assert (await run_sum(2.0, again=False)).missing == tuple("abcd")
    aggregate = await run_sum(2.0, again=True)
    np.testing.assert_allclose(aggregate.sum["w"], 6, rtol=0, atol=5 * aggregate.error_bound)


@parametrize_scheme("ws")
async def test_unmask_abort_names_the_sites_that_a_retry_needs(network):
    def fail_before_unmasking(event):
        if isinstance(event, PhaseEnded) and event.phase is Phase.UNMASK:
            raise InputError("this site withholds its shares")

    url, result = await start_collecting(network, limits=Limits(reconnect_seconds=0.1))
    sites = [start_contribution(network, url, name, {"w": np.ones(3)}) for name in "abc"]
    sites.append(start_contribution(network, url, "d", {"w": np.ones(3)}, on_event=fail_before_unmasking))
    sites.append(start_contribution(network, url, "e", {"w": np.full(3, 9.0)}))
    abort, *_ = await asyncio.gather(result, *sites, return_exceptions=True)
    assert abort.phase == Phase.UNMASK
    assert "this sum of all sites except 'e', so a retry must keep the same sites" in str(abort)


async def test_repeat_of_failed_sum_requires_again(network):
    url, result = await start_collecting(network)
    sites = [
        start_contribution(network, url, name, {"w": np.full(3, 9.0 if name in "de" else 1.0)})
        for name in network.names
    ]
    await asyncio.gather(result, *sites, return_exceptions=True)
    uploaders = [name for name in "abc" if any(key.startswith("uploaded/") for key in network.stores[name].values)]
    assert uploaders == list("abc")

    url, result = await start_collecting(network)
    sites = [start_contribution(network, url, name, {"w": np.ones(3)}, again=name in "bc") for name in network.names]
    assert (await result).included == list("bcde")
    with pytest.raises(InputError, match="already uploaded"):
        await sites[0]


async def test_shared_store_tracks_uploads_per_site(network):
    network.stores = dict.fromkeys(network.names, network.stores["a"])
    url, result = await start_collecting(network, cohort="abcd")
    sites = [start_contribution(network, url, name, {"w": np.full(3, 9.0 if name in "cd" else 1.0)}) for name in "abcd"]
    await asyncio.gather(result, *sites, return_exceptions=True)

    url, result = await start_collecting(network)
    sites = [start_contribution(network, url, name, {"w": np.ones(3)}, again=name == "b") for name in network.names]
    assert (await result).included == list("bcde")
    with pytest.raises(InputError, match="already uploaded"):
        await sites[0]


async def test_failed_save_aborts_and_noise_without_ledger_allows_no_repeat(network):
    def save(_):
        raise StorageError("the disk is full")

    for hub_error, site_error, cause in ((StorageError, RoundAborted, "no sum"), (RoundAborted, InputError, "already")):
        url, result = await start_collecting(network, ClientLevel(ENCODING.layout, 8.0, 1e-3), save=save)
        sites = [
            start_contribution(network, url, name, {"w": np.ones(3)}, policy=Policy(encodings=(ClientLevel,)))
            for name in network.names
        ]
        with pytest.raises(hub_error):
            await result
        errors = await asyncio.gather(*sites, return_exceptions=True)
        assert any(isinstance(error, site_error) and cause in str(error) for error in errors)
        assert all(isinstance(error, site_error | RoundAborted) for error in errors)


async def test_ledger_is_charged_for_repeated_upload(network):
    def fail_to_save(_):
        raise StorageError("the disk is full")

    ledgers = {name: Ledger(network.stores[name], unit="client", epsilon=8, delta=1e-5) for name in network.names}
    for save in (fail_to_save, None):
        url, result = await start_collecting(network, ClientLevel(ENCODING.layout, 8.0, 2.0), save=save)
        policies = {name: PrivatePolicy(ledger=ledger) for name, ledger in ledgers.items()}
        sites = [
            start_contribution(network, url, name, {"w": np.ones(3)}, policy=policies[name]) for name in network.names
        ]
        _, *outcomes = await asyncio.gather(result, *sites, return_exceptions=True)
    assert outcomes == [list(network.names)] * len(network.names)
    assert {Ledger.read(store).rounds for store in network.stores.values()} == {2}


def create_private_policy(network, name, unit="client"):
    return PrivatePolicy(ledger=Ledger(network.stores[name], unit=unit, epsilon=float("inf"), delta=1e-5))


def create_history(network, name="a", **arrays):
    return UploadHistory(network.stores[name], network.identities[name], network.roster, arrays, again=False)


@parametrize_scheme("ws")
@pytest.mark.parametrize("finished", [False, True])
def test_history_honors_marker_of_first_release(network, finished):
    network.stores["a"].values["uploaded/e0e60c1227a0e96658243581cf90ae202b578dcf2b96835749eb194c5bf8482a/a"] = (
        wire.pack((1, finished))
    )
    with pytest.raises(InputError, match="already uploaded"):
        create_history(network, w=np.ones(3)).validate_upload()


@parametrize_scheme("ws")
def test_history_accepts_new_values_and_one_of_two_concurrent_uploads(network):
    first, second = (create_history(network, x=np.array(3), y=np.array(5), z=np.zeros(2)) for _ in range(2))
    first.validate_upload()
    second.validate_upload()
    first.record_upload()
    with pytest.raises(InputError, match="already uploaded"):
        second.record_upload()
    create_history(network, x=np.array(7), y=np.array(3), z=np.zeros(2)).record_upload()


@parametrize_scheme("ws")
@pytest.mark.parametrize(("stored", "cause"), [(b"\2", "format 2"), (b"\1\0", "damaged"), (b"", "damaged")])
def test_unreadable_history_raises_storage_error(network, stored, cause):
    network.stores["a"].values[upload_history.KEY] = stored
    with pytest.raises(StorageError, match=cause):
        create_history(network, w=np.ones(3)).validate_upload()


@parametrize_scheme("ws")
async def test_values_are_recorded_before_upload_is_sent(network):
    def crash_before_upload(event):
        if isinstance(event, PhaseEnded) and event.phase is Phase.UPLOAD:
            raise RuntimeError("crash")

    url, result = await start_collecting(network)
    sites = [
        start_contribution(network, url, name, {"w": np.ones(3)}, on_event=crash_before_upload if name == "a" else None)
        for name in network.names
    ]
    assert (await result).included == list("bcde")
    await asyncio.gather(*sites, return_exceptions=True)
    with pytest.raises(InputError, match="already uploaded"):
        create_history(network, w=np.ones(3)).validate_upload()


@parametrize_scheme("ws")
@pytest.mark.parametrize(
    ("value", "weight", "unit", "cause"),
    [
        (np.nan, 1, "client", "NaN"),
        (-np.inf, 1, "client", "NaN"),
        (1.0, 2, "client", "weight is 2"),
        (1.0, 1, "record", "unit: client"),
    ],
)
async def test_budgeted_site_rejects_invalid_input_before_connecting(network, value, weight, unit, cause):
    hub = await network.start_hub()
    policy = create_private_policy(network, "a", unit)
    events = []
    with pytest.raises(InputError, match=cause):
        await start_contribution(
            network, hub.url, "a", {"w": np.full(3, value)}, weight=weight, policy=policy, on_event=events.append
        )
    assert not events


@parametrize_scheme("ws")
async def test_budgeted_site_refuses_other_layout_without_charge_or_overrun(network):
    url, result = await start_collecting(network, ClientLevel(ENCODING.layout, 1.0, 1.0))
    inputs = {name: {"w": np.ones(4 if name == "a" else 3)} for name in network.names}
    sites = [
        start_contribution(network, url, name, inputs[name], policy=create_private_policy(network, name))
        for name in network.names
    ]
    assert (await result).included == list("bcde")
    with pytest.raises(InputError, match="shape"):
        await sites[0]
    assert Ledger.read(network.stores["a"]).rounds == read_overruns(network.stores["a"]).uncovered_count == 0


@parametrize_scheme("ws")
async def test_extreme_inputs_are_clipped_in_timed_step_and_logged_after_sum(network, monkeypatch, caplog):
    deadlines = []
    logged_before_save = []
    monkeypatch.setattr(Clock, "get_time", lambda _: 0.0)
    monkeypatch.setattr(Clock, "wait_until", lambda _, deadline, *jobs: deadlines.append(deadline))
    inputs = [[1e308, 5e-324, 0], [0, -1e200, 1e-30], [0, 0, 137], [0.25, 5e-324, 0], [0, 0, 0]]
    encoding = ClientLevel(ENCODING.layout, 1.0, 1e-3)
    url, result = await start_collecting(network, encoding, save=lambda _: logged_before_save.extend(caplog.messages))
    await asyncio.gather(
        *(
            start_contribution(
                network, url, name, {"w": np.array(values, float)}, policy=create_private_policy(network, name)
            )
            for name, values in zip(network.names, inputs, strict=True)
        )
    )
    aggregate = await result
    np.testing.assert_allclose(aggregate.sum["w"], [1.25, -1, 1], rtol=0, atol=5 * aggregate.error_bound)
    assert deadlines == deadlines[:1] * 5 != []
    assert not logged_before_save
    assert sum("was clipped from L2 norm" in message for message in caplog.messages) == 3


@parametrize_scheme("ws")
async def test_noisy_sum_refuses_integer_tensors(network):
    encoding = ClientLevel(Layout.of({"total": np.zeros(1), "count": np.array(0)}), 1.0, 1.0)
    with pytest.raises(InputError, match="tensor 'count' holds integers"):
        await collect_sum_async(network.roster, encoding)


async def test_site_outside_cohort_raises_transport_error(network):
    joined = asyncio.Event()
    url, result = await start_collecting(network, cohort="abcd", on_event=lambda _: joined.set())
    non_member_task = start_contribution(network, url, "e", {"w": np.ones(3)})
    await joined.wait()
    for name in "abcd":
        start_contribution(network, url, name, {"w": np.ones(3)})
    assert (await result).included == list("abcd")
    with pytest.raises(TransportError, match="without 'e'"):
        await non_member_task


async def test_sum_without_sites_aborts(network):
    _, result = await start_collecting(network, wait=0.01, limits=Limits(reconnect_seconds=0.01))
    with pytest.raises(RoundAborted, match="0 answered"):
        await result


async def test_input_is_not_uploaded_in_second_round(network):
    hub = await network.start_hub()
    site = start_contribution(network, hub.url, "e", network.get_values("e"))
    await network.connect_sites("abcd")
    await hub.wait_for(5)
    await network.run_round()
    await network.run_round("abcd")
    assert hub.refusals == {"e": Reason.POLICY}
    with pytest.raises(PolicyViolation, match="second round"):
        await site


async def test_blocking_call_in_event_loop_suggests_async_form(network):
    with pytest.raises(InputError, match="await collect_sum_async"):
        collect_sum(network.roster, ENCODING)


def test_round_number_increases_when_clock_is_behind():
    future_number = next_round_number() + 10**9
    assert next_round_number(future_number) == future_number + 1
