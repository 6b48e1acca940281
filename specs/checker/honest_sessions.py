"""Explores consecutive one-message rounds of an honest server, with one restart or lost message in each."""

from collections.abc import Iterator
from enum import StrEnum
from itertools import product

from secagg import MemoryStore, Phase, Primitives, RoundAborted, SecAggError, Server, Session
from secagg.executor import INLINE
from secagg.protocol.driver import drive_round
from specs.checker.invariants import CORRECTNESS, PROGRESS
from specs.checker.scenario import SearchScenario
from specs.checker.search import Coverage, Violation

_FAULT_FREE_ROUND_COUNT = 3  # The first may find a missing key, the second renews it, and the third needs no advertise.


class _Fault(StrEnum):
    NONE = "no fault"
    SERVER_RESTART = "the server restarts"
    RESTART = "restarts without its session"
    STALE_RESTART = "restores its session from before the previous round"
    LOST_REQUESTS = "receives nothing"
    LOST_KEY = "advertises, but its reply is lost"
    LOST_UPLOAD = "uploads, but its reply is lost"


_Event = tuple[_Fault, int | None]  # A fault, and the index of the client that it affects.
_NO_EVENT: _Event = (_Fault.NONE, None)


def explore_honest_sessions(scenario: SearchScenario) -> Coverage:
    """Run every sequence of events in the rounds of `scenario`. The first and the last three are free of faults."""
    coverage = Coverage()
    events = [_NO_EVENT, (_Fault.SERVER_RESTART, None), *product(list(_Fault)[2:], scenario.client_indices)]
    for sequence in product(events, repeat=len(scenario.round_numbers) - 1 - _FAULT_FREE_ROUND_COUNT):
        cohort = _Cohort(scenario, coverage)
        try:
            outcomes = [
                cohort.run_round(event) for event in (_NO_EVENT, *sequence, *[_NO_EVENT] * _FAULT_FREE_ROUND_COUNT)
            ]
            if outcomes[-2] is None or outcomes[-1] is not Phase.UPLOAD:
                raise Violation(PROGRESS, f"the rounds that finished began in the phases {outcomes}")
        except Violation as violation:
            trace = [fault if index is None else f"client {index} {fault}" for fault, index in sequence]
            raise violation.prepend_trace(trace) from None
    return coverage


class _Cohort:
    def __init__(self, scenario: SearchScenario, coverage: Coverage) -> None:
        self._scenario = scenario
        self._coverage = coverage
        self._primitives = Primitives(executor=INLINE)
        self._server_session = Session()
        self._sessions = [Session() for _ in scenario.client_indices]
        self._stores = [MemoryStore() for _ in scenario.client_indices]
        self._saved_sessions = [session.save() for session in self._sessions]
        self._round_index = 0

    def run_round(self, event: _Event) -> Phase | None:
        """Return the first phase of the next round, or None if it aborts."""
        self._coverage.count_state()
        self._apply_restart(event)
        server = self._scenario.create_server(self._primitives, self._round_index, self._server_session)
        self._round_index += 1
        first_phase = server.phase
        clients = [
            self._scenario.create_client(index, store, self._primitives, session)
            for index, (store, session) in enumerate(zip(self._stores, self._sessions, strict=True))
        ]

        def exchange_messages(server: Server) -> Iterator[tuple[str, bytes]]:
            lost_reply_fault = _Fault.LOST_UPLOAD if server.phase is Phase.UPLOAD else _Fault.LOST_KEY
            for name in server.waiting:
                index = server.round.client_indices[name]
                if event != (_Fault.LOST_REQUESTS, index):
                    self._coverage.calls += 1
                    reply = clients[index].receive(
                        server.request(name), self._scenario.create_update(index, server.round)
                    )
                    if event != (lost_reply_fault, index):
                        yield name, reply

        try:
            aggregate = drive_round(server, exchange_messages)
        except RoundAborted:
            return None
        except SecAggError as error:
            raise Violation(
                PROGRESS, f"an honest message of round {server.round.number} is rejected: {error}"
            ) from None
        if aggregate.sum.tolist() != [1] * len(clients):
            raise Violation(CORRECTNESS, f"the sum of round {server.round.number} is {aggregate.sum}; expected ones")
        return first_phase

    def _apply_restart(self, event: _Event) -> None:
        fault, index = event
        stale_sessions = self._saved_sessions
        self._saved_sessions = [session.save() for session in self._sessions]
        if fault is _Fault.SERVER_RESTART:
            self._server_session = Session()
        elif fault is _Fault.RESTART and index is not None:
            self._sessions[index] = Session()
        elif fault is _Fault.STALE_RESTART and index is not None:
            self._sessions[index] = Session().restore(stale_sessions[index])
