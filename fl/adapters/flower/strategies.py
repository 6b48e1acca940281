"""Rejects a strategy that needs individual updates, since it would silently compute something else from their mean."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import Message, MetricRecord, RecordDict
from flwr.common import parameters_to_ndarrays
from flwr.compat.common.recorddict_compat import recorddict_to_fitres
from flwr.server import strategy as legacy_strategies
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp import Grid
from flwr.serverapp import strategy as strategies

from secagg.encoding.tensors import Array
from secagg.errors import InputError
from secagg.fl.adapters.flower.internals import logger, suppress_flower_log
from secagg.fl.adapters.flower.records import create_reply
from secagg.fl.adapters.host.aggregation_spec import MetricSpec
from secagg.fl.adapters.host.interface import AppResult, ModelArrays
from secagg.fl.model_state import is_counter

type AnyStrategy = strategies.Strategy | legacy_strategies.Strategy

# By the prefix of a class name, since Flower has each strategy in both of its APIs.
_INDIVIDUAL_UPDATE_PREFIXES = ("Bulyan", "FedMedian", "FedTrimmedAvg", "FedXgb", "Krum", "MultiKrum", "QFedAvg")
_FLOWER_DP_PREFIXES = ("DifferentialPrivacy", "DPFedAvg")
_METRIC_FUNCTION_NAMES = (
    "train_metrics_aggr_fn",
    "evaluate_metrics_aggr_fn",
    "fit_metrics_aggregation_fn",
    "evaluate_metrics_aggregation_fn",
)
_EQUAL_WEIGHTS_ADVICE = (
    "If it is an unweighted mean, let every site report the same weight n, and pass weight_range=(n, n) to SecureGrid"
)
_MIN_PROBE_REPLIES = 3
_MAX_PROBE_REPLIES = 10
_TOLERANCE = 0.01  # the probe's largest offset is 1


def validate_strategy_type(strategy: AnyStrategy) -> None:
    """Raise `InputError` unless `strategy` is a Flower strategy, and none of Flower's that need individual updates."""
    name = type(strategy).__name__
    if not isinstance(strategy, strategies.Strategy | legacy_strategies.Strategy):
        raise InputError(f"strategy has type {name}; expected a strategy from flwr.serverapp.strategy, or None")
    base_names = [base.__name__ for base in type(strategy).__mro__ if base.__module__.startswith("flwr.")]
    if any(base_name.startswith(_INDIVIDUAL_UPDATE_PREFIXES) for base_name in base_names):
        raise InputError(f"{name} needs each site's own update, and secure aggregation reveals only their mean")
    if any(base_name.startswith(_FLOWER_DP_PREFIXES) for base_name in base_names):
        raise InputError(f"{name} cannot work on a mean: pass `clip` and `noise_multiplier` to SecureGrid instead")


class StrategyProbe:
    """Compares what copies of a hand-written strategy compute from synthetic replies and from their mean."""

    def __init__(self, strategy: AnyStrategy, grid: Grid, model_key: str, weight_key: str) -> None:
        self._strategy = strategy
        self._grid = grid
        self._model_key = model_key
        self._weight_key = weight_key

    def validate(
        self, requests: Sequence[Message], model: ModelArrays, metrics: Sequence[MetricSpec], has_equal_weights: bool
    ) -> None:
        """Raise `InputError` if the two results differ. The mean of the replies is `model`."""
        is_legacy = isinstance(self._strategy, legacy_strategies.Strategy)
        method = getattr(self._strategy, "aggregate_fit" if is_legacy else "aggregate_train")
        if getattr(method, "__module__", "").startswith("flwr."):
            return
        results, mean_result = self._create_results(len(requests), model, metrics, has_equal_weights)
        try:
            with suppress_flower_log():
                expected = self._aggregate(requests, results)
                actual, repeated = (self._aggregate(requests, [mean_result]) for _ in range(2))
        except Exception as error:  # such as an unlisted metric, which the real round then reports
            logger.warning("secagg: cannot check that the strategy works from a mean: %r", error)
            return
        if len(actual) != len(expected) or not all(map(_is_close, expected, actual, repeated, strict=True)):
            raise InputError(
                f"{type(self._strategy).__name__}.{method.__name__} computes another model from {len(results)} test "
                "replies than from their weighted mean, and secure aggregation reveals only that mean. "
                f"{_EQUAL_WEIGHTS_ADVICE}"
            )

    def validate_metric_functions(
        self, train_metrics: Sequence[MetricSpec], evaluate_metrics: Sequence[MetricSpec], has_equal_weights: bool
    ) -> None:
        """Raise `InputError` if a metric function of the strategy needs individual replies, as a sum does."""
        for argument_name in _METRIC_FUNCTION_NAMES:
            function = getattr(self._strategy, argument_name, None)
            metrics = evaluate_metrics if argument_name.startswith("evaluate") else train_metrics
            if function is None or not metrics or getattr(function, "__module__", "").startswith("flwr."):
                continue
            results, mean_result = self._create_results(_MIN_PROBE_REPLIES, {}, metrics, has_equal_weights)
            try:
                actual, expected, repeated = (
                    self._aggregate_metrics(function, replies) for replies in ([mean_result], results, [mean_result])
                )
            except Exception as error:  # such as an unlisted metric, which the real round then reports
                logger.warning("secagg: cannot check that %s works from a mean: %r", argument_name, error)
                continue
            for name, value in expected.items():
                # A value that differs between equal calls, such as a time, does not come from the replies.
                if _is_equal_metric(actual.get(name), repeated.get(name)) and not _is_equal_metric(
                    actual.get(name), value
                ):
                    raise InputError(
                        f"{argument_name} computes another {name!r:.80} from {len(results)} test replies than from "
                        "their weighted mean, and secure aggregation reveals only that mean and the total weight. "
                        f"For a total, let each site report it per example. {_EQUAL_WEIGHTS_ADVICE}"
                    )

    def _aggregate_metrics(self, function: Callable[..., Any], results: Sequence[AppResult]) -> dict[str, Any]:
        records = [dict(result.metrics) for result in results]
        if isinstance(self._strategy, legacy_strategies.Strategy):
            return dict(function([(record.pop(self._weight_key), record) for record in records]))
        return dict(function([RecordDict({"metrics": MetricRecord(record)}) for record in records], self._weight_key))

    def _create_results(
        self, site_count: int, model: ModelArrays, metrics: Sequence[MetricSpec], has_equal_weights: bool
    ) -> tuple[list[AppResult], AppResult]:
        """Return synthetic results and their weighted mean."""
        indices = np.arange(np.clip(site_count, _MIN_PROBE_REPLIES, _MAX_PROBE_REPLIES))
        weights = np.ones_like(indices) if has_equal_weights else 10 * (indices + 1)
        offsets = 2.0**-indices  # skewed, so that no order statistic equals the mean
        offsets -= np.average(offsets, weights=weights)
        offsets /= offsets.max()
        results = [
            self._create_result(model, metrics, offset, weight)
            for offset, weight in zip(offsets.tolist(), weights.tolist(), strict=True)
        ]
        return results, self._create_result(model, metrics, 0.0, int(weights.sum()))

    def _create_result(
        self, model: ModelArrays, metrics: Sequence[MetricSpec], offset: float, weight: int
    ) -> AppResult:
        arrays = {name: array if is_counter(array) else np.asarray(array + offset) for name, array in model.items()}
        values = {metric.name: (np.minimum(metric.bounds, 1) * (2 + offset) / 3).tolist() for metric in metrics}
        return AppResult(arrays, values | {self._weight_key: weight})

    def _aggregate(self, requests: Sequence[Message], results: Sequence[AppResult]) -> list[Array]:
        strategy = _copy_strategy(self._strategy, {id(self._grid): self._grid})
        replies = [
            create_reply(requests[index % len(requests)], result, self._model_key)
            for index, result in enumerate(results)
        ]
        if isinstance(strategy, strategies.Strategy):
            record, _ = strategy.aggregate_train(1, replies)
            return record.to_numpy_ndarrays() if record else []
        fit_results: list[Any] = [
            (
                GridClientProxy(reply.metadata.src_node_id, self._grid, reply.metadata.run_id),
                recorddict_to_fitres(reply.content, keep_input=True),
            )
            for reply in replies
        ]
        parameters, _ = strategy.aggregate_fit(1, fit_results, [])
        return parameters_to_ndarrays(parameters) if parameters else []


def _copy_strategy(strategy: AnyStrategy, shared: Mapping[int, object]) -> AnyStrategy:
    """Return a deep copy that shares the attributes that cannot be copied, such as an open file."""
    duplicate = copy.copy(strategy)
    for name, value in vars(strategy).items():
        try:
            vars(duplicate)[name] = copy.deepcopy(value, {**shared, id(strategy): duplicate})
        except Exception:
            continue
    return duplicate


def _is_equal_metric(first: object, second: object) -> bool:
    arrays = np.asarray(first), np.asarray(second)
    if arrays[0].shape == arrays[1].shape and all(array.dtype.kind == "f" for array in arrays):
        return np.allclose(*arrays, rtol=1e-6, atol=0, equal_nan=True)
    return np.array_equal(*arrays)


def _is_close(expected: Array, actual: Array, repeated: Array) -> bool:
    """`repeated` is a second `actual`, and so measures the noise that the strategy adds itself."""
    if expected.shape != actual.shape:
        return False
    with np.errstate(invalid="ignore"):
        deviations = [np.subtract(other, actual, dtype=float) for other in (expected, repeated)]
        magnitudes = [np.abs(deviation) for deviation in deviations]
        difference, noise = (np.nan_to_num(magnitude) for magnitude in magnitudes)
        rounding = 0 if is_counter(expected) else np.nan_to_num(_MAX_PROBE_REPLIES * np.abs(np.spacing(expected)))
    return bool((difference <= _TOLERANCE + rounding + 10 * noise.max(initial=0)).all())
