"""Ensures that a client with a privacy budget reads its data only within a timed step."""

from collections.abc import Callable

from secagg.encoding.base import Update
from secagg.protocol.client import Client
from secagg.protocol.policy import TimedStep
from secagg.transport.errors import MissingReplyTime
from secagg.transport.machines import ClientMachine


def compute_with_reply_time[Machine: ClientMachine](
    compute: Callable[[Machine, bytes], Update | TimedStep], step_seconds: float | None, client: Machine, context: bytes
) -> Update | TimedStep:
    """Return `compute(client, context)`, deferred into a step of `step_seconds` if the client has a budget.

    Precondition: `client` has accepted the round's first request. Postcondition: with a budget, the result is a
    `TimedStep` unless `step_seconds` is 0 (specs/privacy.md §8).

    Raises:
        MissingReplyTime: The client has a budget, and neither `step_seconds` nor `compute` gives a reply time.
    """
    if step_seconds == 0 or not (isinstance(client, Client) and client.policy.has_budget and client.round):
        return compute(client, context)
    if step_seconds is not None:
        return client.policy.schedule_computation(client.round, step_seconds, lambda: compute(client, context), context)
    step = compute(client, context)
    if not isinstance(step, TimedStep):
        raise MissingReplyTime(
            "the client has a privacy budget, so the duration of `compute` must be hidden from the hub: call "
            "participate(..., step_seconds=60), with a time that `compute` never exceeds, or with 0 in a simulation"
        )
    return step
