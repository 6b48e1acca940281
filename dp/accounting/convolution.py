"""The distribution of a sum of privacy losses, by FFT, including round-off error (specs/accounting.md §5)."""

import math

import numpy as np

from secagg.dp.accounting.gaussian import ROUNDING
from secagg.dp.accounting.losses import FloatArray, LossDistribution

_NEGLIGIBLE_MASS = 1e-30


def get_fft_size(min_size: int) -> int:
    """Return the first length from `min_size` with only small prime factors, which the round-off bound assumes."""
    return min(odd_factor << (-(-min_size // odd_factor) - 1).bit_length() for odd_factor in (1, 3, 5, 9, 15))


def convolve_tilted(
    distributions: list[LossDistribution], tilt: float, log_scales: list[float], start_index: int, size: int
) -> FloatArray:
    """Return upper bounds on the tilted masses of the total loss, at `size` grid points from `start_index`.

    Precondition: the masses of each distribution, weighted by exp(tilt × loss − log_scale), sum to 1.
    Mass outside the window wraps around into it, which only raises the result.
    """
    fft_error = ROUNDING * math.log2(2 * size)
    frequencies = np.arange(size // 2 + 1)  # Those that are not yet negligible: a few dozen after many steps.
    product = np.ones(len(frequencies), complex)
    log_bound = np.zeros(len(frequencies))
    relative_error = np.full(len(frequencies), fft_error)
    for distribution, log_scale in zip(distributions, log_scales, strict=True):
        tilted_masses = np.exp(distribution.log_masses + tilt * distribution.values - log_scale)
        if len(tilted_masses) > size:
            tilted_masses = np.bincount(np.arange(len(tilted_masses)) % size, tilted_masses)
        spectrum = np.fft.rfft(tilted_masses, size)[frequencies]
        bound = np.abs(spectrum) + fft_error
        log_bound += distribution.steps * np.log(bound)
        retained = np.flatnonzero(log_bound > math.log(_NEGLIGIBLE_MASS / 2))
        frequencies = frequencies[retained]
        log_bound = log_bound[retained]
        product = product[retained] * spectrum[retained] ** distribution.steps
        relative_error = relative_error[retained] + 2 * distribution.steps * fft_error / bound[retained]
    spectrum = np.zeros(size // 2 + 1, complex)
    spectrum[frequencies] = product
    error = 2 * float((np.exp(log_bound) * relative_error).sum()) / size + _NEGLIGIBLE_MASS
    masses = np.maximum(np.fft.irfft(spectrum, size), 0) + error
    min_index = sum(distribution.steps * distribution.first_index for distribution in distributions)
    return np.roll(masses, (min_index - start_index) % size)
