"""The derivation of each floating-point tensor's lane width and scale (specs/encoding.md §3)."""

import math
from dataclasses import dataclass

from secagg.encoding.modular import MAX_WORDS, get_max_multiword_step_count
from secagg.encoding.tensors import SIGNIFICANT_BITS
from secagg.validation import validate_float

PRECISION = 2.0**-22  # the default maximum error of the mean, as a fraction of the bound
MAX_WEIGHT_RATIO = 4  # narrow lanes meet the precision from a total weight of `max_total_weight` divided by this
# Of `bound` to `max_mean`. In far finer lanes a large float is 0 mod 2⁶⁴, so the checksum misses its overflow.
MAX_CHECKED_RATIO = 1 << 24
_FLOAT_ERROR = 2.0**-50  # covers the float64 roundings between an input and the mean


@dataclass(frozen=True)
class TensorLimits:
    """The announced limits of one floating-point tensor.

    Attributes:
        bound: The maximum magnitude of a value, inclusive.
        precision: The maximum error of the mean, or None for `PRECISION` times the magnitude that the lanes hold.
        max_mean: The magnitude of the mean that narrow lanes must hold, normally `bound`. A lower value gives finer
            lanes, but only with `max_total_weight`, and a checksum detects a larger mean. A value below
            `bound` × 2⁻²⁴, such as 0, forbids narrow lanes.
    """

    bound: float
    precision: float | None
    max_mean: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "bound", validate_float(self.bound, "bound"))
        if self.precision is not None:
            object.__setattr__(self, "precision", validate_float(self.precision, "precision"))
        min_mean = 1e-30 if self.max_mean else 0
        object.__setattr__(self, "max_mean", validate_float(self.max_mean, "max_mean", min_mean, self.bound))

    def get_precision(self, magnitude: float) -> float:
        """Return the maximum error of the mean in lanes that hold `magnitude`."""
        return magnitude * PRECISION if self.precision is None else self.precision


@dataclass(frozen=True)
class LaneFormat:
    """How the values of one tensor become integers."""

    word_count: int  # the 64-bit words of each value; 0 for a narrow lane
    scale: float
    limit: float  # the maximum magnitude of an input
    precision: float
    float_error: float
    max_total_weight: int | None = None  # a larger total weight may wrap the sum
    has_checksum: bool = False  # whether the sum may wrap at any total weight

    def get_error_bound(self, included_count: int, total_weight: float) -> float:
        """Return the maximum error of the mean of `included_count` inputs. Each is rounded by at most half a step."""
        return included_count / (2 * self.scale * total_weight) + self.float_error

    def meets_precision(self, included_count: int, total_weight: float) -> bool:
        return self.get_error_bound(included_count, total_weight) <= self.precision


@dataclass(frozen=True)
class CohortWeights:
    """The public facts about a round's weights, from which the formats follow."""

    client_count: int
    min_weight: int
    max_weight: int
    max_total_weight: int | None

    def derive_narrow_format(self, dtype: str, limits: TensorLimits, bits: int) -> LaneFormat | None:
        """Return the format in one lane of `bits` bits, or None if it cannot meet the precision."""
        limit = round_bound_to_dtype(limits.bound, dtype)
        has_checksum = limits.max_mean < limits.bound
        if not has_checksum:
            lane_format = self._derive_fixed_format(limit, limits, 0, get_max_step_count(bits, self.client_count))
            if lane_format:
                return lane_format
        max_steps = (1 << bits - 1) - 1 - (self.client_count + 1) // 2  # each client may round up by half a step
        if self.max_total_weight is None or limits.max_mean * MAX_CHECKED_RATIO < limits.bound or max_steps < 1:
            return None
        scale = _compute_scale((limits.max_mean if has_checksum else limit) * self.max_total_weight, max_steps)
        precision = limits.get_precision(limits.max_mean)
        max_total_weight = None if has_checksum else self.max_total_weight
        lane_format = LaneFormat(
            0, scale, limit, precision, _get_float_error(limits, precision), max_total_weight, has_checksum
        )
        is_precise = lane_format.meets_precision(self.client_count, self.max_total_weight / MAX_WEIGHT_RATIO)
        return lane_format if is_precise else None

    def derive_wide_format(self, dtype: str, limits: TensorLimits) -> LaneFormat | None:
        """Return the format in the fewest words, or None. Only a stated precision permits more than one word."""
        limit = round_bound_to_dtype(limits.bound, dtype)
        lane_format = self._derive_fixed_format(limit, limits, 1, get_max_step_count(64, self.client_count))
        if limits.precision is None:
            return lane_format
        for word_count in range(2, MAX_WORDS + 1):
            max_steps = get_max_multiword_step_count(word_count, self.client_count)
            lane_format = lane_format or self._derive_fixed_format(limit, limits, word_count, max_steps)
        return lane_format

    def _derive_fixed_format(
        self, limit: float, limits: TensorLimits, word_count: int, max_steps: int
    ) -> LaneFormat | None:
        """Return the format that cannot wrap for any weights in range, if it meets the precision for all of them."""
        if max_steps < 1:
            return None
        precision = limits.get_precision(limits.bound)
        scale = _compute_scale(limit * self.max_weight, max_steps)
        lane_format = LaneFormat(word_count, scale, limit, precision, _get_float_error(limits, precision))
        return lane_format if lane_format.meets_precision(1, self.min_weight) else None


def get_max_step_count(bits: int, clients: int) -> int:
    """Return the maximum magnitude at which the sum of `clients` values fits a signed lane of `bits` bits."""
    return ((1 << bits - 1) - 1) // clients


def get_integer_bound(clients: int, max_weight: int) -> int:
    """Return the maximum magnitude of an integer input at which the weighted sum fits an int64."""
    return get_max_step_count(64, clients) // max_weight


def round_bound_to_dtype(bound: float, dtype: str) -> float:
    """Return `bound`, or its nearest value in `dtype` if that is larger: a value clipped in `dtype` may reach it."""
    spacing = 2.0 ** (math.frexp(bound)[1] - SIGNIFICANT_BITS[dtype])
    if dtype == "float16":  # the only dtype whose subnormal numbers a bound can reach
        spacing = max(spacing, 2.0**-24)
    return max(bound, round(bound / spacing) * spacing)


def _get_float_error(limits: TensorLimits, precision: float) -> float:
    # The second term applies where float64 cannot resolve `precision` at `bound`. It then holds for smaller values.
    return min(limits.bound * _FLOAT_ERROR, precision / 2)


def _compute_scale(max_magnitude: float, max_steps: int) -> float:
    """Return the largest power of two that scales `max_magnitude` to at most `max_steps`."""
    scale = 2.0 ** (max_steps.bit_length() - math.frexp(max_magnitude)[1])
    return scale if max_magnitude * scale <= max_steps else scale / 2
