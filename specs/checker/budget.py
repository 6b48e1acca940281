"""Explores one real client and its ledger, with processes that interleave and crash at every store access."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

import secagg
from secagg import Client, MemoryStore, Phase, Primitives, SecAggError, dp
from secagg.protocol.messages import PHASES
from specs.checker.invariants import BUDGET, PROGRESS
from specs.checker.scenario import SearchScenario, create_entropy
from specs.checker.search import Coverage, Violation
from specs.checker.symbolic_client import StoreSnapshot

ROUND_COUNT = 3
BUDGET_ROUND_COUNT = 2  # The number of rounds that the budget covers.
MAX_PROCESSES = 2
_DELTA = 1e-5
# The ledger does not depend on the kind of round, so each unit takes one: with recovery, and with one message.
_SCENARIO_BY_UNIT = {"client": SearchScenario(4, 1, 1), "record": SearchScenario(3, 1, 0)}
_LAYOUT = secagg.Layout.of(np.zeros(1))
_ENCODING_AND_INPUT_BY_UNIT: dict[str, tuple[dp.NoisyEncoding, object]] = {
    "client": (dp.ClientLevel(_LAYOUT, 1.0, 2.0), np.ones(1)),
    "record": (
        dp.RecordLevel(_LAYOUT, 1.0, 2.0, sampling_rate=1.0, steps=BUDGET_ROUND_COUNT, batch_size=1, run_id="run"),
        dp.Records(1, lambda indices: np.ones((len(indices), 1)), capacity=1),
    ),
}


class _Process(NamedTuple):
    """A process that opens the ledger, restores `saved_state` and handles one request."""

    saved_state: bytes
    round_number: int
    phase: Phase
    read_values: tuple[bytes | None, ...] = ()  # The result of each store access so far.


class _SystemState(NamedTuple):
    store_snapshot: StoreSnapshot
    saved_states: frozenset[bytes]
    processes: frozenset[_Process] = frozenset()
    upload_count: int = 0


class _ProcessSuspended(BaseException):
    """Interrupts a process at a store access."""


class _SingleStepStore(MemoryStore):
    def __init__(self, store_snapshot: StoreSnapshot) -> None:
        self.values = dict(store_snapshot)
        self.read_values: list[bytes | None] = []
        self._replay_queue: deque[bytes | None] = deque()
        self._max_accesses = math.inf

    def resume_process(self, read_values: tuple[bytes | None, ...]) -> None:
        """Replay the accesses that returned `read_values`, allow one more, and suspend the process at the next."""
        self.read_values = list(read_values)
        self._replay_queue = deque(read_values)
        self._max_accesses = len(read_values) + 1

    def read(self, key: str) -> bytes | None:
        if self._replay_queue:
            return self._replay_queue.popleft()
        if len(self.read_values) == self._max_accesses:
            raise _ProcessSuspended
        self.read_values.append(super().read(key))
        return self.read_values[-1]

    def update(self, key: str, change: Callable[[bytes | None], bytes]) -> None:
        is_replay = bool(self._replay_queue)
        value = change(self.read(key))
        if not is_replay:
            self.values[key] = value


def explore_budget(unit: str) -> Coverage:
    return _BudgetSearch(unit).explore_states()


class _BudgetSearch:
    def __init__(self, unit: str) -> None:
        self._encoding, values = _ENCODING_AND_INPUT_BY_UNIT[unit]
        self._scenario = _SCENARIO_BY_UNIT[unit]
        self._update = secagg.Update(values)
        self._coverage = Coverage()
        self._epsilon = self._compute_epsilon(BUDGET_ROUND_COUNT) * 1.001
        self._requests = {
            (round_number, phase): request
            for round_number in range(1, ROUND_COUNT + 1)
            for phase, request in self._record_requests(round_number)
        }
        self._step_process_cached = cache(self._step_process)
        self._find_violation_cached = cache(self._find_violation)

    def explore_states(self) -> Coverage:
        initial_client = self._create_client(0, MemoryStore(), Primitives())
        initial_state = _SystemState(frozenset(), frozenset([initial_client.save()]))
        traces: dict[_SystemState, tuple[str, ...]] = {initial_state: ()}
        pending_states = deque(traces)
        while pending_states:
            self._coverage.count_state()
            state = pending_states.popleft()
            for event, next_state in self._iterate_successors(state):
                if next_state in traces:
                    continue
                traces[next_state] = (*traces[state], event)
                pending_states.append(next_state)
                if detail := self._find_violation_cached(next_state.store_snapshot, next_state.upload_count):
                    raise Violation(BUDGET, detail, traces[next_state])
        if all(state.upload_count < BUDGET_ROUND_COUNT for state in traces):
            raise Violation(PROGRESS, f"the client never sends the {BUDGET_ROUND_COUNT} uploads that its budget covers")
        return self._coverage

    def _iterate_successors(self, state: _SystemState) -> Iterator[tuple[str, _SystemState]]:
        """Yield a description of each possible event, and the state after it."""
        processes = list(state.processes)
        if len(processes) < MAX_PROCESSES:
            processes += [
                _Process(saved_state, round_number, phase)
                for saved_state in state.saved_states
                for round_number, phase in self._requests
            ]
        for process in processes:
            label = f"{process.phase} of round {process.round_number}"
            other_processes = state.processes - {process}
            yield f"{label}: crashes", state._replace(processes=other_processes)
            store_snapshot, outcome = self._step_process_cached(process, state.store_snapshot)
            next_state = state._replace(store_snapshot=store_snapshot, processes=other_processes)
            if isinstance(outcome, _Process):
                next_state = next_state._replace(processes=other_processes | {outcome})
                yield f"{label}: store access {len(outcome.read_values)}", next_state
                continue
            yield f"{label}: rejects the request, or crashes before it replies", next_state
            if outcome is not None:
                upload_count = state.upload_count + 1 if process.phase is Phase.UPLOAD else state.upload_count
                next_state = next_state._replace(saved_states=state.saved_states | {outcome}, upload_count=upload_count)
                yield f"{label}: sends the reply", next_state

    def _step_process(
        self, process: _Process, store_snapshot: StoreSnapshot
    ) -> tuple[StoreSnapshot, _Process | bytes | None]:
        """Run `process` for one more store access, and return the store and the outcome.

        The outcome is the suspended process, the client's saved state after its reply, or None for a rejection.
        """
        self._coverage.calls += 1
        store = _SingleStepStore(store_snapshot)
        primitives = Primitives(create_entropy(0, process.round_number, process.phase))
        outcome: _Process | bytes | None
        try:
            client = self._create_client(0, store, primitives).restore(process.saved_state)
            store.resume_process(process.read_values)
            client.receive(self._requests[process.round_number, process.phase], self._update)
            outcome = None if client.phase is Phase.FAILED else client.save()  # Without its key, it sends no upload.
        except _ProcessSuspended:
            outcome = process._replace(read_values=tuple(store.read_values))
        except SecAggError:
            outcome = None
        return frozenset(store.values.items()), outcome

    def _find_violation(self, store_snapshot: StoreSnapshot, upload_count: int) -> str | None:
        if upload_count > BUDGET_ROUND_COUNT:
            return f"{upload_count} uploads were sent, but the budget covers {BUDGET_ROUND_COUNT}"
        account = dp.Ledger.read(_SingleStepStore(store_snapshot))
        if not upload_count:
            return None
        if account and account.rounds >= upload_count and account.spent.epsilon >= self._compute_epsilon(upload_count):
            return None
        return f"upload {upload_count} was sent, but the ledger has no charge for it"

    def _compute_epsilon(self, round_count: int) -> float:
        """Compute the expected epsilon with the accountant, independently of the ledger under test."""
        # At the record level, the first round is charged for all the steps of the run.
        step_count = round_count if self._encoding.unit == "client" else BUDGET_ROUND_COUNT
        return dp.gdp_epsilon(step_count**0.5 / self._encoding.noise_multiplier, _DELTA)

    def _create_client(self, client_index: int, store: secagg.Store, primitives: Primitives) -> Client:
        ledger = dp.Ledger(store, unit=self._encoding.unit, epsilon=self._epsilon, delta=_DELTA, clock=lambda: 0)
        policy = dp.PrivatePolicy(ledger=ledger)
        return Client(
            self._scenario.identities[client_index], self._scenario.roster, store, policy, primitives=primitives
        )

    def _record_requests(self, round_number: int) -> Iterator[tuple[Phase, bytes]]:
        """Run an honest round through the upload phase, and yield each request to client 0."""
        server = secagg.Server(self._scenario.roster, self._encoding, round_number)
        primitives = Primitives()
        clients = [
            self._create_client(index, MemoryStore(), primitives) for index in range(self._scenario.client_count)
        ]
        while (phase := server.phase) in PHASES[:3]:
            yield phase, server.request(server.waiting[0])
            for client_index, name in enumerate(server.waiting):
                primitives.entropy = create_entropy(client_index, round_number, phase)
                server.receive(name, clients[client_index].receive(server.request(name), self._update))
            server.advance()
