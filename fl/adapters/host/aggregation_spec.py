"""What a round aggregates: converts an app's result to an `Update`, and the `Aggregate` back to a result."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from secagg.encoding.base import Aggregate, Encoding, Update
from secagg.encoding.tensors import Array, Layout, Tensor
from secagg.errors import InputError
from secagg.fl.adapters.host.interface import AppResult, ModelArrays
from secagg.fl.model_state import ModelState, is_counter
from secagg.validation import validate_float

MetricBounds = Mapping[str, float | Sequence[float]]
_BOUND_DTYPE = np.dtype("<f8")
_MAX_INTEGER_ERROR = 0.25


class ResultMismatch(InputError):
    """The app's result contradicts a name that the server listed. The text holds only the server's own values."""


@dataclass(frozen=True)
class MetricSpec:
    """A metric to aggregate: a number, or a list of numbers that each have their own bound."""

    name: str
    shape: tuple[int, ...]
    packed_bounds: bytes

    @classmethod
    def parse_all(cls, metric_bounds: MetricBounds | None) -> tuple[Self, ...]:
        """Return one spec for each entry of `metric_bounds`, or raise `InputError`."""
        if not isinstance(metric_bounds, Mapping | None):
            raise InputError("metrics must map each name to its maximum absolute value, as in {'loss': 1000}")
        specs = []
        for name, bounds in (metric_bounds or {}).items():
            bound_list = bounds if isinstance(bounds, list | tuple) else [bounds]
            valid_bounds = [validate_float(bound, f"the bound of metric {name!r}") for bound in bound_list]
            specs.append(cls(name, np.shape(bounds), np.array(valid_bounds, _BOUND_DTYPE).tobytes()))
        return tuple(specs)

    @property
    def bounds(self) -> Array:
        """The maximum absolute value of each element."""
        return np.frombuffer(self.packed_bounds, _BOUND_DTYPE).reshape(self.shape)

    def validate_bounds(self) -> None:
        """Raise `InputError` unless there is one positive, finite bound for each value."""
        has_expected_size = len(self.packed_bounds) == _BOUND_DTYPE.itemsize * math.prod(self.shape)
        if not (has_expected_size and (np.isfinite(self.bounds) & (self.bounds > 0)).all()):
            raise InputError(f"metric {self.name!r:.80} needs a positive, finite bound for each value")

    def normalize_value(self, metrics: Mapping[str, Any]) -> Any:
        """Return this metric's value in `metrics` divided by its bounds, or raise `InputError`."""
        if self.name not in metrics:
            raise _create_metric_error(f"the app's reply has no metric {self.name!r:.80}", metrics)
        if np.shape(metrics[self.name]) != self.shape:
            raise ResultMismatch(f"metric {self.name!r:.80} does not have the shape of its bounds, {self.shape}")
        normalized = np.asarray(metrics[self.name], np.float64) / self.bounds
        if not (np.abs(normalized) <= 1).all():
            raise InputError(f"metric {self.name!r} is NaN, or exceeds the bound that the server set for it")
        return normalized


@dataclass(frozen=True)
class AggregationSpec:
    """The tensors and metrics of one round. The server sends it with the upload request.

    Sites upload their change to the model, in float64. The change is what DP must clip, it stays small while counters
    grow, and it is unaffected by a server that returns the model in other dtypes than the app's.
    """

    model_key: str  # empty for a round of metrics only
    weight_key: str  # empty for an unweighted sum
    tensor_names: tuple[str, ...]
    metrics: tuple[MetricSpec, ...]
    bound: float
    aliases: tuple[tuple[str, str], ...] = ()  # a name that is not sent, and the listed name of the same tensor

    @property
    def layout_tensor_names(self) -> list[str]:
        """The names of the model's tensors in the layout, which also has the metrics."""
        return [f"arrays/{name}" for name in self.tensor_names]

    def create_layout(self, model: ModelArrays) -> Layout:
        """Return the layout of an update to `model`."""
        shapes = {f"arrays/{name}": model[name].shape for name in self.tensor_names}
        shapes |= {f"metrics/{metric.name}": metric.shape for metric in self.metrics}
        return Layout(True, tuple(Tensor(name, "float64", shape) for name, shape in shapes.items()))

    def validate_against(self, model: ModelArrays, encoding: Encoding, has_budget: bool) -> None:
        """Raise `InputError` unless this spec, which the server sent, matches `model` and the announced `encoding`."""
        if missing_names := set(self.tensor_names) - model.keys():
            raise InputError(f"tensor {min(missing_names)!r:.80} is not in the model")
        if len(set(self.tensor_names)) < len(self.tensor_names):
            raise InputError("tensor_names lists a tensor twice")
        unlisted_names = model.keys() - set(self.tensor_names)
        if not all(alias in unlisted_names and source in self.tensor_names for alias, source in self.aliases):
            raise InputError("aliases must pair an unlisted tensor of the model with a listed one")
        # Each entry costs a comparison only if the app succeeds, so repeats could turn that into an overrun.
        if len(dict(self.aliases)) < len(self.aliases):
            raise InputError("aliases lists a tensor twice")
        if self.create_layout(model) != encoding.layout:
            raise InputError("the announced layout differs from that of the model and the metrics")
        if has_budget and self.metrics:
            raise InputError("a site with a privacy budget sends no metrics")
        # Metrics are scaled to `bound`, so another value would evade a policy that pins the encoding's.
        if not has_budget and self.bound != getattr(encoding, "bound", self.bound):
            raise InputError(f"bound={self.bound} is not the announced bound")
        for metric in self.metrics:
            metric.validate_bounds()

    def create_update(self, model: ModelArrays, result: AppResult, encoding: Encoding, context: bytes) -> Update:
        """Return the listed tensors' changes, the listed metrics and the weight. Nothing else in `result` is sent."""
        values = self._compute_changes(model, result, should_zero_counters=False)
        if changed_names := self.list_changed_constants(model, result):
            raise ResultMismatch(
                f"the app changed tensor {changed_names[0]!r:.80}, which is among the server's constants"
            )
        if broken_ties := self.list_broken_ties(result):
            raise ResultMismatch(f"the app returned different values for {broken_ties[0]!r:.200}, which are tied")
        metrics = result.metrics
        values |= {f"metrics/{metric.name}": metric.normalize_value(metrics) * self.bound for metric in self.metrics}
        if not self.weight_key:  # equal weights, and the maximum has the least rounding error
            return Update(values, getattr(encoding, "weight_range", (1, 1))[1], context)
        weight = metrics.get(self.weight_key)
        if weight is None:
            raise _create_metric_error(f"the app's reply has no metric {self.weight_key!r:.80}, its weight", metrics)
        if isinstance(weight, float) and weight.is_integer():
            weight = int(weight)
        return Update(values, weight, context)

    def create_private_update(self, model: ModelArrays, result: AppResult, context: bytes) -> Update:
        """Return the update under DP, which has no metrics and a weight of 1."""
        return Update(self._compute_changes(model, result, should_zero_counters=True), 1, context)

    def create_zero_update(self, model: ModelArrays, context: bytes) -> Update:
        """Return zeros in the layout of `create_private_update`, so that a round accepts both or neither."""
        return Update({f"arrays/{name}": np.zeros(model[name].shape) for name in self.tensor_names}, 1, context)

    def create_result(
        self, model: ModelArrays, aggregate: Aggregate, variance_names: Collection[str] = ()
    ) -> AppResult:
        """Return the result that a single site holding all the examples would have computed."""
        mean = aggregate.mean
        if not self.weight_key:
            return AppResult({}, {metric.name: self._compute_sum(metric, aggregate) for metric in self.metrics})
        metrics: dict[str, Any] = {self.weight_key: aggregate.total_weight}
        for metric in self.metrics:
            metrics[metric.name] = (mean[f"metrics/{metric.name}"] / self.bound * metric.bounds).tolist()
        changes = {name: mean[f"arrays/{name}"] for name in self.tensor_names}
        updated_arrays = ModelState.from_arrays(model).compute_updated_arrays(changes, variance_names)
        updated_arrays |= {alias: updated_arrays[source].copy() for alias, source in self.aliases}
        # Apps may read the arrays by index, so they keep the order of `model`.
        return AppResult({name: updated_arrays[name] for name in model}, metrics)

    def _compute_sum(self, metric: MetricSpec, aggregate: Aggregate) -> Any:
        """Return the sum of `metric`. Values that are all integers up to the rounding error are returned as such."""
        name = f"metrics/{metric.name}"
        scale = len(aggregate.included) / self.bound * metric.bounds
        total = np.asarray(aggregate.mean[name] * scale)
        max_error = aggregate.error_bounds[name] * scale
        is_integer = (np.abs(total - np.rint(total)) <= max_error) & (max_error < _MAX_INTEGER_ERROR)
        return (np.rint(total).astype(np.int64) if is_integer.all() else total).tolist()

    def list_changed_constants(self, model: ModelArrays, result: AppResult) -> list[str]:
        """Return the unlisted floating-point tensors that the app changed. No upload carries those changes."""
        return [
            name
            for name in sorted(model.keys() - {*self.tensor_names, *dict(self.aliases)})
            if not (is_counter(result.arrays[name]) or np.array_equal(result.arrays[name], model[name], equal_nan=True))
        ]

    def list_broken_ties(self, result: AppResult) -> list[tuple[str, str]]:
        """Return the entries of `aliases` for which the app returned two values. No upload carries the alias's."""
        arrays = result.arrays
        return [names for names in self.aliases if not np.array_equal(arrays[names[0]], arrays[names[1]])]

    def list_unchanged_variables(self, model: ModelArrays, result: AppResult) -> list[str]:
        """Return the listed tensors that the app left unchanged."""
        return [name for name in self.tensor_names if np.array_equal(result.arrays[name], model[name])]

    def _compute_changes(self, model: ModelArrays, result: AppResult, should_zero_counters: bool) -> ModelArrays:
        if model and (unmatched_names := result.arrays.keys() ^ model.keys()):
            raise InputError(f"tensor {min(unmatched_names)!r} is in only one of the reply and the server's model")
        return {
            f"arrays/{name}": _compute_change(name, model[name], result.arrays[name], should_zero_counters)
            for name in self.tensor_names
        }


def _create_metric_error(text: str, metrics: Mapping[str, Any]) -> ResultMismatch:
    """The app's own names may depend on its data, so they are in a note, which only the site's log shows."""
    error = ResultMismatch(f"{text}; the site's log lists the metrics that it has")
    error.add_note(f"The reply has the metrics {sorted(metrics)!r:.1000}")
    return error


def _compute_change(name: str, initial: Array, trained: Array, should_zero_counters: bool) -> Array:
    if trained.shape != initial.shape:
        raise InputError(f"tensor {name!r} has shape {trained.shape}, but {initial.shape} in the server's model")
    if should_zero_counters and is_counter(trained):  # a batch count would dominate the clipping norm
        return np.zeros(initial.shape)
    with np.errstate(invalid="ignore", over="ignore"):
        change = np.asarray(np.subtract(trained, initial, dtype=np.float64))
    if not np.isfinite(change).all():
        change[trained == initial] = 0  # a constant, such as an attention mask, may be infinite
        if not np.isfinite(change).all():
            raise InputError(f"the change to tensor {name!r} contains NaN or infinity")
    return change
