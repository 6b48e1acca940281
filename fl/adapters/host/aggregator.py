"""The server's options and model state: chooses each round's tensors and encoding, and applies the aggregate."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from secagg import wire
from secagg.dp import ClientLevel
from secagg.encoding.base import Aggregate, Encoding
from secagg.encoding.fixed_point import FixedPoint, validate_weight_range
from secagg.encoding.formats import PRECISION
from secagg.errors import InputError
from secagg.fl.adapters.host.aggregation_spec import AggregationSpec, MetricBounds, MetricSpec
from secagg.fl.adapters.host.constants import Constants, create_missing_constants_error
from secagg.fl.adapters.host.driver import RoundDriver
from secagg.fl.adapters.host.interface import AppResult, Channel, Host, ModelArrays
from secagg.fl.adapters.host.model_limits import ModelLimits
from secagg.fl.adapters.host.ties import TiedNames, Ties, validate_no_possible_ties
from secagg.fl.disclosure import NO_PRIVACY_SUMMARY
from secagg.fl.model_state import ModelState, find_unnamed_variances
from secagg.planning.plans import ThreatModel
from secagg.protocol.identity import Roster
from secagg.validation import validate_float

if TYPE_CHECKING:
    from torch import nn

DEFAULT_BOUND = 65536.0
DEFAULT_WEIGHT_RANGE = (1, 10_000_000)


class SecureAggregator:
    """Averages models and metrics, and sums metrics, in secure rounds. The options are those of `SecureGrid`.

    Attributes:
        driver: Runs the rounds, and holds each site's `spent`.
        included: The names of the sites in the last model average or sum.
        error_bound: The maximum error of each value of the last model average, before the cast to its dtype.
    """

    def __init__(
        self,
        host: Host,
        roster: Roster,
        *,
        model_key: str = "arrays",
        weight_key: str = "num-examples",
        train_metrics: MetricBounds | None = None,
        evaluate_metrics: MetricBounds | None = None,
        bound: float = DEFAULT_BOUND,
        weight_range: tuple[int, int] = DEFAULT_WEIGHT_RANGE,
        low_precision: bool = False,
        precision: float | None = None,
        constants: Collection[str] | nn.Module | None = None,
        tied: TiedNames | nn.Module | None = None,
        threat: ThreatModel | None = None,
        clip: float | None = None,
        noise_multiplier: float | None = None,
    ) -> None:
        if (clip is None) != (noise_multiplier is None):
            raise InputError("DP needs both clip and noise_multiplier")
        if clip is not None and (train_metrics or evaluate_metrics):
            raise InputError("with DP, sites send no metrics: evaluate on the server")
        self.train_metrics = MetricSpec.parse_all(train_metrics)
        self.evaluate_metrics = MetricSpec.parse_all(evaluate_metrics)
        if any(metric.name == weight_key for metric in self.train_metrics + self.evaluate_metrics):
            raise InputError(f"{weight_key!r} is the weight, whose total is always returned: do not list it")
        self._bound = validate_float(bound, "bound")
        self._weight_range = validate_weight_range(weight_range)
        if low_precision and self._bound >= DEFAULT_BOUND:
            raise InputError(
                f"low_precision allows an error of bound × 2⁻²² = {self._bound * PRECISION:.2g} in each model value: "
                "set a lower bound, such as bound=8"
            )
        if precision is not None and (low_precision or clip is not None):
            raise InputError("precision conflicts with low_precision and with clip")
        self._host = host
        self._model_key = model_key
        self._weight_key = weight_key
        self._low_precision = low_precision
        self._model_limits = ModelLimits(self._bound, precision)
        self._constants = None if constants is None else Constants.parse(constants, has_dp=clip is not None)
        self._ties = Ties.parse(tied, constants, has_dp=clip is not None)
        self._dp_parameters = None if clip is None or noise_multiplier is None else (clip, noise_multiplier)
        self._variance_names: set[str] | None = None
        # The names persist across rounds, since a mean converts counters to floats.
        self._excluded_tensor_names: set[str] = set()
        self.driver = RoundDriver(host, roster, threat)
        self.included: list[str] = []
        self.error_bound = 0.0
        if not self.has_dp:
            host.logger.warning("secagg: %s", NO_PRIVACY_SUMMARY)

    @property
    def has_dp(self) -> bool:
        """Whether sites clip and noise their changes."""
        return self._dp_parameters is not None

    @property
    def has_equal_weights(self) -> bool:
        """Whether the weighted mean is the unweighted one."""
        return self.has_dp or self._weight_range[0] == self._weight_range[1]

    def average_models(self, channel: Channel, cohort: Collection[str], model: ModelArrays) -> AppResult:
        """Return the weighted mean of the sites' results from `model`, with the total weight among its metrics."""
        variable_names = self._select_variable_names(model)
        aliases = self._select_aliases(model)
        tensor_names = tuple(name for name in variable_names if name not in aliases)
        spec = AggregationSpec(
            self._model_key, self._weight_key, tensor_names, self.train_metrics, self._bound, tuple(aliases.items())
        )
        aggregate = self._run_round(channel, cohort, spec, model, "train")
        self._model_limits.record_changes({name: aggregate.mean[name] for name in spec.layout_tensor_names})
        self.included = aggregate.included
        self.error_bound = aggregate.error_bound
        summary = "secagg: averaged %d of %d sites, with an error of at most %.2g per value"
        self._host.logger.info(summary, len(self.included), len(cohort), self.error_bound)
        for name, guarantee in self.driver.spent.items():
            self._host.logger.info("secagg: %s has spent %s", name, guarantee)
        if self._variance_names is None:  # from the initial model, since noise could later make a shift positive
            self._variance_names = find_unnamed_variances(model) if self.has_dp else set()
        return spec.create_result(model, aggregate, self._variance_names)

    def average_metrics(self, channel: Channel, cohort: Collection[str]) -> AppResult:
        """Return the weighted means of `evaluate_metrics`, and the total weight."""
        spec = AggregationSpec("", self._weight_key, (), self.evaluate_metrics, self._bound)
        return spec.create_result({}, self._run_round(channel, cohort, spec, {}, None))

    def sum_metrics(self, channel: Channel, cohort: Collection[str], metrics: tuple[MetricSpec, ...]) -> AppResult:
        """Return the unweighted sums of `metrics`."""
        spec = AggregationSpec("", "", (), metrics, self._bound)
        aggregate = self._run_round(channel, cohort, spec, {}, "sum")
        self.included = aggregate.included
        return spec.create_result({}, aggregate)

    def _select_variable_names(self, model: ModelArrays) -> tuple[str, ...]:
        """Return the tensors that a round changes: all but the constants and, under DP, the counters."""
        if self.has_dp:
            self._excluded_tensor_names.update(ModelState.from_arrays(model).counters)
        if self._constants is not None:
            self._excluded_tensor_names.update(self._constants.select_names(model))
        tensor_names = tuple(name for name in model if name not in self._excluded_tensor_names)
        if self.has_dp and self._constants is None and len(tensor_names) > 1:  # a single tensor is the trained one
            raise create_missing_constants_error(self._host, tensor_names)
        return tensor_names

    def _select_aliases(self, model: ModelArrays) -> dict[str, str]:
        """Return the names of tied tensors that sites do not upload, each with the name that they do."""
        if self._ties is None:
            if self.has_dp:
                validate_no_possible_ties(self._host, model, self._excluded_tensor_names)
            self._ties = Ties(())  # only the initial model is checked, since a strategy may copy tensors later
        return self._ties.select_aliases(model, self._excluded_tensor_names)

    def _run_round(
        self, channel: Channel, cohort: Collection[str], spec: AggregationSpec, model: ModelArrays, series: str | None
    ) -> Aggregate:
        return self.driver.run_round(channel, cohort, self._create_encoding(spec, model), wire.pack(spec), series)

    def _create_encoding(self, spec: AggregationSpec, model: ModelArrays) -> Encoding:
        layout = spec.create_layout(model)
        if self._dp_parameters:
            return ClientLevel(layout, *self._dp_parameters)
        if self._low_precision and spec.tensor_names:  # metrics alone are too small to gain from narrow lanes
            return FixedPoint(layout, self._bound, self._weight_range)
        # No changes are recorded for metrics, so they stay in wide lanes.
        tensor_limits = [self._model_limits.get_limits(name) for name in layout.names]
        return FixedPoint(layout, self._bound, self._weight_range, tensor_limits=tensor_limits)
