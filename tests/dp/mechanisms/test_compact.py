import math

import numpy as np
import pytest

from secagg import InputError, Layout, PlanError, plan
from secagg.dp import ClientLevel, CompactClientLevel
from secagg.dp.mechanisms.compact import MAX_NOISE_INFLATION
from secagg.encoding.rotation import rotate
from tests.support.private_rounds import PLAN, PrivateCohort, clip_values, compute_squared_norm


def create_encoding(length, noise=1.0):
    return CompactClientLevel(Layout.of(np.zeros(length)), 1.0, noise, seed=5)


@pytest.mark.parametrize("length", [1, 7, 5000])
@pytest.mark.parametrize("magnitude", [1, 1e100])
@pytest.mark.parametrize("noise", [0.01, 1, 10])
def test_rounded_update_is_within_radius(length, magnitude, noise):
    rng = np.random.default_rng(0)
    codec, integers = clip_values(create_encoding(length, noise), np.full(length, float(magnitude)), rng.bytes)
    assert (codec.radius / MAX_NOISE_INFLATION / 1.1) ** 2 < compute_squared_norm(integers) <= codec.radius**2


def test_rounding_is_retried_when_norm_exceeds_radius(monkeypatch):
    roundings = [np.full(100, 1000.0), np.ones(100)]
    monkeypatch.setattr("secagg.dp.mechanisms.compact.round_stochastically", lambda *_: roundings.pop(0))
    assert clip_values(create_encoding(100), np.ones(100))[1].tolist() == [1] * 100


@pytest.mark.parametrize("clients", [4, 30, 1000])
@pytest.mark.parametrize(("length", "noise"), [(1, 0.01), (100, 0.5), (10**6, 1), (10**4, 10)])
def test_ring_holds_inputs_and_noise_covers_radius(clients, length, noise):
    round_plan = plan(clients)
    codec = create_encoding(length, noise).codec(round_plan)
    assert (codec.bits, codec.length) == (16, length)
    assert clients * codec.coordinate_limit + 12 * math.sqrt(clients * codec.variance) < 1 << 15
    assert round_plan.honest * codec.variance - 9 >= (noise * codec.radius) ** 2


def test_round_returns_noisy_clipped_mean_at_client_level_cost():
    values = np.full(20_000, 0.1)
    encoding = create_encoding(20_000, 0.01)
    cohort = PrivateCohort(encoding, values, encodings=(CompactClientLevel,))
    aggregate = cohort.start().finish()
    error = aggregate.mean - values / np.linalg.norm(values)
    assert error.std() == pytest.approx(0.01 * math.sqrt(5 / PLAN.honest) / 5, rel=0.04)
    assert abs(error.mean()) < 1e-4 and np.abs(error).max() < aggregate.error_bound
    assert np.abs(rotate(aggregate.float_steps, 5) - np.rint(rotate(aggregate.float_steps, 5))).max() < 0.1
    expected = ClientLevel(encoding.layout, 1.0, 0.01).guarantee(PLAN, rounds=1, delta=1e-5)
    assert encoding.guarantee(PLAN, rounds=1, delta=1e-5) == expected
    assert cohort.open_ledger("a").account.rounds == 1


@pytest.mark.parametrize(("length", "noise", "clients"), [(10**7, 2, 5), (10, 1000, 5), (1, 1, 30_000)])
def test_codec_rejects_rounds_that_exceed_16_bits(length, noise, clients):
    with pytest.raises(PlanError, match="too coarse"):
        create_encoding(length, noise).fitted(clients, clients // 2)


def test_clipping_rejects_nan():
    with pytest.raises(InputError, match="NaN"):
        clip_values(create_encoding(4), np.full(4, np.nan))
