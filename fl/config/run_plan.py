"""What a config means for a roster of a given size: cohorts, groups, noise and guarantees. It needs no torch."""

import logging
import math
from bisect import bisect_left, bisect_right
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from secagg.dp import ClientLevel, CompactClientLevel, GroupLevel, Guarantee, NoisyEncoding, RecordLevel, noise_for
from secagg.dp.mechanisms.statistic import Statistic, compute_clip
from secagg.encoding.base import Encoding
from secagg.encoding.fixed_point import FixedPoint
from secagg.encoding.formats import PRECISION
from secagg.encoding.quantized import Quantized, get_step_limit
from secagg.encoding.tensors import Layout
from secagg.errors import InputError, PlanError
from secagg.fl.config.coordinator import Config
from secagg.fl.config.statistic_budget import StatisticBudget
from secagg.planning.plans import (
    MAX_COMPLETE_CLIENTS,
    Plan,
    ThreatModel,
    get_default_dropouts,
    plan,
    resolve_threat_model,
)

_ANY_LAYOUT = Layout.of(np.zeros(1))  # ε does not depend on the model
_ANY_RUN_ID = "any run"
# A running variance has the square of its feature's unit, so it can have almost any magnitude.
_STATISTICS_BOUND = 1e24
_STATISTICS_PRECISION = 2.0**-40
_MAX_ONE_MESSAGE_COHORT = 20  # in a larger one, some site would miss too many steps
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QuantizationParams:
    """The fields of an 8- or 16-bit encoding that change from round to round."""

    clip: float = 4096.0  # an initial estimate of examples × the norm of a change
    seed: int = 0
    probe: bool = False


class RunPlan:
    """The parameters that follow from `config` for `site_count` sites.

    Args:
        config: The coordinator's settings.
        site_count: The size of the roster.
        calibration: The `noise_multiplier` and `rounds_per_site` of a resumed run. A later release might calibrate
            slightly differently, and sites would then treat the run as a new one.
        earlier_colluders: The `min_colluders` of a resumed run, whose roster may have had another size.
        earlier_honest: Its `min_honest`.

    Raises:
        InputError: The settings need more sites.
        PlanError: No secure round meets the threat model with this many sites.
    """

    def __init__(
        self,
        config: Config,
        site_count: int,
        calibration: tuple[float, int] | None = None,
        earlier_colluders: int | None = None,
        earlier_honest: int | None = None,
    ) -> None:
        self.config = config
        self.site_count = site_count
        self._calibration = calibration
        self._aggregation = config.aggregation
        self._privacy = config.security.differential_privacy
        for key in ("min_fit_clients", "min_available_clients"):
            required_count = getattr(self._aggregation, key) or 0
            if required_count > site_count:
                raise InputError(f"aggregation.{key} is {required_count}, but there are only {site_count} sites")
        self.plan = self._create_plan(site_count)  # of one group, where there are groups; None in plaintext
        colluders = self.plan.colluders if self.plan else 0
        self.min_colluders = colluders if earlier_colluders is None else min(colluders, earlier_colluders)
        self._earlier_honest = earlier_honest
        if config.compression.bits and self._aggregation.selection == "PowerOfChoice":
            get_step_limit(config.compression.bits, site_count)  # its first round includes every site
        default_min_count = site_count - min(get_default_dropouts(site_count), site_count - 1)
        min_count = self._aggregation.min_available_clients or default_min_count
        self.min_available = self._find_min_available(min_count)

    def get_cohort_size(self, available_count: int) -> int:
        sampled_count = math.floor(self._aggregation.fraction_fit * available_count + 1e-9)
        return max(self._aggregation.min_fit_clients, sampled_count)

    def get_group_count(self, cohort_size: int) -> int:
        """Return the number of secure sums in a round. The remainder of the division makes some groups larger."""
        return cohort_size // self._aggregation.group_size if self.config.is_robust else 1

    def create_encoding(
        self, layout: Layout, run_id: str, group_size: int, quantization: QuantizationParams | None = None
    ) -> Encoding:
        bits = self.config.compression.bits
        quantization = quantization or QuantizationParams()
        if self.config.unit and bits:
            return CompactClientLevel(layout, self._privacy.l2_norm_clip, self.noise_multiplier, quantization.seed)
        if self.config.unit:
            return self.create_noisy_encoding(layout, run_id, group_size)
        settings = self.config.security.secure_aggregation
        weight_range = (settings.min_examples, settings.max_examples)
        has_statistics = any(tensor.name == "statistics" for tensor in layout.tensors)
        if not bits and has_statistics:
            bounds = {"update": settings.bound, "statistics": max(_STATISTICS_BOUND, settings.bound)}
            precision = min(_STATISTICS_PRECISION, settings.bound * PRECISION)
            return FixedPoint(layout, bounds, weight_range, {"statistics": precision})
        if not bits:
            return FixedPoint(layout, settings.bound, weight_range)
        if self.config.is_robust:  # groups share one scale, so rounding error would dominate a group of low weight
            weight_range = (1, 1)
        exact = (("statistics", _STATISTICS_BOUND, _STATISTICS_PRECISION),) if has_statistics else ()
        return Quantized(layout, quantization.clip, bits, weight_range, quantization.seed, quantization.probe, exact)

    def create_noisy_encoding(
        self, layout: Layout, run_id: str, group_size: int, steps: int | None = None
    ) -> NoisyEncoding:
        privacy = self._privacy
        sampling_rate = self.config.sampling_rate
        if sampling_rate is None:
            return ClientLevel(layout, privacy.l2_norm_clip, self.noise_multiplier)
        max_group_size = privacy.max_group_size
        create_encoding = partial(GroupLevel, max_group_size=max_group_size) if max_group_size else RecordLevel
        return create_encoding(
            layout,
            privacy.l2_norm_clip,
            self.noise_multiplier,
            sampling_rate,
            steps or self.rounds_per_site,
            self.config.local_training.batch_size * group_size,
            run_id,
            privacy.target_delta,
        )

    def create_statistic_encoding(self, term_count: int, name: str, run_id: str) -> Statistic:
        """Return the encoding of the run's statistic `name`. A site's ledger pays for each name once."""
        assert self._statistic_budget
        noise = self._statistic_budget.compute_statistic_noise(self.noise_multiplier, self.rounds_per_site)
        fields = (name, self.config.study, f"{run_id}/{name}", self._privacy.target_delta)
        return Statistic(Layout.of(np.zeros(term_count)), compute_clip(term_count), noise, *fields)

    def validate_layout(self, layout: Layout) -> None:
        """Raise `InputError` or `PlanError` if this run's secure rounds cannot encode `layout`."""
        if self.plan:
            self.create_encoding(layout, _ANY_RUN_ID, self.plan.clients).codec(self.plan)

    @property
    def threat(self) -> ThreatModel:
        """The threat model. DP-SGD among few sites tolerates no dropout by default, since a step is cheap to repeat."""
        threat = self.config.security.secure_aggregation.threat
        is_small_cohort = self.get_cohort_size(self.site_count) <= _MAX_ONE_MESSAGE_COHORT
        if threat.dropouts is None and self.config.is_dp_sgd and is_small_cohort:
            return replace(threat, dropouts=0)
        return threat

    @property
    def clip_norm(self) -> float | None:
        """The L2 norm to which DP clips each update or gradient. None without DP."""
        return self._privacy.l2_norm_clip if self.config.unit else None

    @cached_property
    def noise_multiplier(self) -> float:
        if self._calibration:
            return self._calibration[0]
        privacy = self._privacy
        if self._statistic_budget and not privacy.noise_multiplier:
            target_epsilon = privacy.target_epsilon or 0
            return self._statistic_budget.calibrate_training_noise(target_epsilon, self._planned_round_count)
        return privacy.noise_multiplier or noise_for(
            epsilon=privacy.target_epsilon or 0,
            delta=privacy.target_delta,
            steps=self._planned_round_count,
            sampling_rate=self.config.sampling_rate or 1,
        )

    @cached_property
    def rounds_per_site(self) -> int:
        """Under DP, the maximum number of rounds in which one site is asked to upload, aborted ones included."""
        if self._calibration:
            return self._calibration[1]
        target_epsilon = self._privacy.target_epsilon
        if not (target_epsilon and self._privacy.noise_multiplier):
            return self._planned_round_count
        round_count = bisect_right(
            range(1, self._planned_round_count + 1),
            target_epsilon,
            key=lambda count: self._compute_guarantee(count, count).epsilon,
        )
        if not round_count:
            raise InputError(
                f"one round at noise_multiplier {self.noise_multiplier} costs more than ε = {target_epsilon}"
            )
        return round_count

    def compute_guarantee(self, round_count: int) -> Guarantee | None:
        """Return the guarantee of a site that was asked to upload in `round_count` rounds, or None without DP."""
        return self._compute_guarantee(round_count, self.rounds_per_site) if self.config.unit else None

    @property
    def exposure(self) -> str:
        """A description of what the server learns from a round."""
        if self.plan is None:
            return "the server sees every site's update in plaintext"
        sums = "one sum for each group in a round, and groups change" if self.config.is_robust else "one sum a round"
        if self.config.compression.bits and not self.config.unit:
            sums += ", with roughly the size of the largest update in it"
        is_malicious = self.plan.server == "malicious"
        server = "an untrusted server" if is_malicious else "a server that follows the protocol"
        colluders = "1 colluding site" if self.min_colluders == 1 else f"{self.min_colluders} colluding sites"
        text = f"{server} with {colluders} learns {sums}; a sum holds at least {self.min_honest} honest sites"
        if is_malicious and not self.config.unit:
            text += ", but a server that chooses the models and cohorts can isolate one site's update"
        return text

    @cached_property
    def min_honest(self) -> int:
        """The minimum number of honest inputs in any sum of the run, however many sites are available."""
        if self.plan is None:
            return 0
        threat = self.threat
        honest_counts = [self._earlier_honest or self.plan.honest, self.plan.honest]
        for available_count in range(self.min_available, self.site_count):
            with suppress(PlanError):  # in constant time, unlike `plan`
                group_size = self._get_group_size(available_count)
                resolved = resolve_threat_model(group_size, threat, self.site_count)
                honest_counts.append(group_size - (resolved.colluders or 0) - (resolved.dropouts or 0))
        return min(honest_counts)

    @property
    def _statistic_budget(self) -> StatisticBudget | None:
        privacy = self._privacy
        count = (privacy.evaluations or 0) + bool(privacy.normalization)
        sampling_rate = self.config.sampling_rate
        return StatisticBudget(count, sampling_rate, privacy.target_delta) if count and sampling_rate else None

    @property
    def _planned_round_count(self) -> int:
        return self._aggregation.num_rounds + self._privacy.spare_rounds

    def _compute_guarantee(self, round_count: int, steps: int) -> Guarantee:
        if self._statistic_budget:  # in full from the start, since normalization precedes the first round
            guarantee = self._statistic_budget.compute_guarantee(self.noise_multiplier, steps, self.plan)
        else:
            encoding = self.create_noisy_encoding(_ANY_LAYOUT, _ANY_RUN_ID, 1, steps)
            guarantee = encoding.guarantee(self.plan, rounds=round_count, delta=self._privacy.target_delta)
        return replace(guarantee, colluders=min(guarantee.colluders, self.min_colluders))

    def _find_min_available(self, min_count: int) -> int:
        """Return the first count from `min_count` that allows a round, and log why a configured count does not."""
        try:
            self._create_plan(min_count)
        except PlanError as error:
            counts = range(min_count, self.site_count + 1)
            count = next(filter(self._is_feasible, counts[: max(MAX_COMPLETE_CLIENTS - min_count, 0)]), None)
            count = count or counts[bisect_left(counts, True, key=self._is_feasible)]  # sizing a ring is slow
            if self._aggregation.min_available_clients:
                _log.warning(
                    "aggregation.min_available_clients is %d, but a round waits for %d sites: %s",
                    min_count,
                    count,
                    error,
                )
            return count
        return min_count

    def _create_plan(self, available_count: int) -> Plan | None:
        group_size = self._get_group_size(available_count)
        if not self.config.is_secure:
            return None
        try:
            return plan(group_size, self.threat, self.site_count)
        except PlanError as error:
            hint = "the keys are under security.secure_aggregation; by default, colluders is a tenth of the roster"
            raise PlanError(f"{error} ({hint})") from None

    def _get_group_size(self, available_count: int) -> int:
        """Return the number of sites in the smallest sum of a round, or raise `PlanError`."""
        settings = self._aggregation
        cohort_size = self.get_cohort_size(available_count)
        if cohort_size > available_count:
            raise PlanError(f"a cohort of {cohort_size} needs more than {available_count} sites")
        row_count = self.get_group_count(cohort_size) if self.config.is_secure else cohort_size
        if self.config.is_robust and row_count < settings.min_row_count:
            raise PlanError(
                f"{settings.algorithm} needs {settings.min_row_count} groups or updates to outvote {settings.poisoned} "
                f"poisoned ones, and a cohort of {cohort_size} gives {row_count}"
            )
        return cohort_size // row_count

    def _is_feasible(self, available_count: int) -> bool:
        try:
            self._create_plan(available_count)
        except PlanError:
            return False
        return True
