"""Every behaviour that the server can cause in each honest client, computed for one client at a time.

The server may send a request to any state that the client has saved, including the initial one, with the current store.
That rule covers duplicates, reordering, replays and restarts.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from secagg import OutOfTurn, Phase, SecAggError
from secagg.crypto.primitives import KEY_BYTES
from secagg.protocol.messages import PHASES
from specs.checker.invariants import SINGLE_REPLY, Fact
from specs.checker.requests import RequestBuilder
from specs.checker.scenario import SearchScenario, create_entropy
from specs.checker.search import ChoiceFunction, Coverage, Inconclusive, Violation, iterate_outcomes
from specs.checker.symbolic import SymbolicPrimitives, Term, TermRegistry
from specs.checker.symbolic_client import EncodedRequest, SavedState, Step, StoreSnapshot, SymbolicClient

Stage = tuple[int, Phase]  # A round number and a phase.


@dataclass(eq=False)
class Node:
    """The saved states and the store of one client before one stage."""

    saved_states: tuple[SavedState, ...]
    store_snapshot: StoreSnapshot = frozenset()
    trace: tuple[Step, ...] = ()  # One path to this node.
    transitions: list[Transition] = field(default_factory=list)


@dataclass(eq=False)
class Transition:
    """An edge to `target`: the step of one client in one stage, with the terms that it requires and reveals."""

    target: Node
    step: Step | None = None  # None if the client receives no request, rejects it, or has dropped out.
    required_terms: frozenset[Term] = frozenset()
    revealed_facts: frozenset[Fact] = frozenset()


class Unfolding:
    """The transition graph of each honest client. `roots` lists their initial nodes."""

    def __init__(self, scenario: SearchScenario, colluders: frozenset[int], coverage: Coverage) -> None:
        self.registry = TermRegistry(scenario.identities[client_index] for client_index in colluders)
        self._scenario = scenario
        self._coverage = coverage
        self._rounds = scenario.create_rounds()
        self._clients = [
            SymbolicClient(scenario, self.registry, client_index, coverage)
            for client_index in range(scenario.client_count)
            if client_index not in colluders
        ]
        self._request_cache: dict[tuple[int, bytes, Phase], list[EncodedRequest]] = {}
        self._step_cache: dict[tuple[SavedState, StoreSnapshot, Stage], list[Step]] = {}
        self._key_options = self._list_key_options()
        self.roots = [Node((client.initial_state,)) for client in self._clients]
        self._expand_stages()

    def _list_key_options(self) -> dict[int, list[bytes]]:
        """List the keys that may be presented for each client: the server's, any honest ones of any round, or a mix."""
        honest_keys: dict[bytes, None] = {}
        for client in self._clients:
            for secure_round in self._rounds:
                with suppress(SecAggError):
                    announcement = RequestBuilder(secure_round, client.client_index).build_announcement()
                    step = client.process_request(client.initial_state, frozenset(), announcement)
                    honest_keys[step.advertised_keys] = None
        entropy = create_entropy("the server's keys")
        primitives = SymbolicPrimitives(self.registry)
        key_options = {}
        for client_index in range(self._scenario.client_count):
            channel_key = primitives.public_key(entropy(KEY_BYTES))
            mask_key = primitives.public_key(entropy(KEY_BYTES))
            mixed_keys = [channel_key + keys[KEY_BYTES:] for keys in honest_keys]
            key_options[client_index] = [channel_key + mask_key, *honest_keys, *mixed_keys]
        return key_options

    def _expand_stages(self) -> None:
        round_numbers = sorted(set(self._scenario.round_numbers))
        stages = [(round_number, phase) for round_number in round_numbers for phase in PHASES]
        layers = {client: [root] for client, root in zip(self._clients, self.roots, strict=True)}
        valid_values = self.registry.valid_values
        for stage_index, stage in enumerate(stages):
            value_counts = {query: len(values) for query, values in valid_values.items()}
            layers = {client: self._expand_layer(client, layer, stage) for client, layer in layers.items()}
            for client, layer in layers.items():
                for node in layer:
                    self._check_stage_order(client, node, stages[: stage_index + 1])
            for query in self.registry.placeholder_queries:
                if len(valid_values[query]) != value_counts.get(query, 0):
                    raise Inconclusive(f"a reply in stage {stage} is usable before the next: stages cannot be ordered")

    def _expand_layer(self, client: SymbolicClient, layer: list[Node], stage: Stage) -> list[Node]:
        """Add the transitions of `stage` to each node of `layer`, and return their targets."""
        next_layer: dict[tuple[tuple[SavedState, ...], StoreSnapshot], Node] = {}

        def get_or_create_node(
            saved_states: tuple[SavedState, ...], store_snapshot: StoreSnapshot, trace: tuple[Step, ...]
        ) -> Node:
            key = (saved_states, store_snapshot)
            if key not in next_layer:
                self._coverage.count_state()
                next_layer[key] = Node(saved_states, store_snapshot, trace)
            return next_layer[key]

        for node in layer:
            for step in self._iterate_node_steps(client, node, stage):
                target = get_or_create_node(
                    (*node.saved_states, step.state_after), step.store_after, (*node.trace, step)
                )
                node.transitions.append(Transition(target, step, step.required_terms, step.revealed_facts))
            node.transitions.append(Transition(get_or_create_node(node.saved_states, node.store_snapshot, node.trace)))
        return list(next_layer.values())

    def _check_stage_order(self, client: SymbolicClient, node: Node, past_stages: list[Stage]) -> None:
        """Check that no saved state of `node` replies in the stage of its last reply, or in an earlier one."""
        if not node.trace:
            return
        last_request = node.trace[-1].request
        last_stage = (last_request.secure_round.number, last_request.message.phase)
        for stage in past_stages[: past_stages.index(last_stage) + 1]:
            for step in self._iterate_node_steps(client, node, stage):
                detail = f"a copy of client {client.client_index} answers {stage[1]} again, or out of order"
                raise Violation(SINGLE_REPLY, detail, [*node.trace, step])

    def _iterate_node_steps(self, client: SymbolicClient, node: Node, stage: Stage) -> Iterator[Step]:
        """Yield one step for each distinct effect that a saved state of `node` can have in `stage`."""
        for saved_state in node.saved_states:
            key = (saved_state, node.store_snapshot, stage)
            if key not in self._step_cache:
                steps = self._iterate_state_steps(client, saved_state, node.store_snapshot, stage)
                distinct_steps = {(step.required_terms, step.revealed_facts, step.state_after): step for step in steps}
                self._step_cache[key] = list(distinct_steps.values())
            yield from self._step_cache[key]

    def _iterate_state_steps(
        self, client: SymbolicClient, saved_state: SavedState, store_snapshot: StoreSnapshot, stage: Stage
    ) -> Iterator[Step]:
        """Send `saved_state` every request of `stage`, with every substitution, and yield those that it accepts."""

        def try_request(request: EncodedRequest, choose_option: ChoiceFunction) -> Step | None:
            try:
                return client.process_request(saved_state, store_snapshot, request, choose_option)
            except OutOfTurn:
                raise
            except SecAggError:
                if client.store_snapshot != store_snapshot:
                    raise Inconclusive(f"a rejection in stage {stage} must not change the store") from None
                return None

        round_number, phase = stage
        for secure_round in self._rounds:
            if secure_round.number != round_number:
                continue
            key = (client.client_index, secure_round.id, phase)
            if key not in self._request_cache:
                builder = RequestBuilder(secure_round, client.client_index)
                self._request_cache[key] = list(builder.iterate_requests(phase, self._key_options))
            # `OutOfTurn` depends only on the phase and the round, so either all requests raise it or none does.
            with suppress(OutOfTurn):
                for request in self._request_cache[key]:
                    yield from filter(None, iterate_outcomes(partial(try_request, request)))
