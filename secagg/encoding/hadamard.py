"""The fast Walsh-Hadamard transform: small BLAS products within each row, and butterflies between the rows.

No product has more than 2¹⁸ multiplications. Above that OpenBLAS starts threads, which busy-wait.
"""

import math
from functools import cache

import numpy as np

from secagg.encoding.tensors import Array

_ROW_VALUES = 1 << 15  # a row and both buffers stay in the L2 cache
_ROW_FACTOR_BITS = 3
_TILE_COLUMNS = 1 << 13  # NumPy copies shorter runs to a buffer
_TILE_ROW_BITS = 4


def apply_hadamard(vector: Array) -> None:
    """Multiply `vector` in place by Sylvester's matrix over √m. It is contiguous float32, and m is a power of two."""
    matrix = vector.reshape(-1, min(len(vector), _ROW_VALUES))
    _transform_rows(matrix, 1 / math.sqrt(len(matrix)))
    stride = _ROW_VALUES
    for size in _factorize(len(matrix), _TILE_ROW_BITS):
        _transform_columns(vector.reshape(-1, size, stride))
        stride *= size


def _transform_rows(matrix: Array, scale: float) -> None:
    factors = [_create_matrix(size) for size in _factorize(matrix.shape[1], _ROW_FACTOR_BITS)]
    factors[:1] = [factor * scale for factor in factors[:1]]
    buffers = np.empty((2, matrix.shape[1]), np.float32)
    for row in matrix:
        source = row
        for index, factor in enumerate(factors):
            target = row if index == len(factors) - 1 else buffers[index % 2]
            # Each product moves its axis to the end, so the last one restores the order.
            np.matmul(source.reshape(len(factor), -1).T, factor, out=target.reshape(-1, len(factor)))
            source = target


def _transform_columns(matrices: Array) -> None:
    """Transform the middle axis without normalizing it. On long runs, additions are faster than a product."""
    size = matrices.shape[1]
    stage_count = size.bit_length() - 1
    buffers = np.empty((2, size, _TILE_COLUMNS), np.float32)
    for matrix in matrices:
        for start in range(0, matrix.shape[1], _TILE_COLUMNS):
            source = tile = matrix[:, start : start + _TILE_COLUMNS]
            for stage in range(stage_count):
                target = tile if 0 < stage == stage_count - 1 else buffers[stage % 2]
                np.add(source[: size // 2], source[size // 2 :], out=target[::2])
                np.subtract(source[: size // 2], source[size // 2 :], out=target[1::2])
                source = target
            if source is not tile:  # a single stage cannot write to its own input
                tile[:] = source


def _factorize(size: int, max_factor_bits: int) -> list[int]:
    """Return the fewest powers of two, of nearly equal sizes, whose product is `size`."""
    bit_count = size.bit_length() - 1
    factor_count = -(-bit_count // max_factor_bits)
    return [1 << (bit_count + index) // factor_count for index in range(factor_count)]


@cache
def _create_matrix(size: int) -> Array:
    indices = np.arange(size)
    return np.asarray((-1.0) ** np.bitwise_count(indices[:, None] & indices) / math.sqrt(size), np.float32)
