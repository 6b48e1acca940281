"""The Gaussian privacy curve that, with some slack in δ, bounds the curve of a sampled run (specs/ledger.md §2)."""

import math
from itertools import pairwise
from typing import NamedTuple

import scipy  # loads `scipy.special` on first use, which a site without a budget never reaches

from secagg.dp.accounting.accountants import PldAccountant
from secagg.dp.accounting.events import GaussianEvent
from secagg.dp.accounting.gaussian import gdp_mu

# These trade tightness against time. The bound holds for any values.
_TOLERANCE = 2e-3  # relative to μ
_MAX_POINTS = 48
_MAX_EPSILON = 200.0  # keeps e^ε finite
_MARGIN = 1e-9  # covers the rounding of a few operations and of `ndtri`


class _Point(NamedTuple):
    """The run is (`epsilon`, `delta`)-DP."""

    epsilon: float
    delta: float


def compute_envelope_mu(event: GaussianEvent, slack: float, distance: float = 0.0) -> float:
    """Return a μ with δ_run(ε) ≤ `slack` + (1 − `slack`)·δ_μ(ε) for all ε ≥ 0, or ∞ if none is found.

    Args:
        event: The ideal run.
        slack: The part of δ that μ need not cover, above 0 and below 1.
        distance: The maximum total variation distance between the real run and the ideal one.
    """
    accountant = PldAccountant().compose(event)
    points: dict[float, _Point] = {}  # by the ideal run's δ
    required_mu = 0.0  # no μ below it covers `points`
    ideal_delta = slack / 2
    while True:
        epsilon = accountant.epsilon(ideal_delta)
        if epsilon > _MAX_EPSILON:
            return math.inf
        point = points[ideal_delta] = _Point(epsilon, ideal_delta + (1 + math.exp(epsilon)) * distance)
        vertices = _compute_lower_hull(list(points.values()))
        if vertices[-1].delta * (1 + _MARGIN) > slack:  # the bound is constant after the last vertex
            return math.inf
        if len(vertices) == 1:
            return 0.0
        if epsilon and slack < point.delta < 1:
            required_mu = max(required_mu, gdp_mu(epsilon, (point.delta - slack) / (1 - slack)))
        mu, left, right = max(
            (_compute_chord_mu(left, right, slack), left, right) for left, right in pairwise(vertices)
        )
        ideal_delta = float(
            scipy.special.expit(
                (scipy.special.logit(min(left.delta, 1 - _MARGIN)) + scipy.special.logit(right.delta)) / 2
            )
        )
        is_refinable = len(points) < _MAX_POINTS and ideal_delta not in points and 0 < ideal_delta < 1
        if mu <= required_mu * (1 + _TOLERANCE) or not is_refinable:
            return mu


def _compute_lower_hull(points: list[_Point]) -> list[_Point]:
    """Return the vertices, from ε = 0, of the lowest falling and convex function of e^ε that `points` imply."""
    # (ε, δ)-DP in both directions bounds the total variation distance, which is δ(0).
    total_variation = min((math.expm1(epsilon) + 2 * delta) / (math.exp(epsilon) + 1) for epsilon, delta in points)
    vertices = [_Point(0.0, min(total_variation, 1.0))]
    for point in sorted(points):
        if point.epsilon == vertices[-1].epsilon or point.delta >= vertices[-1].delta:
            continue
        while len(vertices) > 1 and _compute_descent(*vertices[-2:]) <= _compute_descent(vertices[-1], point):
            vertices.pop()
        vertices.append(point)
    return vertices


def _compute_descent(left: _Point, right: _Point) -> float:
    """Return the fall of δ for each unit of e^ε."""
    return (left.delta - right.delta) / (math.exp(left.epsilon) * math.expm1(right.epsilon - left.epsilon))


def _compute_chord_mu(left: _Point, right: _Point, slack: float) -> float:
    """Return a μ whose curve is nowhere below the line δ = power − size·e^ε through both points."""
    size = _compute_descent(left, right)
    power = max(delta + size * math.exp(epsilon) for epsilon, delta in (left, right)) * (1 + _MARGIN)
    if power >= 1:
        return math.inf
    if power <= slack:
        return 0.0
    return (
        max(0.0, float(scipy.special.ndtri((power - slack) / (1 - slack)) - scipy.special.ndtri(size / (1 - slack))))
        + _MARGIN
    )
