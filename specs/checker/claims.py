"""Explores cohorts too large for the full search: every U2 and U3 that the server can claim, with every colluder set.

The quorum lets the server certify only one U2 and U3. So here the clients receive the same sets, with a valid
certificate. With `has_split_view`, any one client may have uploaded under any other U2.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

from secagg import ProtocolViolation
from secagg.protocol.index_set import IndexSet
from specs.checker.invariants import PROGRESS, check_with_colluders
from specs.checker.replay import replay_trace
from specs.checker.requests import RequestBuilder, list_subsets
from specs.checker.scenario import SearchScenario
from specs.checker.search import Coverage, Violation
from specs.checker.symbolic import TermRegistry
from specs.checker.symbolic_client import EncodedRequest, Step, SymbolicClient, collect_facts

_REPLAY_COUNT = 3


def explore_claims(scenario: SearchScenario) -> Coverage:
    sum_count = 0
    with scenario.patch_plan_sizes():
        search = ClaimSearch(scenario)
        for trace in search.iterate_traces():
            sum_count += search.check_trace(trace)
            if search.coverage.replays < _REPLAY_COUNT:
                replay_trace(scenario, trace)
                search.coverage.replays += 1
    if not sum_count:
        raise Violation(PROGRESS, "no claim yields a sum")
    return search.coverage


class ClaimSearch:
    def __init__(self, scenario: SearchScenario) -> None:
        self.coverage = Coverage()
        self._scenario = scenario
        self._registry = TermRegistry(scenario.identities)
        (self._round,) = scenario.create_rounds()
        indices = range(scenario.client_count)
        self._colluder_sets = scenario.list_colluder_sets(self._round)
        self._clients = [SymbolicClient(scenario, self._registry, index, self.coverage) for index in indices]
        self._builders = [RequestBuilder(self._round, index) for index in indices]
        subsets = list_subsets(scenario.client_count)
        self._admissible_sets = [subset for subset in subsets if self._round.graph.is_admissible(subset)]
        self._advertise_steps = [
            client.process_request(client.initial_state, frozenset(), builder.build_announcement())
            for client, builder in zip(self._clients, self._builders, strict=True)
        ]
        keys = {step.client_index: step.advertised_keys for step in self._advertise_steps}
        self._share_steps = self._send_requests(
            (step, self._builders[step.client_index].build_share_request(subsets[0], keys))
            for step in self._advertise_steps
        )
        self._collect_uploads_cached = cache(self._collect_uploads)

    def check_trace(self, trace: list[Step]) -> int:
        """Raise a `Violation`, or return the number of colluder sets with which the server derives a sum."""
        facts = collect_facts(trace)
        sum_count = 0
        for colluders in self._colluder_sets:
            self.coverage.count_state()
            try:
                sum_count += check_with_colluders(facts, self._registry, self._scenario.min_honest, colluders)
            except Violation as violation:
                replay_trace(self._scenario, trace)
                ring = [] if self._round.plan.is_complete else [f"the ring is {self._round.graph.ring.tolist()}"]
                raise violation.prepend_trace([*ring, *trace]) from None
        return sum_count

    def iterate_traces(self) -> Iterator[list[Step]]:
        """Yield a trace for each assignment of U2 to the clients, and for each U3 that one of them then accepts."""
        committee = self._round.graph.committee
        for upload_steps, other_view_steps in self._iterate_uploads():
            prefix = [*self._advertise_steps, *self._share_steps, *upload_steps, *other_view_steps]
            self._registry.available_terms = collect_facts(prefix)
            yield prefix
            non_committee_steps = [step for step in upload_steps if step.client_index not in committee]
            for uploaders in self._admissible_sets:
                confirm_request = self._builders[0].build_confirm_request(uploaders)
                confirm_steps = self._send_requests((step, confirm_request) for step in upload_steps)
                unmask_steps = self._send_requests(
                    (step, self._builders[step.client_index].build_unmask_request(uploaders, committee))
                    for step in confirm_steps + non_committee_steps
                )
                if confirm_steps or unmask_steps:
                    yield prefix + confirm_steps + unmask_steps

    def _iterate_uploads(self) -> Iterator[tuple[list[Step], list[Step]]]:
        """Yield the uploads under the certified U2, and the upload under another U2, if there is one."""
        for certified_index in range(len(self._admissible_sets)):
            upload_steps = self._collect_uploads_cached(certified_index)
            yield upload_steps, []
            for other_index in range(len(self._admissible_sets)) if self._scenario.has_split_view else ():
                for other_step in self._collect_uploads_cached(other_index) if other_index != certified_index else ():
                    yield [step for step in upload_steps if step.client_index != other_step.client_index], [other_step]

    def _collect_uploads(self, set_index: int) -> list[Step]:
        sharers: IndexSet = self._admissible_sets[set_index]
        return self._send_requests(
            (step, self._builders[step.client_index].build_upload_request(sharers)) for step in self._share_steps
        )

    def _send_requests(self, requests: Iterable[tuple[Step, EncodedRequest]]) -> list[Step]:
        """Send each request to the client after its paired step, and return the steps of the clients that accept."""
        steps = []
        for step, request in requests:
            with suppress(ProtocolViolation):
                client = self._clients[step.client_index]
                steps.append(client.process_request(step.state_after, step.store_after, request))
        return steps
