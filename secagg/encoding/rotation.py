"""A randomized Hadamard rotation, which equalizes coordinate magnitudes, and unbiased stochastic rounding."""

import math

import numpy as np

from secagg.crypto.masks import generate_keystream, iterate_keystream
from secagg.crypto.primitives import KEY_BYTES, Entropy, encode_with_domain, sha256
from secagg.encoding.hadamard import apply_hadamard
from secagg.encoding.tensors import BLOCK_VALUES, Array, Layout
from secagg.errors import NonFiniteInput

_DEVIATIONS = 5  # about one rotated value in two million exceeds this many standard deviations
_DOT_VALUES = 1 << 13  # OpenBLAS starts threads for a dot product of over 10,000 values
_SIGNS_BY_BYTE = (1 - 2 * (np.arange(256)[:, None] >> np.arange(8) & 1)).astype(np.float32)


def get_coordinate_bound(length: int) -> float:
    """Return the fraction of a vector's norm that almost no rotated coordinate exceeds."""
    return min(1, _DEVIATIONS / math.sqrt(_get_window_length(length)))


def flatten_floats(layout: Layout, arrays: list[Array]) -> tuple[Array, float]:
    """Return an input's floating-point values as one new vector, and its L2 norm."""
    flat: Array = np.empty(layout.float_count, np.float64 if "float64" in layout.dtypes else np.float32)
    squared_norm = 0.0
    with np.errstate(all="ignore"):
        for span, _, block in layout.iterate_float_blocks(arrays):
            flat[span] = block
            squared_norm += _compute_squared_norm(block)
    if not math.isfinite(squared_norm):
        raise NonFiniteInput("the input holds NaN or infinity, or its norm overflows")
    return flat, math.sqrt(squared_norm)


def rotate(vector: Array, seed: int, scale: float = 1.0, *, overwrite: bool = False) -> Array:
    """Return `vector` × `scale` in float32, after the orthogonal transform that `seed` determines.

    With `overwrite`, the result may use the memory of `vector`, which must be contiguous.
    """
    rotated = vector if overwrite and vector.dtype == np.float32 else np.empty(len(vector), np.float32)
    fits_float32 = vector.dtype == np.float32 and 2.0**-100 < scale < 2.0**100
    np.multiply(vector, scale, out=rotated, dtype=np.float32 if fits_float32 else np.float64)
    for window, sign_bitmap in _create_passes(rotated, seed):
        _apply_signs(window, sign_bitmap)
        apply_hadamard(window)
    return rotated


def unrotate(vector: Array, seed: int) -> Array:
    """Invert `rotate` for the same `seed`."""
    rotated = vector.astype(np.float32)
    for window, sign_bitmap in reversed(_create_passes(rotated, seed)):
        apply_hadamard(window)
        _apply_signs(window, sign_bitmap)
    return rotated


def round_stochastically(vector: Array, limit: int, entropy: Entropy, out: Array | None = None) -> Array:
    """Round each value down or up so that its expectation is unchanged, then clip it to ±`limit`.

    Returns `out`, of any dtype that holds ±`limit`, or by default a new float32 array.
    """
    rounded = np.empty(len(vector), np.float32) if out is None else out
    start = 0
    for offsets in iterate_keystream(entropy(KEY_BYTES), len(vector), "<u2"):
        span = slice(start, start := start + len(offsets))
        block = offsets.astype(np.float32)
        block *= 2.0**-16
        block += vector[span]
        rounded[span] = np.floor(block, out=block).clip(-limit, limit, out=block)
    return rounded


def _compute_squared_norm(block: Array) -> float:
    values = block.astype(np.float64, copy=False)
    tail_length = len(values) % _DOT_VALUES
    rows = values[tail_length:].reshape(-1, _DOT_VALUES)
    return float(np.vecdot(rows, rows).sum() + values[:tail_length] @ values[:tail_length])


def _get_window_length(length: int) -> int:
    return 1 << length.bit_length() - 1


def _create_passes(vector: Array, seed: int) -> list[tuple[Array, Array]]:
    """Return each window of `vector` with the bitmap of its random signs.

    Two overlapping windows cover any length. Padding to a power of two could double the upload.
    """
    window_length = _get_window_length(len(vector))
    return [
        (
            vector[start : start + window_length],
            generate_keystream(sha256(encode_with_domain("rotation", seed, start)), -(-window_length // 8), "<u1"),
        )
        for start in sorted({0, len(vector) - window_length})
    ]


def _apply_signs(window: Array, sign_bitmap: Array) -> None:
    for start in range(0, len(window), BLOCK_VALUES):
        block = window[start : start + BLOCK_VALUES]
        signs = _SIGNS_BY_BYTE.take(sign_bitmap[start // 8 : (start + BLOCK_VALUES) // 8], axis=0, mode="wrap")
        block *= signs.reshape(-1)[: len(block)]
