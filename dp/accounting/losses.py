"""The privacy loss distribution of one step, discretized pessimistically (specs/accounting.md §4).

`is_removal` selects the direction: removing a contribution if true, and adding one if false.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy  # loads `scipy.special` on first use, which a site without a budget never reaches
from numpy.typing import NDArray

from secagg.dp.accounting.gaussian import ROUNDING
from secagg.dp.accounting.schedule import Stage

FloatArray = NDArray[np.float64]


class LossDistribution(NamedTuple):
    """The privacy loss of each of `steps` identical steps.

    The loss is `values[i]`, which is grid point `first_index + i`, with probability exp(`log_masses[i]`).
    It is infinite with probability `infinite_mass`.
    """

    first_index: int
    values: FloatArray
    log_masses: FloatArray
    infinite_mass: float
    steps: int

    @property
    def last_index(self) -> int:
        return self.first_index + len(self.values) - 1

    def compute_log_moments(self, tilts: FloatArray) -> FloatArray:
        """Return ln E[exp(tilt × loss)] of one step for each tilt, over the finite losses."""
        terms = np.multiply.outer(tilts, self.values)
        terms += self.log_masses
        max_terms = terms.max(axis=1)
        terms -= max_terms[:, None]
        np.maximum(terms, -700, out=terms)  # exp is slow where it underflows.
        log_moments: FloatArray = max_terms + np.log(np.exp(terms, out=terms).sum(axis=1))
        return log_moments


def compute_loss_range(stage: Stage, is_removal: bool, lower_tail: float, upper_tail: float) -> tuple[float, float]:
    """Return a range that excludes at most the probability `lower_tail` below it, and the δ `upper_tail` above it."""
    if is_removal or stage.rate == 1:
        max_output = stage.mu - scipy.special.ndtri(min(upper_tail / stage.rate, 1e-3))
        return _compute_loss(stage, scipy.special.ndtri(lower_tail)), _compute_loss(stage, max_output)
    return -_compute_loss(stage, -scipy.special.ndtri(lower_tail)), -_compute_loss(
        stage, scipy.special.ndtri(upper_tail)
    )


def estimate_loss_variance(stage: Stage) -> float:
    """Estimate the variance of one step's loss, to size the grid, as the sum of both Kullback-Leibler divergences."""
    z = np.arange(-6, min(2 * stage.mu, stage.mu + 10) + 6, 0.5)
    excess = stage.rate * np.expm1(np.clip(stage.mu * (z - stage.mu / 2), -30, 700))
    return float((excess * np.log1p(excess) * np.exp(-z * z / 2)).sum()) * 0.5 / math.sqrt(2 * math.pi)


def discretize_loss(stage: Stage, is_removal: bool, spacing: float, low: float, high: float) -> LossDistribution:
    """Return a distribution on the grid points from `low` to `high`.

    Postcondition: its curve δ(ε) interpolates the true curve between the grid points, and is never below it.
    """
    first_index = math.floor(low / spacing)
    values = np.arange(first_index, math.floor(high / spacing) + 2, dtype=np.float64) * spacing
    min_deltas, max_deltas = _compute_delta_bounds(stage, is_removal, values)
    tail_masses = np.ones(len(values) + 1)  # P[loss ≥ grid point], rounded up.
    tail_masses[1:-1] = max_deltas[1:] + (max_deltas[:-1] - min_deltas[1:]) / -math.expm1(-spacing)
    tail_masses[-1] = max_deltas[-1]
    tail_masses = np.minimum(np.maximum.accumulate(tail_masses[::-1])[::-1], 1)
    differences = tail_masses[:-1] - tail_masses[1:]
    masses = np.maximum(differences, 1e-300)
    return LossDistribution(first_index, values, np.log(masses), float(tail_masses[-1]), stage.steps)


def _compute_loss(stage: Stage, z: float) -> float:
    """Return the log-likelihood ratio of the output `z`."""
    exponent = stage.mu * (float(z) - stage.mu / 2)
    if stage.rate == 1:
        return exponent
    return math.log1p(stage.rate * math.expm1(exponent)) if exponent < 700 else math.inf


def _compute_delta_bounds(stage: Stage, is_removal: bool, epsilons: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return lower and upper bounds on one step's δ(ε), which is the maximum over x of a·Φ(x) − b·Φ(x − μ)."""
    mu, rate, _ = stage
    expm1_epsilons = np.expm1(epsilons)
    rounding = ROUNDING * (1 + np.abs(epsilons))
    if is_removal or rate == 1:
        a = np.full_like(epsilons, rate)
        b = expm1_epsilons + rate
        a_error = np.zeros_like(epsilons)
        b_error = rounding * (np.abs(expm1_epsilons) + rate)
    else:
        b = rate * np.exp(epsilons)
        a = b - expm1_epsilons
        a_error = rounding * (np.abs(expm1_epsilons) + b)
        b_error = rounding * b
    with np.errstate(divide="ignore", over="ignore"):
        ratios = np.maximum(b - b_error, 0) / np.maximum(a + a_error, 0)
        x = mu / 2 - np.log(ratios) / mu
    delta = np.zeros_like(epsilons)
    error = np.zeros_like(epsilons)
    for factor, factor_error, point in (a, a_error, x), (-b, b_error, x - mu):
        tail = scipy.special.ndtr(point)
        delta = delta + factor * tail
        error = error + tail * (factor_error + ROUNDING * np.abs(factor) * (1 + np.minimum(point, 0).clip(-40) ** 2))
    # A tail that underflows is at most 1e-307. Only the subtracted one can have a large factor.
    return delta - error - np.where(x - mu < -37, a * scipy.special.ndtr(x), 0) - 1e-300, delta + error + 1e-300
