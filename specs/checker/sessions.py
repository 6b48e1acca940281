"""Explores one-message rounds under a malicious server that replays and mixes session keys across rounds.

The server is granted every key that any client can draw, so the clients are independent. The search lists each upload
that each client can make, and then looks for sets of uploads in which the unknown masks cancel.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import combinations, groupby
from typing import NamedTuple

from secagg import SecAggError
from secagg.protocol.rounds import Round
from specs.checker.invariants import PROGRESS, SECRECY, UploadFact
from specs.checker.replay import replay_trace
from specs.checker.scenario import SearchScenario
from specs.checker.search import Coverage, Inconclusive, Violation
from specs.checker.session_keys import KeyCatalog, KeySelection, build_session_request, get_stored_keys
from specs.checker.symbolic import Term
from specs.checker.symbolic_client import EncodedRequest, SavedState, Step, StoreSnapshot, SymbolicClient

Trace = tuple[Step, ...]
_REPLAY_COUNT = 10


class MaskedInput(NamedTuple):
    """An upload, without the masks that the server can compute."""

    client_index: int
    round_number: int
    round_id: bytes
    unknown_masks: frozenset[Term]

    def __str__(self) -> str:
        return f"x{self.client_index} of round {self.round_number} ({self.round_id.hex()[:4]})"


def explore_sessions(scenario: SearchScenario) -> Coverage:
    """Check Secrecy with every set of C colluders. With fewer, the server can only compute fewer masks."""
    search = _SessionSearch(scenario)
    colluder_sets = list(map(frozenset, combinations(scenario.client_indices, scenario.colluder_count)))
    is_symmetric = search.catalog.rounds[0].plan.is_complete
    if scenario.colluders:
        colluder_sets = [frozenset(scenario.colluders)]
    for colluders in colluder_sets[:1] if is_symmetric else colluder_sets:
        search.check_secrecy(colluders)
    return search.coverage


class _SessionSearch:
    def __init__(self, scenario: SearchScenario) -> None:
        self.coverage = Coverage()
        self.catalog = KeyCatalog(scenario, self.coverage)
        self._scenario = scenario
        self._observed_terms: set[Term] = set()
        self._collect_uploads_cached = cache(self._collect_uploads)

    def check_secrecy(self, colluders: frozenset[int]) -> None:
        traces = self._collect_masked_inputs(colluders)
        completed_round_ids = set()
        for summands in iterate_minimal_sums(traces, self.coverage):
            round_ids = {summand.round_id for summand in summands}
            is_violation = len(summands) < self._scenario.min_honest or len(round_ids) > 1
            if is_violation or self.coverage.replays < _REPLAY_COUNT:
                for summand in summands:
                    replay_trace(self._scenario, traces[summand])
                self.coverage.replays += 1
            if is_violation:
                raise Violation(
                    SECRECY,
                    f"the masks of {' and '.join(map(str, summands))} cancel; "
                    f"expected {self._scenario.min_honest} inputs of one round",
                    [f"the colluders are {sorted(colluders)}", *(step for item in summands for step in traces[item])],
                )
            completed_round_ids |= round_ids
        if len(completed_round_ids) < len(self.catalog.rounds):
            raise Violation(PROGRESS, f"only {len(completed_round_ids)} of the rounds can yield a sum")

    def _collect_masked_inputs(self, colluders: frozenset[int]) -> dict[MaskedInput, Trace]:
        """Return each upload of an honest client with a trace. The server steals every key that a round must refuse."""
        graph = self.catalog.rounds[0].graph
        uploads: dict[UploadFact, Trace] = {}
        for index in set(self._scenario.client_indices) - colluders:
            uploads |= self._collect_uploads_cached(index, colluders.intersection(graph.get_neighbours(index)))
        known_terms = {
            number: self.catalog.registry.compute_closure(
                [*self._observed_terms, *self.catalog.list_expired_secrets(number)]
            )
            for number in self._scenario.round_numbers
        }
        traces = {}
        for (client_index, number, (round_id, _), mask_keys), trace in uploads.items():
            # A mask that is applied twice leaves the lowest bit of each lane unmasked.
            unknown_masks = {key for key in mask_keys if mask_keys.count(key) % 2} - known_terms[number]
            traces[MaskedInput(client_index, number, round_id, frozenset(unknown_masks))] = trace
        return traces

    def _collect_uploads(self, client_index: int, colluders: frozenset[int]) -> dict[UploadFact, Trace]:
        """Send each round's requests to every state, with no journal to refuse them, until no new state appears."""
        client = self.catalog.clients[client_index]
        traces: dict[SavedState, Trace] = {client.initial_state: ()}
        uploads: dict[UploadFact, Trace] = {}
        for _, rounds in groupby(self.catalog.rounds, lambda secure_round: secure_round.number):
            selections = {
                secure_round: list(self.catalog.iterate_selections(client_index, colluders, secure_round))
                for secure_round in rounds
            }
            pending_states = list(traces)
            while pending_states:
                self.coverage.count_state()
                state = pending_states.pop()
                # A client that holds its own session cannot be restored without its journal.
                store_snapshot = traces[state][-1].store_after if traces[state] and not state.session else frozenset()
                for step in _iterate_steps(client, state, store_snapshot, selections):
                    trace = (*traces[state], step)
                    self._observed_terms.update(fact for fact in step.revealed_facts if isinstance(fact, bytes))
                    for upload in step.upload_facts:
                        uploads.setdefault(upload, trace)
                    for next_state in client.list_next_states(step):
                        if traces.setdefault(next_state, trace) is trace and next_state not in pending_states:
                            pending_states.append(next_state)
        return uploads


def _iterate_steps(
    client: SymbolicClient,
    state: SavedState,
    store_snapshot: StoreSnapshot,
    selections: dict[Round, list[KeySelection]],
) -> Iterator[Step]:
    """Send `state` each announcement and each selection of keys, and yield the steps that it accepts."""
    requests = []
    for secure_round, round_selections in selections.items():
        stored_keys = get_stored_keys(client.restore_session(state), secure_round, client.client_index)
        requests.append(EncodedRequest.from_round(secure_round))
        for keys in round_selections:
            requests.append(build_session_request(secure_round, keys, {**stored_keys, **keys}))
            if len(keys) == 1:  # With a wrong digest, the client stores the key but does not upload.
                requests.append(build_session_request(secure_round, keys, {}))
    for request in requests:
        try:
            yield client.process_request(state, store_snapshot, request)
        except SecAggError:
            if client.save_session() != state.session:
                raise Inconclusive("a rejection must not change the session") from None


def iterate_minimal_sums(inputs: Iterable[MaskedInput], coverage: Coverage) -> Iterator[list[MaskedInput]]:
    """Yield sets of `inputs` whose unknown masks cancel over GF(2), among them every minimal one.

    A set has at most one upload for each client and round number. `explore_restarts` checks that premise.
    """
    inputs_by_mask: defaultdict[Term, list[MaskedInput]] = defaultdict(list)

    def extend_sum(summands: list[MaskedInput], masks: frozenset[Term]) -> Iterator[list[MaskedInput]]:
        coverage.count_state()
        if not masks:
            yield summands
            return
        for candidate in inputs_by_mask[min(masks)]:
            if all(candidate[:2] != summand[:2] for summand in summands):
                yield from extend_sum([*summands, candidate], masks ^ candidate.unknown_masks)

    for masked_input in inputs:  # Each set is found from its last member.
        yield from extend_sum([masked_input], masked_input.unknown_masks)
        for mask in masked_input.unknown_masks:
            inputs_by_mask[mask].append(masked_input)
