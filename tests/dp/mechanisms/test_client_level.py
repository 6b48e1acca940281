import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from secagg import InputError, Layout, Phase, PlanError, ThreatModel, Update, plan
from secagg.dp import ClientLevel, Records, central_round
from secagg.dp.noisy import compute_share_variance
from tests.support.private_rounds import (
    FOUR_FLOAT_LAYOUT,
    PLAN,
    PrivateCohort,
    clip_values,
    compute_squared_norm,
    create_record_encoding,
)

NEGLIGIBLE_NOISE = 1e-6


def test_mean_matches_clipped_updates():
    cohort = (
        PrivateCohort(ClientLevel(FOUR_FLOAT_LAYOUT, clip=5.0, noise_multiplier=NEGLIGIBLE_NOISE))
        .start()
        .run_to(Phase.UPLOAD)
    )
    cohort.finish_phase(silent="e")
    result = cohort.finish()
    assert result.total_weight == 4
    assert np.abs(result.mean - np.mean([1, 2, 2.5, 2.5])).max() <= result.error_bound < 0.01


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    arrays.arrays(
        arrays.floating_dtypes(endianness="<"),
        st.integers(1, 40),
        elements={"allow_nan": False, "allow_infinity": False},
    ),
    st.sampled_from([1e-9, 0.3, 1.0, 1e9]),
)
def test_finite_update_is_clipped_to_radius(update, clip):
    codec, integers = clip_values(ClientLevel(Layout.of(update), clip, 1.0), update)
    assert compute_squared_norm(integers) <= codec.radius**2
    expected = update.astype(np.longdouble)
    expected *= codec.radius / max(np.sqrt((expected * expected).sum()), clip)
    assert np.abs(integers - expected).max() <= 1 + codec.radius / 2000


def test_zero_update_gets_noise_and_integer_tensor_is_not_sent():
    update = {"weight": np.zeros((2, 3), np.float32), "batches": np.array(2**62), "empty": np.zeros(0, np.float16)}
    result = PrivateCohort(ClientLevel(Layout.of(update), 1.0, 1.0), update).start().finish()
    assert np.isfinite(result.mean["weight"]).all() and result.mean["weight"].all()
    assert (result.mean["batches"], result.mean["batches"].dtype, result.sum["batches"]) == (0, np.int64, 0)


def test_upload_is_independent_of_weight_and_integer_tensors():
    def encode_update(weight, counter):
        values = {"w": np.ones(3), "n": np.array([counter])}
        out = np.zeros(3, "<u4")
        codec = ClientLevel(Layout.of(values), 1.0, 1.0).codec(PLAN)
        codec.encode(Update(values, weight), out, np.random.default_rng(0).bytes)
        return list(out)

    assert encode_update(1, 0) == encode_update(50_000, 123_456)


@pytest.mark.parametrize("invalid_value", [math.nan, -math.inf])
def test_non_finite_update_is_uploaded_as_zeros_and_charged(invalid_value, caplog):
    update = {"layer": np.array([invalid_value, 1e9])}
    cohort = PrivateCohort(ClientLevel(Layout.of(update), 1.0, 1e-3), update).start()
    assert cohort.finish().sum["layer"] == pytest.approx([0, 0], abs=0.02)
    assert cohort.open_ledger("a").account.rounds == 1
    assert "'layer' holds NaN or infinity" in caplog.text


def test_global_seeds_do_not_affect_noise_or_sample():
    torch = pytest.importorskip("torch")

    def run_seeded_rounds():
        for set_seed in np.random.seed, torch.manual_seed, random.seed:
            set_seed(0)
        sampled_indices = []

        def compute_gradients(indices):
            sampled_indices.extend(indices)
            return np.zeros((len(indices), 4))

        clip_values(create_record_encoding(), Records(1000, compute_gradients, pad=False))
        return (
            PrivateCohort().start().finish().sum,
            central_round(create_record_encoding(), {"a": Update(Records(0, len, capacity=1))}).sum,
            sampled_indices,
        )

    assert not any(map(np.array_equal, run_seeded_rounds(), run_seeded_rounds(), strict=True))


@pytest.mark.parametrize(("noise_multiplier", "bits"), [(1.0, 32), (1e6, 64)])
def test_ring_holds_maximum_inputs_and_noise(noise_multiplier, bits):
    update = np.zeros(20_000)
    update[0] = 1e6
    cohort = PrivateCohort(ClientLevel(Layout.of(update), 1.0, noise_multiplier), update).start()
    total = cohort.finish().sum
    assert cohort.server.round.codec.bits == bits
    assert total[1:].std() == pytest.approx(noise_multiplier * math.sqrt(5 / 3), rel=0.05)
    assert total[0] == pytest.approx(5, abs=10 * noise_multiplier)


@pytest.mark.parametrize("clients", [3, 100, 10_000, 1 << 20])
@pytest.mark.parametrize("value_count", [1, 10**6, 10**8])
def test_grid_keeps_resolution_and_sum_fits_at_any_size(clients, value_count):
    layout = Layout.of(np.broadcast_to(0.0, value_count))
    codec = ClientLevel(layout, 1.0, 2.0).fitted(clients, honest=clients // 2 + 1)
    assert codec.radius >= 128 * math.sqrt(value_count)
    assert clients * codec.radius + 12 * math.sqrt(clients * codec.variance) < 2 ** (codec.bits - 1)


def test_share_variance_covers_total_and_has_minimum():
    assert compute_share_variance(1.5, 1000, 7) == math.ceil((1500**2 + 9) / 7)
    assert compute_share_variance(1e-6, 1000, 7) == 18


@pytest.mark.parametrize("invalid_value", [0, -1, math.nan, math.inf, "1", None])
def test_client_level_rejects_invalid_clip_and_noise_multiplier(invalid_value):
    with pytest.raises(InputError, match="clip"):
        ClientLevel(FOUR_FLOAT_LAYOUT, invalid_value, 1.0)
    with pytest.raises(InputError, match="noise_multiplier"):
        ClientLevel(FOUR_FLOAT_LAYOUT, 1.0, invalid_value)


def test_client_level_rejects_zero_colluders_and_layout_without_floats():
    with pytest.raises(PlanError, match="colluders"):
        ClientLevel(FOUR_FLOAT_LAYOUT, 1.0, 1.0).codec(plan(5, ThreatModel(colluders=0)))
    with pytest.raises(InputError, match="floating-point"):
        ClientLevel(Layout.of(np.arange(3)), 1.0, 1.0)
