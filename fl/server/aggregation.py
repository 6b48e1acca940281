"""Aggregators collect a cohort's updates as one secure sum, as sums of groups, or in plaintext."""

import asyncio
from abc import ABC, abstractmethod

import numpy as np

from secagg.dp import central_round
from secagg.encoding.base import Aggregate, Encoding
from secagg.encoding.quantized import QuantizedAggregate
from secagg.encoding.selection import EncodingSelector, RoundAttempt
from secagg.errors import RoundAborted
from secagg.fl.config.run_plan import RunPlan
from secagg.fl.rounds.plaintext import create_plaintext_server
from secagg.fl.rounds.results import AggregationResult
from secagg.fl.rounds.retries import create_repeat_threat, partition_sites
from secagg.fl.rounds.train import TrainRequest
from secagg.fl.server.secure_rounds import SecureRounds
from secagg.planning.plans import ThreatModel
from secagg.protocol.messages import Phase
from secagg.transport import Hub


class Aggregator(ABC):
    """Runs one protocol round for a request. It does not depend on the algorithm."""

    def __init__(self, run_plan: RunPlan, secure_rounds: SecureRounds) -> None:
        self._run_plan = run_plan
        self._secure_rounds = secure_rounds
        self._deadlines = run_plan.config.network.deadlines

    @abstractmethod
    async def aggregate(self, hub: Hub, request: TrainRequest, cohort: list[str]) -> list[AggregationResult]:
        """Return each aggregate that the coordinator learns, or raise `RoundAborted`.

        An empty list means that the lanes were too narrow: call again, with a new round number.
        """

    def _create_encoding(self, request: TrainRequest, cohort: list[str]) -> Encoding:
        upload = request.upload
        return self._run_plan.create_encoding(upload.layout, request.run_id, len(cohort), upload.quantization)


class SecureAggregator(Aggregator):
    """Gives one secure mean of the whole cohort, in lanes sized for the total weight of the last round."""

    def __init__(self, run_plan: RunPlan, secure_rounds: SecureRounds) -> None:
        super().__init__(run_plan, secure_rounds)
        self._selector = EncodingSelector()
        self._repeat: RoundAttempt | None = None

    async def aggregate(self, hub: Hub, request: TrainRequest, cohort: list[str]) -> list[AggregationResult]:
        repeat = self._repeat
        self._repeat = None
        encoding = self._create_encoding(request, cohort)
        threat = create_repeat_threat(self._run_plan.threat) if request.is_repeat else self._run_plan.threat
        attempt = repeat or self._selector.create_attempt(encoding, cohort, threat)
        try:
            aggregate = await self._secure_rounds.run_round(
                hub, attempt.encoding, request.round_number, list(attempt.cohort), request.context, attempt.threat
            )
        except RoundAborted as abort:
            if repeat is None:
                raise
            aggregate = self._selector.recover_result(abort)
        else:
            self._repeat = self._selector.review_result(attempt, aggregate)
        return [] if self._repeat else [await asyncio.to_thread(_convert_aggregate, aggregate)]


class GroupedAggregator(Aggregator):
    """Gives a secure mean of each group that finishes: the retained groups, and random ones of the other sites."""

    async def aggregate(self, hub: Hub, request: TrainRequest, cohort: list[str]) -> list[AggregationResult]:
        async def aggregate_group(group: list[str], threat: ThreatModel) -> AggregationResult:
            encoding = self._create_encoding(request, group)
            aggregate = await self._secure_rounds.run_round(
                hub, encoding, request.round_number, group, request.context, threat
            )
            return await asyncio.to_thread(_convert_aggregate, aggregate)

        threat = self._run_plan.threat
        repeated_groups, free_names = partition_sites(request.retained_groups, cohort)
        shuffled_names = [free_names[index] for index in np.random.default_rng().permutation(len(free_names))]
        group_count = self._run_plan.get_group_count(len(free_names))
        rounds = [aggregate_group(group, create_repeat_threat(threat)) for group in repeated_groups]
        rounds += [aggregate_group(shuffled_names[index::group_count], threat) for index in range(group_count)]
        results = []
        for outcome in await asyncio.gather(*rounds, return_exceptions=True):
            if not isinstance(outcome, BaseException):
                results.append(outcome)
            elif not isinstance(outcome, RoundAborted):
                raise outcome
        if not results:
            raise RoundAborted(Phase.UNMASK, 0, self._run_plan.config.aggregation.min_row_count, "no group finished")
        return results


class PlaintextAggregator(Aggregator):
    """Gives each site's own update or, under central DP, their noisy mean."""

    async def aggregate(self, hub: Hub, request: TrainRequest, cohort: list[str]) -> list[AggregationResult]:
        layout = request.upload.layout
        is_noisy = self._run_plan.config.unit is not None
        server = create_plaintext_server(cohort, layout, is_noisy)
        updates = await hub.run_round(server, request.context, self._deadlines)
        if not is_noisy:
            return [AggregationResult([name], update.weight, 0.0, update.values) for name, update in updates.items()]
        encoding = self._run_plan.create_noisy_encoding(layout, request.run_id, len(cohort))
        return [_convert_aggregate(await asyncio.to_thread(central_round, encoding, updates))]


def create_aggregator(run_plan: RunPlan, secure_rounds: SecureRounds) -> Aggregator:
    """Return the aggregator that the run's settings require."""
    if not run_plan.config.is_secure:
        return PlaintextAggregator(run_plan, secure_rounds)
    return (GroupedAggregator if run_plan.config.is_robust else SecureAggregator)(run_plan, secure_rounds)


def _convert_aggregate(aggregate: Aggregate) -> AggregationResult:
    norm = aggregate.norm if isinstance(aggregate, QuantizedAggregate) else 0.0
    error_bound = aggregate.error_bounds["update"]
    return AggregationResult(aggregate.included, aggregate.total_weight, error_bound, aggregate.mean, norm)
