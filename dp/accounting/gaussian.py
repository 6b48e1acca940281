"""The exact privacy curve of unsampled Gaussians: μ-GDP, with μ² = Σ (sensitivity / σ)² (specs/accounting.md §2)."""

import math
import struct
import sys
from collections.abc import Callable

import scipy  # loads `scipy.special` on first use, which a site without a budget never reaches

from secagg.dp.accounting.events import validate_delta
from secagg.validation import MAX_FLOAT, validate_float

ROUNDING = 8 * sys.float_info.epsilon
"""Bounds the relative error of a few consecutive operations, or of one well-conditioned special function."""


def gdp_delta(mu: float, epsilon: float) -> float:
    """Compute the δ of μ-Gaussian differential privacy at a given ε.

    Args:
        mu: The parameter μ, from 0 to `math.inf`.
        epsilon: A finite, non-negative ε.

    Returns:
        An upper bound on δ.

    Raises:
        InputError: An argument is out of range.
    """
    epsilon = validate_float(epsilon, "epsilon", 0, MAX_FLOAT)
    if mu == math.inf:
        return 1.0
    mu = validate_float(mu, "mu", 0, MAX_FLOAT)
    return min(1.0, math.nextafter(math.exp(_compute_log_delta(mu, epsilon)), 1)) if mu else 0.0


def gdp_epsilon(mu: float, delta: float) -> float:
    """Compute the ε of μ-Gaussian differential privacy at a given δ.

    Args:
        mu: The parameter μ, from 0 to `math.inf`.
        delta: A δ above 0 and below 1.

    Returns:
        An upper bound on ε.

    Raises:
        InputError: An argument is out of range.
    """
    log_delta = math.log(validate_delta(delta))
    if mu == math.inf:
        return math.inf
    mu = validate_float(mu, "mu", 0, MAX_FLOAT)
    if mu == 0 or _compute_log_delta(mu, 0.0) <= log_delta:
        return 0.0
    return _bisect_floats(lambda epsilon: _compute_log_delta(mu, epsilon) <= log_delta, valid=math.inf, invalid=0.0)


def gdp_mu(epsilon: float, delta: float) -> float:
    """Compute the maximum μ for which μ-Gaussian differential privacy implies (ε, δ)-DP.

    Args:
        epsilon: A finite, non-negative ε.
        delta: A δ above 0 and below 1.

    Returns:
        μ, rounded down so that `gdp_epsilon(mu, delta) <= epsilon`.

    Raises:
        InputError: An argument is out of range.
    """
    epsilon = validate_float(epsilon, "epsilon", 0, MAX_FLOAT)
    log_delta = math.log(validate_delta(delta))
    mu = _bisect_floats(lambda mu: _compute_log_delta(mu, epsilon) <= log_delta, valid=0.0, invalid=math.inf)
    margin = 2.0**-40
    mu *= 1 - margin
    while gdp_epsilon(mu, delta) > epsilon:  # The two searches may differ in the last bits.
        margin *= 2
        mu *= 1 - margin
    return mu


def _compute_log_delta(mu: float, epsilon: float) -> float:
    """Return an upper bound on ln(Φ(x) − e^ε Φ(x − μ)) at x = μ/2 − ε/μ, in a form that cannot overflow."""
    x = mu / 2 * (1 + ROUNDING) - epsilon / mu * (1 - ROUNDING)
    if not -40 < x < 10:
        return -800.0 if x < 0 else 0.0  # δ is below the smallest float, or rounds up to 1.
    ratio = float(scipy.special.erfcx((mu - x) / math.sqrt(2))) / float(scipy.special.erfcx(-x / math.sqrt(2)))
    error = ROUNDING * (4 + max(x, 0) ** 2)
    return (float(scipy.special.log_ndtr(x)) + math.log1p(-ratio * (1 - error))) * (1 - error)


def _bisect_floats(is_valid: Callable[[float], bool], valid: float, invalid: float) -> float:
    """Return the valid float closest to `invalid`. Non-negative floats have the same order as their bit patterns."""
    valid_bits, invalid_bits = struct.unpack("2q", struct.pack("2d", valid, invalid))
    while abs(valid_bits - invalid_bits) > 1:
        middle_bits = (valid_bits + invalid_bits) // 2
        (middle,) = struct.unpack("d", middle_bits.to_bytes(8, sys.byteorder))
        if is_valid(middle):
            valid_bits = middle_bits
            valid = middle
        else:
            invalid_bits = middle_bits
    return valid
