"""How the transport carries a step with a fixed reply time."""

import asyncio
import threading

import numpy as np
import pytest

import secagg
from secagg import RoundAborted, StepOverrun, dp
from secagg.transport import Deadlines, Hub, PhaseBegan, Reason, Refused, participate
from tests.support.clocks import SkippingClock
from tests.support.private_rounds import FOUR_FLOAT_LAYOUT, PrivateCohort, create_record_encoding
from tests.support.rounds import Cohort


class TimedRound:
    """Three sites, each of which computes its update in a timed step."""

    def __init__(self, seconds, compute=lambda step: None, **step_options):
        self.cohort = Cohort(3)
        self.events = []
        self.hub = Hub(self.cohort.roster, on_event=self.events.append)
        self.seconds = seconds
        self.compute = compute
        self.step_options = step_options

    async def start_sites(self, **options):
        self.sites = [asyncio.create_task(self.run_site(name, **options)) for name in self.cohort.identities]
        await self.hub.wait_for(3, 60)

    async def run_site(self, name, **options):
        def create_step(client, context):
            def compute_update(step):
                self.compute(step)
                return self.cohort.updates[name]

            return dp.FixedTimeStep(secagg.MemoryStore(), self.seconds, compute_update, **self.step_options)

        identity = self.cohort.identities[name]
        return await participate(
            self.hub.url,
            identity,
            self.cohort.roster,
            lambda _: self.cohort.create_client(name),
            create_step,
            dedicated_thread=True,
            **options,
        )

    async def run_round(self, deadlines=None):
        return await self.hub.run_round(secagg.Server(self.cohort.roster, self.cohort.encoding, 1), b"", deadlines)

    async def cancel_sites(self):
        for site in self.sites:
            site.cancel()
        await asyncio.wait(self.sites)


async def test_on_event_runs_on_calling_thread():
    threads = set()
    timed_round = TimedRound(0.01, data_dependent=False)
    async with timed_round.hub:
        await timed_round.start_sites(on_event=lambda _: threads.add(threading.current_thread()))
        assert len((await timed_round.run_round()).included) == 3
        await timed_round.hub.finish(b"done")
        assert await asyncio.gather(*timed_round.sites) == [b"done"] * 3
    assert threads == {threading.current_thread()}


async def test_error_in_on_event_propagates_to_caller():
    def fail_in_round(event):
        if isinstance(event, PhaseBegan):
            raise KeyError("from the callback")

    timed_round = TimedRound(0.01)
    async with timed_round.hub:
        await timed_round.start_sites(on_event=fail_in_round)
        with pytest.raises(RoundAborted):
            await timed_round.run_round()
        assert {type(error) for error in await asyncio.gather(*timed_round.sites, return_exceptions=True)} == {KeyError}


async def test_step_exceeding_deadline_is_refused_before_start():
    started_steps = []
    timed_round = TimedRound(5000, started_steps.append)
    async with timed_round.hub:
        await timed_round.start_sites()
        with pytest.raises(RoundAborted):
            await timed_round.run_round(Deadlines(upload=600))
        await timed_round.hub.finish()
        await asyncio.gather(*timed_round.sites)
    refusal = next(event for event in timed_round.events if isinstance(event, Refused))
    assert refusal.reason is Reason.POLICY
    assert "its step takes 5000 s" in str(refusal.error)
    assert not started_steps


async def test_cancellation_interrupts_step_wait():
    has_started = threading.Event()
    timed_round = TimedRound(500, lambda _: has_started.set())
    async with timed_round.hub:
        await timed_round.start_sites()
        running_round = asyncio.create_task(timed_round.run_round())
        await asyncio.to_thread(has_started.wait, 60)
        await timed_round.cancel_sites()
        with pytest.raises(RoundAborted, match="0 answered"):
            await running_round
    for thread in threading.enumerate():
        if thread.name == "secagg-site-loop":
            await asyncio.to_thread(thread.join, 60)
            assert not thread.is_alive()


async def test_overrun_raises_without_upload():
    timed_round = TimedRound(1e-6)
    async with timed_round.hub:
        await timed_round.start_sites()
        with pytest.raises(RoundAborted, match="0 answered"):
            await timed_round.run_round()
        errors = await asyncio.gather(*timed_round.sites, return_exceptions=True)
    assert {type(error) for error in errors} == {StepOverrun}


async def run_private_round(cohort, compute, **options):
    """Return the round's outcome and that of each site's `participate`."""

    async with Hub(cohort.roster) as hub:
        sites = asyncio.gather(
            *(
                participate(
                    hub.url, identity, cohort.roster, lambda _, n=name: cohort.create_client(n), compute, **options
                )
                for name, identity in cohort.identities.items()
            ),
            return_exceptions=True,
        )
        await hub.wait_for(3, 60)
        server = secagg.Server(cohort.roster, cohort.encoding, 1)
        [outcome] = await asyncio.gather(hub.run_round(server), return_exceptions=True)
        await hub.finish()
        return outcome, await sites


async def test_budgeted_client_requires_step_seconds():
    cohort = PrivateCohort(size=3)
    outcome, errors = await run_private_round(cohort, lambda *_: secagg.Update(np.ones(4)))
    assert isinstance(outcome, RoundAborted)
    assert all(isinstance(error, secagg.InputError) and "step_seconds=60" in str(error) for error in errors)
    assert {dp.Ledger.read(store).rounds for store in cohort.stores.values()} == {0}


@pytest.mark.parametrize("unit", ["client", "record"])
@pytest.mark.parametrize("failure", [lambda: 1 / 0, lambda: np.ones(5), lambda: np.full(4, np.nan)])
async def test_failing_compute_uploads_zeros_when_budgeted(unit, failure, monkeypatch):
    def compute(client, context):
        values = np.eye(4)[0] if unit == "client" else dp.Records(1, np.eye(4).__getitem__, capacity=1)
        return secagg.Update(failure() if client.identity.name == failing_name else values)

    monkeypatch.setattr("secagg.dp.budget.timing.Clock", SkippingClock)
    encoding = (
        dp.ClientLevel(FOUR_FLOAT_LAYOUT, 1.0, 1e-3)
        if unit == "client"
        else create_record_encoding(noise_multiplier=1e-3, sampling_rate=1)
    )
    cohort = PrivateCohort(encoding, size=3)
    failing_name = cohort.roster.names[0]
    aggregate, results = await run_private_round(cohort, compute, step_seconds=100)
    assert results == [b""] * 3
    assert aggregate.sum == pytest.approx([2, 0, 0, 0], abs=0.02)
