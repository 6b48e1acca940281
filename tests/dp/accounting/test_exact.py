"""Compares each bound with the exact value, computed without a grid or an FFT, far outside the reference cases."""

import itertools
import math

import mpmath
import numpy as np
import pytest

from secagg import dp
from secagg.dp.accounting.convolution import convolve_tilted
from secagg.dp.accounting.losses import compute_loss_range, discretize_loss
from secagg.dp.accounting.pld import compute_pld_epsilon
from secagg.dp.accounting.rdp import compute_log_moment
from secagg.dp.accounting.schedule import Stage


@pytest.fixture(autouse=True)
def high_precision():
    with mpmath.workdps(60):
        yield


def compute_one_step_delta(mu, rate, epsilon, is_removal=True):
    mu = mpmath.mpf(mu)
    rate = mpmath.mpf(rate)
    factor = mpmath.exp(epsilon)
    a, b = (rate, factor - (1 - rate)) if is_removal else (1 - factor * (1 - rate), factor * rate)
    if a <= 0 or b <= 0:
        return max(a - b, 0)
    x = mu / 2 - mpmath.log(b / a) / mu
    return a * mpmath.ncdf(x) - b * mpmath.ncdf(x - mu)


def compute_two_step_delta(mu, rate, epsilon):
    def compute_integrand(z):
        ratio = 1 - rate + rate * mpmath.exp(mu * z - mu * mu / 2)
        return mpmath.npdf(z) * ratio * compute_one_step_delta(mu, rate, epsilon - mpmath.log(ratio))

    with mpmath.workdps(20):
        return mpmath.quad(compute_integrand, range(-8, 20), method="gauss-legendre", maxdegree=2)


def compute_many_step_delta(events, epsilon):
    """Return the larger δ of both directions, by inverting the Laplace transform of the loss along its saddle line.

    It needs a total loss that is nearly Gaussian, and a saddle point below 1e5.
    """
    z = np.arange(-12, 25, 0.1)

    def compute_log_integrand(s, is_removal):
        total = -s * epsilon - np.log(s * (s + 1))
        for event in events:
            mu = 1 / event.noise_multiplier
            loss = np.log1p(event.sampling_rate * np.expm1(mu * z - mu * mu / 2))
            exponent = np.outer(s + 1 if is_removal else -s, loss) - z * z / 2
            max_exponent = exponent.real.max(axis=1)
            moment = np.exp(exponent - max_exponent[:, None]).sum(axis=1) * 0.1 / math.sqrt(2 * math.pi)
            total = total + event.steps * (max_exponent + np.log(moment))
        return total

    def compute_one_sided_delta(is_removal):
        real_parts = np.geomspace(1e-3, 1e5, 400)
        saddle = real_parts[compute_log_integrand(real_parts, is_removal).argmin()]
        t = np.linspace(0, 12 * saddle, 400)
        integrand = np.exp(compute_log_integrand(saddle + 1j * t, is_removal))
        assert abs(integrand[-1]) < 1e-6 * abs(integrand[0]), "this method needs more steps"
        return np.trapezoid(integrand.real, t) / math.pi

    return max(compute_one_sided_delta(True), compute_one_sided_delta(False))


@pytest.mark.parametrize("mu", [1e-6, 1e-3, 0.3, 1, 7, 1e3, 3e7])
@pytest.mark.parametrize("delta", [0.9, 1e-2, 1e-5, 1e-18, 1e-300])
def test_gdp_is_tight_and_rounds_conservatively(mu, delta):
    epsilon = dp.gdp_epsilon(mu, delta)
    exact = compute_one_step_delta(mu, 1, epsilon)
    assert exact <= delta
    assert epsilon == 0 or compute_one_step_delta(mu, 1, epsilon * (1 - 1e-7)) > delta
    assert exact <= dp.gdp_delta(mu, epsilon) <= exact * 1.0001
    max_mu = dp.gdp_mu(epsilon, delta)
    assert compute_one_step_delta(max_mu, 1, epsilon) <= delta < compute_one_step_delta(max_mu * (1 + 1e-7), 1, epsilon)
    assert dp.gdp_epsilon(max_mu, delta) <= epsilon


@pytest.mark.parametrize("rate", [1e-9, 1e-4, 0.05, 0.999])
@pytest.mark.parametrize("mu", [1e-4, 0.05, 1, 4, 30])
def test_log_moment_bounds_integer_orders(mu, rate):
    q = mpmath.mpf(rate)
    for order in 2, 3, 17, 200:
        weights = (mpmath.binomial(order, k) * q**k * (1 - q) ** (order - k) for k in range(order + 1))
        exact = mpmath.log(sum(w * mpmath.exp(mpmath.mpf(mu) ** 2 * k * (k - 1) / 2) for k, w in enumerate(weights)))
        assert exact <= compute_log_moment(mu, rate, order) <= exact * (1 + 1e-9) + 1e-10


@pytest.mark.parametrize(("mu", "rate", "order"), [(2, 0.1, 1.01), (8, 1e-3, 1.3), (0.2, 0.7, 4.5), (1, 1e-4, 18.7)])
def test_log_moment_bounds_both_directions_at_fractional_orders(mu, rate, order):
    def compute_exact_log_moment(power):
        q = mpmath.mpf(rate)
        m = mpmath.mpf(mu)

        def compute_integrand(z):
            return mpmath.npdf(z) * (1 - q + q * mpmath.exp(m * (z - m / 2))) ** power

        with mpmath.workdps(25):
            return mpmath.log(mpmath.quad(compute_integrand, range(-12, 32), method="gauss-legendre"))

    removal_moment = compute_exact_log_moment(order)
    addition_moment = compute_exact_log_moment(1 - mpmath.mpf(order))
    assert addition_moment <= removal_moment <= compute_log_moment(mu, rate, order) <= removal_moment + 1e-11


@pytest.mark.parametrize("is_removal", [True, False])
@pytest.mark.parametrize(("mu", "rate"), [(1e-6, 0.3), (0.25, 1e-9), (1, 0.01), (3, 0.999), (15, 0.2), (6, 1.0)])
def test_discretized_loss_bounds_one_step_delta(mu, rate, is_removal):
    stage = Stage(mu, rate, 1)
    low, high = compute_loss_range(stage, is_removal, 1e-9, 1e-40)
    losses = discretize_loss(stage, is_removal, (high - low) / 40, low, high)
    masses = [(mpmath.mpf(v), mpmath.exp(m)) for v, m in zip(losses.values, losses.log_masses, strict=True)]
    for index, epsilon in enumerate([*losses.values, *(losses.values + (high - low) / 90), low - 1]):
        actual = losses.infinite_mass + sum(-m * mpmath.expm1(epsilon - v) for v, m in masses if v > epsilon)
        exact = compute_one_step_delta(mu, rate, epsilon, is_removal)
        assert exact <= actual * (1 + 1e-13)  # Composition accounts for the rounding of the logarithms.
        assert index >= len(masses) or actual <= exact * 1.0001 + 1e-13


@pytest.mark.parametrize("size", [512, 640, 96])
def test_fft_convolution_bounds_every_mass(size):
    losses = discretize_loss(Stage(1.0, 0.3, 12), True, 0.2, -0.4, 7.0)
    scale = float(losses.compute_log_moments(np.array([0.5]))[0])
    step_masses = np.exp(losses.log_masses + 0.5 * losses.values - scale)
    direct_convolution = np.ones(1)
    for _ in range(12):
        direct_convolution = np.convolve(direct_convolution, step_masses)
    expected = np.bincount(np.arange(len(direct_convolution)) % size, direct_convolution, size)
    masses = convolve_tilted([losses], 0.5, [scale], 12 * losses.first_index, size)
    assert (expected <= masses).all()
    assert (masses <= expected + 1e-12).all()


@pytest.mark.parametrize(("delta", "min_ratio"), [(1e-3, 0.99), (1e-7, 0.995), (1e-12, 0.995), (1e-18, 0.9)])
def test_epsilon_is_valid_and_tight_for_one_step(delta, min_ratio):
    for noise, rate in itertools.product([0.08, 0.4, 1, 3, 50, 1e4], [1e-5, 3e-3, 0.2, 0.97]):
        epsilon = dp.epsilon(noise_multiplier=noise, sampling_rate=rate, delta=delta)
        assert (
            max(compute_one_step_delta(1 / noise, rate, epsilon, is_removal) for is_removal in (True, False)) <= delta
        )
        assert epsilon == 0 or compute_one_step_delta(1 / noise, rate, epsilon * min_ratio - 1e-5) > delta, (
            noise,
            rate,
        )


@pytest.mark.parametrize(("noise", "rate", "delta"), [(0.5, 1e-4, 1e-9), (1, 1e-3, 1e-15), (2, 0.4, 1e-30)])
def test_epsilon_is_valid_and_tight_for_two_heavy_tailed_steps(noise, rate, delta):
    epsilon = dp.epsilon(noise_multiplier=noise, sampling_rate=rate, steps=2, delta=delta)
    assert (
        compute_two_step_delta(1 / noise, rate, epsilon)
        <= delta
        < compute_two_step_delta(1 / noise, rate, epsilon * 0.99)
    )


@pytest.mark.parametrize(
    ("schedule", "delta"),
    [
        ([(4, 0.00033, 10**4)], 1.1e-18),
        ([(4, 0.00033, 10**4)], 1.13e-18),
        ([(2, 1e-4, 10**5)], 1e-5),
        ([(1.5, 0.05, 5000)], 1e-100),
        ([(300, 0.9, 10**6)], 1e-250),
        ([(3, 1e-6, 10**7)], 1e-9),
        ([(1e4, 0.5, 300)], 1e-7),
        ([(1, 0.02, 3000), (8, 1.0, 20), (3, 0.5, 40)], 1e-6),
        ([(noise, 0.01, 400) for noise in np.linspace(1, 3, 12)], 1e-8),
    ],
)
def test_epsilon_is_valid_and_tight_for_many_steps(schedule, delta):
    events = [dp.GaussianEvent(*row) for row in schedule]
    epsilon = dp.PldAccountant().compose(*events).epsilon(delta)
    assert compute_many_step_delta(events, epsilon) <= delta < compute_many_step_delta(events, epsilon * 0.997)
    assert epsilon < dp.RdpAccountant().compose(*events).epsilon(delta)


@pytest.mark.parametrize("steps", [1, 7, 10**4, 10**9])
@pytest.mark.parametrize(("mu", "delta"), [(0.01, 1e-5), (1, 0.2), (1, 1e-200), (12, 1e-9)])
def test_pld_of_unsampled_gaussians_matches_closed_form(mu, delta, steps):
    exact = dp.gdp_epsilon(mu, delta)
    max_ratio = 1.15 if steps == 10**9 else 1.005  # The grid is coarser at 10^9 steps.
    assert exact <= compute_pld_epsilon([Stage(mu / math.sqrt(steps), 1.0, steps)], delta) <= exact * max_ratio
