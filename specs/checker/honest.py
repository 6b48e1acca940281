"""Explores the real server and real clients on a network that drops, delays, duplicates and reorders messages."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from secagg import OutOfTurn, Phase, Primitives, RoundAborted, SecAggError, Server, Session
from secagg.lock import Lock
from secagg.protocol import messages
from secagg.protocol.messages import PHASES
from secagg.protocol.rounds import Round
from specs.checker.invariants import CORRECTNESS, PROGRESS, check_with_colluders
from specs.checker.scenario import SearchScenario
from specs.checker.search import Coverage, Violation
from specs.checker.symbolic import SymbolicPrimitives, TermRegistry
from specs.checker.symbolic_client import EncodedRequest, Step, SymbolicClient, collect_facts

Trace = tuple[Step, ...]
Dropouts = frozenset[tuple[int, Phase]]  # The index of each client that dropped out, and the phase.


def explore_honest(scenario: SearchScenario) -> Coverage:
    with scenario.patch_plan_sizes():
        return _HonestSearch(scenario).explore_states()


class _HonestSearch:
    def __init__(self, scenario: SearchScenario) -> None:
        self._scenario = scenario
        self._coverage = Coverage()
        self._registry = TermRegistry()
        self._primitives = SymbolicPrimitives(self._registry)
        self._server = scenario.create_server(self._primitives, session=Session(clock=float))
        self._round = self._server.round
        self._clients = [
            SymbolicClient(scenario, self._registry, client_index, self._coverage)
            for client_index in range(scenario.client_count)
        ]
        self._colluder_sets = scenario.list_colluder_sets(self._round)

    def explore_states(self) -> Coverage:
        self._explore_phase(self._server, (), frozenset(), len(PHASES))
        return self._coverage

    def _explore_phase(self, server: Server, trace: Trace, dropouts: Dropouts, remaining_deadlines: int) -> None:
        """Collect a reply to every request. The transcript includes replies that arrive after the deadline."""
        phase = server.phase
        successors = []
        try:
            if not remaining_deadlines:
                raise Violation(PROGRESS, f"the round has not ended after {len(PHASES)} deadlines")
            steps = tuple(
                self._send_request(self._round.client_indices[name], server.request(name), trace)
                for name in server.waiting
            )
            facts = collect_facts(trace + steps)
            for colluders in self._colluder_sets:
                check_with_colluders(facts, self._registry, self._scenario.min_honest, colluders)
            for senders, next_server in self._iterate_deliveries(server, steps, trace):
                next_dropouts = dropouts | {
                    (step.client_index, phase) for step in steps if step.client_index not in senders
                }
                if self._expire_deadline(next_server, next_dropouts):
                    successors.append((next_server, next_dropouts))
        except Violation as violation:
            events = [f"client {index} drops out in {dropout_phase}" for index, dropout_phase in sorted(dropouts)]
            raise violation.prepend_trace(events) from None
        for next_server, next_dropouts in successors:
            self._explore_phase(next_server, trace + steps, next_dropouts, remaining_deadlines - 1)

    def _send_request(self, client_index: int, data: bytes, trace: Trace) -> Step:
        """Restart the client, check that it ignores duplicate and other-round requests, and then send `data`."""
        client = self._clients[client_index]
        client_steps = [step for step in trace if step.client_index == client_index]
        saved_state = client_steps[-1].state_after if client_steps else client.initial_state
        store_snapshot = client_steps[-1].store_after if client_steps else frozenset()
        for unexpected_request in [step.request.data for step in client_steps] + _build_other_round_messages(data):
            if not client.is_ignored(saved_state, store_snapshot, unexpected_request):
                raise Violation(PROGRESS, f"client {client_index} does not ignore a duplicate or other-round request")
        try:
            request = EncodedRequest(self._round, messages.decode(data)[0], data)
            return client.process_request(saved_state, store_snapshot, request)
        except SecAggError as error:
            raise Violation(PROGRESS, f"client {client_index} rejects an honest request: {error}") from None

    def _iterate_deliveries(
        self, server: Server, steps: Trace, earlier_steps: Trace
    ) -> Iterator[tuple[frozenset[int], Server]]:
        """Yield each subset of senders, and the server after their replies. The order must not affect its state."""
        states = {frozenset[int](): (server, _compute_fingerprint(server))}
        pending_subsets = list(states)
        while pending_subsets:
            self._coverage.count_state()
            senders = pending_subsets.pop()
            server, fingerprint = states[senders]
            for step in earlier_steps + tuple(step for step in steps if step.client_index in senders):
                self._deliver_reply(server, step, step.reply, is_expected=False)
            for step in steps:
                for other_round_reply in _build_other_round_messages(step.reply):
                    self._deliver_reply(server, step, other_round_reply, is_expected=False)
            if _compute_fingerprint(server) != fingerprint:
                raise Violation(CORRECTNESS, "a duplicate, late or other-round reply changes the server's state")
            for step in steps:
                if step.client_index in senders:
                    continue
                shared_objects = {id(self._round): self._round, id(self._primitives): self._primitives}
                next_server = copy.deepcopy(server, shared_objects)
                self._deliver_reply(next_server, step, step.reply, is_expected=True)
                next_senders = senders | {step.client_index}
                next_fingerprint = _compute_fingerprint(next_server)
                if next_senders not in states:
                    states[next_senders] = (next_server, next_fingerprint)
                    pending_subsets.append(next_senders)
                elif states[next_senders][1] != next_fingerprint:
                    raise Violation(CORRECTNESS, "the order of the replies changes the server's state")
            yield senders, server

    def _deliver_reply(self, server: Server, step: Step, reply: bytes, is_expected: bool) -> None:
        self._coverage.calls += 1
        try:
            server.receive(self._round.names[step.client_index], reply)
        except SecAggError as error:
            if is_expected or not isinstance(error, OutOfTurn):
                raise Violation(PROGRESS, f"the server rejects honest client {step.client_index}: {error}") from None

    def _expire_deadline(self, server: Server, dropouts: Dropouts) -> bool:
        """End the phase, check the outcome, and return whether the round continues."""
        try:
            aggregate = server.advance()
        except RoundAborted as error:
            if len(dropouts) <= self._scenario.dropout_count or server.phase is not Phase.FAILED:
                raise Violation(PROGRESS, f"with {len(dropouts)} dropouts: {error}") from None
            return False
        if aggregate is None:
            return True
        non_uploaders = {client_index for client_index, phase in dropouts if phase in PHASES[:3]}
        expected_sum = [client_index not in non_uploaders for client_index in range(self._scenario.client_count)]
        declared_sum = [name in aggregate.included for name in self._round.names]
        if not expected_sum == declared_sum == aggregate.sum.tolist():
            expected_values = list(map(float, expected_sum))
            raise Violation(
                CORRECTNESS, f"the sum over {aggregate.included} is {aggregate.sum}; expected {expected_values}"
            )
        return False


def _build_other_round_messages(data: bytes) -> list[bytes]:
    """Return `data` with another round id. An announcement has no such variant, since it defines the round."""
    message, vector = messages.decode(data)
    if isinstance(message, messages.Announcement):
        return []
    if isinstance(message, messages.SessionRequest):
        announcement = replace(messages.read_announcement(data), context_digest=bytes(32))
        return [messages.encode(replace(message, announcement=messages.encode(announcement)))]
    return [messages.encode(replace(message, round_id=bytes(32))) + vector]


def _compute_fingerprint(value: Any) -> object:
    """Return a value that is equal for two servers in the same state, ignoring the order of dictionaries."""
    if isinstance(value, int | bytes | type | Round | Primitives):
        return value
    if isinstance(value, Lock):
        return None
    if isinstance(value, dict):
        return {key: _compute_fingerprint(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return _compute_fingerprint(vars(value)) if hasattr(value, "__dict__") else copy.deepcopy(value)
