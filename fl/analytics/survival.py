"""Kaplan-Meier curves and the log-rank test, from the counts of events and censored rows in each bin."""

from collections.abc import Sequence

import numpy as np
import scipy  # loads its subpackages on first use, which a site never reaches

from secagg.encoding.tensors import Array
from secagg.fl.analytics.estimates import Estimate, Figures, NoiseModel, estimate_figure, export_estimates
from secagg.fl.analytics.query import Survival

_MIN_RELATIVE_EIGENVALUE = 1e-10
_MIN_AT_RISK_DEVIATIONS = 4  # a smaller noisy count may stand for no rows at all


def describe_survival(survival: Survival, labels: Sequence[str], block: Array, noise: NoiseModel) -> Figures:
    """Return the curve of all rows and, with `labels`, each group's curve and the test."""
    cells = noise.simulate_sums(block.astype(float), 1)
    figures = {"time": survival.time, "event": survival.event, "times": survival.edges[1:].tolist()}
    figures |= _describe_curve(cells.sum(axis=1), len(block), noise)
    if labels:
        figures["by"] = survival.by
        figures["groups"] = {label: _describe_curve(cells[:, index], 1, noise) for index, label in enumerate(labels)}
    if len(labels) > 1:
        figures["log_rank"] = _compute_log_rank(*_count_events_and_rows_at_risk(cells[:, :-1]))
    return figures


def _count_events_and_rows_at_risk(cells: Array) -> tuple[Array, Array]:
    """A row that is censored in a bin is at risk for that bin's events. Negative times count in the first bin."""
    bin_count = cells.shape[-1] // 2 - 2
    events = cells[..., bin_count + 3 : -1].copy()
    events[..., 0] += cells[..., bin_count + 2]
    exits = events + cells[..., 1 : bin_count + 1]
    exits[..., 0] += cells[..., 0]
    exits[..., -1] += cells[..., bin_count + 1]
    return events, exits[..., ::-1].cumsum(axis=-1)[..., ::-1]


def _describe_curve(cells: Array, stratum_count: int, noise: NoiseModel) -> Figures:
    events, at_risk = _count_events_and_rows_at_risk(cells)
    bin_count = events.shape[-1]
    curve = estimate_figure((1 - (events / np.maximum(at_risk, 1)).clip(-1, 1)).cumprod(axis=-1).clip(0, 1))
    risk_sum_counts = 2 * np.arange(bin_count, 0, -1) + 1
    risk_sum_counts[0] += 2
    if curve.bounds is not None:
        min_at_risk = _MIN_AT_RISK_DEVIATIONS * noise.deviation * np.sqrt(risk_sum_counts * stratum_count)
        bounds = _widen_bounds(curve.bounds, at_risk[0] >= min_at_risk)
        curve = Estimate(scipy.optimize.isotonic_regression(curve.value, increasing=False).x, bounds)
    return export_estimates(
        {
            "at_risk": noise.estimate_count(at_risk[0], risk_sum_counts * stratum_count),
            "events": noise.estimate_count(events[0].sum(), (bin_count + 1) * stratum_count),
            "missing": noise.estimate_count(cells[0, -1], stratum_count),
            "below": noise.estimate_count(cells[0, 0] + cells[0, bin_count + 2], 2 * stratum_count),
            "above": noise.estimate_count(cells[0, bin_count + 1], stratum_count),
            "curve": curve,
        }
    )


def _widen_bounds(bounds: Array, has_rows_at_risk: Array) -> Array:
    """From the first bin whose rows at risk may be noise, the curve is only known not to rise.

    The simulated curves are no guide there: in each, some hazard reaches 1, and so they all agree on 0.
    """
    reliable_count = np.logical_and.accumulate(has_rows_at_risk).sum()
    widened = bounds.copy()
    widened[reliable_count:] = 0, bounds[reliable_count - 1, 1] if reliable_count else 1
    return widened


def _compute_log_rank(events: Array, at_risk: Array) -> Figures:
    """The axes are simulated sums, groups and bins. The variance includes the noise, or p would be far too low."""
    at_risk = np.maximum(at_risk, 0)
    total_at_risk = at_risk.sum(axis=1, keepdims=True)
    total_events = events.sum(axis=1, keepdims=True)
    shares = np.divide(at_risk, total_at_risk, out=np.full_like(at_risk, 1 / events.shape[1]), where=total_at_risk > 0)
    excess = (events - total_events * shares).sum(axis=-1)
    tie_factors = ((total_at_risk[0] - total_events[0]) / np.maximum(total_at_risk[0] - 1, 1)).clip(0, 1)
    weighted_shares = total_events[0] * tie_factors * shares[0]
    covariance = np.diag(weighted_shares.sum(axis=-1)) - weighted_shares @ shares[0].T
    variances, directions = np.linalg.eigh(covariance)
    if len(excess) > 1:
        variances, directions = np.linalg.eigh(directions * variances.clip(0) @ directions.T + np.cov(excess[1:].T))
    is_used = variances > _MIN_RELATIVE_EIGENVALUE * max(variances[-1], 1)
    statistic = float(((excess[0] @ directions[:, is_used]) ** 2 / variances[is_used]).sum())
    degree_count = int(is_used.sum())
    return {
        "statistic": statistic if degree_count else None,
        "degrees_of_freedom": degree_count,
        "p_value": float(scipy.special.chdtrc(degree_count, statistic)) if degree_count else None,
    } | export_estimates({"excess_events": estimate_figure(excess)})
