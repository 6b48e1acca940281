"""z3 proofs for all sizes. They call the library's functions on symbolic integers, so no model can diverge."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import z3  # type: ignore[import-untyped]

from secagg import PlanError
from secagg.encoding import formats
from secagg.planning import plans, sizing
from specs.checker.invariants import ARITHMETIC
from specs.checker.search import ChoiceFunction, Coverage, Inconclusive, Violation, iterate_outcomes

_LANE_BITS = (8, 16, 32, 64)
_RESOURCE_LIMIT = 50_000_000  # in z3's own steps, so that the result does not depend on machine load


class ExecutionPath:
    """One path through a function's branches, with the constraints on the integers along it."""

    def __init__(self, choose: ChoiceFunction) -> None:
        self.choose = choose
        self.solver = z3.Solver()
        self.solver.set(rlimit=_RESOURCE_LIMIT)

    def create_integers(self, names: str) -> list[Any]:
        """Return an arbitrary non-negative integer for each of the space-separated `names`."""
        variables = z3.Ints(names)
        self.solver.add([variable >= 0 for variable in variables])
        return [SymbolicInteger(variable, self) for variable in variables]

    def assume(self, *conditions: Any) -> None:
        self.solver.add([condition.term for condition in conditions])

    def prove(self, claim: str, condition: Any) -> None:
        verdict = self.solver.check(z3.Not(_get_term(condition)))
        if verdict == z3.sat:
            raise Violation(ARITHMETIC, f"the claim is false: {claim}", [self.solver.model()])
        if verdict != z3.unsat:
            raise Inconclusive(f"z3 cannot decide whether {claim}")


def _get_term(value: Any) -> Any:
    return value.term if isinstance(value, SymbolicInteger) else value


def _lift_operator(
    operation: Callable[[Any, Any], Any], swapped: bool = False
) -> Callable[[SymbolicInteger, Any], Any]:
    def method(self: SymbolicInteger, other: Any) -> SymbolicInteger:
        operands = (_get_term(other), self.term) if swapped else (self.term, _get_term(other))
        if operation is operator.truediv:  # z3's integer division equals Python's only for a positive divisor
            self.path.prove("a divisor is positive", operands[1] > 0)
        return SymbolicInteger(operation(*operands), self.path)

    return method


class SymbolicInteger:
    """Acts as a Python integer, or as the result of comparing two. Branching on it splits the path."""

    def __init__(self, term: Any, path: ExecutionPath) -> None:
        self.term = term
        self.path = path

    __add__ = __radd__ = _lift_operator(operator.add)
    __mul__ = __rmul__ = _lift_operator(operator.mul)
    __sub__ = _lift_operator(operator.sub)
    __rsub__ = _lift_operator(operator.sub, swapped=True)
    __floordiv__ = _lift_operator(operator.truediv)
    __rfloordiv__ = _lift_operator(operator.truediv, swapped=True)
    __lt__ = _lift_operator(operator.lt)
    __le__ = _lift_operator(operator.le)
    __gt__ = _lift_operator(operator.gt)
    __ge__ = _lift_operator(operator.ge)
    __eq__ = _lift_operator(operator.eq)
    __ne__ = _lift_operator(operator.ne)

    def __bool__(self) -> bool:
        is_true = self.path.choose(2) == 0
        condition = self.term if z3.is_bool(self.term) else self.term != 0
        self.path.solver.add(condition == is_true)
        return is_true


def _prove_overlap(path: ExecutionPath, voter_count: Any, colluders: Any, quorum: Any) -> None:
    both, only_first, only_second = path.create_integers("both only_first only_second")
    path.assume(
        both + only_first + only_second <= voter_count, both + only_first >= quorum, both + only_second >= quorum
    )
    path.prove("two quorums share an honest signer", both > colluders)


def prove_complete_graph(path: ExecutionPath, server: str = plans.MALICIOUS) -> None:
    clients, colluders, dropouts = path.create_integers("clients colluders dropouts")
    path.assume(dropouts <= plans._get_max_dropouts(clients, colluders, server))
    path.prove("a sum holds two honest inputs", clients - dropouts - colluders >= 2)
    with mock.patch.multiple(plans, find_malicious_sizes=lambda *_: None, find_curious_sizes=lambda *_: None):
        sizes = plans._compute_sizes.__wrapped__(clients, colluders, dropouts, server, path.choose(2) == 0)
    if not sizes.threshold:
        path.prove("a round without shares tolerates no dropouts", dropouts == 0)
        path.prove("the colluders do not disconnect the masks", sizes.neighbours > colluders)
        return
    path.prove("the colluders cannot recover a secret", sizes.threshold > colluders)
    path.prove("a share is not the secret", sizes.threshold >= 2)
    path.prove("the survivors can recover a secret", sizes.threshold <= clients - dropouts)
    if server == plans.MALICIOUS:
        path.prove("the survivors make a quorum", sizes.quorum <= sizes.committee - dropouts)
        _prove_overlap(path, sizes.committee, colluders, sizes.quorum)


def prove_mask_graph(path: ExecutionPath) -> None:
    sharer_count, honest_count = path.create_integers("sharer_count honest_count")
    path.assume(honest_count >= plans.MIN_HONEST, sharer_count >= honest_count)
    connectivity = plans.get_mask_connectivity(sharer_count, honest_count)
    path.prove("the honest uploaders stay connected", connectivity > sharer_count - honest_count)
    path.prove("a Harary graph of that connectivity exists", connectivity < sharer_count)


def prove_ring_committee(path: ExecutionPath) -> None:
    """Prove one iteration of the search for a committee, at any size and with any tail bounds."""
    size, max_colluders, max_dropouts = path.create_integers("size max_colluders max_dropouts")
    path.prove(
        "a neighbourhood's colluders cannot recover a secret", sizing.get_threshold(max_colluders) > max_colluders
    )
    bounds_by_odds = {sizing.RING_SECRECY_ODDS: [max_colluders], sizing.RING_ABORT_ODDS: [max_dropouts]}
    with mock.patch.multiple(
        sizing, create=True, range=lambda *_: [size], iterate_tail_bounds=lambda n, k, odds: bounds_by_odds[odds]
    ):
        result = sizing.find_min_committee(0, 0, 0)
    if result is None:
        raise PlanError("no committee of this size")
    committee, quorum = result
    path.prove("the committee's survivors make a quorum", quorum <= committee - max_dropouts)
    _prove_overlap(path, committee, max_colluders, quorum)


def prove_float_sum(path: ExecutionPath) -> None:
    bits = _LANE_BITS[path.choose(len(_LANE_BITS))]
    (clients, included) = path.create_integers("clients included")
    path.assume(clients >= 1, included <= clients)
    max_magnitude = formats.get_max_step_count(bits, clients)
    path.prove("a sum of steps stays inside a signed lane", included * max_magnitude < 1 << bits - 1)


def prove_integer_sum(path: ExecutionPath) -> None:
    clients, max_weight, total_weight = path.create_integers("clients max_weight total_weight")
    path.assume(clients >= 1, max_weight >= 1, total_weight <= clients * max_weight)
    max_magnitude = formats.get_integer_bound(clients, max_weight)
    path.prove("a weighted sum of integers fits an int64", total_weight * max_magnitude < 1 << 63)


THEOREMS: dict[str, Callable[[ExecutionPath], None]] = {
    "complete graph": prove_complete_graph,
    "complete graph, curious": partial(prove_complete_graph, server=plans.CURIOUS),
    "mask graph": prove_mask_graph,
    "ring committee": prove_ring_committee,
    "float sum": prove_float_sum,
    "integer sum": prove_integer_sum,
}


def prove(theorem: str) -> Coverage:
    """Prove `theorem` on every path. The state count is the number of feasible paths that reach the end."""

    def is_feasible(choose: ChoiceFunction) -> bool:
        path = ExecutionPath(choose)
        try:
            THEOREMS[theorem](path)
        except PlanError:
            return False
        return bool(path.solver.check() == z3.sat)

    path_count = sum(iterate_outcomes(is_feasible))
    if not path_count:
        raise Inconclusive(f"no integers meet the assumptions of {theorem!r}")
    return Coverage(states=path_count)
