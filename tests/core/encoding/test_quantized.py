"""The 8-bit and 16-bit encoding."""

import math
import os
from dataclasses import replace

import numpy as np
import pytest

from secagg import (
    InputError,
    Layout,
    Phase,
    PlanError,
    Policy,
    PolicyViolation,
    ProtocolViolation,
    Quantized,
    Update,
    plan,
)
from secagg.crypto.masks import add_vector
from secagg.encoding.rotation import get_coordinate_bound, rotate, unrotate
from tests.support.rounds import Cohort

LAYOUT = Layout.of(np.zeros(4))


def sum_updates(encoding, updates):
    codec = encoding.codec(plan(len(updates)))
    entropy = np.random.default_rng(0).bytes
    total = np.zeros(codec.length, f"<u{codec.bits // 8}")
    for update in updates:
        lanes = np.zeros_like(total)
        codec.encode(update, lanes, entropy)
        add_vector(total, lanes, codec.words)
    return codec.decode(total, [str(index) for index in range(len(updates))])


@pytest.mark.parametrize("bits", [8, 16])
def test_round_with_dropout_is_within_error_bound(bits):
    cohort = Cohort(policy=Policy(encodings=(Quantized,)))
    rng = np.random.default_rng(0)
    weights = dict(zip("abcde", (10, 3000, 2_000_000, 5_000_000, 1), strict=True))
    inputs = {name: {"x": rng.normal(size=5001), "n": np.array([7, -(10**9)])} for name in weights}
    cohort.updates = {name: Update(inputs[name], weight) for name, weight in weights.items()}
    cohort.encoding = Quantized(Layout.of(inputs["a"]), 4e8, bits, (1, 10**7), seed=3)
    cohort.start().run_to(Phase.UPLOAD).finish_phase(silent="e")
    assert len(cohort.received[-1]) < 5001 * bits // 8 + 400
    aggregate = cohort.finish()
    total = sum(weights.values()) - 1
    expected = sum(inputs[name]["x"] * weights[name] for name in "abcd") / total
    assert np.abs(aggregate.mean["x"] - expected).max() <= aggregate.error_bound < 2.0 ** (10 - bits)
    assert np.linalg.norm(aggregate.mean["x"] - expected) < 2.0 ** (6 - bits) * np.linalg.norm(expected)
    assert (aggregate.total_weight, aggregate.sum["n"].tolist()) == (total, [7 * total, -(10**9) * total])


@pytest.mark.parametrize(("bits", "clients"), [(8, 5), (8, 63), (16, 100)])
@pytest.mark.parametrize("sign", [1, -1])
def test_inputs_concentrated_in_one_lane_do_not_overflow(bits, clients, sign):
    spike = unrotate(np.eye(256)[0] * sign * 1e6, seed=0)
    aggregate = sum_updates(Quantized(Layout.of(spike), 1.0, bits), [Update(spike)] * clients)
    assert rotate(aggregate.mean, seed=0)[0] == pytest.approx(sign * get_coordinate_bound(256), rel=1e-3)
    assert aggregate.error_bound == math.inf


def test_clipping_preserves_direction_and_is_reported():
    vector = np.random.default_rng(0).normal(size=1000)
    vector *= 3 / np.linalg.norm(vector)
    aggregate = sum_updates(Quantized(Layout.of(vector), 1.0, 16), [Update(vector)] * 5)
    np.testing.assert_allclose(aggregate.mean, vector / 3, atol=1e-4)
    assert aggregate.norm == pytest.approx(3 * 5**0.25)
    assert 2 <= aggregate.error_bound < 4


def test_saturated_norms_do_not_reveal_smallest_norm():
    probe = Quantized(Layout.of(np.zeros(1)), 1.0, probe=True)
    norm = sum_updates(probe, [Update(np.full(1, x, float)) for x in (3, 100, 200, 300, 400)]).norm
    assert norm > 64 and ((64 * norm) ** 4 % 2**48) ** 0.25 / 64 != pytest.approx(3, rel=0.5)


def test_probe_measures_norm_without_sending_floats():
    probe = Quantized(Layout.of(np.zeros(10_000)), 1000.0, weight_range=(1, 100), probe=True)
    aggregate = sum_updates(probe, [Update(np.ones(10_000), weight) for weight in (1, 2, 3, 4, 50)])
    assert probe.codec(plan(5)).length == 16
    assert aggregate.norm == pytest.approx(5000, rel=1e-3)
    assert not aggregate.mean.any() and aggregate.error_bound == math.inf


@pytest.mark.parametrize(
    "change", [{"bits": 4}, {"clip": 0}, {"clip": math.nan}, {"seed": -1}, {"layout": Layout.of(np.zeros(1, int))}]
)
def test_quantized_rejects_invalid_fields(change):
    with pytest.raises(InputError, match=next(iter(change))):
        replace(Quantized(LAYOUT, 1.0), **change)


def test_codec_rejects_invalid_input_sum_and_cohort_size():
    encoding = Quantized(LAYOUT, 1.0)
    codec = encoding.codec(plan(5))
    for update, cause in ((Update(np.full(4, np.nan)), "NaN"), (Update(np.ones(4), 2), "weight")):
        with pytest.raises(InputError, match=cause):
            codec.encode(update, np.zeros(codec.length, np.uint8), os.urandom)
    with pytest.raises(ProtocolViolation, match="total weight is impossible"):
        codec.decode(np.zeros(codec.length, np.uint8), ["a"])
    with pytest.raises(PlanError, match="at most 63 clients"):
        encoding.codec(plan(64))


def test_default_policy_rejects_quantized():
    cohort = Cohort()
    cohort.encoding = Quantized(LAYOUT, 1.0)
    with pytest.raises(PolicyViolation, match="quantized"):
        cohort.start().create_reply("a")


def test_exact_tensors_bypass_quantization():
    rng = np.random.default_rng(0)
    statistics = np.array([1e-6, 3.0, 4e12])
    inputs = [
        {"a": rng.normal(0, 0.01, 500), "statistics": statistics * index, "count": index, "b": np.zeros(9, "f4")}
        for index in range(5)
    ]
    cohort = Cohort(policy=Policy(encodings=(Quantized,)))
    cohort.encoding = Quantized(Layout.of(inputs[0]), 1.0, exact=(("statistics", 1e18, 2**-30),))
    cohort.updates = dict(zip("abcde", map(Update, inputs), strict=True))
    aggregate = cohort.start().finish()
    assert aggregate.mean["statistics"] == pytest.approx(2 * statistics, abs=2**-30, rel=2**-48)
    assert aggregate.mean["count"] == 2 and aggregate.norm < 1
    error = np.abs(aggregate.mean["a"] - np.mean([values["a"] for values in inputs], axis=0)).max()
    assert aggregate.error_bounds["statistics"] < 2**-30 < error < aggregate.error_bounds["a"] < 0.05
