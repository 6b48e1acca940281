"""L2 clipping onto the integer grid. The guarantee depends on the norm of the integers (specs/privacy.md §4)."""

import math
from collections.abc import Iterator

import numpy as np

from secagg.encoding.tensors import Array, Layout
from secagg.errors import InputError, NonFiniteInput

SHRINK_FACTOR = 1 - 2.0**-11  # exceeds every rounding error between a float32 norm and the integers
TILE_COLUMNS = 1 << 13  # the number of values in one float32 sum, which bounds that error


def clip_update(layout: Layout, arrays: list[Array], clip: float, radius: int, out: Array) -> None:
    """Clip the floats of `arrays` to L2 norm `clip`, and write them to `out` as signed integers.

    Precondition: `radius` ≤ 2^30. Postcondition: the L2 norm of `out` is at most `radius`.

    Raises:
        NonFiniteInput: An array holds NaN or infinity.
        InputError: `arrays` was modified during the call.
    """
    prescale = 1.0
    norm = _compute_norm(layout, arrays, prescale)
    if not math.isfinite(norm):
        for tensor, array in zip(layout.tensors, arrays, strict=True):
            if not np.isfinite(array).all():
                raise NonFiniteInput(f"{tensor} holds NaN or infinity")
        prescale = 2.0**-600  # only the squares overflowed
        norm = _compute_norm(layout, arrays, prescale)
    scale = radius * SHRINK_FACTOR / max(norm, clip * prescale) * prescale
    squared_norm = 0
    for span, _, block in layout.iterate_float_blocks(arrays):
        quantized = np.multiply(block, scale, dtype=np.float64).astype(np.int64)  # rounds toward zero
        squared_norm += int(quantized @ quantized)
        out[span] = quantized
    if not 0 <= squared_norm <= radius**2:
        raise InputError("the update was modified while it was being clipped")


def add_clipped_rows(matrices: list[Array], is_sampled: Array, clip: float, radius: int, total: Array) -> int:
    """Clip each sampled row to L2 norm `clip`, and add it to `total` as integers.

    A row is the concatenation of the same row of all `matrices`. A row whose squared norm is not finite counts as
    zero. Rows for which `is_sampled` is false cost the same work.

    Postcondition: each sampled row changes `total` by an L2 norm of at most `radius`, and other rows do not change it.

    Returns:
        The number of sampled rows that counted as zero.
    """
    tiles = list(_iterate_tiles(matrices))
    squared_norms = np.zeros(len(is_sampled))
    buffer = np.empty(len(is_sampled) * min(TILE_COLUMNS, len(total)), total.dtype)
    with np.errstate(all="ignore"):
        for tile in tiles:
            squared_norms += np.vecdot(tile, tile)
        is_finite = np.isfinite(squared_norms)
        non_finite_rows = np.flatnonzero(~is_finite)
        scales = (is_sampled * (radius * SHRINK_FACTOR) / np.maximum(np.sqrt(squared_norms), clip))[:, None]
        offset = 0
        for tile in tiles:
            quantized = buffer[: tile.size].reshape(tile.shape)
            np.multiply(tile, scales.astype(tile.dtype), out=quantized, casting="unsafe")  # rounds toward zero
            quantized[non_finite_rows] = 0
            total[offset : offset + tile.shape[1]] += quantized.sum(axis=0, dtype=total.dtype)
            offset += tile.shape[1]
    return int(np.count_nonzero(is_sampled & ~is_finite))


def _iterate_tiles(matrices: list[Array]) -> Iterator[Array]:
    for matrix in matrices:
        promoted = matrix.astype(np.promote_types(matrix.dtype, np.float32), copy=False)
        for start in range(0, promoted.shape[1], TILE_COLUMNS):
            yield promoted[:, start : start + TILE_COLUMNS]


def _compute_norm(layout: Layout, arrays: list[Array], prescale: float) -> float:
    with np.errstate(all="ignore"):
        blocks = (np.multiply(block, prescale, dtype=np.float64) for _, _, block in layout.iterate_float_blocks(arrays))
        return math.sqrt(sum(float(np.einsum("i,i", block, block)) for block in blocks))
