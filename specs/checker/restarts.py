"""Checks that a client makes one upload for each number of a one-message round, whatever its host loses."""

from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from itertools import product
from typing import NamedTuple

from secagg import SecAggError
from specs.checker.invariants import PROGRESS, SINGLE_REPLY
from specs.checker.scenario import SearchScenario
from specs.checker.search import Coverage, Violation
from specs.checker.session_keys import KeyCatalog, build_session_request, get_stored_keys
from specs.checker.symbolic_client import EncodedRequest, SavedState, Step, StoreSnapshot

_CLIENT_INDEX = 0


class HostFault(StrEnum):
    STALE_SESSION = "a durable journal, and any saved client or session"
    LOST_JOURNAL = "a live session, and a journal that may be lost"


class RestartBounds(NamedTuple):
    scenario: SearchScenario
    fault: HostFault

    def __str__(self) -> str:
        return f"{self.scenario}, {self.fault}"


class _HostState(NamedTuple):
    saved_state: SavedState
    store_snapshot: StoreSnapshot
    last_upload_round: int  # Known to the search only.


def explore_restarts(bounds: RestartBounds) -> Coverage:
    coverage = Coverage()
    catalog = KeyCatalog(bounds.scenario, coverage)
    client = catalog.clients[_CLIENT_INDEX]
    client.is_session_restored = bounds.fault is HostFault.STALE_SESSION
    traces: dict[_HostState, tuple[object, ...]] = {_HostState(client.initial_state, frozenset(), 0): ()}
    visited_states: set[_HostState] = set()
    while pending_states := [state for state in traces if state not in visited_states]:
        for state in pending_states:
            coverage.count_state()
            visited_states.add(state)
            for step in _iterate_steps(catalog, state):
                trace = (*traces[state], step)
                round_number = step.request.secure_round.number
                if step.upload_facts and round_number <= state.last_upload_round:
                    detail = f"an upload in round {round_number} after round {state.last_upload_round}"
                    raise Violation(SINGLE_REPLY, detail, trace)
                last_upload_round = round_number if step.upload_facts else state.last_upload_round
                for saved_state in client.list_next_states(step):
                    traces.setdefault(_HostState(saved_state, step.store_after, last_upload_round), trace)
        for faulty_state, state in list(_iterate_faults(bounds.fault, list(traces))):
            traces.setdefault(faulty_state, (*traces[state], f"the host fails: {bounds.fault.name}"))
    if {state.last_upload_round for state in traces} != {0, *bounds.scenario.round_numbers}:
        raise Violation(PROGRESS, "the client cannot upload in every round")
    return coverage


def _iterate_steps(catalog: KeyCatalog, state: _HostState) -> Iterator[Step]:
    """Send each announcement, and each round's upload request with a matching and with a wrong digest."""
    client = catalog.clients[_CLIENT_INDEX]
    session = client.restore_session(state.saved_state)
    for secure_round in catalog.rounds:
        keys = {
            index: next(key for key in catalog.honest_keys[index] if key.is_current(secure_round.number))
            for index in secure_round.graph.get_neighbours(_CLIENT_INDEX)
        }
        for request in (
            EncodedRequest.from_round(secure_round),
            build_session_request(
                secure_round, keys, {**get_stored_keys(session, secure_round, _CLIENT_INDEX), **keys}
            ),
            build_session_request(secure_round, keys, {}),
        ):
            with suppress(SecAggError):
                yield client.process_request(state.saved_state, state.store_snapshot, request)


def _iterate_faults(fault: HostFault, states: list[_HostState]) -> Iterator[tuple[_HostState, _HostState]]:
    """Yield each state that `fault` can produce, with its predecessor in `states`."""
    if fault is HostFault.LOST_JOURNAL:
        for state in states:
            yield state._replace(store_snapshot=frozenset()), state
        return
    journal_states = {(state.store_snapshot, state.last_upload_round): state for state in states}
    clients = dict.fromkeys(state.saved_state.client for state in states)
    sessions = dict.fromkeys(state.saved_state.session for state in states)
    for state, client, session in product(journal_states.values(), clients, sessions):
        yield state._replace(saved_state=SavedState(client, session)), state
