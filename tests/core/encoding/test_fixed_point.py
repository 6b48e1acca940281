"""The fixed-point encoding."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.stats

import secagg
from secagg import InputError, simulate_round
from secagg.encoding.formats import TensorLimits
from secagg.encoding.modular import combine_words, split_into_words
from secagg.encoding.tensors import Tensor


@pytest.mark.parametrize(("clients", "bound", "bits"), [(511, 8.0, 32), (511, 7.99, 32), (512, 8.0, 64)])
def test_lane_width_depends_on_cohort_size(clients, bound, bits):
    assert secagg.FixedPoint(secagg.Layout.of(0.0), bound).codec(secagg.plan(clients)).bits == bits


def test_many_small_tensors_in_any_order_sum_like_one_array():
    flat = np.random.default_rng(0).integers(-64, 65, (3, 400, 499)) / 8
    inputs = [{f"t{i}": row.astype("f4" if i % 50 else "f2") for i, row in enumerate(site)} for site in flat]
    inputs[1] = dict(reversed(inputs[1].items()))
    assert np.array_equal(np.stack(list(simulate_round(inputs).sum.values())), flat.sum(0))


def test_float32_and_float64_produce_same_integers():
    inputs = np.random.default_rng(0).normal(0, 1, (3, 10_000)).astype(np.float32)
    assert np.array_equal(simulate_round(inputs).sum, simulate_round(inputs.astype(np.float64)).sum)


@pytest.mark.parametrize("bound", [0.3, 1e-5])
@pytest.mark.parametrize("dtype", ["float16", "float32", ">f4"])
def test_values_clipped_to_bound_in_their_dtype_are_accepted(dtype, bound):
    clipped = np.array([bound, -bound], dtype)
    assert simulate_round([clipped] * 4, bound).mean == pytest.approx(clipped, rel=1e-6)


def test_integer_sum_reaches_int64_limit():
    integer_bound = (2**63 - 1) // 3
    assert simulate_round([np.array([integer_bound, -integer_bound])] * 3).sum.tolist() == [
        3 * integer_bound,
        -3 * integer_bound,
    ]
    with pytest.raises(InputError, match="integer bound"):
        simulate_round([np.array([integer_bound + 1])] * 3)


def test_each_tensor_has_its_own_bound():
    rng = np.random.default_rng(0)
    inputs = [{"update": rng.normal(0, 1e-4, 100), "variance": rng.uniform(0, 1e3, 100)} for _ in range(5)]
    result = simulate_round(inputs, bound={"update": 1e-3, "variance": 1e3})
    for name, bound in {"update": 1e-3, "variance": 1e3}.items():
        error = np.abs(result.mean[name] - np.mean([values[name] for values in inputs], axis=0)).max()
        assert error <= result.error_bounds[name] <= bound * 2**-22
    with pytest.raises(InputError, match=r"tensor 'update' has a value that exceeds the bound 1e-05"):
        simulate_round(inputs, bound={"update": 1e-5, "variance": 1e3})


def test_precision_keeps_small_total_beside_large_sum_of_squares():
    inputs = [np.array([2e11 + index, 13.7]) for index in range(5)]
    assert simulate_round(inputs, bound=1e12).sum[1] == 0
    assert simulate_round(inputs, bound=1e12, precision=1e-9).sum == pytest.approx([1e12 + 10, 68.5], abs=5e-9, rel=0)


@pytest.mark.parametrize(
    ("precision", "bytes_per_value"), [(0.1, 1), (1e-3, 2), (1e-7, 4), (1e-12, 8), (1e-22, 16), (1e-29, 24)]
)
def test_precision_determines_bytes_per_value(precision, bytes_per_value):
    inputs = np.random.default_rng(0).uniform(-1, 1, (5, 64)) * min(1, precision * 2**48)
    codec = secagg.FixedPoint(secagg.Layout.of(inputs[0]), 1, precision=precision).codec(secagg.plan(5))
    assert codec.length * codec.bits // 8 == 64 * bytes_per_value + 8
    result = simulate_round(inputs, 1, precision=precision)
    assert np.abs(result.mean - inputs.mean(0)).max() <= result.error_bound <= precision


@pytest.mark.parametrize("bound", [1e9, 1e18, 1e30])
def test_multiword_values_of_any_magnitude_travel_beside_narrow_lanes(bound):
    rng = np.random.default_rng(0)
    weights = [1, 50, 50_000, 3, 10**7]
    magnitudes = np.geomspace(1e-12, bound, 300)
    statistics = np.hstack([rng.uniform(-1, 1, (5, 300)) * magnitudes, np.full((5, 2), [bound, -bound])])
    inputs = [{"statistics": row, "empty": np.zeros(0), "count": 3, "update": np.float32([0.5])} for row in statistics]
    result = simulate_round(
        inputs, {"update": 8, "empty": 8, "statistics": bound}, weights, precision={"statistics": 2**-30}
    )
    assert result.mean["update"].tolist() == [0.5] and result.mean["count"] == 3
    for mean, column in zip(result.mean["statistics"], statistics.T, strict=True):
        expected = sum(Fraction(value) * weight for value, weight in zip(column, weights, strict=True)) / sum(weights)
        assert abs(Fraction(mean) - expected) <= max(result.error_bounds["statistics"], abs(column).max() * 2**-48)
    assert result.error_bounds["statistics"] <= 2**-30


def test_multiword_sum_hides_carries():
    """Without dither, the upper word tells inputs of (0, 0) from inputs of (-1, 1) in every row."""
    rng = np.random.default_rng(0)
    upper_sums = []
    for first, second in [(0.0, 0.0), (-1.0, 1.0)]:
        rows = np.zeros((2, 2000, 2), np.int64)
        for value, out in zip((first, second), rows, strict=True):
            split_into_words(np.full(2000, value), out, 2, rng.bytes)
        assert not combine_words(rows.sum(0)).any()
        upper_sums.append(rows.sum(0)[:, 1])
    assert scipy.stats.ks_2samp(*upper_sums).pvalue > 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bound": {"a": 1}}, "no entry for tensor 'b'"),
        ({"bound": {"a": 1, "b": 1, "c": 1}}, "'c', which matches no tensor"),
        ({"precision": {"a": 0}}, r"precision\['a'\] must be a number"),
        ({"bound": 1e30, "precision": 1e-30, "weight_range": (1, 2**40)}, "tensor 'a' of 5 clients .* over 8 words"),
        ({"precision": 1e-25}, "more than 4194304 values need over 64 bits"),
        ({"max_total_weight": 0}, "max_total_weight must be an integer"),
        ({"tensor_limits": [TensorLimits(8, None, 8)]}, "1 entries for 2"),
        ({"tensor_limits": [TensorLimits(8, None, 8), TensorLimits(1, None, 1)]}, "smallest of their bounds"),
    ],
)
def test_invalid_limits_are_rejected(options, message):
    layout = secagg.Layout(True, (Tensor("a", "float32", (1,)), Tensor("b", "float32", (1 << 22,))))
    with pytest.raises(InputError, match=message):
        secagg.FixedPoint(layout, **options).codec(secagg.plan(5))
