"""Base classes of the noisy encodings: the integer grid, each client's share of the noise, and the guarantee."""

import logging
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import numpy as np

from secagg.crypto.masks import Lanes
from secagg.crypto.primitives import Entropy
from secagg.dp.budget.account import Account, LedgerBudget
from secagg.dp.budget.costs import MAX_ROUND_DRAWS, MAX_ROUNDS, Cost, Guarantee, RunCost, validate_noise_multiplier
from secagg.dp.discrete.clipping import SHRINK_FACTOR
from secagg.dp.discrete.sampler import SMOOTHING_VARIANCE, add_discrete_gaussian
from secagg.encoding.base import Aggregate, Codec, Update
from secagg.encoding.tensors import Array, Layout, Values
from secagg.errors import InputError, NonFiniteInput, PlanError
from secagg.planning.plans import Plan
from secagg.validation import validate_float, validate_int

__all__ = ["NoisyCodec", "NoisyEncoding"]

MIN_SHARE_VARIANCE = 2 * SMOOTHING_VARIANCE  # from this variance on, a sum of shares is again a discrete Gaussian
NOISE_DEVIATIONS = 12  # the ring holds this many standard deviations of the total noise: exceeded once in 10^31 values
# Grid steps in a typical coordinate of a vector whose norm is `clip`.
_TARGET_RESOLUTION = 1 << 10
_MIN_32_BIT_RESOLUTION = 1 << 7
_MIN_TARGET_RADIUS = 1 << 16
_logger = logging.getLogger(__name__)


def compute_share_variance(noise_multiplier: float, radius: int, honest: int) -> int:
    """Return the variance of one client's share of the noise, in squared grid steps.

    Postcondition: the sum of `honest` shares achieves `noise_multiplier` for an integer vector of L2 norm `radius`
    (specs/privacy.md §3).
    """
    total_variance = (Fraction(noise_multiplier) * radius) ** 2 + SMOOTHING_VARIANCE
    return max(MIN_SHARE_VARIANCE, math.ceil(total_variance / honest))


@dataclass(frozen=True)
class NoisyEncoding(ABC):
    """The base class of encodings that clip each contribution and add a share of the noise.

    Attributes:
        layout: The names, shapes and dtypes of the tensors. Only floating-point tensors are sent.
        clip: The maximum L2 norm of one contribution.
        noise_multiplier: The minimum standard deviation of the noise in a sum, as a multiple of `clip`.

    Raises:
        InputError: A field is out of range, or `layout` has no floating-point values.
    """

    kind: ClassVar[str]
    unit: ClassVar[str]

    layout: Layout
    clip: float
    noise_multiplier: float

    def __post_init__(self) -> None:
        if not isinstance(self.layout, Layout) or not self.layout.float_count:
            raise InputError("layout must be a secagg.Layout with floating-point values: no others are sent under DP")
        object.__setattr__(self, "clip", validate_float(self.clip, "clip", 1e-9, 1e9))
        object.__setattr__(self, "noise_multiplier", validate_noise_multiplier(self.noise_multiplier))

    @property
    @abstractmethod
    def cost(self) -> Cost:
        """The cost that a ledger charges for one round."""

    @abstractmethod
    def fitted(self, clients: int, honest: int) -> NoisyCodec:
        """Create the codec for a cohort.

        Args:
            clients: The maximum number of inputs in a sum.
            honest: The number of inputs whose shares must add up to the full noise.

        Returns:
            The codec.

        Raises:
            PlanError: The inputs and their noise do not fit in the ring.
        """

    def validate_update(self, update: object) -> Update:
        """Check that a codec of this encoding can encode an update.

        Args:
            update: The object to check.

        Returns:
            `update` itself.

        Raises:
            InputError: `update` is not a `secagg.Update`, or its `values` do not match this encoding.
        """
        if not isinstance(update, Update):
            raise InputError(f"expected a secagg.Update, not {type(update).__name__}")
        self._validate_values(update.values)
        return update

    def create_zero_input(self) -> Values:
        """Create the input of a client that contributes only noise.

        Returns:
            The `values` of its `secagg.Update`.
        """
        layout = self.layout
        return layout.unflatten(np.zeros(layout.float_count), np.zeros(layout.integer_count, np.int64), cast=True)

    def _validate_values(self, values: Values) -> None:
        self.layout.extract_arrays(values)

    def codec(self, plan: Plan) -> Codec:
        """Create the codec for a secure round.

        Args:
            plan: The plan of the round.

        Returns:
            The result of `fitted` for the plan's `clients` and `honest`.

        Raises:
            PlanError: `plan` tolerates no colluders, or the round is too large for the sampler or the ring.
        """
        if plan.colluders < 1:
            raise PlanError("DP needs a threat model with colluders ≥ 1, since each client knows its own noise")
        draw_count = plan.honest * self.layout.float_count
        if draw_count > MAX_ROUND_DRAWS:
            raise PlanError(
                f"the honest clients would draw {draw_count} noise values; the maximum is {MAX_ROUND_DRAWS}"
            )
        return self.fitted(plan.clients, plan.honest)

    def guarantee(self, plan: Plan | None, *, rounds: int, delta: float) -> Guarantee:
        """Compute the guarantee of a number of rounds with this encoding.

        Args:
            plan: The plan of each round, or None for central DP.
            rounds: The number of rounds, including aborted ones.
            delta: The δ of the budget.

        Returns:
            The `spent` of a new ledger with this `delta` after these rounds.

        Raises:
            InputError: `rounds` is out of range, or a record-level run reserves more than `delta`.
        """
        account = Account(self.unit, LedgerBudget(math.inf, delta))
        cost = self.cost
        if isinstance(cost, RunCost) and cost.delta > delta:
            raise InputError(f"the run reserves δ = {cost.delta:g}, which exceeds delta={delta:g}")
        rounds = validate_int(rounds, "rounds", 0, cost.steps if isinstance(cost, RunCost) else MAX_ROUNDS)
        return account.apply_charge(cost, plan, rounds).spent


class NoisyCodec(ABC):
    """The base class of codecs that add a share of discrete Gaussian noise (specs/privacy.md §3 and §4).

    Each float takes one lane, in steps of `clip` / `radius`. Integer tensors and weights are not sent.

    Args:
        encoding: The encoding that this codec implements.
        clients: The maximum number of inputs. The ring holds the noise of all of them.
        honest: The number of inputs whose shares must add up to the full noise.
        contributions: The number of vectors of norm `clip` that the ring holds in addition to the noise.

    Attributes:
        radius: The maximum L2 norm of one unit's contribution, in grid steps.
        step: The size of one grid step.
        variance: The variance of one share of the noise, in squared grid steps.

    Raises:
        PlanError: The contributions and the noise do not fit in the ring.
    """

    words = 0
    clipping_margin = 2 * (1 - SHRINK_FACTOR)  # the maximum relative error of a clipped contribution

    def __init__(self, encoding: NoisyEncoding, clients: int, honest: int, contributions: int) -> None:
        self.encoding = encoding
        self.length = encoding.layout.float_count
        self.contributions = contributions
        noise_deviation = encoding.noise_multiplier * math.sqrt(clients / honest)
        self.bits, self.radius = self.grid(contributions + NOISE_DEVIATIONS * noise_deviation)
        self.step = encoding.clip / self.radius
        self.variance = compute_share_variance(encoding.noise_multiplier, self.radius, honest)
        if contributions * self.radius + NOISE_DEVIATIONS * math.sqrt(clients * self.variance) >= 1 << self.bits - 1:
            raise PlanError(f"{contributions} contributions and their noise do not fit in {self.bits} bits")

    def grid(self, max_sum: float) -> tuple[int, int]:
        """Choose the lane width and the resolution.

        Args:
            max_sum: A bound on each value of a sum, in clipping norms.

        Returns:
            The lane width in bits, and `radius`.
        """
        sqrt_length = math.isqrt(self.length - 1) + 1
        target_radius = max(_TARGET_RESOLUTION * sqrt_length, _MIN_TARGET_RADIUS)
        max_32_bit_radius = int(0.99 * 2**31 / max_sum)
        if max_32_bit_radius >= _MIN_32_BIT_RESOLUTION * sqrt_length:
            return 32, min(target_radius, max_32_bit_radius)
        return 64, target_radius

    @abstractmethod
    def write_clipped(self, update: Update, out: Array, entropy: Entropy) -> None:
        """Convert an update to clipped integers.

        Postcondition: one unit's data changes `out` by an L2 norm of at most `radius` (specs/privacy.md §4).

        Args:
            update: The client's input.
            out: Receives the integers. It must be a signed array of zeros.
            entropy: The source of random bytes.
        """

    @abstractmethod
    def divisor(self, included_count: int) -> int:
        """Return the divisor of the mean, which must be public.

        Args:
            included_count: The number of clients in the sum.

        Returns:
            The `total_weight` of the aggregate.
        """

    def encode(self, update: Update, out: Lanes, entropy: Entropy) -> None:
        """Clip an update and add one share of the noise. An update with NaN or infinity counts as zero.

        Postcondition: `out` holds a clipped input plus fresh noise of `variance` (specs/privacy.md §3).

        Args:
            update: The client's input.
            out: Receives the lanes. It must hold zeros.
            entropy: A cryptographically secure source of random bytes.
        """
        try:
            self.write_clipped(update, out.view(f"<i{out.itemsize}"), entropy)
        except NonFiniteInput as error:  # raising would reveal to the server that its model fails on this client's data
            _logger.warning("%s, so this client sends only noise", error)
            out[:] = 0
        add_discrete_gaussian(out, self.variance, entropy)

    def decode(self, total: Lanes, included: list[str]) -> Aggregate:
        """Convert a sum of encoded updates to an aggregate.

        Args:
            total: The unmasked sum.
            included: The names of the clients in the sum.

        Returns:
            The noisy aggregate. Its integer tensors are zero, and its `error_bound` includes the noise.
        """
        layout = self.encoding.layout
        divisor = self.divisor(len(included))
        rounding_bound = self.contributions * (1 + self.clipping_margin * self.radius)
        noise_bound = NOISE_DEVIATIONS * math.sqrt(len(included) * self.variance)
        error_bound = (rounding_bound + noise_bound) * self.step / divisor
        float_steps = total.view(f"<i{total.itemsize}")
        integers = np.zeros(layout.integer_count, np.int64)
        return Aggregate(included, divisor, error_bound, layout, float_steps, self.step, integers)
