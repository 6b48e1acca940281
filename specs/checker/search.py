"""Definitions that all searches share: the two failure types, coverage counters and branch enumeration."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

ChoiceFunction = Callable[[int], int]  # Maps a number of options to the index of the selected one.

MAX_STATES = 20_000_000


class Violation(Exception):
    """A counterexample: the violated `invariant`, a description in `detail`, and the steps in `trace`."""

    def __init__(self, invariant: str, detail: str, trace: Iterable[object] = ()) -> None:
        self.invariant = invariant
        self.detail = detail
        self.trace = [str(step) for step in trace]

    def prepend_trace(self, trace: Iterable[object]) -> Violation:
        """Return a copy whose trace starts with `trace`."""
        return Violation(self.invariant, self.detail, [*trace, *self.trace])

    def __str__(self) -> str:
        return "\n  ".join([f"{self.invariant}: {self.detail}", *self.trace])


class Inconclusive(Exception):
    """The check did not cover its stated bounds. This fails the run, and does not count as killing a mutant."""


@dataclass
class Coverage:
    """Counts what a check explored. The field names are keys of the `--json` output."""

    states: int = 0
    calls: int = 0  # Messages delivered to a real state machine.
    replays: int = 0  # Traces replayed with the real primitives.

    def count_state(self) -> None:
        self.states += 1
        if self.states > MAX_STATES:
            raise Inconclusive(f"the search exceeded the limit of {MAX_STATES} states")


@dataclass(frozen=True)
class Check:
    """A search or proof at given `bounds`. It passes if `run` returns."""

    kind: str
    function: Callable[[Any], Coverage]
    bounds: object

    def run(self) -> Coverage:
        return self.function(self.bounds)

    def __str__(self) -> str:
        return f"{self.kind}: {self.bounds}"


def iterate_outcomes[Result](function: Callable[[ChoiceFunction], Result]) -> Iterator[Result]:
    """Call `function` once for each sequence of choices that it can request, and yield each result."""
    pending_prefixes: list[list[int]] = [[]]
    choices: list[int] = []

    def choose_option(option_count: int) -> int:
        if len(choices) == len(prefix):
            pending_prefixes.extend([*choices, option] for option in range(1, option_count))
            prefix.append(0)
        choices.append(prefix[len(choices)])
        return choices[-1]

    while pending_prefixes:
        prefix = pending_prefixes.pop()
        choices.clear()
        yield function(choose_option)
