import math
from fractions import Fraction
from types import SimpleNamespace

import mpmath
import numpy as np
import pytest
from scipy import special, stats

from secagg import InputError
from secagg.dp import discrete_gaussian
from secagg.dp.discrete import sampler
from secagg.executor import Threads

SAMPLE_COUNT = 1_000_000
SIGNIFICANCE_LEVEL = 1e-4


def create_entropy(seed=0):
    return np.random.default_rng(seed).bytes


def compute_p_value(cells, probabilities):
    """Return the p-value of Pearson's test, with the rare cells pooled."""
    observed = np.bincount(cells, minlength=len(probabilities))
    expected = probabilities / probabilities.sum() * len(cells)
    is_rare = expected <= max(expected.min(), 20)
    if 0 < is_rare.sum() < len(is_rare):
        observed, expected = (np.append(counts[~is_rare], counts[is_rare].sum()) for counts in (observed, expected))
    return stats.chisquare(observed, expected).pvalue


def compute_gaussian_p_value(noise, deviation):
    max_value = math.ceil(8 * deviation)
    return compute_p_value(noise + max_value, np.exp(-(np.arange(-max_value, max_value + 1) ** 2) / (2 * deviation**2)))


@pytest.mark.parametrize("deviation", [0.3, 1, 4.25, 63.7, 200, 200.01, 1024, 6400, 6402])
def test_every_value_has_expected_probability(deviation):
    assert (
        compute_gaussian_p_value(discrete_gaussian(deviation**2, SAMPLE_COUNT, create_entropy()), deviation)
        > SIGNIFICANCE_LEVEL
    )


@pytest.mark.parametrize("deviation", [1e5, 204_900, 3.3e6, 1e9, 2.0**56])
def test_large_variance_noise_fits_in_high_and_low_bits(deviation):
    noise = discrete_gaussian(deviation**2, SAMPLE_COUNT, create_entropy())
    boundaries = np.round(np.linspace(-4.5, 4.5, 400) * deviation) + 0.5
    assert (
        compute_p_value(
            boundaries.searchsorted(noise), np.diff(special.ndtr(boundaries / deviation), prepend=0, append=1)
        )
        > SIGNIFICANCE_LEVEL
    )
    for shift in range(0, int(math.log2(deviation)) - 10, 3):  # any ten bits below σ are uniform
        assert compute_p_value(noise >> shift & 1023, np.ones(1024)) > SIGNIFICANCE_LEVEL
    for lag in 1, 1 << 16, 1 << 19:
        assert abs(np.corrcoef(noise[lag:], noise[:-lag])[0, 1]) < 4 / SAMPLE_COUNT**0.5


def test_fit_test_detects_periodic_ripple_and_small_deviation_error(monkeypatch):
    assert compute_gaussian_p_value(discrete_gaussian(65**2, SAMPLE_COUNT, create_entropy()), 64) < SIGNIFICANCE_LEVEL
    monkeypatch.setattr(sampler, "_RADIX", 320)
    assert (
        compute_gaussian_p_value(discrete_gaussian(6400**2, SAMPLE_COUNT, create_entropy()), 6400) < SIGNIFICANCE_LEVEL
    )


def test_constants_satisfy_spec_conditions():
    min_coarse_variance = (sampler._MAX_TABLE_VARIANCE - sampler._FINE_VARIANCE) / sampler._RADIX**2
    assert 1 / min_coarse_variance + sampler._RADIX**2 / sampler._FINE_VARIANCE <= Fraction(
        1, sampler.SMOOTHING_VARIANCE
    )
    assert 2.1 * math.exp(-2 * math.pi**2 * sampler.SMOOTHING_VARIANCE) < 2.0**-255


@pytest.mark.parametrize("variance", [Fraction(1, 1024), Fraction(18), Fraction(12345, 7), Fraction(200**2)])
def test_table_is_within_claimed_total_variation(variance):
    table = sampler._CdfTable(variance)
    with mpmath.workprec(400):
        exact_variance = mpmath.mpf(variance.numerator) / variance.denominator
        weights = {x: mpmath.exp(-x * x / (2 * exact_variance)) for x in range(2 * table.max_value)}
        total = 2 * sum(weights.values()) - 1
        boundaries = [0, *table.boundaries, 1 << 256]
        probabilities = {
            x: mpmath.ldexp(boundaries[i + 1] - boundaries[i], -256)
            for i, x in enumerate(range(-table.max_value, table.max_value + 1))
        }
        support = range(1 - 2 * table.max_value, 2 * table.max_value)
        assert sum(abs(probabilities.get(x, 0) - weights[abs(x)] / total) for x in support) / 2 < 2.0**-244


def test_draw_samples_inverts_cdf_on_both_sides_of_every_boundary():
    """Covers ties in the first 64 bits, which random draws never produce."""
    table = sampler._CdfTable(Fraction(18))
    for point in {0, (1 << 256) - 1, *table.boundaries, *(boundary - 1 for boundary in table.boundaries if boundary)}:
        words = {"<u2": point >> 240, "<u8": (point >> 192) % (1 << 48) << 16, "<u1": list(point.to_bytes(32)[8:])}
        stream = SimpleNamespace(read=lambda count, dtype, words=words: np.full(count, words[dtype], dtype))
        samples = table.draw_samples(1, stream)
        assert samples[0] == sum(boundary <= point for boundary in table.boundaries) - table.max_value


@pytest.mark.parametrize("dtype", ["<u1", "<u2", "<u4", "<u8"])
def test_noise_is_added_modulo_lane_size(dtype):
    lanes = np.full(70_000, 200, dtype)
    sampler.add_discrete_gaussian(lanes, 10**12, create_entropy())
    assert np.array_equal(lanes, (discrete_gaussian(10**12, 70_000, create_entropy()) + 200).astype(dtype))


def test_threads_do_not_change_the_samples(monkeypatch):
    samples = []
    for cpu_count in 1, 8:
        monkeypatch.setattr(sampler, "Threads", lambda workers=cpu_count: Threads(workers))
        samples.append(discrete_gaussian(10**12, 1_200_000, create_entropy()))
    assert np.array_equal(*samples)


@pytest.mark.parametrize("variance", [0, -1, math.nan, math.inf, 2.0**113, "1", True])
def test_discrete_gaussian_rejects_invalid_variance(variance):
    with pytest.raises(InputError, match="variance"):
        discrete_gaussian(variance, 1)


def test_poisson_sample_includes_each_index_independently():
    entropy = create_entropy()
    patterns = np.array([(1 << sampler.draw_poisson_sample(4, 0.3, entropy)).sum() for _ in range(5000)])
    assert (
        compute_p_value(patterns, np.array([0.3 ** p.bit_count() * 0.7 ** (4 - p.bit_count()) for p in range(16)]))
        > SIGNIFICANCE_LEVEL
    )
    large_sample = sampler.draw_poisson_sample(SAMPLE_COUNT, 0.01, entropy)
    assert stats.binomtest(len(large_sample), SAMPLE_COUNT, 0.01).pvalue > SIGNIFICANCE_LEVEL
    assert compute_p_value(large_sample // 10_000, np.ones(100)) > SIGNIFICANCE_LEVEL
    assert list(sampler.draw_poisson_sample(3, 1.0, entropy)) == [0, 1, 2]
