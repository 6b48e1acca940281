"""Both sides of the exchanges that ask each site for public numbers."""

import struct
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from secagg.errors import MalformedMessage
from secagg.fl.rounds.requests import PollRequest, RunSchedule, UploadCountRequest
from secagg.fl.rounds.single_phase import SinglePhaseClient, SinglePhaseServer
from secagg.protocol.messages import Phase

_SECONDS = struct.Struct("<d")
_MAX_SECONDS = 1e9
_COUNTS = struct.Struct(">QQ")


class StepCounts(NamedTuple):
    """The DP uploads that a site has made to a run, and how many more its budget can pay for."""

    used: int
    left: int


class UploadCountQuery(SinglePhaseServer[StepCounts]):
    """Asks each site in `known_counts` for its `StepCounts` in the run `run_id`. No reply is required."""

    def __init__(self, run_id: str, known_counts: Mapping[str, int], schedule: RunSchedule) -> None:
        requests = {name: UploadCountRequest(run_id, count, schedule).encode() for name, count in known_counts.items()}
        super().__init__(requests, Phase.ADVERTISE, 0, _COUNTS.size, _parse_counts)


def create_count_reply(read_counts: Callable[[], StepCounts]) -> SinglePhaseClient:
    """Return the site's side of an `UploadCountQuery`."""
    return SinglePhaseClient(Phase.ADVERTISE, lambda _: _COUNTS.pack(*read_counts()))


def create_poll(candidates: Iterable[str], min_reply_count: int) -> SinglePhaseServer[float]:
    """Return the exchange that asks `candidates` for the seconds of their last training."""
    requests = dict.fromkeys(candidates, PollRequest().encode())
    return SinglePhaseServer(requests, Phase.ADVERTISE, min_reply_count, _SECONDS.size, _parse_seconds)


def create_poll_reply(seconds: float) -> SinglePhaseClient:
    """Return the site's side of a poll. The coordinator could have measured `seconds` itself."""
    return SinglePhaseClient(Phase.ADVERTISE, lambda _: _SECONDS.pack(seconds))


def _parse_counts(reply: bytes) -> StepCounts:
    if len(reply) != _COUNTS.size:
        raise MalformedMessage(f"the reply with the step counts has {len(reply)} bytes; expected {_COUNTS.size}")
    return StepCounts(*_COUNTS.unpack(reply))


def _parse_seconds(reply: bytes) -> float:
    if len(reply) == _SECONDS.size:
        seconds = float(_SECONDS.unpack(reply)[0])
        if 0 <= seconds < _MAX_SECONDS:
            return seconds
    raise MalformedMessage(f"the reply to a poll is not a number of seconds from 0 to {_MAX_SECONDS:g}")
