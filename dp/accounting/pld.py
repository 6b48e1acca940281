"""The ε of a schedule, from the distribution of its total privacy loss (specs/accounting.md §5)."""

import math
from collections.abc import Sequence

import numpy as np

from secagg.dp.accounting.convolution import convolve_tilted, get_fft_size
from secagg.dp.accounting.gaussian import ROUNDING
from secagg.dp.accounting.losses import (
    FloatArray,
    LossDistribution,
    compute_loss_range,
    discretize_loss,
    estimate_loss_variance,
)
from secagg.dp.accounting.schedule import Stage

# These trade tightness against time. The bound holds for any values.
_SPACING = 0.1  # In standard deviations of one step's loss. Raises ε by about 0.1%.
_TRUNCATION_FRACTION = 1e-3  # The fraction of δ for truncating the highest losses of each step.
_TAIL_FRACTION = 1e-6  # The fraction of δ for the other tails.
_TILTS = np.concatenate([-(2.0 ** np.arange(2, -3, -1)), [0], 2.0 ** np.arange(-5, 2.1, 0.25)])
_IS_POSITIVE_TILT = _TILTS > 0
# Limits on grid points, for one stage and for all stages together.
_MAX_STEP_POINTS = 2**17
_MAX_TOTAL_STEP_POINTS = 2**21
_MAX_WINDOW_POINTS = 2**20
_MAX_TOTAL_WINDOW_POINTS = 2**24


def compute_pld_epsilon(stages: Sequence[Stage], delta: float) -> float:
    """Return an upper bound on ε for both removing and adding a contribution, or ∞ if floats cannot give one.

    Precondition: `stages` is not empty, and was fixed before any result was released.
    """
    stages = [stage._replace(mu=max(stage.mu, 1e-9)) for stage in stages]
    step_count = sum(stage.steps for stage in stages)
    lower_tail = _TAIL_FRACTION / step_count
    upper_tail = delta * _TRUNCATION_FRACTION / step_count
    if upper_tail < 1e-280 or step_count > 1e12:
        return math.inf
    ranges_by_direction = {
        is_removal: [compute_loss_range(stage, is_removal, lower_tail, upper_tail) for stage in stages]
        for is_removal in (True, False)
    }
    if max(high for _, high in ranges_by_direction[True]) > 500:
        return math.inf
    deviation = math.sqrt(sum(stage.steps * estimate_loss_variance(stage) for stage in stages))
    max_points = min(_MAX_WINDOW_POINTS, _MAX_TOTAL_WINDOW_POINTS // len(stages))
    epsilon = 0.0
    for is_removal, loss_ranges in ranges_by_direction.items():
        widths = [high - low for low, high in loss_ranges]
        spacing = max(
            _SPACING * deviation / math.sqrt(step_count),
            max(widths) / _MAX_STEP_POINTS,
            sum(widths) / _MAX_TOTAL_STEP_POINTS,
            24 * deviation / max_points,
        )
        distributions = [
            discretize_loss(stage, is_removal, spacing, low, high)
            for stage, (low, high) in zip(stages, loss_ranges, strict=True)
        ]
        epsilon = _compute_one_sided_epsilon(distributions, spacing, deviation, max_points, delta, min_epsilon=epsilon)
    return epsilon


def _compute_one_sided_epsilon(
    distributions: list[LossDistribution],
    spacing: float,
    deviation: float,
    max_points: int,
    delta: float,
    min_epsilon: float,
) -> float:
    """Return the maximum of `min_epsilon` and the ε of the composition of `distributions`."""
    tail_exponent = -math.log(delta * _TAIL_FRACTION)
    max_loss = max(spacing, *(pld.values[-1] for pld in distributions))
    tilts = _TILTS * min(math.sqrt(2 * tail_exponent) / deviation, tail_exponent / max_loss)
    log_moments = np.sum([pld.steps * pld.compute_log_moments(tilts) for pld in distributions], axis=0)

    def compute_chernoff_bound(log_probability: float) -> float:
        """Return a value that the total loss exceeds with probability at most exp(`log_probability`)."""
        return float(((log_moments[_IS_POSITIVE_TILT] - log_probability) / tilts[_IS_POSITIVE_TILT]).min())

    # The relative error of each step's masses grows with the exponents that they are computed from.
    mass_error = ROUNDING * sum(pld.steps * (700 + tilts[-1] * max(-pld.values[0], max_loss)) for pld in distributions)
    truncated_mass = max(delta * _TRUNCATION_FRACTION, sum(pld.steps * pld.infinite_mass for pld in distributions))
    remaining_delta = delta * (math.exp(-mass_error) - _TAIL_FRACTION) - truncated_mass
    if remaining_delta <= 0:
        return math.inf
    if compute_chernoff_bound(math.log(remaining_delta)) <= min_epsilon:
        return min_epsilon

    tilt = _select_tilt(tilts[_IS_POSITIVE_TILT], log_moments[_IS_POSITIVE_TILT], delta)
    log_scales = [float(pld.compute_log_moments(np.array([tilt]))[0]) for pld in distributions]
    total_log_scale = math.fsum(pld.steps * scale for pld, scale in zip(distributions, log_scales, strict=True))
    low, high = _compute_tail_bounds(tilts - tilt, log_moments - total_log_scale, min(tail_exponent, 30))
    min_index = sum(pld.steps * pld.first_index for pld in distributions)
    max_index = sum(pld.steps * pld.last_index for pld in distributions)
    # Only _TAIL_FRACTION of δ covers losses above `required_index`. The rest of the window improves tightness.
    required_index = min(max_index, math.ceil(compute_chernoff_bound(-tail_exponent) / spacing))
    start_index = max(min_index, math.floor(low / spacing), required_index + 1 - max_points)
    end_index = max(required_index, min(max_index, math.ceil(high / spacing)), start_index + 1)
    size = get_fft_size(min(end_index + 1 - start_index, max_points))

    masses = convolve_tilted(distributions, tilt, log_scales, start_index, size)
    values = np.arange(start_index, start_index + size, dtype=np.float64) * spacing
    return _solve_epsilon(values, masses, total_log_scale - math.log(remaining_delta) - tilt * values, min_epsilon)


def _select_tilt(tilts: FloatArray, log_moments: FloatArray, delta: float) -> float:
    """Return a tilt whose weights exp(tilt × loss) raise the masses near ε far above the FFT's round-off error."""
    slopes = np.diff(log_moments) / np.diff(tilts)
    tail_exponents = slopes * tilts[:-1] - log_moments[:-1] + np.log1p(tilts[:-1])  # ln(1/δ) where each is optimal.
    optimal_tilt = float(np.interp(-math.log(delta), tail_exponents, tilts[:-1]))
    # At the optimum itself, a heavy tail would need a much wider window.
    return optimal_tilt * (1 - 4 / (4 - math.log(delta)))


def _compute_tail_bounds(tilts: FloatArray, log_moments: FloatArray, tail_exponent: float) -> tuple[float, float]:
    """Return a range whose two tails each have probability at most exp(−`tail_exponent`), by Chernoff's bound."""
    is_negative = tilts < 0
    is_positive = tilts > 0
    low = ((log_moments[is_negative] + tail_exponent) / tilts[is_negative]).max()
    high = ((log_moments[is_positive] + tail_exponent) / tilts[is_positive]).min()
    return low, high


def _solve_epsilon(values: FloatArray, masses: FloatArray, log_weights: FloatArray, min_epsilon: float) -> float:
    """Return the minimum ε ≥ max(`min_epsilon`, `values[0]`) with Σ mass × weight × (1 − e^(ε − value))₊ ≤ 1."""
    offset = max(0, int(np.searchsorted(values, min_epsilon, "right")) - 1, int(np.count_nonzero(log_weights > 300)))
    if offset == len(values):
        return math.inf
    values = values[offset:]
    exponents = np.maximum(log_weights[offset:], -600)
    weights = np.exp(exponents)
    masses = masses[offset:] * weights
    excess = np.cumsum(masses[::-1])[::-1] * (1 + 1e-9) - 1
    last_index = int(np.count_nonzero(excess > 0)) - 1
    if last_index < 0:
        return max(min_epsilon, float(values[0]) * (1 + ROUNDING))
    first_index = int(np.searchsorted(values, values[last_index] - 300))
    discounted = np.cumsum((masses[first_index:] * np.exp(values[last_index] - values[first_index:]))[::-1])[::-1]
    # Each threshold on the loss is a hypothesis test, which gives a lower bound on ε. Take the maximum.
    ratio = (excess[first_index : last_index + 1] / discounted[: last_index + 1 - first_index]).max()
    epsilon = max(float(values[first_index]), float(values[last_index]) + math.log(ratio) + 1e-9)
    return max(min_epsilon, epsilon * (1 + ROUNDING))
