"""The minimum noise multiplier that meets a target ε (specs/accounting.md §6)."""

import math
from collections.abc import Callable
from functools import partial

from secagg.dp.accounting import accountants
from secagg.dp.accounting.events import GaussianEvent, validate_delta
from secagg.dp.accounting.gaussian import gdp_mu
from secagg.validation import validate_float

_TOLERANCE = 5e-4  # Relative to the noise multiplier.


def calibrate(
    *, epsilon: float, delta: float, sampling_rate: float = 1.0, steps: int = 1, method: str | None = None
) -> float:
    """Find the noise multiplier for a target ε. To fit the budget of a `Ledger`, use `noise_for`.

    Args:
        epsilon: The target ε, from 1e-9 to 1e9.
        delta: The δ of the guarantee, above 0 and below 1.
        sampling_rate: The probability that a contribution is included in a sum.
        steps: The number of sums.
        method: The accountant, as for `secagg.dp.epsilon`.

    Returns:
        A noise multiplier at which `secagg.dp.epsilon` is at most `epsilon`, within 0.05% of the minimum.
        It is 0 if `sampling_rate` or `steps` is 0.

    Raises:
        InputError: An argument is out of range, or `method` does not support `sampling_rate`.
    """
    target = validate_float(epsilon, "the target epsilon", 1e-9, 1e9)
    delta = validate_delta(delta)
    event = GaussianEvent(1.0, sampling_rate, steps)
    compute_epsilon = partial(
        accountants.epsilon, sampling_rate=event.sampling_rate, steps=event.steps, delta=delta, method=method
    )
    if not event.sampling_rate or not event.steps:
        return compute_epsilon(noise_multiplier=0.0)  # 0, once `method` is validated

    def compute_log_ratio(log_noise: float) -> float:
        """Return ln(ε / target) at the noise multiplier exp(`log_noise`)."""
        actual = compute_epsilon(noise_multiplier=math.exp(log_noise))
        return math.log1p((actual - target) / target) if actual > target * 1e-15 else -math.inf

    log_mu = math.log(gdp_mu(target, delta) / math.sqrt(event.steps))
    if event.sampling_rate == 1 and method != accountants.RdpAccountant.method:
        increment = 1e-12
        log_noise = -log_mu + increment
        while compute_log_ratio(log_noise) > 0:
            increment *= 4
            log_noise += increment
        return math.exp(log_noise)
    # Over many steps, the central limit theorem gives μ² = steps × rate² × (exp(1/σ²) − 1).
    estimate = -math.log(math.log1p(math.exp(min(2 * (log_mu - math.log(event.sampling_rate)), 700)))) / 2
    return math.exp(_find_root(compute_log_ratio, estimate))


def _find_root(function: Callable[[float], float], x: float) -> float:
    """Run a safeguarded secant search on a decreasing `function`, starting at `x`.

    Returns:
        A point where `function` is at most 0, within _TOLERANCE of a point where it is above 0.
    """
    low = -math.inf
    high = math.inf
    slope = -1.5
    step_sizes = [math.inf, math.inf]
    y = function(x)
    while True:
        if y > 0:
            low = x
        else:
            high = x
        if high - low <= _TOLERANCE:
            return high
        # Step slightly beyond the estimated root, so that a good estimate closes the bracket.
        step_size = min(abs(y / slope) + 0.4 * _TOLERANCE, 1.0)
        if high - low < math.inf and (step_size >= high - low or step_size > step_sizes[-2] / 2):
            step_size = (high - low) / 2
        step_sizes.append(step_size)
        step = step_size if y > 0 else -step_size
        previous_y = y
        x += step
        y = function(x)
        secant = (y - previous_y) / step
        slope = secant if -math.inf < secant < 0 else slope / 2
