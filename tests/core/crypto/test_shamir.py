"""Shamir secret sharing."""

import itertools
import os

import pytest

from secagg.crypto import shamir


@pytest.mark.parametrize("secret", [bytes(32), b"\xff" * 32, bytes(range(32))])
def test_secret_is_recovered_only_with_threshold_shares(secret):
    xs = [1, 2, 7, 1000, 2**20]
    shares = dict(zip(xs, shamir.split(secret, 3, xs, os.urandom), strict=True))
    for count in (2, 3):
        for subset in itertools.combinations(xs, count):
            assert (shamir.combine(subset, [shares[x] for x in subset]) == secret) == (count == 3)
