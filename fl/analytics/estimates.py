"""Figures with their 95% intervals, which describe the noise of differential privacy (specs/statistics.md §4)."""

from collections.abc import Mapping
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from secagg.encoding.tensors import Array

type Figures = dict[str, Any]

_TAIL_PROBABILITY = 0.025
_DRAW_COUNT = 2000


class Estimate(NamedTuple):
    """A figure or an array of them. `bounds` has one more axis, for the two ends of each interval."""

    value: Array
    bounds: Array | None = None


class NoiseModel:
    """Independent Gaussian noise of `deviation` in each sum. With 0, the sums are fractions and have no intervals."""

    def __init__(self, deviation: float, draw_count: int = _DRAW_COUNT) -> None:
        self._draw_count = draw_count
        self.deviation = deviation
        self._rng = np.random.default_rng()  # only post-processes the released sums

    def estimate_count(self, value: Any, sum_count: Array | int) -> Estimate:
        """Return the estimate of `value`, which adds or subtracts `sum_count` sums."""
        if not self.deviation:
            return Estimate(np.asarray(value).astype(np.int64))
        margin = NormalDist().inv_cdf(1 - _TAIL_PROBABILITY) * self.deviation * np.sqrt(sum_count)
        return Estimate(np.asarray(value), np.stack([value - margin, value + margin], axis=-1))

    def simulate_sums(self, values: Any, sum_count: Array | int) -> Array:
        """Return `values` as row 0 and, with noise, copies with new noise as the other rows."""
        rows: Array = np.asarray(values)[None]
        if not self.deviation:
            return rows
        noise = self._rng.standard_normal((self._draw_count, *rows.shape[1:])) * (self.deviation * np.sqrt(sum_count))
        return np.concatenate([rows, rows + noise])


def estimate_figure(rows: Array) -> Estimate:
    """Return the estimate from a figure's value for each row of `NoiseModel.simulate_sums`."""
    if len(rows) == 1:
        return Estimate(np.asarray(rows[0]))
    bounds = np.quantile(rows[1:], [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY], axis=0)
    return Estimate(np.asarray(rows[0]), np.moveaxis(bounds, 0, -1))


def export_estimates(estimates: Mapping[str, Estimate]) -> Figures:
    """Return built-in numbers by name, with None for NaN, and any bounds by name under "intervals"."""
    figures: Figures = {name: _convert_to_builtin(estimate.value) for name, estimate in estimates.items()}
    intervals = {name: _convert_to_builtin(item.bounds) for name, item in estimates.items() if item.bounds is not None}
    return figures | ({"intervals": intervals} if intervals else {})


def _convert_to_builtin(array: Array) -> Any:
    return np.where(np.isnan(array), np.array(None), array.astype(object)).tolist()
