"""Steps that a ledger has paid for in advance, and their price (specs/ledger.md §2 to §4)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from secagg.dp.accounting.envelope import compute_envelope_mu
from secagg.dp.accounting.events import GaussianEvent
from secagg.dp.budget.costs import (
    LOSS_UNIT,
    MAX_LOSS,
    RoundCost,
    RunCost,
    compute_combined_epsilon,
    convert_loss_to_epsilon,
)
from secagg.errors import InputError
from secagg.validation import validate_float, validate_int

MAX_RUNS = 1024
# How a reservation enters the total.
EXACT = "exact"  # its ε and δ are added; it becomes COMPOSED when another reservation follows
COMPOSED = "composed"  # its μ² and its slack are added to those of the others
MIGRATED = "migrated"  # its ε and δ are added, for ever
# Another machine's ε, and so its overflow probability, may differ in the last digits. Padding leaves a factor of 2.
_OVERFLOW_TOLERANCE = 1.01


@dataclass(frozen=True)
class Reservation:
    """Payment for `run.steps` adaptive queries, whichever runs they serve.

    Attributes:
        run: The run that made the reservation, with the number of reserved steps as its `steps`.
        epsilon: The ε of the reserved steps alone, at `run.delta`.
        steps_used: The number of steps that runs have drawn.
        study: The name of the study that made the reservation.
        overflow_probability: The probability per step with which a sample may exceed its padding.
        pricing: How it enters the total: "exact", "composed" or "migrated".
        loss: If it is composed, its μ², in units of 2^-48.
        slack: If it is composed, its part of the slack pool.

    Raises:
        InputError: A field is out of range.
    """

    run: RunCost
    epsilon: float
    steps_used: int = 0
    study: str = ""
    overflow_probability: float = 0.0
    pricing: str = EXACT
    loss: int = 0
    slack: float = 0.0

    def __post_init__(self) -> None:
        validate_float(self.epsilon, "a reservation's epsilon", 0, math.inf)
        validate_int(self.steps_used, "a reservation's steps_used", 0, self.run.steps)
        validate_float(self.overflow_probability, "a reservation's overflow_probability", 0, 1)
        validate_int(self.loss, "a reservation's loss")
        validate_float(self.slack, "a reservation's slack", 0, 1)
        if self.pricing not in (EXACT, COMPOSED, MIGRATED):
            raise InputError(f"a reservation's pricing is unknown: {self.pricing!r:.40}")

    @property
    def steps_left(self) -> int:
        """The number of steps that are paid for and not used."""
        return self.run.steps - self.steps_used

    def can_serve(self, run: RunCost) -> bool:
        """Decide whether a step of a run may draw on this reservation.

        Args:
            run: The run.

        Returns:
            Whether a step is left, and a step of `run` reveals no more than a reserved one.
        """
        return (
            self.steps_left > 0
            and run.noise_multiplier >= self.run.noise_multiplier
            and run.sampling_rate <= self.run.sampling_rate
            and run.overflow_probability <= self.overflow_probability * _OVERFLOW_TOLERANCE
        )

    def price_in_mu(self, slack: float) -> Self:
        """Compute the price at which this reservation composes with others. This one does not change.

        Args:
            slack: The part of the slack pool that it may use. Without sampling it needs none.

        Returns:
            The reservation with its `loss` and `slack`.
        """
        run = self.run
        if run.sampling_rate == 1:
            return replace(self, pricing=COMPOSED, loss=min(run.steps * RoundCost(run.noise_multiplier).loss, MAX_LOSS))
        return replace(self, pricing=COMPOSED, loss=_compute_loss(*_get_event_and_distance(self), slack), slack=slack)


def compute_composed_epsilon(reservations: Sequence[Reservation], delta: float) -> float:
    """Return the ε of composed `reservations`, in order of creation. `delta` excludes their slack pool."""
    first, *others = reservations
    other_loss = sum(reservation.loss for reservation in others)
    epsilon = convert_loss_to_epsilon(first.loss + other_loss, delta)
    if not first.slack:  # without sampling, its μ is exact
        return epsilon
    # Only the first was chosen before any release, so only its PLD may replace its μ and slack (specs/ledger.md §3).
    return min(epsilon, compute_combined_epsilon(*_get_event_and_distance(first), other_loss, delta + first.slack))


def allocate_slack(slack_pool: float, index: int) -> float:
    """Return the slack of the sampled reservation at `index`. Its sum over MAX_RUNS indices is below the pool."""
    # Most ledgers have few reservations. Of the last fifth, half favours early ones, and half is divided equally.
    return slack_pool * (0.4 if index < 2 else 0.3 / ((index + 1) * (index + 2)) + 0.1 / MAX_RUNS)


def _get_event_and_distance(reservation: Reservation) -> tuple[GaussianEvent, float]:
    """Return the ideal steps of `reservation`, and their maximum total variation distance from the real ones."""
    run = reservation.run
    event = GaussianEvent(run.noise_multiplier, run.sampling_rate, run.steps)
    return event, run.steps * reservation.overflow_probability


@lru_cache(maxsize=64)  # a round is priced at its announcement, and again in its timed step
def _compute_loss(event: GaussianEvent, distance: float, slack: float) -> int:
    mu = compute_envelope_mu(event, slack, distance) if slack else math.inf
    return math.ceil(min(mu * mu / LOSS_UNIT, MAX_LOSS))
