"""A training run: wait for sites, attempt rounds until the last one or the budget, and report the outcome."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Unpack

import safetensors.torch
from torch import Tensor

from secagg.errors import BudgetExhausted, RoundAborted
from secagg.fl.config.coordinator import Config
from secagg.fl.config.run_plan import RunPlan
from secagg.fl.model_serialization import compute_model_digest, serialize_model
from secagg.fl.rounds.progress import Progress
from secagg.fl.rounds.queries import UploadCountQuery
from secagg.fl.rounds.requests import pack_final_message
from secagg.fl.rounds.results import RoundRecord, Summary
from secagg.fl.server.budget import BudgetTracker
from secagg.fl.server.evaluation import Evaluator
from secagg.fl.server.model_sync import ModelQuery, ModelSynchronizer
from secagg.fl.server.normalization import Normalizer
from secagg.fl.server.retries import CohortRetention, RetryTracker
from secagg.fl.server.secure_rounds import SecureRounds
from secagg.fl.server.trainer import RoundTrainer
from secagg.fl.shared_model import SharedModel
from secagg.fl.storage.files import write_result
from secagg.fl.storage.output import save_model
from secagg.fl.task import Task
from secagg.protocol.identity import Roster
from secagg.protocol.messages import Phase
from secagg.transport import (
    Event,
    Hub,
    HubOptions,
    PhaseBegan,
    PhaseEnded,
    Reason,
    TransportError,
)

type Listener = Callable[[Event | RoundRecord], object]

BEST_MODEL_FILE_NAME = "best.safetensors"
_log = logging.getLogger(__name__)


class CoordinatorCallback:
    """Hooks for durability and auditing. Each does nothing by default, and an error in one ends the run."""

    def on_progress(self, coordinator: Coordinator) -> None:
        """Handle a change of the progress or the model that must survive a restart. It runs in a worker thread.

        Args:
            coordinator: The coordinator whose state changed.
        """

    def on_cohort_retained(self, coordinator: Coordinator) -> None:
        """Handle a new `progress.retained_sample`, which must survive a restart. It runs in the event loop.

        Without DP, this precedes the last phase of each new sum. The model is unchanged.

        Args:
            coordinator: The coordinator.
        """

    def on_model(self, coordinator: Coordinator, model: bytes) -> None:
        """Handle the model of a training or evaluation round, before its first request. It runs in a worker thread.

        Args:
            coordinator: The coordinator.
            model: The variables and the digest of the constants, as safetensors.
        """

    def on_charge(self, coordinator: Coordinator, sites: list[str]) -> None:
        """Handle a rise in the privacy cost of some sites.

        Args:
            coordinator: The coordinator, whose `epsilon` includes the charge.
            sites: The sites that are about to be asked to upload, or that reported forgotten uploads.
        """

    def on_budget_report(self, coordinator: Coordinator, steps_left: dict[str, int]) -> None:
        """Handle the report of sites under DP, before their first round with this coordinator.

        Args:
            coordinator: The coordinator.
            steps_left: For each site that reported, the number of this run's rounds that its budget can pay for.
        """

    def on_finish(self, coordinator: Coordinator, summary: Summary) -> None:
        """Handle the end of a run that completed at least one round.

        Args:
            coordinator: The coordinator, whose task holds the final model.
            summary: What `run` returns.
        """


class Coordinator:
    """Runs training among the sites of a roster.

    Args:
        config: The run's settings.
        roster: The sites and their public keys.
        task: The global model, which is trained in place, and optionally a test set.
        progress: The state to resume from, under the same `security` settings and number of rounds. It may come from
            a backup, so under DP a site must report its own upload count before it is in a cohort again.
        listeners: Functions that receive the hub's events and each `RoundRecord`, in order.
        callbacks: Hooks for durability and auditing.

    Raises:
        InputError: The settings do not suit the roster or the model.
    """

    def __init__(
        self,
        config: Config,
        roster: Roster,
        task: Task,
        *,
        progress: Progress | None = None,
        listeners: Iterable[Listener] = (),
        callbacks: Iterable[CoordinatorCallback] = (),
    ) -> None:
        self.config = config
        self.roster = roster
        self.task = task
        self.progress = progress or Progress()
        self.listeners = list(listeners)
        self.callbacks = list(callbacks)
        self.history: list[RoundRecord] = []
        self.run_plan = RunPlan(
            config, len(roster), self.progress.calibration, self.progress.min_colluders, self.progress.min_honest
        )
        self.progress.min_colluders = self.run_plan.min_colluders
        self.progress.min_honest = self.run_plan.min_honest
        self.model = SharedModel(task.model, [*task.statistics, *self.progress.statistic_names])
        if config.initial_weights and not self.progress.completed_rounds:
            self.model.load_file(config.initial_weights)
            self.progress.statistic_names = list(self.model.statistic_names)
        self._synchronizer = ModelSynchronizer(self.model, self.progress, config.network.deadlines, self._report_model)
        self._secure_rounds = SecureRounds(self.run_plan)
        self._retention = CohortRetention(self.run_plan, self.progress, roster.names, self._report_retention)
        self._trainer = RoundTrainer(
            self.run_plan, self.progress, self._synchronizer, self._secure_rounds, self._retention, self.save_progress
        )
        self._evaluator = Evaluator(
            self.run_plan, task, self.progress, self._synchronizer, self._secure_rounds, self.save_progress
        )
        self._normalizer = Normalizer(
            self.run_plan, self.progress, self._synchronizer, self._secure_rounds, self._retention
        )
        self._retries = RetryTracker(self.run_plan, self.progress)
        self._budget = BudgetTracker(self.run_plan, roster, self.progress)
        self._is_stop_requested = False
        self._is_resumed = progress is not None
        if config.unit:
            self.progress.calibration = (self.run_plan.noise_multiplier, self.run_plan.rounds_per_site)
        if self._is_resumed:
            self._budget.prepare_resume()

    @property
    def epsilon(self) -> float | None:
        """An upper bound on what any site has spent in this run, the current round included. None without DP."""
        guarantee = self._budget.compute_max_guarantee()
        return guarantee.epsilon if guarantee else None

    def create_hub(self, host: str, port: int, **options: Unpack[HubOptions]) -> Hub:
        """Create the hub that `run` needs.

        Args:
            host: The address to listen on.
            port: The port, or 0 for any free one.
            **options: The keywords of `Hub`, apart from `limits` and `on_event`.

        Returns:
            A hub that reports its events to this coordinator.

        Raises:
            TypeError: `options` has `limits` or `on_event`.
        """
        if "limits" in options or "on_event" in options:
            raise TypeError("create_hub takes no limits or on_event: use config.network.limits, or add a listener")
        options["limits"] = self.config.network.limits
        options["on_event"] = self._handle_event
        return Hub(self.roster, host, port, **options)

    async def run(self, hub: Hub) -> Summary:
        """Train until the last round or the privacy budget, and send the sites the final model.

        Args:
            hub: An open hub from `create_hub`.

        Returns:
            The outcome of the run.

        Raises:
            BudgetExhausted: The budget ended the run before any round was completed. The sites get no model.
            RoundAborted: More consecutive attempts failed than `max_retries` allows.
            TransportError: Too few sites connected within `wait_seconds`.
        """
        network = self.config.network
        await self._wait_for_roster(hub)
        abort = None
        while not (self._budget.has_run_ended or self._should_stop_early()):
            available = await self._wait_for_sites(hub)
            if await self._verify_upload_counts(hub):
                continue  # some of `available` may have no budget left
            if await self._normalizer.fit_layer(hub, available):
                await asyncio.to_thread(self.save_progress)
                continue  # `available` may be only the retained cohort of the layer's sum
            abort = await self._attempt_round(hub, self._retries.select_sites(available))
            try:
                self._retries.record_attempt(abort)
            except RoundAborted as error:
                self._retention.add_advice(error)
                raise
        await self._verify_upload_counts(hub)
        model = b""
        if self.progress.completed_rounds:
            await self._synchronizer.synchronize(hub, hub.connected)
            model = (await asyncio.to_thread(self.model.get_snapshot)).data
        await hub.finish(pack_final_message(self.progress.run_id, model), network.upload_seconds)
        if not model:
            cause = f"; these cannot pay for a round: {self._budget.describe_exhausted_sites()}"
            cause += f"; the last attempt ended with: {abort}" if abort else ""
            raise BudgetExhausted(f"no round was completed: too few sites have the privacy budget for this run{cause}")
        summary = await asyncio.to_thread(self._create_summary)
        for callback in self.callbacks:
            callback.on_finish(self, summary)
        return summary

    def request_stop(self) -> None:
        """End the run after the current round, as if it were the last. It may be called from any thread."""
        self._is_stop_requested = True

    def save_models(self, output_directory: Path) -> str:
        """Write the current model as model.safetensors and, if a round was evaluated, the best as best.safetensors.

        Args:
            output_directory: An existing directory. A different model in it is kept as a backup.

        Returns:
            The SHA-256 of model.safetensors, in hexadecimal.

        Raises:
            StorageError: A file cannot be written.
        """
        digest = save_model(output_directory, serialize_model(self.task.model))
        if best_weights := self._get_best_weights():
            write_result(output_directory / BEST_MODEL_FILE_NAME, safetensors.torch.save(best_weights))
        return digest

    def save_progress(self) -> None:
        """Pass the current progress and model to each callback's `on_progress`."""
        for callback in self.callbacks:
            callback.on_progress(self)

    async def _wait_for_roster(self, hub: Hub) -> None:
        """Wait for all sites until a timeout. The loop in `run` then requires only `min_available` of them."""
        timeout = self.config.network.wait_seconds
        if self._is_resumed:  # sites reconnect at different times, and none should miss a round or the model
            with suppress(TransportError):
                await hub.wait_for(len(self.roster), min(hub.limits.reconnect_seconds, timeout))
        if self.config.aggregation.min_available_clients is None and not self.progress.completed_rounds:
            with suppress(TransportError):
                await hub.wait_for(len(self.roster), timeout)

    async def _wait_for_sites(self, hub: Hub) -> list[str]:
        """Return the sites from which the next cohort is selected."""
        if self._retention.cohort:
            return await self._retention.wait_for_cohort(hub)
        candidates = self._budget.list_sites_with_budget()
        available = await hub.wait_for(self.run_plan.min_available, self.config.network.wait_seconds, among=candidates)
        return await self._retention.wait_for_groups(hub, available)

    async def _verify_upload_counts(self, hub: Hub) -> bool:
        """Ask new and unverified sites for their steps used and left. Return whether any site lost its budget."""
        query = self._budget.create_query(hub.connected)
        if query is None:
            return False
        candidates = self._budget.list_sites_with_budget()
        reported_counts = await hub.run_round(query, deadlines=self.config.network.deadlines)
        raised_counts = self._budget.apply_reported_counts(reported_counts)
        await asyncio.to_thread(self.save_progress)
        if raised_counts:
            self._report_charge(list(raised_counts))
            _log.warning(
                "the run resumed from an outdated state, and ε now includes the uploads that sites report: %.300s",
                ", ".join(f"{name}: {count}" for name, count in raised_counts.items()),
            )
        for callback in self.callbacks:
            callback.on_budget_report(self, {name: counts.left for name, counts in reported_counts.items()})
        return candidates != self._budget.list_sites_with_budget()

    async def _attempt_round(self, hub: Hub, available: list[str]) -> RoundAborted | None:
        start_time = time.monotonic()
        record = RoundRecord(self.progress.completed_rounds + 1, self.progress.allocate_round_number())
        self.progress.last_record = record
        abort = None
        try:
            if not self._retention.cohort:
                await self._trainer.select_cohort(hub, self._budget.select_verified_sites(available))
            await self._trainer.train_round(hub, record)
        except RoundAborted as error:
            abort = error
            record.aborted = str(abort)
        self._budget.mark_exhausted_sites(name for name in record.cohort if hub.refusals.get(name) is Reason.BUDGET)
        record.seconds = time.monotonic() - start_time
        try:
            if not abort and (self._evaluator.is_due(record.round) or self._is_stop_requested):
                await self._evaluator.evaluate_round(hub, record)
        finally:
            await asyncio.to_thread(self.save_progress)
        record.epsilon = self.epsilon
        self.history.append(record)
        self._notify_listeners(record)
        return abort

    def _should_stop_early(self) -> bool:
        has_model = self.progress.completed_rounds > 0
        return has_model and (self._is_stop_requested or self._evaluator.should_stop_early())

    def _get_best_weights(self) -> dict[str, Tensor] | None:
        return self.model.create_state_dict(self.progress.best_model) if self.progress.best_model else None

    def _create_summary(self) -> Summary:
        site_metrics = self.progress.last_record.site_metrics
        metrics = self.progress.last_record.metrics or self._evaluator.evaluate_locally()
        stopped = "early" if self._should_stop_early() else "budget"
        is_complete = self.progress.completed_rounds >= self.config.aggregation.num_rounds
        return Summary(
            rounds=self.progress.completed_rounds,
            stopped="finished" if is_complete else stopped,
            accuracy=(metrics or site_metrics).get("accuracy"),
            loss=(metrics or site_metrics).get("loss"),
            privacy=self._budget.compute_max_guarantee(),
            site_epsilons=self._budget.compute_site_epsilons(),
            exposure=self.run_plan.exposure,
            model_digest=compute_model_digest(self.task.model),
            history=self.history,
            unverified_sites=list(self.progress.unverified_sites),
            metrics=metrics,
            site_metrics=site_metrics,
            best_round=self.progress.best_round or None,
            best_weights=self._get_best_weights(),
        )

    def _handle_event(self, event: Event) -> None:
        self._synchronizer.handle_event(event)
        self._secure_rounds.handle_event(event)
        self._retention.handle_event(event)
        if isinstance(event, PhaseEnded) and not isinstance(event.machine, UploadCountQuery):
            self._record_phase(event)
        if isinstance(event, PhaseBegan | PhaseEnded) and isinstance(event.machine, ModelQuery):
            return  # not a phase of a round
        if isinstance(event, PhaseBegan) and event.phase is Phase.UPLOAD and self.config.unit:
            self._trainer.charged_sites.update(event.sites)
            self._report_charge(list(event.sites))
        self._notify_listeners(event)

    def _record_phase(self, event: PhaseEnded) -> None:
        record = self.progress.last_record
        record.bytes_in += event.bytes_in
        record.bytes_out += event.bytes_out
        if record.evaluation_number is None and not isinstance(event.machine, ModelQuery):
            record.missing |= dict.fromkeys(event.missing, event.phase.value)
            record.phase_seconds[event.phase.value] = max(record.phase_seconds.get(event.phase, 0), event.seconds)

    def _report_retention(self) -> None:
        for callback in self.callbacks:
            callback.on_cohort_retained(self)

    def _report_model(self, model: bytes) -> None:
        for callback in self.callbacks:
            callback.on_model(self, model)

    def _report_charge(self, sites: list[str]) -> None:
        for callback in self.callbacks:
            callback.on_charge(self, sites)

    def _notify_listeners(self, event: Event | RoundRecord) -> None:
        for listener in self.listeners:
            listener(event)
