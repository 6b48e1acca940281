"""Narrow lanes with unknown weights: `max_total_weight`, and the selector that sets it."""

import os
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

import secagg
from secagg import FixedPoint, InputError, Layout, PolicyViolation, RoundAborted, Update
from secagg.encoding.formats import TensorLimits
from secagg.encoding.selection import EncodingSelector
from secagg.encoding.tensors import Tensor
from tests.support.rounds import Cohort

WEIGHT_RANGE = (1, 10**7)
UNEVEN_WEIGHTS = dict(zip("abcdefghij", [50] * 9 + [50_000], strict=True))


class Federation:
    """Runs each attempt as a real round. `dropouts[i]` names the clients that fail to upload in the i-th one."""

    def __init__(self, weights, dropouts=None, policy=None):
        self.cohort = Cohort(len(weights), policy)
        self.values = dict(zip(weights, np.random.default_rng(0).uniform(-8, 8, (len(weights), 1000)), strict=True))
        self.weights = dict(weights)
        self.dropouts = dropouts or {}
        self.encoding = FixedPoint(Layout.of(np.zeros(1000)), 8, WEIGHT_RANGE)
        self.selector = EncodingSelector()
        self.bytes_per_value = []
        self.released_sets = []

    def run_round(self, names=None):
        return self.selector.run_round(self.encoding, names or self.weights, None, self._run_attempt)

    def compute_error(self, aggregate):
        values, weights = ([table[name] for name in aggregate.included] for table in (self.values, self.weights))
        return np.abs(aggregate.mean - np.average(values, axis=0, weights=weights)).max()

    def _run_attempt(self, attempt):
        index = len(self.bytes_per_value)
        self.cohort.encoding = attempt.encoding
        self.cohort.start(index + 1, cohort=attempt.cohort, threat=attempt.threat)
        self.bytes_per_value.append(self.cohort.server.round.vector_bytes // 1000)
        updates = {name: Update(self.values[name], weight) for name, weight in self.weights.items()}
        dropouts = dict.fromkeys(self.dropouts.get(index, ""), "upload")
        aggregate = secagg.run_in_memory(self.cohort.server, self.cohort.clients, updates, dropouts)
        self.released_sets.append("".join(aggregate.included))
        return aggregate


def encode_vector(codec, values, weight):
    vector = np.zeros(codec.length, f"<u{codec.bits // 8}")
    codec.encode(Update(values, weight), vector, os.urandom)
    return vector


def decode_sum(codec, vectors):
    total = np.zeros_like(vectors[0])
    for vector in vectors:
        secagg.crypto.masks.add_vector(total, vector, codec.words)
    return codec.decode(total, [""] * len(vectors))


@pytest.mark.parametrize("policy", [None, secagg.Policy(bound=8, weight_range=WEIGHT_RANGE)])
def test_rounds_after_the_first_use_four_bytes(policy):
    federation = Federation(UNEVEN_WEIGHTS, policy=policy)
    for _ in range(3):
        aggregate = federation.run_round()
        assert federation.compute_error(aggregate) <= aggregate.error_bound <= 8 * 2**-22
    assert federation.bytes_per_value == [8, 4, 4]


def test_dropout_of_heavy_client_causes_one_wide_repeat():
    federation = Federation(UNEVEN_WEIGHTS, {1: "j"})
    for _ in range(4):
        aggregate = federation.run_round()
        assert federation.compute_error(aggregate) <= aggregate.error_bound <= 8 * 2**-22
    assert federation.bytes_per_value == [8, 4, 8, 8, 4]
    assert federation.released_sets[1:3] == ["abcdefghi"] * 2


def test_wrapped_sum_causes_one_wide_repeat():
    federation = Federation(UNEVEN_WEIGHTS, {0: "j"})
    for _ in range(3):
        aggregate = federation.run_round()
        assert federation.compute_error(aggregate) <= aggregate.error_bound <= 8 * 2**-22
    assert federation.bytes_per_value == [8, 4, 8, 4]


def test_dropout_in_repeat_of_coarse_sum_releases_no_second_sum():
    federation = Federation(UNEVEN_WEIGHTS, {1: "j", 2: "a"})
    federation.run_round()
    aggregate = federation.run_round()
    assert federation.released_sets[1:] == ["abcdefghi"]
    assert federation.compute_error(aggregate) <= aggregate.error_bound
    assert aggregate.error_bound > 8 * 2**-22


def test_dropout_in_repeat_of_wrapped_sum_locks_the_cohort():
    federation = Federation(UNEVEN_WEIGHTS, {0: "j", 2: "a", 3: "a"})
    federation.run_round()
    for _ in range(2):
        with pytest.raises(RoundAborted):
            federation.run_round()
    with pytest.raises(RoundAborted, match="a sum with a must be repeated"):
        federation.run_round("bcdefghij")
    aggregate = federation.run_round()
    assert federation.compute_error(aggregate) <= 8 * 2**-22
    assert federation.released_sets[1:] == ["abcdefghij"] * 2


def test_selector_stays_within_the_cap_of_a_pinned_policy():
    federation = Federation(dict.fromkeys("abcde", 10**7), policy=secagg.Policy(bound=8))
    assert [len(federation.run_round().included) for _ in range(2)] == [5, 5]


@pytest.mark.parametrize("bound", [1.0, 0.999])  # bfloat16 rounds the second up to 1
@pytest.mark.parametrize("sign", [1, -1])
def test_mean_at_the_limit_of_bfloat16_does_not_wrap(bound, sign):
    layout = Layout(False, (Tensor("", "bfloat16", (1,)),))
    codec = FixedPoint(layout, bound, WEIGHT_RANGE, max_total_weight=1024).codec(secagg.plan(4))
    aggregate = decode_sum(codec, [encode_vector(codec, np.float32([sign]), 256)] * 4)
    assert (codec.bits, aggregate.mean.tolist()) == (32, [sign])


def test_rounding_up_by_every_client_does_not_wrap():
    bound = (2**31 - 1.2) / 2**30 / 4  # without room for rounding, the scale would be 2³⁰ and each lane 2²⁹
    codec = FixedPoint(Layout.of(0.0), bound, WEIGHT_RANGE, max_total_weight=4).codec(secagg.plan(4))
    assert decode_sum(codec, [encode_vector(codec, bound, 1)] * 4).mean == pytest.approx(bound)


@pytest.mark.parametrize("weight", [3, 50_000, 2**40 - 1])
def test_overflow_is_reduced_exactly_and_reported(weight):
    values = np.random.default_rng(0).uniform(-8, 8, 100)
    codec = FixedPoint(Layout.of(values), 8, (1, 2**40), max_total_weight=1).codec(secagg.plan(3))
    vector = encode_vector(codec, values, weight)
    assert vector[:100].tolist() == [round(Fraction(value * (weight * 2.0**27))) % 2**32 for value in values]
    aggregate = decode_sum(codec, [vector] * 3)
    assert (aggregate.total_weight, aggregate.error_bound) == (3 * weight, np.inf)
    for attribute in ("sum", "mean", "float64_mean"):
        with pytest.raises(InputError, match="overflowed its lanes"):
            getattr(aggregate, attribute)


@pytest.mark.parametrize(
    ("first", "second", "is_wrapped"),
    [([0.9, -0.9], [0.5, 0], False), ([6e4, 1], [-6e4, 0], False), ([9, -9], [0, 0], True), ([6e4, 0], [0, 0], True)],
)
def test_checksum_detects_mean_above_max_mean(first, second, is_wrapped):
    limits = [TensorLimits(65536, None, max_mean=1)]
    encoding = FixedPoint(Layout.of([0.0, 0.0]), 65536, WEIGHT_RANGE, None, 31, limits)
    codec = encoding.codec(secagg.plan(3))
    inputs = np.float64([first, second, [0, 0]])
    aggregate = decode_sum(codec, [encode_vector(codec, values, 10) for values in inputs])
    assert (codec.bits, aggregate.is_wrapped) == (32, is_wrapped)
    if not is_wrapped:
        assert np.abs(aggregate.mean - inputs.mean(0)).max() <= aggregate.error_bound <= 2**-22


@pytest.mark.parametrize(
    ("limits", "changes", "message"),
    [
        ({"bound": 32}, {"max_total_weight": 5 * 10**7}, "max_total_weight is 50000000"),
        ({"weight_range": WEIGHT_RANGE}, {"max_total_weight": 2**40}, "max_total_weight"),
        ({"bound": 32}, {"precision": 1.0}, "precision for the array is 1"),
        ({"bound": 32}, {"weight_range": (10**4, 2**40), "max_total_weight": 10**4 << 24}, "allows 16777216"),
        (
            {"bound": 32, "weight_range": WEIGHT_RANGE},
            {"max_total_weight": 2**24, "tensor_limits": [TensorLimits(32, 32 * 2**-22, max_mean=2**-15)]},
            "quantization step for the array is 8",
        ),
    ],
)
def test_pinned_policy_rejects_coarse_rounding(limits, changes, message):
    cohort = Cohort(policy=secagg.Policy(**limits))
    cohort.encoding = replace(cohort.encoding, **{"weight_range": WEIGHT_RANGE} | changes)
    with pytest.raises(PolicyViolation, match=message):
        cohort.start().create_reply("a")


@pytest.mark.parametrize("bound", [8, 7.99, 8.01])
def test_pinned_policy_accepts_estimated_lanes_at_its_cap(bound):
    cohort = Cohort(policy=secagg.Policy(bound=bound))
    cohort.encoding = replace(cohort.encoding, bound=bound, weight_range=WEIGHT_RANGE, max_total_weight=2**24)
    assert cohort.start().create_reply("a") and cohort.server.round.codec.bits == 32


@pytest.mark.parametrize("max_mean", [2.0**-40, 1e-28])
def test_mean_far_above_max_mean_does_not_decode_as_zero(max_mean):
    """In checked lanes of this scale, each value and so the checksum would be 0 mod 2⁶⁴."""
    encoding = FixedPoint(Layout.of(0.0), 8, WEIGHT_RANGE, None, 3, [TensorLimits(8, None, max_mean)])
    codec = encoding.codec(secagg.plan(3))
    assert decode_sum(codec, [encode_vector(codec, 1.0, 1)] * 3).mean == 1


def test_pinned_bound_accepts_larger_bound_only_with_its_precision():
    cohort = Cohort(policy=secagg.Policy(bound=8))
    layout = Layout.of({"update": 0.0, "statistics": 0.0})
    bounds = {"update": 8, "statistics": 1e18}
    cohort.encoding = FixedPoint(layout, bounds, precision={"statistics": 2**-30})
    assert cohort.start().create_reply("a")
    cohort.encoding = FixedPoint(layout, bounds)
    with pytest.raises(PolicyViolation, match="precision for tensor 'statistics'"):
        cohort.start(2).create_reply("a")
