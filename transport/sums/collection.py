"""The coordinator's side of a one-off sum."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Unpack

from secagg import wire
from secagg.encoding.base import Aggregate, Encoding
from secagg.errors import InputError, RoundAborted, StorageError, format_names
from secagg.planning.plans import ThreatModel
from secagg.protocol.identity import Roster
from secagg.protocol.index_set import IndexSet
from secagg.protocol.messages import Phase
from secagg.protocol.server import Server
from secagg.transport.errors import TransportError
from secagg.transport.events import Event, PhaseEnded
from secagg.transport.hub import Hub
from secagg.transport.limits import Deadlines, resolve_deadlines
from secagg.transport.options import HubOptions
from secagg.transport.sum_input import AddsNoise
from secagg.transport.sums.blocking import make_blocking
from secagg.transport.sums.outcome import SumOutcome

_RELEASED_SUM_ADVICE = (
    "; late replies would complete this sum of {}, so a retry must keep the same sites and tolerate no dropouts, "
    "or the difference of the two sums would be a site's input"
)


def next_round_number(after: int = 0) -> int:
    """Return a round number that increases across restarts.

    Args:
        after: The previous round number, if known.

    Returns:
        The Unix time in milliseconds, or `after + 1` if that is greater.
    """
    return max(time.time_ns() // 1_000_000, after + 1)


async def collect_sum_async(
    roster: Roster,
    encoding: Encoding,
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    cohort: Iterable[str] | None = None,
    threat: ThreatModel | None = None,
    wait: float = 600.0,
    deadlines: Deadlines | None = None,
    on_listening: Callable[[str], object] | None = None,
    save: Callable[[Aggregate], object] | None = None,
    **hub_options: Unpack[HubOptions],
) -> Aggregate:
    """Listen, run one round, and report its outcome to the sites.

    Args:
        roster: The sites that may log in.
        encoding: How the inputs are encoded.
        host: The address to listen on. Without `tls` it must be a loopback address.
        port: The port to listen on, or 0 for a free one.
        cohort: The sites of the round. Defaults to the whole roster.
        threat: The threat model, as for `Server`. With no dropouts, the round has only two phases.
        wait: The maximum wait, in seconds, for the cohort to connect. The round then starts, with the absent sites as
            dropouts.
        deadlines: The maximum duration of each phase.
        on_listening: Called with the hub's URL.
        save: Called with the aggregate, in a thread, before the outcome is sent to the sites.
        **hub_options: The keyword arguments of `Hub`, such as `tls`.

    Returns:
        The aggregate.

    Raises:
        InputError: An argument is invalid, or `encoding` adds noise and has an integer tensor.
        RoundAborted: Too few sites replied in a phase.
        StorageError: An upload cannot be spooled, or `save` raised this error.
        TransportError: The port cannot be bound.
    """
    if isinstance(encoding, AddsNoise) and encoding.layout.integer_count:
        tensor = encoding.layout.tensors[encoding.layout.integer_indices[0]]
        raise InputError(
            f"{tensor} holds integers, which sum to zero under differential privacy: "
            "convert it to a floating-point dtype, here and at each site"
        )
    deadlines = resolve_deadlines(deadlines)
    server = Server(roster, encoding, next_round_number(), cohort=cohort, threat=threat)
    on_event = hub_options.get("on_event")
    uploaders: list[str] = []

    def handle_event(event: Event) -> None:
        if isinstance(event, PhaseEnded) and event.phase is Phase.UPLOAD:
            uploaders.extend(event.answered)
        if on_event:
            on_event(event)

    hub_options["on_event"] = handle_event
    async with Hub(roster, host, port, **hub_options) as hub:
        if on_listening:
            on_listening(hub.url)
        with suppress(TransportError):
            await hub.wait_for(len(server.waiting), wait, among=server.waiting)
        try:
            aggregate = await hub.run_round(server, deadlines=deadlines)
            if save:
                await asyncio.to_thread(save, aggregate)
        except StorageError:
            await hub.finish(wire.pack(SumOutcome(b"", "unknown")))
            raise
        except RoundAborted as error:
            await hub.finish(wire.pack(SumOutcome(b"", str(error.phase), error.answered, error.needed)))
            if (error.is_released or error.phase == Phase.UNMASK) and not isinstance(encoding, AddsNoise):
                summed_names = server.round.names if error.is_released else uploaders
                error.cause += _RELEASED_SUM_ADVICE.format(_describe_sites(summed_names, roster))
            raise
        included = IndexSet.of(map(roster.index, aggregate.included), len(roster))
        await hub.finish(wire.pack(SumOutcome(included.bitmap)))
        return aggregate


collect_sum = make_blocking(collect_sum_async)
"""The blocking form of `collect_sum_async`. It raises `InputError` inside a running event loop."""


def _describe_sites(names: Iterable[str], roster: Roster) -> str:
    """List the other sites, which are usually fewer."""
    other_names = sorted(set(roster.names).difference(names))
    return f"all sites except {format_names(other_names)}" if other_names else "all sites"
