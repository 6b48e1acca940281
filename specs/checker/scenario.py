"""The bounds of one search, and the parties and inputs that it uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from hashlib import shake_256
from itertools import combinations, count
from unittest import mock

import numpy as np

import secagg
from secagg.crypto.primitives import Entropy, sha256
from secagg.planning import plans
from secagg.planning.sizing import Sizes
from secagg.protocol.rounds import Round


def create_entropy(*label: object) -> Entropy:
    """Return an entropy source seeded by `label`, so that a draw has the same value in every branch of a search."""
    counter = count()
    return lambda size: shake_256(repr((label, next(counter))).encode()).digest(size)


@dataclass(frozen=True)
class SearchScenario:
    """The cohort size, threat model and rounds of one search.

    Attributes:
        client_count: The cohort size n.
        colluder_count: The maximum number of colluders C.
        dropout_count: The maximum number of dropouts D.
        server: The server's threat model, `MALICIOUS` or `CURIOUS`.
        sizes: Overrides the plan's sizes, since the planner selects no ring for so few clients, and no recovery round
            for an explicit D = 0.
        round_numbers: The number of each announcement. Two with the same number differ in their context.
        colluders: Restricts a search to this set of colluders. The full search defaults to the first C clients.
        has_sessions: Whether the clients keep a `Session` between one-message rounds.
        has_split_view: Whether the search over claims may show one client another U2.
    """

    client_count: int
    colluder_count: int
    dropout_count: int
    server: str = plans.MALICIOUS
    sizes: Sizes | None = None
    round_numbers: tuple[int, ...] = (1,)
    colluders: tuple[int, ...] | None = None
    has_sessions: bool = False
    has_split_view: bool = False

    def __str__(self) -> str:
        parts = [f"n={self.client_count} C={self.colluder_count} D={self.dropout_count}"]
        if self.sizes:
            graph = "complete" if self.sizes.neighbours == self.client_count - 1 else "ring"
            parts.append(f"{graph} k={self.sizes.neighbours} t={self.sizes.threshold}")
        if self.server == plans.CURIOUS:
            parts.append("curious")
        if len(self.round_numbers) > 1:
            parts.append(f"rounds {'+'.join(map(str, self.round_numbers))}")
        if self.colluders:
            parts.append(f"colluders {list(self.colluders)}")
        if self.has_sessions:
            parts.append("sessions")
        if self.has_split_view:
            parts.append("split view")
        return ", ".join(parts)

    @property
    def client_indices(self) -> range:
        return range(self.client_count)

    @property
    def min_honest(self) -> int:
        return self.client_count - self.dropout_count - self.colluder_count

    @cached_property
    def identities(self) -> list[secagg.Identity]:
        """One identity for each client, named by its index in hexadecimal."""
        return [
            secagg.Identity.generate(f"{client_index:x}", create_entropy("identity", client_index))
            for client_index in range(self.client_count)
        ]

    @cached_property
    def roster(self) -> secagg.Roster:
        return secagg.Roster.of(self.identities)

    @contextmanager
    def patch_plan_sizes(self) -> Iterator[None]:
        """Make the planner return `sizes`, if set. Create and run the state machines inside this context."""
        with mock.patch.object(
            plans, "_compute_sizes", (lambda *_: self.sizes) if self.sizes else plans._compute_sizes
        ):
            yield

    def create_client(
        self,
        client_index: int,
        store: secagg.Store,
        primitives: secagg.Primitives,
        session: secagg.Session | None = None,
    ) -> secagg.Client:
        policy = secagg.Policy(server=self.server, colluders=self.colluder_count, honest=self.min_honest)
        return secagg.Client(
            self.identities[client_index], self.roster, store, policy, primitives=primitives, session=session
        )

    def create_server(
        self, primitives: secagg.Primitives | None = None, round_index: int = 0, session: secagg.Session | None = None
    ) -> secagg.Server:
        encoding = secagg.FixedPoint(secagg.Layout.of(np.zeros(self.client_count)))
        threat = secagg.ThreatModel(self.colluder_count, self.dropout_count, self.server)
        round_number = self.round_numbers[round_index]
        context = bytes(round_index)
        return secagg.Server(
            self.roster, encoding, round_number, threat=threat, context=context, primitives=primitives, session=session
        )

    def create_rounds(self) -> list[Round]:
        return [self.create_server(round_index=index).round for index in range(len(self.round_numbers))]

    def list_colluder_sets(self, secure_round: Round) -> list[frozenset[int]]:
        """List every set of at most C colluders with fewer than t in a neighbourhood and s in two disjoint windows."""
        plan = secure_round.plan
        indices = self.client_indices
        limits = [(secure_round.graph.get_neighbours(index), plan.threshold) for index in indices if self.sizes]
        if plan.window_survivors:
            ring = secure_round.graph.ring.tolist() * 2
            windows = [ring[start : start + plan.neighbours // 2] for start in indices]
            window_pairs = [
                first + second for first, second in combinations(windows, 2) if set(first).isdisjoint(second)
            ]
            limits += [(pair, plan.window_survivors) for pair in window_pairs]
        return [
            colluders
            for size in range(self.colluder_count + 1)
            for colluders in map(frozenset, combinations(indices, size))
            if all(len(colluders.intersection(group)) < limit for group, limit in limits)
        ]

    def create_update(self, client_index: int, secure_round: Round) -> secagg.Update:
        """Return a unit vector, so that a sum shows which inputs it contains."""
        contexts = (bytes(round_index) for round_index in range(len(self.round_numbers)))
        context = next(context for context in contexts if sha256(context) == secure_round.announcement.context_digest)
        return secagg.Update(np.eye(self.client_count)[client_index], context=context)
