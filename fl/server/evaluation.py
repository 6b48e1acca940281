"""Evaluates the global model at the coordinator and at the sites, and keeps the best round's model."""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping

from secagg.dp.mechanisms.statistic import Statistic
from secagg.encoding.base import Encoding
from secagg.errors import InputError, PlanError, RoundAborted
from secagg.fl.config.run_plan import RunPlan
from secagg.fl.data import is_split
from secagg.fl.evaluation import Evaluation, compute_evaluation, create_sums_encoding, evaluate_task
from secagg.fl.private_evaluation import EVALUATION_TERM_COUNT, estimate_metrics
from secagg.fl.rounds.progress import Progress
from secagg.fl.rounds.results import RoundRecord
from secagg.fl.rounds.train import create_statistic_config
from secagg.fl.server.model_sync import ModelSynchronizer
from secagg.fl.server.secure_rounds import SecureRounds
from secagg.fl.task import Task
from secagg.planning.plans import plan
from secagg.transport import Hub

_DEFAULT_EVALUATION_COUNT = 50  # in a run
_log = logging.getLogger(__name__)


class Evaluator:
    """Computes the metrics of `task`. `save_progress` makes `progress` durable.

    Raises:
        InputError: A metric of `task` cannot be summed, or the monitored metric is not one of them.
    """

    def __init__(
        self,
        run_plan: RunPlan,
        task: Task,
        progress: Progress,
        synchronizer: ModelSynchronizer,
        secure_rounds: SecureRounds,
        save_progress: Callable[[], None],
    ) -> None:
        self._progress = progress
        self._synchronizer = synchronizer
        self._run_plan = run_plan
        self._settings = run_plan.config.aggregation
        self._task = task
        self._secure_rounds = secure_rounds
        self._save_progress = save_progress
        self._encoding = create_sums_encoding(task)
        self._last_warning = ""
        self._has_warned_about_metric = False
        names = ("loss", "accuracy", *task.metrics)
        if not self._settings.monitored_metric.startswith(names):  # a metric with several values appends to its name
            raise InputError(
                f"aggregation.minimize or maximize is {self._settings.monitored_metric!r:.60}; "
                f"expected one of {', '.join(names)}"
            )
        if progress.last_record.site_metrics:  # a checkpoint precedes them, so its best model may be outdated
            self._update_best_model(progress.last_record)

    def is_due(self, training_round: int) -> bool:
        """Return whether the model is evaluated after `training_round`."""
        if self._is_private_evaluation_due(training_round):
            return True
        round_count = self._settings.num_rounds
        interval = self._settings.evaluate_every or max(1, round_count // _DEFAULT_EVALUATION_COUNT)
        return training_round % interval == 0 or training_round == round_count

    def evaluate_locally(self) -> dict[str, float]:
        """Return the metrics on the coordinator's own test set, if it has one. A list of them is the sites'."""
        test = self._task.test
        return {} if test is None or is_split(test) else _list_metrics(evaluate_task(self._task, test))

    async def evaluate_round(self, hub: Hub, record: RoundRecord) -> None:
        """Add the current model's metrics to `record`, and keep the model if it is the best so far."""
        record.metrics = await asyncio.to_thread(self.evaluate_locally)
        await asyncio.to_thread(self._record_metrics, record)  # the sites' evaluation begins with a checkpoint
        if not self._run_plan.config.unit or self._is_private_evaluation_due(record.round):
            record.site_metrics = await self._evaluate_at_sites(hub, record)
            await asyncio.to_thread(self._record_metrics, record)

    def should_stop_early(self) -> bool:
        """Return whether the last round was evaluated, and is `early_stopping_rounds` or more after the best one."""
        record = self._progress.last_record
        round_limit = self._settings.early_stopping_rounds
        if round_limit is None or self._get_monitored_value(record) is None:
            return False
        return record.round - self._progress.best_round >= round_limit

    def _is_private_evaluation_due(self, training_round: int) -> bool:
        """The run's ε covers only the planned evaluations, which are evenly spaced and end with the last round."""
        config = self._run_plan.config
        count = (config.unit and config.security.differential_privacy.evaluations) or 0
        if not count:
            return False
        round_count = min(self._settings.num_rounds, self._run_plan.rounds_per_site)
        is_due = training_round * count // round_count > (training_round - 1) * count // round_count
        return is_due and training_round <= round_count

    async def _evaluate_at_sites(self, hub: Hub, record: RoundRecord) -> dict[str, float]:
        """An abort is not retried, so there are never two sums for one model whose difference is a site's metrics."""
        await self._synchronizer.synchronize(hub, hub.connected)
        sites = self._synchronizer.list_evaluating_sites(hub.connected)
        if not sites:
            return {}
        try:
            round_plan = plan(len(sites), self._run_plan.threat, self._run_plan.site_count)
        except PlanError:
            self._warn_once(f"only {len(sites)} of the sites have a test set, too few to hide each one's metrics")
            return {}
        number = self._progress.allocate_round_number()
        record.evaluation_number = number
        # Otherwise a coordinator that is killed here repeats the round, and then evaluates it with other sites.
        await asyncio.to_thread(self._save_progress)
        round_config = create_statistic_config(self._run_plan.config, self._progress.run_id, record.round, "evaluate")
        encoding: Encoding = self._encoding
        if self._run_plan.config.unit:
            name = f"evaluation-{record.round}"
            encoding = self._run_plan.create_statistic_encoding(EVALUATION_TERM_COUNT, name, self._progress.run_id)
        context = await asyncio.to_thread(self._synchronizer.create_context, round_config, sites)
        try:
            aggregate = await self._secure_rounds.run_round(hub, encoding, number, sites, context)
        except RoundAborted as abort:
            self._warn_once(str(abort))
            return {}
        self._synchronizer.record_model_holders(aggregate.included)
        if isinstance(encoding, Statistic):
            deviation = encoding.get_noise_deviation(round_plan, len(aggregate.included))
            metrics = estimate_metrics(aggregate.sum, round_config.max_loss, deviation)
            if not metrics:
                self._warn_once("the sites have too few test records for the noise: lower `evaluations`")
            return metrics
        return _list_metrics(await asyncio.to_thread(compute_evaluation, self._task, aggregate.sum))

    def _record_metrics(self, record: RoundRecord) -> None:
        metrics = record.metrics or record.site_metrics
        record.loss = metrics.get("loss")
        record.accuracy = metrics.get("accuracy")
        self._update_best_model(record)

    def _update_best_model(self, record: RoundRecord) -> None:
        value = self._get_monitored_value(record)
        names = record.metrics or record.site_metrics
        if value is None and names and not self._has_warned_about_metric:
            self._has_warned_about_metric = True
            _log.warning(
                "no best round and no early stopping: the monitored metric %.60r is not one of %.300s",
                self._settings.monitored_metric,
                ", ".join(names),
            )
        if value is None or math.isnan(value):
            return
        progress = self._progress
        best_value = progress.best_value
        if best_value is None or (value > best_value if self._settings.maximize else value < best_value):
            progress.best_round = record.round
            progress.best_value = value
            progress.best_model = self._synchronizer.model.get_snapshot().data

    def _get_monitored_value(self, record: RoundRecord) -> float | None:
        return (record.metrics or record.site_metrics).get(self._settings.monitored_metric)

    def _warn_once(self, cause: str) -> None:
        if cause != self._last_warning:
            _log.warning("no evaluation at the sites: %s", cause)
        self._last_warning = cause


def _list_metrics(evaluation: Evaluation) -> dict[str, float]:
    metrics: Mapping[str, float | None] = {"loss": evaluation.loss, "accuracy": evaluation.accuracy}
    return {name: value for name, value in metrics.items() if value is not None} | evaluation.metrics
