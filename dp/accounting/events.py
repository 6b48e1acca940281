"""Immutable descriptions of noisy releases, which every accountant interprets in the same way."""

import reprlib
from dataclasses import dataclass
from enum import StrEnum
from typing import NoReturn

from secagg.errors import InputError
from secagg.validation import MAX_FLOAT, validate_float

MAX_STEPS = 10**15


class Adjacency(StrEnum):
    """The relation between the two data sets that a privacy guarantee compares.

    Attributes:
        ADD_OR_REMOVE: One data set has one more contribution than the other.
        ZERO_OUT: One contribution is replaced by zero.
        REPLACE: One contribution is replaced by any other.
    """

    ADD_OR_REMOVE = "add-or-remove"
    ZERO_OUT = "zero-out"
    REPLACE = "replace"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise InputError(f"adjacency must be one of {', '.join(cls)}, not {reprlib.repr(value)}")

    @property
    def sensitivity(self) -> int:
        """The L2 sensitivity of a sum, in clipping norms."""
        return 2 if self is Adjacency.REPLACE else 1


@dataclass(frozen=True)
class GaussianEvent:
    """A sequence of sums of clipped contributions, each released with Gaussian noise.

    Attributes:
        noise_multiplier: The standard deviation of the noise, in clipping norms.
        sampling_rate: The probability that a contribution is included in a sum. Every inclusion must be independent
            and secret (Poisson sampling).
        steps: The number of sums.
        adjacency: The relation between neighbouring data sets.

    Raises:
        InputError: A field is out of range, or `sampling_rate` is between 0 and 1 under `Adjacency.REPLACE`.
    """

    noise_multiplier: float
    sampling_rate: float = 1.0
    steps: int = 1
    adjacency: Adjacency = Adjacency.ADD_OR_REMOVE

    def __post_init__(self) -> None:
        steps = validate_float(self.steps, "steps", 0, MAX_STEPS)
        if not steps.is_integer():
            raise InputError(f"steps must be an integer, not {steps}")
        noise_multiplier = validate_float(self.noise_multiplier, "noise_multiplier", 0, MAX_FLOAT)
        # Store built-in types, so that NumPy scalars neither lower the precision nor reach the saved state.
        object.__setattr__(self, "noise_multiplier", noise_multiplier)
        object.__setattr__(self, "sampling_rate", validate_float(self.sampling_rate, "sampling_rate", 0, 1))
        object.__setattr__(self, "steps", int(steps))
        object.__setattr__(self, "adjacency", Adjacency(self.adjacency))
        if self.adjacency is Adjacency.REPLACE and 0 < self.sampling_rate < 1:
            raise InputError(
                f"sampling_rate={self.sampling_rate} requires add-or-remove or zero-out adjacency, not replace"
            )


def validate_delta(delta: float) -> float:
    """Return `delta` as a float, or raise `InputError` unless 0 < `delta` < 1."""
    return validate_float(delta, "delta", 0, 1, exclusive=True)
