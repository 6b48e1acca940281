"""The checks that run, and their bounds."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from secagg import PlanError
from secagg.planning.plans import CURIOUS, MALICIOUS, get_majority_size
from secagg.planning.sizing import Sizes
from secagg.protocol.session import MAX_KEY_AGE
from specs.checker.budget import explore_budget
from specs.checker.claims import explore_claims
from specs.checker.honest import explore_honest
from specs.checker.honest_sessions import explore_honest_sessions
from specs.checker.malicious import explore_malicious
from specs.checker.mutation import run_tests
from specs.checker.proofs import THEOREMS, prove
from specs.checker.restarts import HostFault, RestartBounds, explore_restarts
from specs.checker.scenario import SearchScenario
from specs.checker.search import Check
from specs.checker.sessions import explore_sessions
from specs.checker.studies import BUDGETS, explore_studies

CONFLICTING_ROUNDS = (1, 1)  # Two different announcements with the same round number.
TWO_ROUNDS = (1, 2)
EXPIRING_ROUNDS = (1, 2, 1 + MAX_KEY_AGE)  # In the last, keys of the first have expired, and those of the second not.


def create_malicious_check(scenario: SearchScenario) -> Check:
    return Check("malicious server", explore_malicious, scenario)


def create_honest_check(scenario: SearchScenario) -> Check:
    return Check("honest server", explore_honest, scenario)


def create_claims_check(scenario: SearchScenario) -> Check:
    return Check("claims", explore_claims, scenario)


def create_sessions_check(
    client_count: int,
    colluder_count: int,
    round_numbers: tuple[int, ...],
    has_sessions: bool = True,
    colluders: tuple[int, ...] | None = None,
) -> Check:
    scenario = SearchScenario(
        client_count, colluder_count, 0, round_numbers=round_numbers, colluders=colluders, has_sessions=has_sessions
    )
    return Check("session keys", explore_sessions, scenario)


def create_restarts_check(fault: HostFault, has_sessions: bool = True) -> Check:
    scenario = SearchScenario(3, 1, 0, round_numbers=(1, 1, 2), has_sessions=has_sessions)
    return Check("restarts", explore_restarts, RestartBounds(scenario, fault))


def create_honest_sessions_check(client_count: int) -> Check:
    scenario = SearchScenario(
        client_count, min(client_count - 2, 1), 0, round_numbers=tuple(range(1, 7)), has_sessions=True
    )
    return Check("honest sessions", explore_honest_sessions, scenario)


def create_budget_check(unit: str) -> Check:
    return Check("budget", explore_budget, unit)


def create_studies_check(budget: str) -> Check:
    return Check("studies", explore_studies, budget)


def create_proof_check(theorem: str) -> Check:
    return Check("z3 proof", prove, theorem)


def create_pytest_check(paths: str) -> Check:
    return Check("tests", run_tests, paths)


def create_ring_scenario(
    client_count: int, colluder_count: int, dropout_count: int, window_size: int
) -> SearchScenario:
    """Size a ring as specs/sizing.md does when two windows may hold all the colluders."""
    # The minimum that is safe and live for every set of colluders and dropouts.
    committee_size = colluder_count + 2 * dropout_count + 1
    quorum = committee_size - dropout_count
    sizes = Sizes(2 * window_size, max(colluder_count + 1, 2), committee_size, quorum, colluder_count + 1)
    return SearchScenario(client_count, colluder_count, dropout_count, sizes=sizes)


def create_recovery_scenario(client_count: int, colluder_count: int, round_numbers: tuple[int, ...]) -> SearchScenario:
    """Size a recovery round for D = 0, as the default plan of C + 2 clients has. An explicit D = 0 is one-message."""
    majority = get_majority_size(client_count, colluder_count)
    sizes = Sizes(client_count - 1, majority, client_count, majority)
    return SearchScenario(client_count, colluder_count, 0, sizes=sizes, round_numbers=round_numbers)


SPARSE_RING = create_ring_scenario(6, 0, 2, window_size=1)
RING_WITH_COLLUDER = create_ring_scenario(8, 1, 3, window_size=2)
SPLIT_VIEW = SearchScenario(8, 1, 1, has_split_view=True)  # Enough holders remain to recover a seed of another view.


def iterate_feasible_scenarios(
    client_count: int, server: str = MALICIOUS, round_numbers: tuple[int, ...] = (1,)
) -> Iterator[SearchScenario]:
    """Yield a scenario for every C and D that has a plan."""
    for colluder_count in range(client_count):
        for dropout_count in range(client_count):
            scenario = SearchScenario(client_count, colluder_count, dropout_count, server, round_numbers=round_numbers)
            try:
                scenario.create_rounds()
            except PlanError:
                break
            yield scenario


def iterate_recovery_scenarios(client_count: int, round_numbers: tuple[int, ...]) -> Iterator[SearchScenario]:
    """Yield each recovery round. Where pair masks are sparse, indices are not symmetric, so yield each colluder set."""
    for scenario in iterate_feasible_scenarios(client_count, round_numbers=round_numbers):
        if not scenario.dropout_count:
            continue
        colluder_sets = list(combinations(scenario.client_indices, scenario.colluder_count))
        for colluders in colluder_sets if scenario.min_honest > 2 else colluder_sets[:1]:
            yield replace(scenario, colluders=colluders if colluders != colluder_sets[0] else None)


def list_standard_checks() -> list[Check]:
    malicious_scenarios = [
        *iterate_recovery_scenarios(3, CONFLICTING_ROUNDS),
        *iterate_recovery_scenarios(4, CONFLICTING_ROUNDS),
        *iterate_recovery_scenarios(3, TWO_ROUNDS),
        create_recovery_scenario(3, 1, CONFLICTING_ROUNDS),
        create_recovery_scenario(3, 1, TWO_ROUNDS),
    ]
    honest_scenarios = [
        *iterate_feasible_scenarios(3, MALICIOUS),
        *iterate_feasible_scenarios(4, MALICIOUS),
        *iterate_feasible_scenarios(3, CURIOUS),
        *iterate_feasible_scenarios(4, CURIOUS),
    ]
    claims_scenarios = [
        SearchScenario(5, 1, 1, has_split_view=True),
        SearchScenario(6, 1, 2),
        SearchScenario(7, 2, 1),
        SPARSE_RING,
        RING_WITH_COLLUDER,
    ]
    return [
        *(create_malicious_check(scenario) for scenario in malicious_scenarios),
        *(create_honest_check(scenario) for scenario in honest_scenarios),
        *(create_claims_check(scenario) for scenario in claims_scenarios),
        create_sessions_check(3, 1, EXPIRING_ROUNDS),
        create_sessions_check(3, 1, TWO_ROUNDS, has_sessions=False),
        create_sessions_check(4, 1, CONFLICTING_ROUNDS),
        create_sessions_check(5, 1, TWO_ROUNDS),
        *(create_restarts_check(fault) for fault in HostFault),
        create_restarts_check(HostFault.STALE_SESSION, has_sessions=False),
        create_honest_sessions_check(2),
        *(create_budget_check(unit) for unit in ("client", "record")),
        *(create_studies_check(budget) for budget in BUDGETS),
        *(create_proof_check(theorem) for theorem in THEOREMS),
    ]


def list_large_checks() -> list[Check]:
    malicious_scenarios = [
        # A second announcement multiplies the states, so it is explored for one set of colluders.
        *(
            replace(scenario, round_numbers=(1,)) if scenario.colluders else scenario
            for scenario in iterate_recovery_scenarios(5, CONFLICTING_ROUNDS)
            if scenario.colluder_count
        ),
        create_ring_scenario(5, 0, 1, window_size=1),
    ]
    honest_scenarios = [
        *iterate_feasible_scenarios(5, MALICIOUS),
        *iterate_feasible_scenarios(5, CURIOUS),
        create_ring_scenario(6, 0, 1, window_size=2),
        SearchScenario(7, 1, 2, CURIOUS, sizes=Sizes(4, 2)),
    ]
    claims_scenarios = [
        SPLIT_VIEW,
        SearchScenario(8, 2, 2),
        create_ring_scenario(9, 0, 4, window_size=2),
        create_ring_scenario(9, 2, 3, window_size=2),
    ]
    return [
        *(create_malicious_check(scenario) for scenario in malicious_scenarios),
        *(create_honest_check(scenario) for scenario in honest_scenarios),
        *(create_claims_check(scenario) for scenario in claims_scenarios),
        create_sessions_check(4, 1, (1, *EXPIRING_ROUNDS)),
        create_sessions_check(5, 1, EXPIRING_ROUNDS),
        create_sessions_check(5, 1, CONFLICTING_ROUNDS),
        create_sessions_check(4, 2, TWO_ROUNDS),
        *(create_sessions_check(5, colluder_count, (1,)) for colluder_count in (0, 2, 3)),
        create_sessions_check(5, 1, (1, *TWO_ROUNDS), has_sessions=False),
        create_honest_sessions_check(4),
    ]
