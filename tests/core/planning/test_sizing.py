"""The sizes against published figures, and against specs/sizing.md implemented directly with fractions."""

import random
from fractions import Fraction
from functools import cache
from itertools import accumulate, islice
from math import comb

import pytest

from secagg.planning import sizing
from secagg.planning.sizing import MAX_SIZE, Sizes, find_curious_sizes, find_malicious_sizes, iterate_tail_bounds

# Clients, colluders, dropouts, neighbours, threshold. The figures are the expected values in the tests of the graph
# parameter finder of Google's federated-compute (Apache-2.0), with fractions of the cohort turned into counts.
GOOGLE_SIZES = [
    (100, 45, 45, 92, 46),
    (1000, 450, 450, 822, 417),
    (100000, 45000, 45000, 5508, 2788),
    (1000000, 450000, 450000, 6240, 3156),
    (100, 33, 33, 68, 34),
    (1000, 330, 330, 286, 150),
    (100000, 33000, 33000, 480, 251),
    (1000000, 330000, 330000, 518, 270),
    (100, 5, 33, 28, 6),
    (1000, 50, 330, 72, 24),
    (100000, 5000, 33000, 96, 32),
    (1000000, 50000, 330000, 102, 34),
    (100, 33, 5, 34, 29),
    (1000, 330, 50, 78, 60),
    (100000, 33000, 5000, 102, 77),
    (1000000, 330000, 50000, 110, 83),
    (100, 5, 5, 12, 6),
    (1000, 50, 50, 30, 17),
    (100000, 5000, 5000, 36, 21),
    (1000000, 50000, 50000, 38, 22),
    (100, 33, 0, 26, 25),
    (1000, 330, 0, 38, 36),
    (100000, 33000, 0, 46, 44),
    (1000000, 330000, 0, 50, 47),
    (100, 0, 33, 26, 2),
    (1000, 0, 330, 38, 2),
    (100000, 0, 33000, 46, 2),
    (1000000, 0, 330000, 50, 2),
    (100, 0, 0, 2, 2),
    (1000, 0, 0, 2, 2),
    (100000, 0, 0, 2, 2),
    (1000000, 0, 0, 2, 2),
]


@cache
def compute_probabilities(n, marked, sample):
    """P[exactly j of the sample are marked], for j = 0 ... sample."""
    return [Fraction(comb(marked, j) * comb(n - marked, sample - j), comb(n, sample)) for j in range(sample + 1)]


def compute_tail_bound(n, marked, sample, max_probability):
    tails = accumulate(reversed(compute_probabilities(n, marked, sample)))
    return sample - sum(tail < max_probability for tail in tails)


def compute_shortfall_probability(n, dropouts, sample, needed):
    return sum(compute_probabilities(n, n - dropouts, sample)[:needed])


def compute_reference_window(n, colluders, dropouts, w):
    s = compute_tail_bound(n, colluders, 2 * w, Fraction(1, 3 * n**2 * 2**102)) + 1
    t = max(s, 2)
    if compute_shortfall_probability(n, dropouts, 2 * w, t) < Fraction(1, 3 * n**2 * 2**18):
        return 2 * w, t, s
    return None


def compute_reference_committee(n, colluders, dropouts, size):
    q = (size + compute_tail_bound(n, colluders, size, Fraction(1, 3 * 2**104))) // 2 + 1
    return (size, q) if compute_shortfall_probability(n, dropouts, size, q) < Fraction(1, 3 * 2**20) else None


def find_reference_malicious_sizes(n, colluders, dropouts):
    for w in range(1, n // 2):
        ring = compute_reference_window(n, colluders, dropouts, w)
        if ring:
            k, t, s = ring
            size, q = next(
                filter(None, (compute_reference_committee(n, colluders, dropouts, size) for size in range(1, n + 1)))
            )
            return Sizes(k, t, size, q, s)
    return None


def find_reference_curious_sizes(n, colluders, dropouts):
    for k in range(2, n - 1, 2):
        disconnection_probability = Fraction(n * (n - k - 1) * comb(colluders + dropouts, k), 2 * comb(n, k))
        corrupt = compute_tail_bound(n, colluders, k, Fraction(1, n * 2**41))
        abort_probability = compute_shortfall_probability(n, dropouts, k, corrupt + 1)
        if disconnection_probability < Fraction(1, 2**41) and abort_probability < Fraction(1, n * 2**20):
            return Sizes(k, max(corrupt + 1, 2))
    return None


def iterate_threat_models():
    """Every model up to 16 clients, then cohorts large enough for the tails to be truncated."""
    yield from ((n, c, d) for n in range(2, 17) for c in range(n - 1) for d in range(n - c - 1))
    rng = random.Random(6)
    for _ in range(40):
        n = rng.randrange(17, 260)
        yield n, rng.randrange(n // 2), rng.randrange(n // 3)
    yield from [(400, 0, 150), (400, 150, 0), (600, 60, 120), (2**20, 1, 1), (2**20, 0, 2**18), (2**20, 2**15, 2**16)]


@pytest.mark.parametrize(("clients", "colluders", "dropouts", "neighbours", "threshold"), GOOGLE_SIZES)
def test_curious_sizes_match_federated_compute(clients, colluders, dropouts, neighbours, threshold):
    assert find_curious_sizes(clients, colluders, dropouts) == Sizes(neighbours, threshold)


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        ((1000, 100, 200), Sizes(116, 61, 211, 142, 61)),
        ((10_000, 1000, 2000), Sizes(150, 79, 286, 194, 79)),
        ((1000, 0, 0), Sizes(2, 2, 1, 1, 1)),
    ],
)
def test_malicious_sizes_match_spec(model, sizes):
    assert find_malicious_sizes(*model) == sizes


def test_malicious_sizes_match_reference_search():
    for n, colluders, dropouts in iterate_threat_models():
        if colluders + 2 * dropouts < n:
            assert find_malicious_sizes(n, colluders, dropouts) == find_reference_malicious_sizes(
                n, colluders, dropouts
            ), (n, colluders, dropouts)


def test_curious_sizes_match_reference_search():
    for model in iterate_threat_models():
        assert find_curious_sizes(*model) == find_reference_curious_sizes(*model), model


@pytest.mark.parametrize("odds", [2, 3, 10, 252, 2**30])
def test_tail_bounds_match_distribution_including_ties(odds):
    for n in (1, 2, 5, 10, 41):
        for marked in range(n + 1):
            expected = [compute_tail_bound(n, marked, sample, Fraction(1, odds)) for sample in range(1, n + 1)]
            assert list(iterate_tail_bounds(n, marked, odds)) == expected


@pytest.mark.parametrize(
    ("n", "marked", "sample", "odds"),
    [(2**20, 400_000, 500, 2**126), (1500, 1495, 1490, 2**20), (1200, 600, 1100, 2**104)],
)
def test_tail_bounds_stay_exact_for_large_samples(n, marked, sample, odds):
    bound = next(islice(iterate_tail_bounds(n, marked, odds), sample - 1, None))
    assert bound == compute_tail_bound(n, marked, sample, Fraction(1, odds))


def test_search_finds_minimum_size_when_larger_size_fails():
    model = (10_000, 1000, 2000)
    sizes = find_malicious_sizes(*model)
    assert compute_reference_committee(*model, sizes.committee)
    assert not compute_reference_committee(*model, sizes.committee + 1)


def test_committee_is_entire_cohort_at_feasibility_limit():
    sizes = find_malicious_sizes(301, 2, 149)
    assert (sizes.committee, sizes.quorum) == (301, (301 + 2) // 2 + 1)


def test_max_size_is_inclusive(monkeypatch):
    for find_sizes, model, needed in [
        (find_malicious_sizes, (1000, 100, 200), 211),  # the committee reaches the limit first
        (find_malicious_sizes, (1000, 100, 0), find_malicious_sizes(1000, 100, 0).neighbours),
        (find_curious_sizes, (1000, 50, 50), 30),
    ]:
        monkeypatch.setattr(sizing, "MAX_SIZE", needed)
        assert find_sizes(*model) is not None
        monkeypatch.setattr(sizing, "MAX_SIZE", needed - 1)
        assert find_sizes(*model) is None


def test_threat_model_exceeding_max_size_has_no_ring():
    n = 2**20
    assert max(row[3] for row in GOOGLE_SIZES) < MAX_SIZE
    assert find_malicious_sizes(n, n // 3, n // 3) is None
    assert find_curious_sizes(n, n // 2 - 1, n // 2 - 1) is None
