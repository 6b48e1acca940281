"""Explores every combination of the honest clients' transitions that a malicious server can cause."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from random import Random

from specs.checker.invariants import PROGRESS, Fact, check_transcript
from specs.checker.replay import replay_trace
from specs.checker.scenario import SearchScenario
from specs.checker.search import Coverage, Violation
from specs.checker.symbolic_client import Step
from specs.checker.unfolding import Node, Transition, Unfolding

Run = tuple[frozenset[Fact], tuple[Step, ...]]
_REPLAY_SAMPLE_COUNT = 10  # Applies separately to the runs that yield a sum and to those that do not.


def explore_malicious(scenario: SearchScenario) -> Coverage:
    """Check the transcript of every run of a recovery round."""
    colluders = frozenset(scenario.colluders or range(scenario.colluder_count))
    coverage = Coverage()
    rng = Random(0)
    samples: dict[bool, list[tuple[float, tuple[Step, ...]]]] = {True: [], False: []}
    with scenario.patch_plan_sizes():
        unfolding = Unfolding(scenario, colluders, coverage)
        for facts, trace in ProductSearch(coverage).iterate_runs(unfolding.roots):
            try:
                has_sum = check_transcript(facts, unfolding.registry, scenario.min_honest) > 0
            except Violation as violation:
                replay_trace(scenario, trace)
                raise violation.prepend_trace(trace) from None
            samples[has_sum] = sorted([*samples[has_sum], (rng.random(), trace)])[:_REPLAY_SAMPLE_COUNT]
        if not samples[True]:
            raise Violation(PROGRESS, "no run yields a sum")
        for _, trace in samples[True] + samples[False]:
            replay_trace(scenario, trace)
            coverage.replays += 1
    return coverage


class ProductSearch:
    """Advances all clients one stage at a time, and skips each transition that another dominates."""

    def __init__(self, coverage: Coverage) -> None:
        self._coverage = coverage
        self._can_simulate_cached = cache(self._can_simulate)
        self._remove_dominated_cached = cache(self._remove_dominated)

    def iterate_runs(
        self, nodes: list[Node], facts: frozenset[Fact] = frozenset(), trace: tuple[Step, ...] = ()
    ) -> Iterator[Run]:
        """Yield the facts and the trace of each complete run from `nodes`, which has one node for each client."""
        self._coverage.count_state()
        if not nodes[0].transitions:
            yield facts, trace
            return
        options = []
        for node in nodes:
            enabled = [transition for transition in node.transitions if transition.required_terms <= facts]
            options.append(self._remove_dominated_cached(tuple(enabled)))
        for transitions in product(*options):
            next_nodes = [transition.target for transition in transitions]
            next_facts = facts.union(*[transition.revealed_facts for transition in transitions])
            steps = [transition.step for transition in transitions if transition.step]
            yield from self.iterate_runs(next_nodes, next_facts, (*trace, *steps))

    def _remove_dominated(self, transitions: tuple[Transition, ...]) -> list[Transition]:
        maximal: list[Transition] = []
        for candidate in transitions:
            if not any(self._is_dominant(other, candidate) for other in maximal):
                maximal = [other for other in maximal if not self._is_dominant(candidate, other)]
                maximal.append(candidate)
        return maximal

    def _is_dominant(self, transition: Transition, other: Transition) -> bool:
        """Return whether `transition` reveals every fact that `other` does, both now and in later stages."""
        return transition.revealed_facts >= other.revealed_facts and self._can_simulate_cached(
            transition.target, other.target
        )

    def _can_simulate(self, node: Node, other_node: Node) -> bool:
        """Return whether each transition of `other_node` is dominated by one of `node` that requires no more terms."""
        return node is other_node or all(
            any(
                transition.required_terms <= other.required_terms and self._is_dominant(transition, other)
                for transition in node.transitions
            )
            for other in other_node.transitions
        )
