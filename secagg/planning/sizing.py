"""The sizes of the sparse graphs, as specs/sizing.md defines them.

Client and server must derive the same plan, so there are no floats here. Validity is not monotonic in the
size, so each search tries every size in ascending order.
"""

from collections.abc import Iterator
from typing import NamedTuple

# The maximum degree and committee size. It bounds the work that a server's choice of parameters can cause.
MAX_SIZE = 8192

# Each is the reciprocal of a probability of failure.
RING_SECRECY_ODDS = 3 << 104  # 40 bits and 64 of grinding; one third for the committee, two for the pairs of windows
RING_ABORT_ODDS = 3 << 20
CURIOUS_SECRECY_ODDS = 2 << 40  # half each for connectivity and neighbourhoods
CURIOUS_ABORT_ODDS = 1 << 20

# Counts are rescaled together to about this many bits, so that a search costs the same at each size. The odds are
# below 2¹⁴⁶, so the relative error of a comparison stays below 2⁻³⁰⁰.
_COUNT_BITS = 512


class Sizes(NamedTuple):
    """The graph parameters of a plan. The last three are 0 with a curious server."""

    neighbours: int  # k = 2w
    threshold: int  # t, of k + 1 shares
    committee: int = 0  # L
    quorum: int = 0  # q
    window_survivors: int = 0  # the minimum number of an admissible set's members in any two disjoint windows


def find_malicious_sizes(clients: int, colluders: int, dropouts: int) -> Sizes | None:
    """Return the smallest ring and committee for a malicious server, or None if the graph must be complete."""
    committee = find_min_committee(clients, colluders, dropouts)
    if committee is None:
        return None
    # Fewer than clients² / 2 pairs of windows share two thirds of the failure probability.
    colluder_bounds = iterate_tail_bounds(clients, colluders, RING_SECRECY_ODDS // 4 * clients**2)
    dropout_bounds = iterate_tail_bounds(clients, dropouts, RING_ABORT_ODDS // 4 * clients**2)
    for degree, max_colluders, max_dropouts in zip(
        get_degree_range(clients), colluder_bounds, dropout_bounds, strict=False
    ):
        threshold = get_threshold(max_colluders)
        if degree % 2 == 0 and threshold <= degree - max_dropouts:
            return Sizes(degree, threshold, *committee, window_survivors=max_colluders + 1)
    return None


def find_curious_sizes(clients: int, colluders: int, dropouts: int) -> Sizes | None:
    """Return the smallest ring for a curious server (Bell et al., CCS 2020), or None if it must be complete."""
    colluder_bounds = iterate_tail_bounds(clients, colluders, CURIOUS_SECRECY_ODDS * clients)
    dropout_bounds = iterate_tail_bounds(clients, dropouts, CURIOUS_ABORT_ODDS * clients)
    # The ratio of these counts is the probability that `degree` given clients all collude or drop out.
    bad_sample_count = 1
    sample_count = 1
    for degree, max_colluders, max_dropouts in zip(
        get_degree_range(clients), colluder_bounds, dropout_bounds, strict=False
    ):
        bad_sample_count *= colluders + dropouts - degree + 1
        sample_count *= clients - degree + 1
        if degree % 2 or max_colluders >= degree - max_dropouts:
            continue
        # The union bound is over the vertex cuts of the ring: pairs of separate windows of `degree` / 2 clients.
        vertex_cut_count = clients * (clients - degree - 1) // 2
        if vertex_cut_count * CURIOUS_SECRECY_ODDS * bad_sample_count < sample_count:
            return Sizes(degree, get_threshold(max_colluders))
    return None


def iterate_tail_bounds(population: int, marked: int, odds: int) -> Iterator[int]:
    """For sample sizes 1, 2, ... `population`, yield the minimum b with P[over b items are marked] < 1 / `odds`.

    One more item raises b by 0 or 1, so each bound costs a few products of a long integer and a short one.
    """
    bound = 0
    sample_count = 1  # the number of samples of the current size
    at_bound_count = 1  # of those, the number with exactly `bound` marked items
    over_bound_count = 0  # and the number with more
    for previous_size in range(population):
        remaining_count = population - previous_size
        size = previous_size + 1
        # The number of ways to add one marked item to a sample that has exactly `bound` of them.
        marked_extension_count = at_bound_count * (marked - bound)
        sample_count = sample_count * remaining_count // size
        over_bound_count = (over_bound_count * remaining_count + marked_extension_count) // size
        if over_bound_count * odds < sample_count:
            at_bound_count = at_bound_count * (remaining_count - marked + bound) // (size - bound)
        else:
            bound += 1
            at_bound_count = marked_extension_count // bound
            over_bound_count -= at_bound_count
        excess_bits = sample_count.bit_length() - _COUNT_BITS  # the counts shrink again past half of the population
        if abs(excess_bits) > 64:
            sample_count, at_bound_count, over_bound_count = (
                count << _COUNT_BITS >> _COUNT_BITS + excess_bits
                for count in (sample_count, at_bound_count, over_bound_count)
            )
        yield bound


def find_min_committee(clients: int, colluders: int, dropouts: int) -> tuple[int, int] | None:
    """Return the size and quorum at which two quorums share an honest signer, and one remains after dropouts."""
    colluder_bounds = iterate_tail_bounds(clients, colluders, RING_SECRECY_ODDS)
    dropout_bounds = iterate_tail_bounds(clients, dropouts, RING_ABORT_ODDS)
    for size, max_colluders, max_dropouts in zip(range(1, MAX_SIZE + 1), colluder_bounds, dropout_bounds, strict=False):
        quorum = (size + max_colluders) // 2 + 1
        if quorum <= size - max_dropouts:
            return size, quorum
    return None


def get_degree_range(clients: int) -> range:
    return range(1, min(clients - 2, MAX_SIZE) + 1)


def get_threshold(max_colluders: int) -> int:
    # At a threshold of 1, every share would be the secret itself.
    return max(max_colluders + 1, 2)
