"""A round's graphs of shares and masks, its committee, and the sets of survivors that are safe to unmask."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from secagg.crypto.masks import generate_keystream
from secagg.crypto.primitives import encode_with_domain, sha256
from secagg.planning.plans import Plan, get_mask_connectivity
from secagg.protocol.index_set import IndexSet


class Graph:
    """The graphs of specs/protocol.md §4. On a ring, slot i holds the client index `ring[i]`."""

    def __init__(self, plan: Plan, round_id: bytes) -> None:
        self.plan = plan
        self._round_id = round_id

    @cached_property
    def ring(self) -> NDArray[np.intp]:
        return _derive_permutation("ring", self._round_id, self.plan.clients)

    @cached_property
    def committee(self) -> IndexSet:
        plan = self.plan
        if plan.committee in (0, plan.clients):  # the order does not matter
            return IndexSet.of(range(plan.committee), plan.clients)
        order = _derive_permutation("committee", self._round_id, plan.clients)
        return IndexSet.of(order[: plan.committee].tolist(), plan.clients)

    def get_neighbours(self, client_index: int) -> list[int]:
        """Return the neighbours in ascending order, without `client_index` itself."""
        plan = self.plan
        if plan.is_complete:
            return [*range(client_index), *range(client_index + 1, plan.clients)]
        if plan.is_one_message:  # the order is fixed, so that the same keys serve every round of a cohort
            return get_harary_neighbours(client_index, plan.clients, plan.neighbours)
        slot = self._slots[client_index]
        radius = plan.neighbours // 2
        neighbourhood = self.ring.take(np.arange(slot - radius, slot + radius + 1), mode="wrap").tolist()
        del neighbourhood[radius]
        return sorted(neighbourhood)

    def get_partners(self, client_index: int, sharers: IndexSet, view: bytes) -> list[int]:
        """Return the clients with which a member of U2, `sharers`, has a pair mask, in ascending order.

        Postcondition: the honest members of any admissible subset of `sharers` are connected (§9, step 5).
        """
        if not self.plan.is_complete:
            return sharers.intersect(self.get_neighbours(client_index))
        members = list(sharers)
        order = [members[rank] for rank in _derive_permutation("masks", view, len(members)).tolist()]
        connectivity = get_mask_connectivity(len(order), self.plan.honest)
        return sorted(
            order[slot] for slot in get_harary_neighbours(order.index(client_index), len(order), connectivity)
        )

    def is_admissible(self, members: IndexSet) -> bool:
        """Return whether `members` is safe to unmask (specs/protocol.md §4; §9, step 5).

        Precondition: the plan's bounds on colluders hold.
        Postcondition, if true: at least `plan.honest` members are honest, and unrevealed masks connect them.
        """
        if len(members) < self.plan.survivors:
            return False
        return not self.plan.window_survivors or self._has_dense_window_pairs(members)

    @cached_property
    def _slots(self) -> NDArray[np.intp]:
        return np.argsort(self.ring)

    def _has_dense_window_pairs(self, members: IndexSet) -> bool:
        """Return whether every two disjoint windows together hold `window_survivors` members, in linear time."""
        width = self.plan.neighbours // 2
        flags_by_slot = members.to_flags()[self.ring]
        prefix_sums = np.cumsum(np.concatenate([flags_by_slot, flags_by_slot[:width]]), dtype=np.int32)
        counts = prefix_sums[width:] - prefix_sums[:-width]  # of the window at each slot
        if 2 * counts.min() >= self.plan.window_survivors:  # the usual case
            return True
        # The windows disjoint from window i are those from i + width to i + clients - width.
        min_other_counts = _compute_sliding_minima(np.roll(counts, -width), len(counts) - 2 * width + 1)
        return bool((counts + min_other_counts).min() >= self.plan.window_survivors)


def get_harary_neighbours(vertex: int, vertex_count: int, connectivity: int) -> list[int]:
    """Return the neighbours of `vertex` in the Harary graph, which needs `connectivity` removals to disconnect."""
    radius = connectivity // 2
    neighbours = {(vertex + offset) % vertex_count for offset in range(-radius, radius + 1) if offset}
    if connectivity % 2:
        half = (vertex_count + 1) // 2
        if vertex < half:
            neighbours.add((vertex + half) % vertex_count)
        if (opposite := (vertex - half) % vertex_count) < half:
            neighbours.add(opposite)
    return sorted(neighbours)


def _compute_sliding_minima(values: NDArray[np.int32], width: int) -> NDArray[np.int32]:
    """Return the minimum of `width` cyclically consecutive values from each index (van Herk, 1992)."""
    count = len(values)
    blocks = np.resize(values, (count // width + 2, width))
    prefix_minima = np.minimum.accumulate(blocks, axis=1).ravel()
    suffix_minima = np.minimum.accumulate(blocks[:, ::-1], axis=1)[:, ::-1].ravel()
    minima: NDArray[np.int32] = np.minimum(suffix_minima[:count], prefix_minima[width - 1 : width - 1 + count])
    return minima


def _derive_permutation(purpose: str, seed: bytes, count: int) -> NDArray[np.intp]:
    """Return the permutation of `range(count)` that `purpose` and `seed` determine."""
    return np.argsort(generate_keystream(sha256(encode_with_domain(purpose, seed)), count, "<u8"), kind="stable")
