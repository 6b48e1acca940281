import math
import time

import mpmath
import numpy as np
import pytest
from scipy import stats

from secagg import InputError, Layout, Update
from secagg.dp import Records
from secagg.dp.discrete.clipping import add_clipped_rows
from secagg.dp.mechanisms import padding
from tests.support.private_rounds import (
    FOUR_FLOAT_LAYOUT,
    PLAN,
    PrivateCohort,
    clip_values,
    compute_squared_norm,
    create_record_encoding,
)


def create_records(rows, **options):
    return Records(len(rows), np.asarray(rows).__getitem__, **{"capacity": len(rows)} | options)


def sum_all_records(values, **overrides):
    """Return the noiseless sum when every record is sampled."""
    codec, integers = clip_values(create_record_encoding(sampling_rate=1, **overrides), values)
    return integers * codec.step


def test_mean_is_sum_of_clipped_examples_over_batch_size():
    records = create_records([[0.3, 0, 0, 0], [0, 30, 40, 0]])
    encoding = create_record_encoding(noise_multiplier=1e-6, sampling_rate=1, batch_size=20)
    result = PrivateCohort(encoding, records).start().finish()
    assert result.mean == pytest.approx(np.array([0.3, 0.6, 0.8, 0]) * 5 / 20, abs=1e-3)


def test_records_are_sampled_at_rate_and_padding_is_excluded():
    encoding = create_record_encoding(layout=Layout.of(np.zeros(100)), sampling_rate=0.2)
    entropy = np.random.default_rng(0).bytes
    sums = [clip_values(encoding, create_records(np.eye(100), micro_batch=16), entropy) for _ in range(300)]
    inclusions = np.rint([integers / codec.radius for codec, integers in sums])
    assert set(np.unique(inclusions)) == {0, 1}
    assert stats.binomtest(int(inclusions.sum()), inclusions.size, 0.2).pvalue > 1e-3
    assert inclusions.sum(axis=1).var() == pytest.approx(16, rel=0.3)
    assert inclusions.any(axis=0).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 77, 20_000])
def test_added_record_changes_sum_within_radius(dtype, width):
    rng = np.random.default_rng(width)
    rows = np.vstack([rng.normal(size=(8, width)) * 10.0 ** rng.integers(-4, 4, (8, 1)), np.full((2, width), 1.1)])
    rows[-1, 0] = 5000  # added to this square in float32, the small squares are lost
    encoding = create_record_encoding(layout=Layout.of(rows[0]), sampling_rate=1)
    rows = rows.astype(dtype)
    codec, full_sum = clip_values(encoding, create_records(rows, pad=False))
    for index, row in enumerate(rows):
        change = (
            full_sum
            - clip_values(encoding, create_records(np.delete(rows, index, axis=0), pad=False, micro_batch=4))[1]
        )
        assert compute_squared_norm(change) <= codec.radius**2
        assert np.linalg.norm(change) * codec.step == pytest.approx(min(1, np.linalg.norm(row.astype(float))), abs=2e-3)


@pytest.mark.parametrize("gradient", [[math.nan, 1e9, 0, 0], [math.inf, 0, 0, 0], [3e38] * 4])
def test_non_finite_example_counts_as_zero(gradient):
    assert sum_all_records(create_records(np.float32([gradient, [0, 0, 0.5, 0]]))) == pytest.approx(
        [0, 0, 0.5, 0], abs=1e-3
    )


def test_empty_site_and_empty_sample_still_upload():
    for records in Records(0, len, capacity=1), create_records(np.ones((3, 4)), pad=False):
        assert len(PrivateCohort(create_record_encoding(sampling_rate=1e-12), records).start().finish().included) == 5


def test_sum_wraps_around_on_overflow():
    total = np.zeros(1, np.int32)
    add_clipped_rows([np.ones((5, 1), np.float32)], np.ones(5, bool), 1.0, 1 << 30, total)
    assert int(total[0]) == 5 * (2**30 - 2**19) - 2**32


@pytest.mark.parametrize("failure", ["raises", "wrong shape"])
def test_failing_record_counts_as_zero_without_affecting_others(failure, caplog):
    def compute_gradients(indices):
        if 2 in indices and failure == "raises":
            raise OSError("the scan of Jane Doe is corrupt")
        return np.eye(4)[indices, : 3 if 2 in indices else 4]

    assert sum_all_records(Records(4, compute_gradients, capacity=4)) == pytest.approx([1, 1, 0, 1], abs=1e-3)
    assert "1 of 4 sampled records counted as zero" in caplog.text and "Jane" not in caplog.text


@pytest.mark.parametrize("pad", [True, False])
@pytest.mark.parametrize(
    ("compute_gradients", "message"),
    [
        (lambda indices: 1 / 0, "ZeroDivisionError"),
        (lambda indices: np.zeros(4), "axis of examples"),
        (lambda indices: np.zeros((len(indices), 4), int), "must be floats"),
        (lambda indices: {"w": np.zeros((len(indices), 4))}, "is missing"),
    ],
)
def test_failing_gradient_function_fails_check_but_not_round(compute_gradients, message, pad, caplog):
    with pytest.raises(InputError, match=message):
        Records(5, compute_gradients, capacity=5, pad=pad).check(FOUR_FLOAT_LAYOUT)
    assert not sum_all_records(Records(5, compute_gradients, capacity=5, pad=pad)).any()
    assert "5 of 5 sampled records counted as zero" in caplog.text


def test_check_requires_one_usable_record():
    create_records([[math.nan] * 4, [0.0] * 4, [0, 1.0, 0, 0]]).check(FOUR_FLOAT_LAYOUT)
    with pytest.raises(InputError, match="none of 2 checked records"):
        create_records([[math.nan] * 4, [0.0] * 4]).check(FOUR_FLOAT_LAYOUT)


def test_check_accepts_valid_function_and_empty_site():
    assert (
        create_records(np.eye(4)).check(FOUR_FLOAT_LAYOUT)
        is Records(0, len, capacity=1).check(FOUR_FLOAT_LAYOUT)
        is None
    )


@pytest.mark.parametrize("first_record_behavior", ["is zero", "raises"])
def test_added_record_has_bounded_effect_with_row_dependent_gradients(first_record_behavior):
    def compute_mean_sum(first_index):
        def compute_gradients(indices):
            records = indices + first_index
            if first_record_behavior == "raises" and 0 in records:
                raise ValueError
            rows = np.zeros((len(indices), 4))
            rows[:, 0] = (records > 0) * (-1.0) ** (records + np.arange(len(indices)))
            rows[:, 1] = (records > 0) * (len(indices) == 16)
            return rows

        encoding = create_record_encoding(sampling_rate=1)
        records = Records(16 - first_index, compute_gradients, capacity=16)
        sums = [clip_values(encoding, records, entropy) for _ in range(200)]
        return np.mean([integers * codec.step for codec, integers in sums], axis=0)

    entropy = np.random.default_rng(0).bytes
    assert np.linalg.norm(compute_mean_sum(0) - compute_mean_sum(1)) < 1


def test_named_gradients_are_clipped_jointly_in_layout_order():
    layout = Layout.of({"w": np.zeros((1, 2), np.float32), "count": np.array(0), "b": np.array(0.0)})

    def compute_named_gradients(indices):
        return {"b": np.full(len(indices), 12.0), "w": np.tile(np.float32([[3, 4]]), (len(indices), 1, 1))}

    expected = pytest.approx(np.array([3, 4, 12]) / 13, abs=1e-3)
    assert sum_all_records(Records(1, compute_named_gradients, capacity=1), layout=layout) == expected
    assert sum_all_records(create_records([[3.0, 4, 12]]), layout=layout) == expected


def test_gradient_calls_are_independent_of_sample_and_record_count():
    def get_call_sizes(count, **options):
        sizes = []

        def compute_gradients(indices):
            sizes.append(len(indices))
            return np.ones((count, 4))[indices]

        records = Records(count, compute_gradients, micro_batch=50, **options)
        clip_values(create_record_encoding(), records, entropy)
        return tuple(sizes)

    entropy = np.random.default_rng(0).bytes
    assert {get_call_sizes(count, capacity=1000) for count in (1, 2, 500, 999, 1000) for _ in range(10)} == {(50,) * 4}
    assert len({get_call_sizes(count, capacity=1000, pad=False) for count in (1, 1000)}) == 2


@pytest.mark.parametrize(("capacity", "rate"), [(1, 0.5), (64, 1e-12), (64, 1.0), (12_000, 0.0085), (1 << 30, 1e-6)])
@pytest.mark.parametrize("probability", [1e-15, 1e-60])
def test_padded_size_is_near_minimum_for_overflow_probability(capacity, rate, probability):
    def compute_tail_probability(size):
        counts = range(size + 1, min(size + 2000, capacity) + 1)
        q = mpmath.mpf(rate)
        return sum(mpmath.binomial(capacity, k) * q**k * (1 - q) ** (capacity - k) for k in counts)

    size = padding.get_padded_size(capacity, rate, probability)
    with mpmath.workdps(40):
        assert compute_tail_probability(size) <= probability
        assert size == 1 or compute_tail_probability(size - 1) > probability / 4


def test_sample_larger_than_padding_is_not_truncated(monkeypatch):
    monkeypatch.setattr(padding, "get_padded_size", lambda *_: 1)
    assert sum_all_records(create_records(np.eye(4))) == pytest.approx(np.ones(4), abs=1e-3)


def test_encode_waits_for_configured_seconds():
    start_time = time.monotonic()
    create_record_encoding().codec(PLAN).encode(
        Update(Records(0, len, capacity=1, seconds=0.05)), np.zeros(4, "<u4"), np.random.bytes
    )
    assert time.monotonic() - start_time >= 0.05


def test_codec_rejects_values_that_are_not_records():
    with pytest.raises(InputError, match="Records"):
        sum_all_records(np.ones(4))


@pytest.mark.parametrize(
    "setting",
    [{"sampling_rate": 0}, {"sampling_rate": 1.1}, {"steps": 0}, {"batch_size": 0}, {"run_id": "a\nb"}, {"delta": 1}],
)
def test_invalid_setting_is_named_in_error(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        create_record_encoding(**setting)


def test_records_rejects_count_above_capacity():
    with pytest.raises(InputError, match="count must be an integer from 0 to 10,"):
        Records(11, len, capacity=10)
