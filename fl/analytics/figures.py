"""Derives a query's figures from its pooled sums. They are fractions without noise, so that no digits cancel."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, combinations

import numpy as np

from secagg.encoding.tensors import Array
from secagg.fl.analytics.estimates import Estimate, Figures, NoiseModel, estimate_figure, export_estimates
from secagg.fl.analytics.query import BlockKey, Column, Query
from secagg.fl.analytics.survival import describe_survival

_MIN_SCALED_VARIANCE = 2.0**-140  # anything less is the rounding of exact sums
_UNDEFINED = Estimate(np.array(np.nan))


def compute_figures(query: Query, sums: Array, noise: NoiseModel) -> Figures:
    """Return "rows", "columns" and the other figures that `query` asks for, as JSON values."""
    shapes = query.block_shapes
    parts = np.split(sums, list(accumulate(map(math.prod, shapes.values())))[:-1])
    blocks = {key: part.reshape(shape) for (key, shape), part in zip(shapes.items(), parts, strict=True)}
    figures = _describe_strata(query, blocks, slice(None), noise)
    if query.by:
        figures["by"] = query.by
        figures["groups"] = {
            label: _describe_strata(query, blocks, slice(index, index + 1), noise)
            for index, label in enumerate(query.get_categories(query.by))
        }
    if query.correlations:
        figures["correlations"] = [
            {"columns": list(pair)} | _describe_pair(blocks["pair", *pair][0], noise)
            for pair in combinations(query.correlations, 2)
        ]
    if query.survival:
        labels = query.get_categories(query.survival.by)
        figures["survival"] = describe_survival(query.survival, labels, blocks["survival",], noise)
    return figures


def _describe_strata(query: Query, blocks: Mapping[BlockKey, Array], strata: slice, noise: NoiseModel) -> Figures:
    stratum_count = len(blocks["rows",][strata])
    row_count = blocks["rows",][strata].sum()
    columns: dict[str, Figures] = {}
    for name, column in query.columns.items():
        cells = blocks["cells", name][strata].sum(axis=0)
        count = row_count - cells[-1]
        estimates = {
            "count": noise.estimate_count(count, 2 * stratum_count),
            "missing": noise.estimate_count(cells[-1], stratum_count),
        }
        if column.categories:
            estimates["mean"] = estimates["std"] = _UNDEFINED
            estimates["histogram"] = noise.estimate_count(cells[:-2], stratum_count)
            estimates["other"] = noise.estimate_count(cells[-2], stratum_count)
            columns[name] = {"categories": list(column.categories)} | export_estimates(estimates)
            continue
        moments = np.array([count, *blocks["moments", name][strata].sum(axis=0)])
        estimates |= _estimate_moments(column, noise.simulate_sums(moments, np.array([2, 1, 1]) * stratum_count))
        estimates |= _estimate_distribution(column, query.quantiles, cells.astype(float), stratum_count, noise)
        columns[name] = export_estimates(estimates) | {
            "edges": column.edges.tolist(),
            "probabilities": list(query.quantiles),
        }
    return export_estimates({"rows": noise.estimate_count(row_count, stratum_count)}) | {"columns": columns}


def _estimate_moments(column: Column, rows: Array) -> dict[str, Estimate]:
    counts, totals, square_terms = rows.T
    is_exact = rows.dtype == object
    minimum, maximum = (Fraction(bound) if is_exact else bound for bound in (column.min, column.max))
    half_width = (maximum - minimum) / 2
    means = minimum + half_width * (1 + (totals / np.maximum(counts, 1)).clip(-1, 1))
    variances = _sum_squared_deviations(counts, totals, square_terms) / np.maximum(counts - 1, 1).astype(float)
    deviations = float(half_width) * np.sqrt(np.minimum(variances, 2))  # the maximum, with a value at each end
    return {
        "mean": _UNDEFINED if is_exact and counts[0] < 1 else estimate_figure(means.astype(float)),
        "std": _UNDEFINED if is_exact and counts[0] < 2 else estimate_figure(deviations),
    }


def _sum_squared_deviations(counts: Array, totals: Array, square_terms: Array) -> Array:
    sums = ((square_terms + counts) / 2 - totals * totals / np.maximum(counts, 1)).astype(float)
    significant_sums: Array = np.where(sums > _MIN_SCALED_VARIANCE * np.maximum(counts, 1).astype(float), sums, 0.0)
    return significant_sums


def _estimate_distribution(
    column: Column, probabilities: Sequence[float], cells: Array, stratum_count: int, noise: NoiseModel
) -> dict[str, Estimate]:
    def merge_clamped_cells(values: Array) -> Array:
        merged = values[1:-2].copy()
        merged[0] += values[0]
        merged[-1] += values[-2]
        return merged

    histogram = merge_clamped_cells(cells)
    sum_counts = merge_clamped_cells(np.full(len(cells), stratum_count))
    quantiles = _compute_quantiles(noise.simulate_sums(histogram, sum_counts), probabilities)
    if not noise.deviation and not histogram.any():
        quantiles[:] = np.nan
    return {
        "histogram": noise.estimate_count(histogram, sum_counts),
        "below": noise.estimate_count(cells[0], stratum_count),
        "above": noise.estimate_count(cells[-2], stratum_count),
        "quantiles": estimate_figure(column.min + (column.max - column.min) * quantiles),
    }


def _compute_quantiles(histograms: Array, probabilities: Sequence[float]) -> Array:
    """Interpolate between two order statistics, as pandas does. The result is a fraction of the range."""
    ends = histograms.cumsum(axis=1)
    starts = np.minimum(ends, ends - histograms)
    sizes = np.maximum(np.abs(histograms), 1e-9)

    def locate_rank(ranks: Array) -> Array:
        """The share of the range in which the cumulative count is lower, which noise in both directions cannot bias."""
        shares: Array = ((ranks[:, None] + 0.5 - starts) / sizes).clip(0, 1).mean(axis=1)
        return shares

    quantiles = np.empty((len(histograms), len(probabilities)))
    for index, probability in enumerate(probabilities):
        ranks, weights = np.divmod(probability * (ends[:, -1] - 1), 1)
        quantiles[:, index] = (1 - weights) * locate_rank(ranks) + weights * locate_rank(ranks + 1)
    return quantiles


def _describe_pair(sums: Array, noise: NoiseModel) -> Figures:
    counts, first, second, first_squares, second_squares, products = noise.simulate_sums(sums, 1).T
    covariances = (products - first * second / np.maximum(counts, 1)).astype(float)
    scales = np.sqrt(
        _sum_squared_deviations(counts, first, first_squares) * _sum_squared_deviations(counts, second, second_squares)
    )
    fallback = np.sign(covariances) if noise.deviation else np.full(1, np.nan)
    correlations = np.divide(covariances, scales, out=fallback, where=scales > 0).clip(-1, 1)
    return export_estimates({"count": noise.estimate_count(sums[0], 1), "correlation": estimate_figure(correlations)})
