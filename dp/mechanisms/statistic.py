"""One Gaussian release of sums over all records, at the record or the group level (specs/statistics.md §3)."""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import ClassVar

import numpy as np

from secagg.crypto.primitives import Entropy
from secagg.dp.budget.costs import GROUP, RECORD, RunCost
from secagg.dp.budget.studies import validate_study_name
from secagg.dp.mechanisms.record_level import MAX_GROUP_SIZE
from secagg.dp.noisy import NoisyCodec, NoisyEncoding
from secagg.encoding.base import Update
from secagg.encoding.tensors import Array, Values
from secagg.errors import InputError
from secagg.planning.plans import Plan
from secagg.validation import validate_int

SCALE = 1 << 20  # the grid steps in a term of 1
_MAX_CONTRIBUTIONS = 1 << 20  # checked in units of `clip`; a larger sum wraps only beyond 2⁶³ steps


def compute_clip(squared_sensitivity: int) -> float:
    """Return a `clip` that covers the sensitivity, whichever way the square root is rounded."""
    return math.nextafter(math.sqrt(squared_sensitivity), math.inf)


@dataclass(frozen=True, eq=False)
class BoundedSums:
    """A site's sums, as the `values` of an `Update`.

    Attributes:
        steps: The int64 sums, in units of 1 / `SCALE`.
        squared_sensitivity: One unit changes `steps` by a squared L2 norm of at most this times `SCALE`².
    """

    steps: Array = field(repr=False)
    squared_sensitivity: int


@dataclass(frozen=True)
class Statistic(NoisyEncoding):
    """An encoding that protects each record in one query. Nothing is clipped: `clip` must cover the sensitivity.

    Attributes:
        query: The public description from which a site derives its sums.
        study: The name under which a ledger lists the query.
        run_id: Identifies the query. A ledger pays for it once.
        delta: The δ of the query.
    """

    kind: ClassVar[str] = "record-level-statistic"
    unit: ClassVar[str] = RECORD

    query: str
    study: str
    run_id: str
    delta: float

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "delta", self.cost.delta)
        validate_study_name(self.study)

    @property
    def cost(self) -> RunCost:
        return RunCost(self.run_id, self.noise_multiplier, 1.0, 1, self.delta, self.unit)

    def covers_sensitivity(self, squared_sensitivity: int) -> bool:
        """Return whether `clip`, to which the noise is scaled, is at least the square root of the argument."""
        return Fraction(self.clip) ** 2 >= squared_sensitivity

    def get_noise_deviation(self, plan: Plan, included_count: int) -> float:
        """Return the standard deviation of the noise in each value of a sum of `included_count` inputs."""
        return math.sqrt(included_count * self.fitted(plan.clients, plan.honest).variance) / SCALE

    def create_zero_input(self) -> BoundedSums:
        return BoundedSums(np.zeros(self.layout.float_count, np.int64), 0)

    def _validate_values(self, values: Values) -> None:
        if not isinstance(values, BoundedSums) or values.steps.shape != (self.layout.float_count,):
            raise InputError(f"a statistic takes BoundedSums of {self.layout.float_count} values")
        if not self.covers_sensitivity(values.squared_sensitivity):
            raise InputError(f"clip={self.clip!r} is below the sensitivity √{values.squared_sensitivity} of the sums")

    def fitted(self, clients: int, honest: int) -> StatisticCodec:
        return StatisticCodec(self, clients, honest)


@dataclass(frozen=True)
class GroupStatistic(Statistic):
    """A `Statistic` that protects each group of records, such as a patient's.

    Attributes:
        max_group_size: The maximum number of one group's records in the sums.
    """

    kind: ClassVar[str] = "group-level-statistic"
    unit: ClassVar[str] = GROUP

    max_group_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_int(self.max_group_size, "max_group_size", 1, MAX_GROUP_SIZE)


class StatisticCodec(NoisyCodec):
    """Adds a share of the noise to sums that are already integers."""

    encoding: Statistic
    clipping_margin = 0.0

    def __init__(self, encoding: Statistic, clients: int, honest: int) -> None:
        super().__init__(encoding, clients, honest, _MAX_CONTRIBUTIONS)
        self.step = 1 / SCALE

    def grid(self, max_sum: float) -> tuple[int, int]:
        return 64, math.ceil(self.encoding.clip * SCALE)

    def write_clipped(self, update: Update, out: Array, entropy: Entropy) -> None:
        out[:] = self.encoding.validate_update(update).values.steps

    def divisor(self, included_count: int) -> int:
        return 1
