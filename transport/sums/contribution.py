"""A site's side of a one-off sum."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from typing import Unpack

from secagg import wire
from secagg.encoding.base import Update
from secagg.encoding.tensors import Values
from secagg.errors import PolicyViolation, RoundAborted
from secagg.protocol.client import Client
from secagg.protocol.identity import Identity, Roster
from secagg.protocol.index_set import IndexSet
from secagg.protocol.messages import Phase
from secagg.protocol.policy import Policy, TimedStep
from secagg.protocol.rounds import Round
from secagg.protocol.store import Store
from secagg.transport.errors import TransportError
from secagg.transport.events import Event, OnEvent, PhaseEnded, Refused
from secagg.transport.limits import Limits
from secagg.transport.options import ConnectionOptions
from secagg.transport.site import participate
from secagg.transport.sum_input import Clipping, SumInput
from secagg.transport.sums.blocking import make_blocking
from secagg.transport.sums.outcome import SumOutcome
from secagg.transport.sums.upload_history import UploadHistory

_logger = logging.getLogger("secagg.transport.sums")


async def contribute_async(
    url: str,
    identity: Identity,
    roster: Roster,
    values: Values,
    store: Store,
    *,
    weight: int = 1,
    policy: Policy | None = None,
    again: bool = False,
    tls: ssl.SSLContext | None = None,
    proxy: str | None = None,
    limits: Limits | None = None,
    on_event: OnEvent | None = None,
    on_clipping: Callable[[Clipping], object] | None = None,
    client_type: Callable[[Identity, Roster, Store, Policy | None], Client] = Client,
) -> list[str]:
    """Add `values` to the coordinator's sum.

    The values are uploaded at most once, since a coordinator could subtract two sums that both include them. Without a
    privacy budget, `store` records them before they are sent, and a later call uploads them only with `again`, however
    the first sum ended.

    Args:
        url: The coordinator's URL, as for `participate`.
        identity: This site's name and key.
        roster: All sites. It must equal the coordinator's roster.
        values: This site's input.
        store: This site's durable store.
        weight: The integer weight of `values`. It must be 1 in a sum with differential privacy.
        policy: The rounds that this site accepts.
        again: Whether to upload values that `store` records as already uploaded.
        tls: The client's TLS context, as returned by `client_tls`.
        proxy: The URL of a proxy, `http://host:port`.
        limits: This site's size, rate and time limits.
        on_event: Called with each event.
        on_clipping: If the round clips its inputs, called with this input's norm and the clipping norm, after an upload
            and once the connection is closed. By default a clipped input logs a warning.
        client_type: Creates the client from `identity`, `roster`, `store` and `policy`.

    Returns:
        The sites that the coordinator reports as included. This site is one of them.

    Raises:
        InputError: `values` or `weight` does not fit the round, or `values` is a repeat and `again` is false.
        PolicyViolation: The round violates `policy`, or the coordinator requests the input in a second round.
        RoundAborted: The coordinator reports that the round produced no sum.
        TransportError: The coordinator cannot be reached, or computed the sum without this site.
    """
    policy = policy or Policy()
    Client(identity, roster, store, policy)  # raises now for an invalid argument, instead of dropping out of the sum
    sum_input = await asyncio.to_thread(SumInput, values, weight, policy)
    history = None
    if not policy.has_budget:  # only a ledger guarantees enough noise for a repeated upload
        history = await asyncio.to_thread(UploadHistory, store, identity, roster, sum_input.arrays, again)
    uploaded_rounds: list[Round] = []

    def compute_update(secure_round: Round) -> Update | TimedStep:
        update = sum_input.create_update(secure_round.encoding)
        if history:
            history.validate_upload()
        return policy.schedule_upload(secure_round, update)

    def record_upload(secure_round: Round) -> None:
        if history:
            history.record_upload()
        uploaded_rounds.append(secure_round)

    try:
        return await upload_once(
            url,
            identity,
            roster,
            lambda _: client_type(identity, roster, store, policy),
            compute_update,
            record_upload,
            on_event,
            policy.has_budget,
            tls=tls,
            proxy=proxy,
            limits=limits,
        )
    finally:  # not earlier: the duration of the report would reveal to the coordinator which site was clipped
        if uploaded_rounds and (clipping := sum_input.measure_clipping(uploaded_rounds[0].encoding)):
            (on_clipping or _log_clipping)(clipping)


async def upload_once(
    url: str,
    identity: Identity,
    roster: Roster,
    create_client: Callable[[bytes], Client],
    compute_update: Callable[[Round], Update | TimedStep],
    record_upload: Callable[[Round], None],
    on_event: OnEvent | None,
    has_budget: bool,
    **options: Unpack[ConnectionOptions],
) -> list[str]:
    """Upload to at most one round, and return the included sites. An error of `record_upload` prevents the upload."""
    has_uploaded = False

    def create_first_client(message: bytes) -> Client:
        if has_uploaded:
            raise PolicyViolation("the coordinator requests the same input in a second round")
        return create_client(message)

    def handle_event(event: Event) -> None:
        nonlocal has_uploaded
        if isinstance(event, PhaseEnded) and event.phase is Phase.UPLOAD:
            assert isinstance(event.machine, Client) and event.machine.round
            record_upload(event.machine.round)
            has_uploaded = True
        if on_event:
            on_event(event)
        if isinstance(event, Refused) and event.error:
            raise event.error

    def compute_round_update(client: Client, _: bytes) -> Update | TimedStep:
        assert client.round
        return compute_update(client.round)

    final_payload = await participate(
        url,
        identity,
        roster,
        create_first_client,
        compute_round_update,
        on_event=handle_event,
        dedicated_thread=has_budget,
        **options,
    )
    outcome = wire.unpack(SumOutcome, final_payload)
    if outcome.aborted_phase:
        phase = outcome.aborted_phase if outcome.aborted_phase in tuple(Phase) else "unknown"
        raise RoundAborted(
            phase, outcome.answered, outcome.needed, "the coordinator reports that the round produced no sum"
        )
    included = [roster.names[index] for index in IndexSet(outcome.included, len(roster))]
    if not has_uploaded or identity.name not in included:
        raise TransportError(f"the sum was made without {identity.name!r}: it was late, or not in the cohort")
    return included


def _log_clipping(clipping: Clipping) -> None:
    if clipping.factor < 1:
        _logger.warning("%s", clipping)


contribute = make_blocking(contribute_async)
"""The blocking form of `contribute_async`. It raises `InputError` inside a running event loop."""
