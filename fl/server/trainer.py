"""One training round: select a cohort, aggregate its updates, and apply the result to the model."""

import asyncio
from collections.abc import Callable

from secagg.fl.algorithms.factory import create_algorithm, create_selector
from secagg.fl.compression.compressor import Compressor
from secagg.fl.config.run_plan import RunPlan
from secagg.fl.rounds.progress import Progress
from secagg.fl.rounds.results import AggregationResult, RoundRecord
from secagg.fl.rounds.retries import partition_sites
from secagg.fl.rounds.train import LOSS_UNIT, CohortSample, TrainRequest
from secagg.fl.server.aggregation import create_aggregator
from secagg.fl.server.model_sync import ModelSynchronizer
from secagg.fl.server.retries import CohortRetention
from secagg.fl.server.secure_rounds import SecureRounds
from secagg.transport import Hub


class RoundTrainer:
    """Trains the model of `synchronizer`. `save_progress` makes `progress` durable.

    Attributes:
        charged_sites: Under DP, the caller adds the sites that the current round asks to upload.

    Raises:
        InputError: The settings do not suit the model.
    """

    def __init__(
        self,
        run_plan: RunPlan,
        progress: Progress,
        synchronizer: ModelSynchronizer,
        secure_rounds: SecureRounds,
        retention: CohortRetention,
        save_progress: Callable[[], None],
    ) -> None:
        self.charged_sites: set[str] = set()
        self._run_plan = run_plan
        self._config = run_plan.config
        self._progress = progress
        self._synchronizer = synchronizer
        self._model = synchronizer.model
        self._retention = retention
        self._save_progress = save_progress
        self._algorithm = create_algorithm(self._config, self._model.module)
        self._selector = create_selector(self._config, progress)
        self._aggregator = create_aggregator(run_plan, secure_rounds)
        self._compressor = Compressor(self._config, self._model.module, progress.arrays)
        self._sample = CohortSample([])
        self._begin_compression(1)
        run_plan.validate_layout(self._compressor.upload_spec.layout)  # before any site has connected

    async def select_cohort(self, hub: Hub, available: list[str]) -> None:
        """Select the cohort of the following calls to `train_round`, unless one is retained."""
        cohort_size = self._run_plan.get_cohort_size(len(available))
        if self._retention.groups:
            self._sample = await self._extend_retained_groups(hub, available, cohort_size)
        else:
            self._sample = await self._selector.select_cohort(hub, available, cohort_size)

    async def train_round(self, hub: Hub, record: RoundRecord) -> None:
        """Update the model and `record`, or raise `RoundAborted`."""
        self._use_retained_cohort()
        record.cohort = self._sample.cohort
        await self._synchronizer.synchronize(hub, record.cohort)
        await asyncio.to_thread(self._begin_compression, record.round)
        while True:
            request = await asyncio.to_thread(self._create_request, record)
            results = await self._aggregate_updates(hub, request)
            is_applied = await asyncio.to_thread(self._apply_results, results, request, record)
            if is_applied:
                return
            self._use_retained_cohort()
            self._compressor.discard_remainders()
            record.number = self._progress.allocate_round_number()

    async def _extend_retained_groups(self, hub: Hub, available: list[str], cohort_size: int) -> CohortSample:
        """Return the retained groups that are available, and other sites for the remaining groups of the cohort."""
        groups, free_names = partition_sites(self._retention.groups, available)
        repeated_names = [name for group in groups for name in group]
        new_group_count = max(self._run_plan.get_group_count(cohort_size) - len(groups), 0)
        count = max(cohort_size - len(repeated_names), new_group_count * self._config.aggregation.group_size)
        sample = await self._selector.select_cohort(hub, free_names, min(count, len(free_names)))
        return CohortSample(sorted(repeated_names + sample.cohort))

    def _use_retained_cohort(self) -> None:
        if self._progress.retained_sample and not self._retention.groups:
            self._sample = self._progress.retained_sample

    def _begin_compression(self, training_round: int) -> None:
        self._compressor.begin_round(training_round, self._sample, self._algorithm.create_layout(self._model.state))

    def _create_request(self, record: RoundRecord) -> TrainRequest:
        upload_spec = self._compressor.upload_spec
        run_fields = {
            "factors": self._sample.factors,
            "compression": upload_spec.compression,
            "run_id": self._progress.run_id,
            "study": self._config.study,
            "upload_seconds": float(self._config.network.upload_seconds),
        }
        round_config = self._algorithm.create_request(record.round).model_copy(update=run_fields)
        context = self._synchronizer.create_context(round_config, record.cohort)
        is_repeat = bool(self._retention.cohort)
        return TrainRequest(
            self._progress.run_id, record.number, context, upload_spec, is_repeat, self._retention.groups
        )

    async def _aggregate_updates(self, hub: Hub, request: TrainRequest) -> list[AggregationResult]:
        cohort = self._sample.cohort
        if not self._config.unit:
            if request.upload.quantization.probe:  # it holds only a norm, so the next sum may have other sites
                return await self._aggregator.aggregate(hub, request, cohort)
            with self._retention.guard_round(self._sample, self._config.is_robust):
                return await self._aggregator.aggregate(hub, request, cohort)
        # Counted and saved before the round, so that a crash can only overstate ε.
        self._progress.charged_round_counts.update(cohort)
        await asyncio.to_thread(self._save_progress)
        self.charged_sites.clear()
        try:
            return await self._aggregator.aggregate(hub, request, cohort)
        finally:
            self._progress.charged_round_counts.subtract(set(cohort) - self.charged_sites)

    def _apply_results(self, results: list[AggregationResult], request: TrainRequest, record: RoundRecord) -> bool:
        """Update the model, or return False if the round must be repeated with other lanes or another scale."""
        if not results:
            return False
        result = self._compressor.accept_result(self._algorithm.combine_results(results), request.context)
        if result is None:
            return False
        result = self._selector.reweight_result(result, self._sample)
        self._algorithm.apply_result(self._model.state, result, self._progress.arrays, record.round)
        if "loss" in result.mean:
            record.training_loss = int(result.mean["loss"]) / LOSS_UNIT
        record.clip_norm = self._run_plan.clip_norm
        record.included = result.included
        record.error_bound = result.error_bound
        self._progress.completed_rounds += 1
        self._retention.release_cohort()
        self._compressor.prune_for_round(record.round + 1)
        record.model_digest = self._model.get_snapshot().digest
        return True
