"""Inputs that are known to break other secure-aggregation systems."""

import random
import struct

import numpy as np
import pytest

import secagg
from secagg import InputError, Phase, ProtocolViolation, RoundAborted, Update, simulate_round
from secagg.protocol.index_set import IndexSet
from tests.support.rounds import Cohort, replace_fields


def assert_weighted_mean(result, inputs, weights):
    included = result.included
    exact = np.average([inputs[i] for i in included], axis=0, weights=[weights[i] for i in included])
    assert np.abs(result.mean - exact).max() <= result.error_bound <= 8 * 2**-22


@pytest.mark.parametrize(("weights", "weight_range"), [([50, 50, 50, 50, 50_000], None), ([50] * 5, (1, 10**6))])
def test_uneven_weights_or_wide_weight_range_keep_precision(weights, weight_range):
    inputs = np.random.default_rng(0).uniform(-8, 8, (5, 1000))
    assert_weighted_mean(simulate_round(inputs, weights=weights, weight_range=weight_range), inputs, weights)


@pytest.mark.parametrize("value", [9, 100, -8.001])
def test_value_exceeding_bound_is_rejected_with_tensor_name(value):
    inputs = [{"bias": np.zeros(2), "kernel": np.array([0.5, x])} for x in (0.0, 0.0, value)]
    with pytest.raises(InputError, match=r"client 2: tensor 'kernel' .* bound 8"):
        simulate_round(inputs)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_value_drops_only_its_client(value):
    cohort = Cohort().start().run_to(Phase.UPLOAD)
    cohort.updates["a"] = Update(np.array([1.0, value, 1.0, 1.0]))
    with pytest.raises(InputError, match="NaN or infinity"):
        cohort.create_reply("a")
    cohort.finish_phase(silent="a")
    assert cohort.finish().sum.tolist() == [2 + 3 + 4 + 5] * 4


def test_batchnorm_and_edge_case_tensors_keep_values_shapes_and_dtypes():
    torch = pytest.importorskip("torch")

    def create_state_dict(site):
        norm = torch.nn.BatchNorm1d(3)
        norm.num_batches_tracked += 30
        norm.running_mean += site
        return {
            **norm.state_dict(),
            "scalar": torch.tensor(site / 4, requires_grad=True),
            "empty": torch.zeros(0, 3),
            "half": torch.full((2,), site / 2, dtype=torch.float16),
            "bfloat16": torch.full((2,), site / 2, dtype=torch.bfloat16),
            "flags": torch.tensor([True, False, site > 0]),
            "transposed": (torch.arange(6.0).reshape(2, 3) + site / 2).T,
        }

    result = simulate_round([create_state_dict(site) for site in range(5)])
    torch.testing.assert_close(result.mean, create_state_dict(2), rtol=0, atol=0)
    assert result.sum["num_batches_tracked"] == 150
    assert result.sum["flags"].tolist() == [5, 0, 4]
    assert {tensor.dtype for tensor in result.sum.values()} == {torch.float64, torch.int64}


@pytest.mark.parametrize("server", ["malicious", "curious"])
@pytest.mark.parametrize("phase", ["advertise", "share", "upload", "confirm", "unmask"])
def test_dropout_in_any_phase_gives_sum_of_included_clients(phase, server):
    inputs = [np.array([2.0**-i]) for i in range(5)]
    result = simulate_round(inputs, dropouts={3: phase}, threat=secagg.ThreatModel(server=server))
    assert result.included == ([0, 1, 2, 3, 4] if phase in ("confirm", "unmask") else [0, 1, 2, 4])
    assert result.sum == sum(inputs[i] for i in result.included)


@pytest.mark.parametrize("phase", ["advertise", "share", "upload", "confirm", "unmask"])
def test_too_many_dropouts_abort_with_phase_and_counts(phase):
    with pytest.raises(RoundAborted, match=f"{phase}.*3 answered, 4 needed") as caught:
        simulate_round([np.ones(2)] * 5, dropouts={0: phase, 4: phase})
    assert (caught.value.phase, caught.value.answered, caught.value.needed) == (phase, 3, 4)


def test_large_weights_at_bound_do_not_overflow():
    inputs = [np.array([8.0, -8.0, 8.0 * (-1) ** i]) for i in range(10)]
    weights = [60_000] * 10
    result = simulate_round(inputs, weights=weights)
    assert_weighted_mean(result, inputs, weights)
    assert result.sum.tolist() == [4_800_000, -4_800_000, 0]


def get_upload_bytes(cohort, number):
    return np.frombuffer(cohort.start(number).run_to(Phase.UPLOAD).create_reply("a")[-40_000:], np.uint8)


def assert_unrelated(first, second):
    assert 0.49 < np.unpackbits(first ^ second).mean() < 0.51


def test_same_input_in_two_rounds_gives_unrelated_uploads():
    cohort = Cohort(values=10_000)
    assert_unrelated(get_upload_bytes(cohort, 1), get_upload_bytes(cohort, 2))


def test_masks_are_independent_of_global_seeds():
    torch = pytest.importorskip("torch")
    cohort = Cohort(values=10_000)
    uploads = []
    for _ in range(2):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        cohort.stores = {name: secagg.MemoryStore() for name in cohort.stores}  # allows the same round number again
        uploads.append(get_upload_bytes(cohort, 1))
    assert_unrelated(*uploads)


def test_replies_contain_no_input_weight_or_metric():
    value = 3.141592653589793
    weight = 0x1BADCAFE
    metric = 0x0123456
    values = {"model": np.full(64, value), "metric": np.array(metric)}
    cohort = Cohort()
    cohort.encoding = secagg.FixedPoint(secagg.Layout.of(values), weight_range=(1 << 20, 1 << 30))
    cohort.updates = dict.fromkeys(cohort.updates, Update(values, weight))
    result = cohort.start().finish()
    assert (result.total_weight, result.mean["metric"]) == (5 * weight, metric)

    secure_round = cohort.server.round
    unmasked = np.zeros(secure_round.codec.length, secure_round.lane_dtype)
    secure_round.codec.encode(cohort.updates["a"], unmasked, bytes)
    markers = [lane.tobytes() for lane in unmasked] + [str(x).encode() for x in (value, weight, metric)]
    for order in "<>":
        markers += [
            struct.pack(order + code, x) for code, x in zip("dfii", (value, value, weight, metric), strict=True)
        ]
    received_bytes = b"".join(cohort.received)
    assert [marker for marker in markers if marker in received_bytes] == []


def test_client_reveals_nothing_for_conflicting_survivor_sets():
    cohort = Cohort().start().run_to(Phase.UNMASK)
    valid_request = cohort.server.request("a")
    without_e = replace_fields(valid_request, uploaders=IndexSet.of(range(4), 5).bitmap, sealed=bytes(3 * 49))
    with pytest.raises(ProtocolViolation, match="did not confirm"):
        cohort.clients["a"].receive(without_e)
    with pytest.raises(ProtocolViolation, match="over"):
        cohort.clients["a"].receive(valid_request)

    cohort.create_reply("b")
    with pytest.raises(ProtocolViolation, match="over"):
        cohort.clients["b"].receive(without_e)
