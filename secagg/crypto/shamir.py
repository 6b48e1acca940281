"""Shamir sharing of 32-byte secrets."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

PRIME = 2**256 + 297  # the smallest prime above every secret
SECRET_BYTES = 32
SHARE_BYTES = 33
_COEFFICIENT_BYTES = 48  # reduced mod PRIME, these are within 2⁻¹²⁸ of uniform


def split(secret: bytes, threshold: int, xs: Sequence[int], entropy: Callable[[int], bytes]) -> list[bytes]:
    """Return one share of `secret` for each of `xs` (specs/protocol.md §2).

    Precondition: `xs` are distinct and positive, and `entropy` is a cryptographic source.
    Postcondition: any `threshold` shares recover `secret`; fewer reveal nothing about it.
    """
    random_bytes = entropy(_COEFFICIENT_BYTES * (threshold - 1))
    coefficients = [  # by descending degree
        int.from_bytes(random_bytes[start : start + _COEFFICIENT_BYTES]) % PRIME
        for start in range(0, len(random_bytes), _COEFFICIENT_BYTES)
    ]
    coefficients.append(int.from_bytes(secret))
    shares = []
    for x in xs:
        value = 0
        for coefficient in coefficients:  # x is small, so one reduction at the end is fastest
            value = value * x + coefficient
        shares.append((value % PRIME).to_bytes(SHARE_BYTES))
    return shares


def combine(xs: Sequence[int], shares: Sequence[bytes]) -> bytes:
    """Recover the secret from `threshold` shares. A wrong share gives a wrong secret, so verify the result."""
    terms = zip(_compute_lagrange_weights(tuple(xs)), shares, strict=True)
    value = sum(weight * int.from_bytes(share) for weight, share in terms) % PRIME
    return value.to_bytes(SHARE_BYTES)[-SECRET_BYTES:]


@lru_cache(maxsize=8)  # on the complete graph every secret has the same holders
def _compute_lagrange_weights(xs: tuple[int, ...]) -> list[int]:
    denominators = [x * math.prod([other - x for other in xs if other != x]) % PRIME for x in xs]
    # Montgomery's trick: one inversion serves all the denominators.
    prefix_products = [1]
    for denominator in denominators:
        prefix_products.append(prefix_products[-1] * denominator % PRIME)
    quotient = math.prod(xs) * pow(prefix_products.pop(), -1, PRIME) % PRIME
    weights = []
    for denominator, prefix_product in zip(reversed(denominators), reversed(prefix_products), strict=True):
        weights.append(quotient * prefix_product % PRIME)
        quotient = quotient * denominator % PRIME
    return weights[::-1]
