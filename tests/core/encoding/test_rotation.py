"""The Hadamard rotation and stochastic rounding."""

import math

import numpy as np
import pytest
from scipy.linalg import hadamard

from secagg.crypto.masks import generate_keystream
from secagg.crypto.primitives import encode_with_domain, sha256
from secagg.encoding.hadamard import apply_hadamard
from secagg.encoding.rotation import flatten_floats, get_coordinate_bound, rotate, round_stochastically, unrotate
from secagg.encoding.tensors import Layout


@pytest.mark.parametrize("size", [1 << bit_count for bit_count in (0, 1, 4, 6, 14, 15, 16, 17, 20, 21)])
def test_hadamard_transform_matches_sylvester_matrix(size):
    vector = np.random.default_rng(0).normal(size=size).astype(np.float32)
    row_count = 1 << size.bit_length() // 2
    expected = (
        hadamard(row_count, float)
        @ vector.reshape(row_count, -1)
        @ hadamard(size // row_count, float)
        / math.sqrt(size)
    )
    apply_hadamard(vector)
    np.testing.assert_allclose(vector, expected.ravel(), atol=1e-4)


@pytest.mark.parametrize("length", [1, 3, 1000, 4097, 8191, 200_001])
@pytest.mark.parametrize("nonzero_slice", [slice(0, 1), slice(-1, None), slice(None)])
def test_rotation_bounds_coordinates_and_is_invertible(length, nonzero_slice):
    vector = np.zeros(length)
    vector[nonzero_slice] = 1
    norm = np.linalg.norm(vector)
    rotated = rotate(vector, seed=1)
    assert np.linalg.norm(rotated) == pytest.approx(norm, rel=1e-4)
    assert np.abs(rotated).max() <= norm * get_coordinate_bound(length) * 1.0001
    np.testing.assert_allclose(unrotate(rotated, seed=1), vector, atol=1e-5)
    assert np.count_nonzero(vector) < 1000 or not np.allclose(rotate(vector, seed=2), rotated)


@pytest.mark.parametrize("value", [-2.75, -0.01, 0, 0.3, 16000.5])
def test_rounding_is_unbiased(value):
    rounded = round_stochastically(np.full(100_000, value, np.float32), 1 << 14, np.random.default_rng(0).bytes)
    assert set(rounded) == {math.floor(value), math.ceil(value)}
    assert rounded.mean(dtype=float) == pytest.approx(value, abs=0.005)


def test_hadamard_transform_with_three_column_factors_matches_definition():
    size = 1 << 24
    index = 0xA5C3B7
    vector = np.zeros(size, np.float32)
    vector[index] = math.sqrt(size)
    apply_hadamard(vector)
    sample = np.random.default_rng(0).integers(size, size=10_000)
    np.testing.assert_allclose(vector[sample], (-1.0) ** np.bitwise_count(sample & index), atol=1e-5)


@pytest.mark.parametrize("length", [5, 64, 140_001])
@pytest.mark.parametrize("overwrite", [False, True])
def test_rotation_uses_the_specified_signs(length, overwrite):
    vector = np.random.default_rng(0).normal(size=length).astype(np.float32)
    original = vector.copy()
    expected = 3 * vector
    window_length = 2 ** int(math.log2(length))
    for start in sorted({0, length - window_length}):
        stream = generate_keystream(sha256(encode_with_domain("rotation", 7, start)), window_length, "<u1")
        window = expected[start : start + window_length]
        window[np.unpackbits(stream, count=window_length, bitorder="little") == 1] *= -1
        apply_hadamard(window)
    np.testing.assert_array_equal(rotate(vector, 7, 3.0, overwrite=overwrite), expected)
    assert overwrite or np.array_equal(vector, original)


def test_rounding_uses_one_keystream_across_segments():
    vector = np.random.default_rng(0).normal(0, 20, 600_001).astype(np.float32)
    offsets = generate_keystream(bytes(32), len(vector), "<u2") / np.float32(1 << 16)
    rounded = round_stochastically(vector, 25, bytes, np.zeros(len(vector), np.int8))
    np.testing.assert_array_equal(rounded, np.floor(vector + offsets).clip(-25, 25))


@pytest.mark.parametrize("length", [1, 8192, 150_001])
@pytest.mark.parametrize("magnitude", [1e-30, 1e30])
def test_norm_of_float32_values_has_float64_range_and_precision(length, magnitude):
    vector = np.random.default_rng(0).normal(0, magnitude, length).astype(np.float32)
    flat, norm = flatten_floats(Layout.of(vector), [vector])
    np.testing.assert_array_equal(flat, vector)
    assert norm == pytest.approx(math.hypot(*vector.tolist()), rel=1e-12, abs=0)


@pytest.mark.parametrize(("value", "scale"), [(1e-38, 1e41), (1e38, 1e-47), (2, 0.1)])
def test_rotation_applies_scale_outside_float32_range(value, scale):
    rotated = rotate(np.full(100, value, np.float32), 1, scale)
    np.testing.assert_allclose(unrotate(rotated, 1), value * scale, rtol=1e-5)
