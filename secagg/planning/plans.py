"""Derives the sizes of a round from its threat model, so users never choose a degree or a threshold."""

from dataclasses import dataclass
from functools import lru_cache
from typing import cast

from secagg.errors import InputError, PlanError
from secagg.planning.sizing import Sizes, find_curious_sizes, find_malicious_sizes
from secagg.validation import validate_int, validate_type

MAX_ROSTER = 1 << 20
MALICIOUS = "malicious"
CURIOUS = "curious"
MAX_DEFAULT_COMPLETE_CLIENTS = 32  # a ring would save little, and the complete graph survives more late dropouts
MAX_WORST_CASE_CLIENTS = 128  # up to here a plan is safe wherever the colluders are, not only with high probability
MAX_ONE_MESSAGE_COLLUDERS = 255  # one-message rounds need a mask per colluder, so with more a ring is cheaper
MAX_COMPLETE_CLIENTS = 4096
MIN_HONEST = 2  # a sum over one input is that input

# A client's modelled costs, in elliptic-curve operations. Verifying one signature of the certificate costs 1.
_NEIGHBOUR_COST = 3  # a signature, a key agreement and two shares
_PAIR_MASK_COST = 16  # a key agreement and a keystream of a few megabytes


def validate_server_kind(server: str) -> None:
    if server not in (MALICIOUS, CURIOUS):
        raise InputError(f"server must be {MALICIOUS!r} or {CURIOUS!r}, not {server!r:.40}")


@dataclass(frozen=True)
class ThreatModel:
    """The adversary and the failures that a round must tolerate.

    Attributes:
        colluders: The number of roster members that may collude with the server. None means a tenth of the roster.
        dropouts: The number of cohort members that may drop out. None means a fifth of the cohort, or fewer if the
            cohort cannot tolerate that many. Only an explicit 0 selects one-message rounds, which any dropout aborts.
        server: "malicious", or "curious" if the server is trusted to follow the protocol.
    """

    colluders: int | None = None
    dropouts: int | None = None
    server: str = MALICIOUS

    def __post_init__(self) -> None:
        validate_server_kind(self.server)
        for name in ("colluders", "dropouts"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, validate_int(getattr(self, name), name, maximum=MAX_ROSTER))


@dataclass(frozen=True)
class Plan:
    """The sizes of a round (specs/protocol.md §4). The server and each client derive them with `plan`.

    Attributes:
        server: "malicious" or "curious".
        clients: The size of the cohort.
        colluders: The number of colluders tolerated.
        dropouts: The number of dropouts tolerated.
        neighbours: The number of clients that hold shares of one client's secrets. In a one-message round, the
            connectivity of the mask graph.
        threshold: The number of shares that recover a secret; 0 in a one-message round.
        committee: The number of clients that confirm the survivors; 0 with a curious server or in a one-message round.
        quorum: The number of confirmations that unmasking requires; 0 if `committee` is.
        window_survivors: The minimum number of survivors in any two disjoint windows of `neighbours / 2` consecutive
            slots of the ring; 0 unless the plan is a ring for a malicious server.
    """

    server: str
    clients: int
    colluders: int
    dropouts: int
    neighbours: int
    threshold: int
    committee: int
    quorum: int
    window_survivors: int

    @property
    def survivors(self) -> int:
        """The minimum number of inputs in a sum."""
        return self.clients - self.dropouts

    @property
    def honest(self) -> int:
        """The minimum number of inputs in a sum that the server does not already know."""
        return self.survivors - self.colluders

    @property
    def is_one_message(self) -> bool:
        """Whether the round recovers nothing, and so needs only the upload once the server has the session keys."""
        return self.threshold == 0

    @property
    def is_complete(self) -> bool:
        """Whether every two clients are neighbours."""
        return self.neighbours == self.clients - 1

    @property
    def pair_masks(self) -> int:
        """The maximum number of pair masks in one upload."""
        if not (self.is_one_message or self.is_complete):
            return self.neighbours
        connectivity = get_mask_connectivity(self.clients, self.honest)
        return connectivity + connectivity * self.clients % 2  # the sum of a graph's degrees is even


def get_mask_connectivity(member_count: int, honest: int) -> int:
    """Return the connectivity at which any `honest` of `member_count` clients remain connected by pair masks."""
    return min(max(member_count - honest + 1, 2), member_count - 1)


def get_default_colluders(roster_size: int) -> int:
    return max(1, roster_size // 10)


def get_default_dropouts(clients: int) -> int:
    return max(1, clients // 5)


def get_majority_size(voter_count: int, colluders: int) -> int:
    """Return the minimum size at which any two subsets of the voters share a member who is not a colluder."""
    return (voter_count + colluders) // 2 + 1


def plan(clients: int, threat: ThreatModel | None = None, roster: int | None = None) -> Plan:
    """Derive the sizes of a round. The result is deterministic, so every party derives the same plan.

    Args:
        clients: The size of the cohort.
        threat: The threat model; by default, `ThreatModel()`.
        roster: The size of the roster that the cohort is selected from; by default, `clients`.

    Returns:
        A plan whose sums contain at least two honest inputs (specs/protocol.md §4).

    Raises:
        InputError: `clients` or `roster` is out of range, or `threat` is not a `ThreatModel`.
        PlanError: No plan satisfies `threat`. The message suggests values that work.
    """
    clients = validate_int(clients, "clients", maximum=MAX_ROSTER)
    resolved = resolve_threat_model(clients, threat, roster)
    colluders, dropouts = cast(tuple[int, int], (resolved.colluders, resolved.dropouts))
    # An aborted one-message round restricts the retry, so a default that is lowered to 0 must not select one.
    allows_one_message = threat is not None and threat.dropouts == 0
    sizes = _compute_sizes(clients, colluders, dropouts, resolved.server, allows_one_message)
    return Plan(resolved.server, clients, colluders, dropouts, *sizes)


def resolve_threat_model(clients: int, threat: ThreatModel | None, roster_size: int | None = None) -> ThreatModel:
    """Return `threat` with its defaults filled in, in constant time.

    Above `MAX_COMPLETE_CLIENTS` clients, `plan` may still find that no ring tolerates the result.

    Raises:
        PlanError: `clients` cannot tolerate `threat`.
    """
    roster_size = clients if roster_size is None else validate_int(roster_size, "roster", clients, MAX_ROSTER)
    threat = ThreatModel() if threat is None else threat
    validate_type(threat, "threat", ThreatModel, "a secagg.ThreatModel")
    colluders = get_default_colluders(roster_size) if threat.colluders is None else threat.colluders
    max_dropouts = _get_max_dropouts(clients, colluders, threat.server)
    dropouts = min(get_default_dropouts(clients), max(max_dropouts, 0)) if threat.dropouts is None else threat.dropouts
    if dropouts > max_dropouts:
        raise PlanError(_format_plan_error(clients, colluders, dropouts, threat.server))
    return ThreatModel(colluders, dropouts, threat.server)


def _get_max_dropouts(clients: int, colluders: int, server: str) -> int:
    max_dropouts = clients - colluders - MIN_HONEST
    return min(max_dropouts, (clients - colluders - 1) // 2) if server == MALICIOUS else max_dropouts


@lru_cache(maxsize=64)
def _compute_sizes(clients: int, colluders: int, dropouts: int, server: str, allows_one_message: bool = True) -> Sizes:
    connectivity = get_mask_connectivity(clients, clients - dropouts - colluders)
    if allows_one_message and dropouts == 0 and colluders <= MAX_ONE_MESSAGE_COLLUDERS:
        return Sizes(connectivity, threshold=0)
    if server == CURIOUS:
        ring = find_curious_sizes(clients, colluders, dropouts)
        complete = Sizes(clients - 1, max(colluders + 1, 2))
    else:
        ring = find_malicious_sizes(clients, colluders, dropouts) if clients > MAX_DEFAULT_COMPLETE_CLIENTS else None
        threshold = get_majority_size(clients, colluders)
        complete = Sizes(clients - 1, threshold, committee=clients, quorum=threshold)
        if ring and clients <= MAX_COMPLETE_CLIENTS:
            is_cheaper = _estimate_cost(ring, ring.neighbours) < _estimate_cost(complete, connectivity)
            is_worst_case_safe = min(ring.window_survivors, 2 * ring.quorum - ring.committee) > colluders
            return ring if is_cheaper and (is_worst_case_safe or clients > MAX_WORST_CASE_CLIENTS) else complete
    if ring is None and clients > MAX_COMPLETE_CLIENTS:
        raise PlanError(
            f"no ring of {clients} clients tolerates {colluders} colluders and {dropouts} dropouts, and the complete "
            f"graph is limited to {MAX_COMPLETE_CLIENTS} clients: assume fewer of either"
        )
    return ring or complete


def _estimate_cost(sizes: Sizes, pair_mask_count: int) -> int:
    return _NEIGHBOUR_COST * sizes.neighbours + sizes.quorum + _PAIR_MASK_COST * pair_mask_count


def _format_plan_error(clients: int, colluders: int, dropouts: int, server: str) -> str:
    min_non_colluders = max(dropouts + MIN_HONEST, 2 * dropouts + 1 if server == MALICIOUS else 0)
    suggestions = [f"a cohort of at least {colluders + min_non_colluders}"]
    if clients >= min_non_colluders:
        suggestions.append(f"colluders={clients - min_non_colluders} with dropouts={dropouts}")
    max_dropouts = _get_max_dropouts(clients, colluders, server)
    if max_dropouts >= 0:
        suggestions.append(f"colluders={colluders} with dropouts={max_dropouts}")
    if colluders + min_non_colluders > MAX_COMPLETE_CLIENTS:  # only the complete graph tolerates such extremes
        suggestions = ["far fewer colluders or dropouts, or a far larger cohort"]
    return (
        f"{clients} clients cannot tolerate {colluders} colluders and {dropouts} dropouts with a {server} server; "
        f"use {' or '.join(suggestions)}"
    )
