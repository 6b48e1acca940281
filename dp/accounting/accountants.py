"""Accountants, which record a history of events and compute an upper bound on its ε."""

import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Self

from secagg.dp.accounting.events import MAX_STEPS, Adjacency, GaussianEvent, validate_delta
from secagg.dp.accounting.gaussian import gdp_epsilon
from secagg.dp.accounting.pld import compute_pld_epsilon
from secagg.dp.accounting.rdp import compute_rdp_epsilon
from secagg.dp.accounting.schedule import Stage, build_stages, compute_unsampled_mu
from secagg.dp.accounting.state import AccountantState, decode_state, encode_state
from secagg.errors import InputError


class Accountant(ABC):
    """A history of events under one adjacency. Each subclass bounds its ε by a different method.

    Args:
        adjacency: The adjacency of every event, as an `Adjacency` or its value.

    Raises:
        InputError: `adjacency` is unknown.
    """

    method: ClassVar[str]

    def __init__(self, adjacency: Adjacency | str = Adjacency.ADD_OR_REMOVE) -> None:
        self._adjacency = Adjacency(adjacency)
        self._step_counts: dict[tuple[float, float], int] = {}  # by noise multiplier and sampling rate

    @property
    def adjacency(self) -> Adjacency:
        """The adjacency of every event."""
        return self._adjacency

    @property
    def events(self) -> tuple[GaussianEvent, ...]:
        """The history. Events with equal `noise_multiplier` and `sampling_rate` are merged."""
        return tuple(
            GaussianEvent(noise_multiplier, sampling_rate, steps, self.adjacency)
            for (noise_multiplier, sampling_rate), steps in self._step_counts.items()
        )

    def compose(self, *events: GaussianEvent) -> Self:
        """Add events to the history, atomically.

        Args:
            *events: The events to add.

        Returns:
            This accountant.

        Raises:
            InputError: An event is unsupported, has another adjacency, or brings the steps of one noise multiplier
                and sampling rate above 10^15. No event is added.
        """
        step_counts: dict[tuple[float, float], int] = {}
        for event in events:
            self._validate_event(event)
            key = event.noise_multiplier, event.sampling_rate
            step_counts[key] = step_counts.get(key, self._step_counts.get(key, 0)) + event.steps
            if step_counts[key] > MAX_STEPS:
                raise InputError(
                    f"a history holds at most {MAX_STEPS:g} steps per noise_multiplier and sampling_rate, "
                    f"not {step_counts[key]}"
                )
        self._step_counts |= step_counts
        return self

    def epsilon(self, delta: float) -> float:
        """Compute the ε of the history (specs/accounting.md §1).

        Args:
            delta: The δ of the guarantee, above 0 and below 1.

        Returns:
            An upper bound on ε, including floating-point error. It is `math.inf` if a step has no noise.

        Raises:
            InputError: `delta` is out of range.
        """
        delta = validate_delta(delta)
        stages = build_stages(self.events)
        if not stages:
            return 0.0
        if compute_unsampled_mu(stages) == math.inf:
            return math.inf
        return self._compute_epsilon(stages, delta)

    def save(self) -> AccountantState:
        """Export the complete state.

        Returns:
            A dictionary that `json.dumps` and `load` accept.
        """
        return encode_state(self.method, self.adjacency, self.events)

    @classmethod
    def load(cls, state: Mapping[str, object]) -> Self:
        """Restore an accountant. `Accountant.load` accepts any method, and a subclass only its own.

        Args:
            state: The result of `save`.

        Returns:
            A new accountant with the saved history.

        Raises:
            InputError: `state` is malformed, has another format version, or belongs to another subclass.
        """
        method, adjacency, events = decode_state(state)
        accountant = _get_accountant_type(method)(adjacency)
        if not isinstance(accountant, cls):
            raise InputError(f"the saved accountant is a {type(accountant).__name__}, not a {cls.__name__}")
        return accountant.compose(*events)

    def _validate_event(self, event: GaussianEvent) -> None:
        if not isinstance(event, GaussianEvent):
            raise InputError(f"each event must be a GaussianEvent, not {type(event).__name__}")
        if event.adjacency is not self.adjacency:
            raise InputError(f"the event has adjacency {event.adjacency}; expected {self.adjacency}")

    @abstractmethod
    def _compute_epsilon(self, stages: list[Stage], delta: float) -> float:
        """Return an upper bound on ε, for a non-empty list of stages with finite μ."""


class GaussianAccountant(Accountant):
    """An exact accountant for events without sampling."""

    method = "gaussian"

    def _validate_event(self, event: GaussianEvent) -> None:
        super()._validate_event(event)
        if 0 < event.sampling_rate < 1:
            raise InputError(
                f"the Gaussian accountant does not support sampling_rate={event.sampling_rate}: use the PLD accountant"
            )

    def _compute_epsilon(self, stages: list[Stage], delta: float) -> float:
        return gdp_epsilon(compute_unsampled_mu(stages), delta)


class RdpAccountant(Accountant):
    """A Rényi DP accountant, evaluated at the best order. It is looser than PLD, but many papers report it."""

    method = "rdp"

    def _compute_epsilon(self, stages: list[Stage], delta: float) -> float:
        return compute_rdp_epsilon(stages, delta)


class PldAccountant(Accountant):
    """A privacy loss distribution accountant, for a schedule fixed in advance. Its ε never exceeds the other two."""

    method = "pld"

    def _compute_epsilon(self, stages: list[Stage], delta: float) -> float:
        unsampled_epsilon = gdp_epsilon(compute_unsampled_mu(stages), delta)
        if all(stage.rate == 1 for stage in stages):
            return unsampled_epsilon
        upper_bound = min(unsampled_epsilon, compute_rdp_epsilon(stages, delta))
        return min(upper_bound, compute_pld_epsilon(stages, delta)) if upper_bound else 0.0


def epsilon(
    *, noise_multiplier: float, sampling_rate: float = 1.0, steps: int = 1, delta: float, method: str | None = None
) -> float:
    """Compute the ε of Poisson-sampled Gaussian sums, under add-or-remove or zero-out adjacency.

    Args:
        noise_multiplier: The standard deviation of the noise, in clipping norms.
        sampling_rate: The probability that a contribution is included in a sum.
        steps: The number of sums.
        delta: The δ of the guarantee, above 0 and below 1.
        method: "pld" (the default and the tightest; exact without sampling), "rdp" or "gaussian".

    Returns:
        An upper bound on ε, including floating-point error.

    Raises:
        InputError: An argument is out of range, or `method` is "gaussian" and `sampling_rate` is between 0 and 1.
    """
    accountant = _get_accountant_type("pld" if method is None else method)()
    return accountant.compose(GaussianEvent(noise_multiplier, sampling_rate, steps)).epsilon(delta)


def _get_accountant_type(method: str) -> type[Accountant]:
    for accountant_type in PldAccountant, RdpAccountant, GaussianAccountant:
        if accountant_type.method == method:
            return accountant_type
    raise InputError(f"method must be pld, rdp or gaussian, not {reprlib.repr(method)}")
