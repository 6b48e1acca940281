"""Computes the sums of a query over one table (specs/statistics.md §2). Each row's terms depend on that row alone."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cache
from itertools import chain, combinations

import numpy as np

from secagg.dp.mechanisms.statistic import SCALE
from secagg.encoding.tensors import Array
from secagg.executor import INLINE, Threads
from secagg.fl.analytics.query import Column, Query, Survival
from secagg.fl.analytics.table import Table

EXACT_SCALE = 1 << 160
CHUNK_ROWS = 1 << 15  # times `SCALE`, far below 2⁵³, so that a float64 sum of integer terms is exact

# From the clamped columns, each row's stratum and the number of strata, to the sums of each term by stratum.
type _TermAdder = Callable[[Sequence[tuple[Column, Array]], Array, int], list[Array]]
_Index = np.int16  # of a cell or a stratum; a narrow type makes each pass several times faster
_convert_to_fractions = np.frompyfunc(Fraction, 1, 1)
_round_to_integers = np.frompyfunc(round, 1, 1)


def compute_exact_sums(query: Query, table: Table) -> Array:
    """Return the sums as Python integers, in units of 1 / `EXACT_SCALE`."""
    return _compute_sums(query, table, table.row_count, None, _sum_exact_terms, np.array(EXACT_SCALE, object))


def compute_bounded_sums(query: Query, table: Table, row_limit: int, max_group_size: int | None = None) -> Array:
    """Return the int64 sums in units of 1 / `SCALE`, with the same operations for each table of up to `row_limit` rows.

    Postcondition: a row changes the result by a squared norm of at most `query.squared_sensitivity` × `SCALE`², and at
    most `max_group_size` rows of a group are included.
    """
    return _compute_sums(query, table, row_limit, max_group_size, _sum_rounded_terms, np.array(SCALE))


def _compute_sums(
    query: Query, table: Table, row_limit: int, max_group_size: int | None, sum_terms: _TermAdder, scale: Array
) -> Array:
    def sum_chunk(start: int) -> Array:
        chunk = _Chunk(query, table, start, min(CHUNK_ROWS, row_limit - start), max_group_size)
        return np.concatenate([block.ravel() for block in chunk.iterate_blocks(sum_terms, scale)])

    total = np.zeros(query.value_count, scale.dtype)
    for chunk_sums in (Threads() if row_limit > CHUNK_ROWS else INLINE).map(sum_chunk, range(0, row_limit, CHUNK_ROWS)):
        total += chunk_sums
    return total


class _Chunk:
    """Consecutive rows. A row that a block excludes goes to one more stratum, which is dropped."""

    def __init__(self, query: Query, table: Table, start: int, count: int, max_group_size: int | None) -> None:
        self._query = query
        self._is_excluded = ~table.select_rows(max_group_size, start, count)
        self._read_numbers = cache(lambda name: table.read_numbers(name, start, count))
        self._read_categories = cache(
            lambda name: table.read_categories(name, query.get_categories(name), start, count)
        )

    def iterate_blocks(self, sum_terms: _TermAdder, scale: Array) -> Iterator[Array]:
        """Yield the blocks in the order of `Query.block_shapes`."""
        query = self._query
        strata, stratum_count = self._assign_strata(query.by)
        yield _sum_by_stratum(None, strata, stratum_count) * scale
        clamped = {}
        for name, column in query.columns.items():
            if column.categories:
                yield _count_cells(self._read_categories(name), column.cell_count, strata, stratum_count) * scale
                continue
            values = self._read_numbers(name)
            is_missing = np.isnan(values)
            clamped[name] = column, _clamp(values, column.min, column.max)
            cells = _find_bins(clamped[name][1], column.edges)
            cells += values >= column.min
            cells += values > column.max
            cells += is_missing * _Index(column.bins + 2)
            yield _count_cells(cells, column.cell_count, strata, stratum_count) * scale
            terms = sum_terms([clamped[name]], np.maximum(strata, is_missing * _Index(stratum_count)), stratum_count)
            yield np.stack(terms[1:], axis=1)
        for first, second in combinations(query.correlations, 2):
            is_excluded = self._is_excluded | np.isnan(self._read_numbers(first)) | np.isnan(self._read_numbers(second))
            yield np.stack(sum_terms([clamped[first], clamped[second]], is_excluded.astype(_Index), 1), axis=1)
        if query.survival:
            yield self._count_survival_cells(query.survival) * scale

    def _assign_strata(self, name: str | None) -> tuple[Array, int]:
        """The last stratum has the rows with another category or none, and so all rows if `name` is None."""
        category_count = len(self._query.get_categories(name))
        if not name:
            return self._is_excluded.astype(_Index), 1
        strata = self._read_categories(name).clip(_Index(0), _Index(category_count))
        return np.maximum(strata, self._is_excluded * _Index(category_count + 1)), category_count + 1

    def _count_survival_cells(self, survival: Survival) -> Array:
        """The cells are: censored below 0, in each bin and after `max`; an event below 0 and in each bin; missing."""
        times = self._read_numbers(survival.time)
        events = self._read_numbers(survival.event)
        bin_count = survival.bins
        # Mirrored, since a bin includes its right edge: the curve at time t counts the events at t.
        cells = bin_count - 1 - _find_bins(_clamp(-times, -survival.max, 0), -survival.edges[::-1])
        is_late = times > survival.max
        cells += times >= 0
        cells += is_late
        cells += ((events == 1) & ~is_late) * _Index(bin_count + 2)
        cell_count = 2 * bin_count + 4
        cells = np.maximum(cells, (np.isnan(times) | np.isnan(events)) * _Index(cell_count - 1))
        return _count_cells(cells, cell_count, *self._assign_strata(survival.by))


def _clamp(values: Array, minimum: float, maximum: float) -> Array:
    """NaN becomes `minimum`."""
    clamped: Array = np.fmax(values, minimum)
    np.fmin(clamped, maximum, out=clamped)
    return clamped


def _find_bins(values: Array, edges: Array) -> Array:
    """Return the bins of `numpy.histogram` for values within `edges`, without a search whose time would vary."""
    bin_count = len(edges) - 1
    positions = values - edges[0]
    positions *= bin_count / (edges[-1] - edges[0])
    positions -= 0.5  # half a bin too low, so that one comparison corrects the rounding error
    bins: Array = positions.astype(_Index)
    bins += values >= np.append(edges[1:-1], np.inf).take(bins)
    return bins


def _count_cells(cells: Array, cell_count: int, strata: Array, stratum_count: int) -> Array:
    indices = strata.view(np.uint16) * cell_count + cells.view(np.uint16)  # below 2 × `MAX_VALUES`
    counts: Array = np.bincount(indices, minlength=(stratum_count + 1) * cell_count)
    return counts.reshape(-1, cell_count)[:stratum_count]


def _sum_by_stratum(terms: Array | None, strata: Array, stratum_count: int) -> Array:
    if stratum_count == 1:  # several times faster, since `bincount` would wait for each addition to one cell
        is_included = strata == 0
        return np.array([np.count_nonzero(is_included) if terms is None else np.einsum("i,i", terms, is_included)])
    return np.bincount(strata, terms, minlength=stratum_count + 1)[:stratum_count]


def _sum_rounded_terms(columns: Sequence[tuple[Column, Array]], strata: Array, stratum_count: int) -> list[Array]:
    """With each value mapped to u in [-1, 1], the terms are 1, each u, each 2u² - 1, and the product of two u."""
    scaled = [(values - column.min) / ((column.max - column.min) / 2) - 1 for column, values in columns]
    terms = chain(
        (SCALE * u for u in scaled),
        (u * u * (2 * SCALE) - SCALE for u in scaled),
        (u * v * SCALE for u, v in combinations(scaled, 2)),
    )
    sums = [_sum_by_stratum(np.rint(term, out=term), strata, stratum_count).astype(np.int64) for term in terms]
    return [_sum_by_stratum(None, strata, stratum_count) * SCALE, *sums]


def _sum_exact_terms(columns: Sequence[tuple[Column, Array]], strata: Array, stratum_count: int) -> list[Array]:
    """Sum the same terms. Only deviations from a stratum's mean are added in float64, so no digits cancel."""

    def sum_to_fractions(terms: Array) -> Array:
        return np.asarray(_convert_to_fractions(_sum_by_stratum(terms, strata, stratum_count)))

    counts = _sum_by_stratum(None, strata, stratum_count)
    exact_counts = counts.astype(object)
    deviations, half_widths, centers, deviation_sums = [], [], [], []
    for column, values in columns:
        means = _sum_by_stratum(values, strata, stratum_count) / np.maximum(counts, 1)
        deviations.append(values - (means[0] if stratum_count == 1 else np.append(means, 0).take(strata)))
        half_widths.append((Fraction(column.max) - Fraction(column.min)) / 2)
        centers.append((_convert_to_fractions(means) - Fraction(column.min)) / half_widths[-1] - 1)
        deviation_sums.append(sum_to_fractions(deviations[-1]) / half_widths[-1])

    def sum_products(first: int, second: int) -> Array:
        products: Array = (
            sum_to_fractions(deviations[first] * deviations[second]) / (half_widths[first] * half_widths[second])
            + centers[first] * (exact_counts * centers[second] + deviation_sums[second])
            + centers[second] * deviation_sums[first]
        )
        return products

    indices = range(len(columns))
    sums = [
        exact_counts,
        *(exact_counts * centers[index] + deviation_sums[index] for index in indices),
        *(2 * sum_products(index, index) - exact_counts for index in indices),
        *(sum_products(*pair) for pair in combinations(indices, 2)),
    ]
    return [_round_to_integers(total * EXACT_SCALE) for total in sums]
