"""Complete rounds in memory."""

import tracemalloc
from fractions import Fraction
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import secagg
from secagg import InputError, PlanError, RoundAborted, ThreatModel, simulate_round
from secagg.protocol.messages import PHASES

DTYPES = ["float16", "float32", "float64", "bool", "int8", "uint16", "int32", "int64", "uint64"]


@st.composite
def draw_round_arguments(draw):
    clients = draw(st.integers(1, 9))
    bound = draw(st.sampled_from([2.0**-10, 0.1, 8.0, 1000.0]))
    shapes = arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)
    tensors = draw(st.lists(st.tuples(st.sampled_from(DTYPES), shapes), min_size=1, max_size=3))
    is_unbounded = draw(st.integers(0, 5)) == 0

    def draw_tensor(dtype, shape):
        if is_unbounded or dtype not in ("float16", "float32", "float64", "int64", "uint64"):
            return draw(arrays.arrays(dtype, shape))
        if "int" in dtype:
            return draw(arrays.arrays(dtype, shape, elements=st.integers(0, 10**6)))
        return (draw(arrays.arrays("float64", shape, elements=st.floats(-1, 1))) * bound).astype(dtype)

    inputs = [
        {f"t{i}": draw_tensor(*dtype_and_shape) for i, dtype_and_shape in enumerate(tensors)} for _ in range(clients)
    ]
    weights = draw(
        st.lists(st.integers(1, draw(st.sampled_from([1, 100, 10**6, 2**40]))), min_size=clients, max_size=clients)
    )
    dropouts = draw(st.dictionaries(st.integers(0, clients - 1), st.sampled_from(PHASES), max_size=2))
    return inputs, bound, weights, dropouts, ThreatModel(server=draw(st.sampled_from(["malicious", "curious"])))


def convert_to_fractions(array):
    return np.array([Fraction(x) for x in np.ravel(array).tolist()], object)


@settings(max_examples=250, deadline=None, derandomize=True, database=None)
@given(draw_round_arguments())
def test_random_round_gives_correct_sum_or_justified_error(case):
    inputs, bound, weights, dropouts, threat = case
    try:
        result = simulate_round(inputs, bound, weights, dropouts, threat)
    except RoundAborted:
        assert len(dropouts) > secagg.plan(len(inputs), threat).dropouts
        return
    except PlanError:
        assert len(inputs) < 3 or max(weights) > 2**30
        return
    except InputError:
        integer_bound = (2**63 - 1) // (len(inputs) * max(weights))
        limits = [(array, bound if array.dtype.kind == "f" else integer_bound) for x in inputs for array in x.values()]
        assert any(not abs(value) <= limit for array, limit in limits for value in np.ravel(array).tolist())
        return

    assert result.included == [i for i in range(len(inputs)) if dropouts.get(i) not in PHASES[:3]]
    weight = sum(weights[i] for i in result.included)
    assert result.total_weight == weight and result.error_bound <= bound * 2**-22
    for name, example in inputs[0].items():
        total = result.sum[name]
        mean = result.mean[name]
        assert (total.shape, mean.shape, mean.dtype) == (example.shape, example.shape, example.dtype)
        exact = sum(weights[i] * convert_to_fractions(inputs[i][name]) for i in result.included)
        if example.dtype.kind == "f":
            assert all(abs(convert_to_fractions(total) - exact) <= Fraction(result.error_bound) * weight)
            assert all(
                abs(convert_to_fractions(mean) - exact / weight)
                <= convert_to_fractions(np.spacing(abs(mean))) + result.error_bound
            )
        else:
            assert total.dtype == np.int64 and all(convert_to_fractions(total) == exact)
            assert all(abs(convert_to_fractions(mean) - exact / weight) <= 0.5)


@pytest.mark.parametrize(("clients", "threat"), [(130, ThreatModel(2, 10)), (60, ThreatModel(3, 10, "curious"))])
def test_ring_sums_exactly_with_dropouts_in_every_phase(clients, threat):
    assert not secagg.plan(clients, threat).is_complete
    dropouts = {5 * i: PHASES[i % 5] for i in range(10)}
    result = simulate_round([np.array([i, -(i**3)]) for i in range(clients)], dropouts=dropouts, threat=threat)
    assert len(result.included) == clients - 6
    assert result.sum.tolist() == [sum(result.included), -sum(i**3 for i in result.included)]


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("values", [200_003, 1_100_003])
def test_long_vectors_sum_exactly_on_any_thread_count(values, workers):
    inputs = np.random.default_rng(0).integers(-8192, 8193, (7, values)).astype(np.float32) / 1024
    result = simulate_round(inputs, dropouts={2: "upload"}, executor=secagg.Threads(workers))
    assert np.array_equal(result.sum, inputs[result.included].sum(0))


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_integer_carries_are_correct_across_segments_and_threads(workers):
    rng = np.random.default_rng(0)
    inputs = [{"x": np.ones(300_001, "f4"), "n": rng.integers(-(2**59), 2**59, 200_001)} for _ in range(7)]
    total = simulate_round(inputs, executor=secagg.Threads(workers)).sum
    assert (total["x"] == 7).all() and np.array_equal(total["n"], sum(values["n"] for values in inputs))


ONES = [np.ones(2)] * 5


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        ([], {}, "inputs must be"),
        ({"w": np.ones(2)}, {}, "inputs must be"),
        ([*ONES, np.ones(3)], {}, r"client 5: the array is float64 of shape \(3,\)"),
        ([*ONES, np.ones(2, "f4")], {}, "float32"),
        ([*ONES, {"w": np.ones(2)}], {}, "one array"),
        ([{"w": 1.0}, {"w": 1.0}, {}], {}, "'w' is missing"),
        ([{"w": 1.0}, {"w": 1.0}, {"w": 1.0, "b": 1.0}], {}, "'b' is unexpected"),
        ([{0.5: 1.0}] * 3, {}, "keys must be strings"),
        ([np.ones(2, complex)] * 3, {}, "complex128"),
        ([{"w": {"nested": object()}}] * 3, {}, "'w/nested' has dtype 'object'"),
        ([[1.0, 2.0], [1.0, 2.0], [1.0, [2.0]]], {}, "not a plain array"),
        ([np.ma.array([1.0], mask=[True])] * 3, {}, "mask"),
        (ONES, {"bound": float("nan")}, "bound"),
        (ONES, {"bound": 0}, "bound"),
        (ONES, {"weights": [1, 2]}, "2 weights for 5"),
        (ONES, {"weights": [1, 1, 1, 1, 0]}, "weight"),
        (ONES, {"weights": [1, 1, 1, 1, 0.5]}, "must be an integer"),
        (ONES, {"weights": [1, 1, 1, 1, 9], "weight_range": (1, 8)}, "from 1 to 8"),
        (ONES, {"weights": [1, 1, 1, 1, 2**40]}, "over 64 bits"),
        (ONES, {"dropouts": {5: "upload"}}, "index"),
        (ONES, {"dropouts": {0: "later"}}, "advertise, share"),
        (ONES[:2], {}, "cohort of at least 3"),
    ],
)
def test_simulate_round_rejects_invalid_arguments(inputs, options, cause):
    with pytest.raises(InputError, match=cause):
        simulate_round(inputs, **options)


def test_serial_round_holds_only_the_total_and_one_upload():
    inputs = [np.ones(2_000_000, np.float32)] * 4
    simulate_round(inputs, executor=secagg.Threads(1))  # the allocator hint is a one-time allocation
    tracemalloc.start()
    simulate_round(inputs, executor=secagg.Threads(1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2 < peak / inputs[0].nbytes < 2.5


@pytest.mark.parametrize(("tensor_count", "expects_threads"), [(1, True), (1000, False)])
def test_clients_use_threads_only_if_masking_dominates(monkeypatch, tensor_count, expects_threads):
    monkeypatch.setattr("secagg.simulation.should_parallelize", lambda *_: True)
    create_threads = Mock(wraps=secagg.Threads)
    monkeypatch.setattr("secagg.simulation.Threads", create_threads)
    values = {str(index): np.ones(64_000 // tensor_count, np.float32) for index in range(tensor_count)}
    assert simulate_round([values] * 5).sum["0"][0] == pytest.approx(5)
    assert create_threads.called == expects_threads
