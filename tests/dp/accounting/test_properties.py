"""Properties that hold for every input, and inputs on which other accountants fail."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest

from secagg import dp
from secagg.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")
METHODS = [None, "pld", "rdp"]


def compute_epsilon(noise, rate, steps, delta, method=None):
    return dp.epsilon(noise_multiplier=noise, sampling_rate=rate, steps=steps, delta=delta, method=method)


@pytest.mark.parametrize("method", METHODS)
def test_epsilon_handles_numerical_edge_cases(method):
    with pytest.raises(InputError, match="noise_multiplier"):
        compute_epsilon(math.nan, 0.1, 10, 1e-5, method)
    assert compute_epsilon(0, 0.1, 10, 1e-5, method) == compute_epsilon(0.0, 1, 1, 1e-5, method) == math.inf
    assert repr(compute_epsilon(20, 1e-4, 1, 0.1, method)) == "0.0"
    assert 31.3208 <= compute_epsilon(0.5, 0.1, 100, 1e-5, method) <= (36.97 if method == "rdp" else 31.4)
    assert (
        0.067
        < compute_epsilon(4, 0.00033, 10**4, 1.13e-18, method)
        < compute_epsilon(4, 0.00033, 10**4, 1.1e-18, method)
        < 0.15
    )


@pytest.mark.parametrize("target", [1e-4, 0.01, 0.05, 50, 1e6])
@pytest.mark.parametrize(("rate", "steps"), [(0.01, 10_000), (1e-3, 1), (1.0, 50), (0.999, 3)])
def test_calibrate_meets_extreme_targets(target, rate, steps):
    noise = dp.calibrate(epsilon=target, delta=1e-5, sampling_rate=rate, steps=steps)
    assert compute_epsilon(noise, rate, steps, 1e-5) <= target < compute_epsilon(noise * 0.999, rate, steps, 1e-5)


def test_calibrate_is_exact_where_classical_formula_fails():
    classical_noise = math.sqrt(2 * math.log(1.25 / 1e-5)) / 20
    assert compute_epsilon(classical_noise, 1, 1, 1e-5) == pytest.approx(25.4, abs=0.05)
    assert compute_epsilon(dp.calibrate(epsilon=20, delta=1e-5), 1, 1, 1e-5) == pytest.approx(20, rel=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_epsilon_is_zero_without_release(method):
    assert compute_epsilon(1, 0, 100, 1e-300, method) == compute_epsilon(0, 0.5, 0, 1e-300, method) == 0
    assert dp.calibrate(epsilon=1, delta=1e-5, steps=0) == dp.calibrate(epsilon=1, delta=1e-5, sampling_rate=0) == 0


@pytest.mark.parametrize("method", ["pld", "rdp"])
@pytest.mark.parametrize("seed", range(40))
def test_epsilon_is_monotone(seed, method):
    rng = np.random.default_rng(seed)
    noise, rate, steps, delta, relative_change = np.exp(
        rng.uniform(np.log([0.5, 1e-4, 1, 1e-14, 1e-3]), np.log([20, 1, 1e5, 1e-2, 1]))
    )
    steps = int(steps)
    factor = 1 + relative_change
    baseline = compute_epsilon(noise, rate, steps, delta, method)
    assert baseline <= compute_epsilon(noise / factor, rate, steps, delta, method)
    assert baseline <= compute_epsilon(noise, min(1, rate * factor), steps, delta, method)
    assert baseline <= compute_epsilon(noise, rate, steps + 1, delta, method)
    assert baseline <= compute_epsilon(noise, rate, steps, delta / factor, method)


def test_extreme_epsilons_are_ordered_and_bounded_by_rdp():
    axes = [1e6, 4, 0.03, 1e-3, 1e-200], [0, 1e-9, 0.01, 1 - 1e-12, 1], [1, 1000, 10**9], [0.999, 1e-18, 1e-300]
    pld_epsilons, rdp_epsilons = (
        np.reshape(
            [compute_epsilon(*point, method) for point in itertools.product(*axes)], [len(axis) for axis in axes]
        )
        for method in ("pld", "rdp")
    )
    assert ((pld_epsilons >= 0) & (pld_epsilons <= rdp_epsilons)).all()
    assert np.isfinite(rdp_epsilons[:-1]).all()
    for axis in range(len(axes)):
        np.testing.assert_allclose(np.sort(pld_epsilons, axis), pld_epsilons, rtol=1e-9)


def test_rdp_supports_small_epsilons():
    assert 0 < compute_epsilon(5000, 1, 1, 1e-9, "rdp") < 0.001


def test_largest_grids_use_bounded_memory():
    tracemalloc.start()
    try:
        compute_epsilon(0.06, 1e-9, 10**7, 1e-18)
        compute_epsilon(1, 1e-4, 10**9, 1e-5)
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("noise_multiplier", value) for value in (-1, math.inf, "1.1", None, True, 10**400)),
        *(("sampling_rate", value) for value in (-0.1, 1.0000001, math.nan)),
        *(("steps", value) for value in (-1, 2.5, math.nan, 10**16)),
        *(("delta", value) for value in (0, 1, -1e-5, math.nan, "1e-5")),
        *(("epsilon", value) for value in (0, -1, math.nan, math.inf)),
        ("method", "moments"),
    ],
)
def test_invalid_argument_is_named_in_error(name, value):
    common_arguments = {"sampling_rate": 0.1, "steps": 10, "delta": 1e-5}
    if name != "epsilon":
        with pytest.raises(InputError, match=name):
            dp.epsilon(**{"noise_multiplier": 1, **common_arguments, name: value})
    if name not in ("noise_multiplier", "method"):
        with pytest.raises(InputError, match=name):
            dp.calibrate(**{"epsilon": 1, **common_arguments, name: value})


def test_epsilon_accepts_numpy_scalars_and_integral_floats():
    result = compute_epsilon(np.float32(1.5), np.float64(0.25), 1e2, 1e-5)
    assert type(result) is float
    assert result == compute_epsilon(1.5, 0.25, np.int64(100), 1e-5)


def test_gdp_handles_boundary_values():
    assert dp.gdp_epsilon(0, 1e-5) == dp.gdp_delta(0, 1) == 0
    assert dp.gdp_epsilon(math.inf, 1e-5) == dp.gdp_epsilon(1e200, 1e-5) == math.inf
    assert dp.gdp_delta(math.inf, 1) == dp.gdp_delta(100, 1) == 1
    assert 0 < dp.gdp_delta(1, 1000) < 1e-320
    for function in dp.gdp_epsilon, dp.gdp_delta, dp.gdp_mu:
        for arguments in (math.nan, 0.5), (-1, 0.5), (1, math.nan):
            with pytest.raises(InputError):
                function(*arguments)
