"""The schema of a saved accountant. Its keys are part of the stored format, and must not change."""

from collections.abc import Iterable, Mapping
from typing import TypedDict, cast

from secagg.dp.accounting.events import Adjacency, GaussianEvent
from secagg.errors import InputError
from secagg.validation import validate_format_version

FORMAT_VERSION = 1


class EventState(TypedDict):
    """A saved `GaussianEvent`. The adjacency is saved once, in `AccountantState`."""

    noise_multiplier: float
    sampling_rate: float
    steps: int


class AccountantState(TypedDict):
    """The result of `Accountant.save`.

    Attributes:
        version: The format version.
        method: "pld", "rdp" or "gaussian".
        adjacency: The value of the accountant's `Adjacency`.
        events: One dictionary per event, with the keys "noise_multiplier", "sampling_rate" and "steps".
    """

    version: int
    method: str
    adjacency: str
    events: list[EventState]


def encode_state(method: str, adjacency: Adjacency, events: Iterable[GaussianEvent]) -> AccountantState:
    """Return the saved state of an accountant."""
    event_states = [
        EventState(noise_multiplier=event.noise_multiplier, sampling_rate=event.sampling_rate, steps=event.steps)
        for event in events
    ]
    return AccountantState(version=FORMAT_VERSION, method=method, adjacency=adjacency.value, events=event_states)


def decode_state(untrusted_state: Mapping[str, object]) -> tuple[str, Adjacency, list[GaussianEvent]]:
    """Return the method, adjacency and events of a saved state, or raise `InputError`. The method is not validated."""
    state = cast(AccountantState, untrusted_state)
    try:
        validate_format_version(state["version"], FORMAT_VERSION, "the saved accountant", InputError)
        method = state["method"]
        adjacency = Adjacency(state["adjacency"])
        if not isinstance(state["events"], list):
            raise TypeError(f"events must be a list, not {type(state['events']).__name__}")
        events = [
            GaussianEvent(event["noise_multiplier"], event["sampling_rate"], event["steps"], adjacency)
            for event in state["events"]
        ]
    except KeyError as missing_key:
        raise InputError(f"the saved accountant has no key {missing_key}") from None
    except TypeError as error:
        raise InputError(f"state is not a saved accountant: {error}") from None
    return method, adjacency, events
