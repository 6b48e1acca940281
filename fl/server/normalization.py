"""Fills the model's `Normalize` layer from one secure round, before training."""

import asyncio

import numpy as np

from secagg.dp.mechanisms.statistic import Statistic
from secagg.encoding.base import Encoding
from secagg.encoding.fixed_point import FixedPoint
from secagg.encoding.tensors import Array, Layout
from secagg.errors import InputError, RoundAborted
from secagg.fl.config.run_plan import RunPlan
from secagg.fl.normalization import apply_normalization_sums, count_normalization_terms, find_normalization
from secagg.fl.rounds.progress import Progress
from secagg.fl.rounds.train import CohortSample, create_statistic_config
from secagg.fl.server.model_sync import ModelSynchronizer
from secagg.fl.server.retries import CohortRetention
from secagg.fl.server.secure_rounds import SecureRounds
from secagg.planning.plans import plan
from secagg.transport import Hub

_ARRAY_KEY = "normalization"
_MAX_SUM = 2.0**40  # each record's term is at most 1
_PRECISION = 2.0**-60


class Normalizer:
    """Does nothing unless the model has a `Normalize` layer that is not yet fitted.

    Raises:
        InputError: The run's settings do not allow the round that the layer needs, or budget for a needless one.
    """

    def __init__(
        self,
        run_plan: RunPlan,
        progress: Progress,
        synchronizer: ModelSynchronizer,
        secure_rounds: SecureRounds,
        retention: CohortRetention,
    ) -> None:
        self._run_plan = run_plan
        self._progress = progress
        self._synchronizer = synchronizer
        self._secure_rounds = secure_rounds
        self._retention = retention
        self._layer = find_normalization(synchronizer.model.module)
        config = run_plan.config
        is_budgeted = config.unit and config.security.differential_privacy.normalization
        if is_budgeted and self._layer is None:
            raise InputError(
                "differential_privacy.normalization is set, but the model has no secagg.fl.Normalize layer"
            )
        if self._layer and config.unit == "client":
            raise InputError("`unit: client` would add noise to the Normalize layer: use constants from `secagg stats`")
        if self._layer and not self._layer.is_fitted and config.unit and not is_budgeted:
            raise InputError(
                "the model's Normalize layer needs a share of ε: set `normalization: true` under differential_privacy "
                "with `unit: record`"
            )

    async def fit_layer(self, hub: Hub, sites: list[str]) -> bool:
        """Return whether the layer changed. An abort is not retried, since two sums could differ by one site."""
        layer = self._layer
        if layer is None or layer.is_fitted:
            return False
        arrays = self._progress.arrays
        if _ARRAY_KEY not in arrays:  # a run that resumes before its first round has the sums, but a new model
            arrays[_ARRAY_KEY] = await self._collect_sums(hub, sites, count_normalization_terms(layer))
            self._retention.release_cohort()
        apply_normalization_sums(layer, arrays[_ARRAY_KEY][:-1], float(arrays[_ARRAY_KEY][-1]))
        return True

    async def _collect_sums(self, hub: Hub, sites: list[str], term_count: int) -> Array:
        """Return the pooled terms, and then the standard deviation of their noise."""
        run_plan, progress = self._run_plan, self._progress
        encoding: Encoding = FixedPoint(Layout.of(np.zeros(term_count)), _MAX_SUM, precision=_PRECISION)
        if run_plan.config.unit:
            encoding = run_plan.create_statistic_encoding(term_count, "normalization", progress.run_id)
        await self._synchronizer.synchronize(hub, sites)
        round_config = create_statistic_config(run_plan.config, progress.run_id, 1, "normalize")
        context = await asyncio.to_thread(self._synchronizer.create_context, round_config, sites)
        number = progress.allocate_round_number()
        threat = self._retention.threat
        try:
            with self._retention.guard_round(CohortSample(sites)):
                aggregate = await self._secure_rounds.run_round(hub, encoding, number, sites, context, threat)
        except RoundAborted as abort:
            abort.cause += "; this was the round for the Normalize layer, and training has not begun"
            if abort.is_released and run_plan.config.unit:
                abort.cause += ". Sites pay for it once in a run, so start a new run in another output directory"
            self._retention.add_advice(abort)
            raise
        deviation = 0.0
        if isinstance(encoding, Statistic):
            round_plan = plan(len(sites), run_plan.threat, run_plan.site_count)
            deviation = encoding.get_noise_deviation(round_plan, len(aggregate.included))
        return np.append(aggregate.sum, deviation)
