"""Rényi DP of unsampled and Poisson-sampled Gaussians, and its conversion to ε (specs/accounting.md §3)."""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from secagg.dp.accounting.gaussian import ROUNDING
from secagg.dp.accounting.schedule import Stage

ORDERS = (
    *(1 + hundredths / 100 for hundredths in range(1, 100)),
    *(tenths / 10 for tenths in range(20, 640)),
    *(2 ** (exponent / 32) for exponent in range(6 * 32, 20 * 32 + 1)),
)


def compute_rdp_epsilon(stages: Sequence[Stage], delta: float) -> float:
    """Return an upper bound on the ε of `stages` at `delta`, minimized over ORDERS."""
    if _bound_total_variation(stages) <= delta:
        return 0.0

    def compute_epsilon(order_index: int) -> float:
        order = ORDERS[order_index]
        log_moment = math.fsum(stage.steps * compute_log_moment(stage.mu, stage.rate, order) for stage in stages)
        correction = math.log(order) / (order - 1) - math.log1p(-1 / order)
        return (log_moment - math.log(delta)) / (order - 1) * (1 + ROUNDING) - correction * (1 - 4 * ROUNDING)

    def is_increasing(order_index: int) -> bool:
        return compute_epsilon(order_index) <= compute_epsilon(order_index + 1)

    # ε is unimodal in the order, so a binary search finds the minimum.
    best_index = bisect_left(range(len(ORDERS) - 1), True, key=is_increasing)
    return max(0.0, compute_epsilon(best_index))


def compute_log_moment(mu: float, rate: float, order: float) -> float:
    """Return an upper bound on (`order` − 1) × the Rényi divergence of one step, in either direction."""
    exponent = (order - 1) * mu * mu / 2
    if rate == 1:
        return order * exponent * (1 + ROUNDING)
    log_rate = math.log(rate)
    if exponent + log_rate > 40:  # The sampled component dominates, to within e^-40.
        return order * (exponent * (1 + ROUNDING) + log_rate * (1 - ROUNDING))
    # The trapezoid rule: the integrand is analytic in this strip, so the error at this spacing is below 2e^-40.
    strip_width = min(3 / mu, 9)
    spacing = 2 * math.pi * strip_width / (40 + strip_width * strip_width / 2)
    upper_limit = order * mu + 10
    z = np.arange(-10 // spacing, upper_limit / spacing + 1) * spacing
    terms = order * np.logaddexp(math.log1p(-rate), mu * z + (log_rate - mu * mu / 2)) - z * z / 2
    max_term = float(terms.max())
    log_moment = max_term + math.log(np.exp(terms - max_term).sum() * spacing / math.sqrt(2 * math.pi))
    # An error in an exponent is weighted by the sampled component's fraction of the integral.
    fraction = math.exp(min(exponent + log_rate, 0))
    return log_moment + ROUNDING * (8 + (order * mu) ** 2 + order * (fraction * (1 - log_rate) - math.log1p(-rate)))


def _bound_total_variation(stages: Sequence[Stage]) -> float:
    """Return an upper bound on δ at ε = 0, from the divergence of order 2."""
    if any(stage.mu > 26 for stage in stages):
        return 1.0
    # The square of a very small μ would underflow to 0, which would claim no privacy loss.
    chi_squares = ((rate**2 * math.expm1(max(mu, 1e-70) ** 2), steps) for mu, rate, steps in stages)
    divergence = math.fsum(steps * math.log1p(chi_square) for chi_square, steps in chi_squares)
    return math.sqrt(math.expm1(min(divergence, 2))) / 2 * (1 + 1e-9)
