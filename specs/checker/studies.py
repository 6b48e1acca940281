"""Explores every sequence of charges from several runs on one real ledger, and checks it against the accountant."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from functools import cache

from secagg import BudgetExhausted, MemoryStore, dp, wire
from secagg.dp.budget.costs import LOSS_UNIT, RunCost
from specs.checker.invariants import BUDGET, PROGRESS
from specs.checker.search import Coverage, Violation

ONE_RUN = "a budget for one run"
SEVERAL_RUNS = "a budget for several runs"
FORMAT_1 = "a ledger from format 1"
BUDGETS = (ONE_RUN, SEVERAL_RUNS, FORMAT_1)
_DELTA = 1e-5
_FIRST_RUN = RunCost("first", 4.0, 0.5, 3, _DELTA)
_RUNS = (
    _FIRST_RUN,
    RunCost("restarted", 4.0, 0.5, 3, _DELTA),
    RunCost("less noise", 3.0, 0.5, 2, _DELTA),
    RunCost("higher rate", 4.0, 0.7, 2, _DELTA),
    RunCost("statistic", 5.0, 1.0, 1, _DELTA),
)
_MIGRATED_RUN = ("migrated", 4.0, 0.5, 2, _DELTA / 4)

type _Steps = tuple[tuple[float, float], ...]  # The noise multiplier and sampling rate of each released step, sorted.
type _State = tuple[bytes | None, _Steps]  # The stored ledger, and the steps.


def explore_studies(budget: str) -> Coverage:
    """Search a ledger whose `budget` is one of BUDGETS. The one from format 1 has used one of two reserved steps."""
    coverage = Coverage()
    epsilon = {ONE_RUN: _FIRST_RUN.epsilon, SEVERAL_RUNS: 1.5, FORMAT_1: 2.0}[budget]
    initial_state: _State = (None, ())
    if budget == FORMAT_1:
        reservation = (_MIGRATED_RUN, RunCost(*_MIGRATED_RUN).epsilon, 1)
        stored = wire.pack((1, ("record", (epsilon, _DELTA), 1, 0, (reservation,), "malicious", 1)))
        initial_state = (stored, (_MIGRATED_RUN[1:3],))
    traces: dict[_State, tuple[str, ...]] = {initial_state: ()}
    pending_states = deque(traces)
    while pending_states:
        coverage.count_state()
        coverage.calls += len(_RUNS)
        state = pending_states.popleft()
        for run, ledger in _iterate_charges(state[0], epsilon):
            steps = tuple(sorted((*state[1], (run.noise_multiplier, run.sampling_rate))))
            next_state = (ledger.store.read("ledger"), steps)
            if next_state not in traces:
                traces[next_state] = (*traces[state], f"a step of {run.run_id!r}")
                pending_states.append(next_state)
                if detail := _find_violation(ledger.account, steps, budget == FORMAT_1):
                    raise Violation(BUDGET, detail, traces[next_state])
    if not any({"a step of 'first'", "a step of 'restarted'"} <= set(trace) for trace in traces.values()):
        raise Violation(PROGRESS, f"with a budget of ε = {epsilon:g}, no step serves a restarted run")
    return coverage


def _iterate_charges(stored: bytes | None, epsilon: float) -> Iterator[tuple[RunCost, dp.Ledger]]:
    """Yield each run that a ledger with the value `stored` accepts a step of, and the ledger after that step."""
    for run in _RUNS:
        store = MemoryStore()
        if stored:
            store.values["ledger"] = stored
        ledger = dp.Ledger(store, unit="record", epsilon=epsilon, delta=_DELTA, clock=lambda: 0)
        try:
            ledger.charge(run, None)
        except BudgetExhausted:
            continue
        yield run, ledger


def _find_violation(account: dp.Account, steps: _Steps, is_migrated: bool) -> str | None:
    spent = account.spent
    if spent.epsilon > account.budget.epsilon or spent.delta > account.budget.delta:
        return f"{spent} exceeds the budget"
    if spent.epsilon < _compute_min_epsilon(steps, spent.delta):
        return f"{spent} is below the composition of the steps {steps}"
    if sum(reservation.steps_used for reservation in account.reservations) != len(steps):
        return f"the reservations do not account for {len(steps)} steps"
    if is_migrated and account.reservations[0].loss:
        return "a reservation from format 1 was repriced"
    composed = [reservation for reservation in account.reservations if reservation.loss]
    added = [reservation for reservation in account.reservations if not reservation.loss]
    epsilon = sum(reservation.epsilon for reservation in added)
    if composed:
        # Only the first may enter by its PLD. δ must cover the slack that the others use.
        first, *others = composed
        delta = spent.delta - sum(item.slack for item in others) - sum(item.run.delta for item in added)
        gaussian_steps = tuple((1 / math.sqrt(item.loss * LOSS_UNIT), 1.0) for item in others)
        first_steps = ((first.run.noise_multiplier, first.run.sampling_rate),) * first.run.steps
        epsilon += _compute_min_epsilon(first_steps + gaussian_steps, delta) if delta > 0 else math.inf
    return f"{spent} is below ε = {epsilon:g}, the price of its reservations" if spent.epsilon < epsilon else None


@cache
def _compute_min_epsilon(steps: _Steps, delta: float) -> float:
    """Return the accountant's ε for the released steps, less the error of its grid."""
    events = [dp.GaussianEvent(*parameters, count) for parameters, count in Counter(steps).items()]
    return 0.997 * dp.PldAccountant().compose(*events).epsilon(delta)
