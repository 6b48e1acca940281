"""Evaluation in two steps: sums over a data set, which add up over the sites, and the figures of those sums."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secagg.encoding.fixed_point import FixedPoint
from secagg.encoding.tensors import Array, Layout
from secagg.errors import InputError
from secagg.fl.accuracy import count_correct
from secagg.fl.batches import get_device
from secagg.fl.data import Data, iterate_counted_batches
from secagg.fl.metrics import Metric
from secagg.fl.modes import evaluation_mode
from secagg.fl.step import BatchResult, get_logits, run_batch
from secagg.fl.task import Task, TaskError, report_task_errors
from secagg.fl.torchmetrics_states import wrap_torchmetric

DEFAULT_BATCH_SIZE = 64
_MAX_MAGNITUDE = 1e24
_PRECISION = 1e-12
_RESERVED_NAMES = ("examples", "loss", "accuracy")

type _States = dict[str, dict[str, Tensor]]  # by figure, and then by state


@dataclass(frozen=True)
class Evaluation:
    """The figures of a data set, or of several sites' data together. Without examples there are none.

    Attributes:
        example_count: The number of examples.
        loss: The mean loss. It is NaN if a batch's loss was not finite.
        accuracy: The fraction of correct predictions, if the outputs are class scores.
        metrics: The task's metrics by name, without those that are undefined for this data.
    """

    example_count: int = 0
    loss: float | None = None
    accuracy: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)


def create_zero_sums(task: Task) -> dict[str, Array]:
    """Return the sums of no data, and so the layout of all sums. Raise `InputError` for a metric that has none."""
    return compute_sums(task, None)


def create_sums_encoding(task: Task) -> FixedPoint:
    """Return the encoding of a secure round that adds the sites' sums, each with weight 1."""
    return FixedPoint(Layout.of(create_zero_sums(task)), _MAX_MAGNITUDE, precision=_PRECISION)


def compute_sums(task: Task, data: Data | None, batch_size: int = DEFAULT_BATCH_SIZE) -> dict[str, Array]:
    """Return the int64 and float64 sums of the task's model over `data`. The model's modes are unchanged."""
    metrics = _get_metrics(task)
    totals = _create_states(metrics)
    invalid_names: set[str] = set()
    if data is not None:
        with report_task_errors("evaluation"), torch.no_grad(), evaluation_mode(task.model):
            for record_count, batch in iterate_counted_batches(data, batch_size, get_device(task.model)):
                invalid_names |= _add_batch(totals, metrics, record_count, run_batch(task, batch))
    sums = {}
    for name, states in totals.items():
        is_valid = name not in invalid_names and all(
            (state.double().abs() < _MAX_MAGNITUDE).all() for state in states.values()
        )
        sums[f"{name}/invalid"] = np.array(not is_valid, np.int64)
        for key, state in states.items():
            sums[f"{name}/state/{key}"] = (state if is_valid else torch.zeros_like(state)).numpy()
    return sums


def compute_evaluation(task: Task, sums: Mapping[str, Array]) -> Evaluation:
    """Return the figures of `sums`: one result of `compute_sums`, or the total of several."""
    metrics = _get_metrics(task)
    totals = {
        name: {key: torch.tensor(sums[f"{name}/state/{key}"], dtype=zeros.dtype) for key, zeros in states.items()}
        for name, states in _create_states(metrics).items()
        if not sums[f"{name}/invalid"]
    }
    example_count = int(sums["examples/state/count"])
    if example_count <= 0:
        return Evaluation()
    loss = float(totals["loss"]["total"]) / example_count if "loss" in totals else math.nan
    correct_count, prediction_count = totals["accuracy"]["counts"].tolist() if "accuracy" in totals else (0, 0)
    figures: dict[str, float] = {}
    for name, metric in metrics.items():
        if name in totals:
            with report_task_errors(f"the metric {name!r}"):
                figures.update(_iterate_figures(name, metric.compute_value(totals[name])))
    return Evaluation(example_count, loss, correct_count / prediction_count if prediction_count else None, figures)


def evaluate_task(task: Task, data: Data | None, batch_size: int = DEFAULT_BATCH_SIZE) -> Evaluation:
    """Return the figures of the task's model on `data`."""
    return compute_evaluation(task, compute_sums(task, data, batch_size))


def _get_metrics(task: Task) -> dict[str, Metric]:
    metrics = {}
    for name, metric in sorted(task.metrics.items()):
        if name in _RESERVED_NAMES or not (isinstance(name, str) and name.isidentifier() and name.isascii()):
            raise InputError(f"a metric's name must be an identifier other than {_RESERVED_NAMES}, not {name!r:.80}")
        if not isinstance(metric, Metric) and not hasattr(metric, "metric_state"):
            raise InputError(
                f"the metric {name!r} must be a secagg.fl.metrics.Metric or a torchmetrics object, not "
                f"{type(metric).__name__}: wrap a function that has a value for each record in Mean"
            )
        metrics[name] = metric if isinstance(metric, Metric) else wrap_torchmetric(metric)
    return metrics


def _create_states(metrics: Mapping[str, Metric]) -> _States:
    states = {
        "examples": {"count": torch.tensor(0)},
        "loss": {"total": torch.tensor(0.0)},
        "accuracy": {"counts": torch.tensor([0, 0])},
    } | {name: metric.create_states() for name, metric in metrics.items()}
    return {name: {key: _create_zeros(state) for key, state in group.items()} for name, group in states.items()}


def _create_zeros(state: Tensor) -> Tensor:
    return torch.zeros(state.shape, dtype=torch.float64 if state.is_floating_point() else torch.int64)


def _add_batch(totals: _States, metrics: Mapping[str, Metric], record_count: int, result: BatchResult) -> set[str]:
    """Add one batch to `totals`, and return the figures that it leaves undefined."""
    invalid_names = set()
    loss = float(result.loss)
    outputs = get_logits(result.outputs)
    targets = result.targets
    totals["examples"]["count"] += record_count
    totals["loss"]["total"] += loss * record_count
    if counts := count_correct(outputs, targets, loss):
        totals["accuracy"]["counts"] += torch.tensor(counts)
    else:
        invalid_names.add("accuracy")
    if metrics and outputs is None:
        raise TaskError("the task has metrics, so its batch_loss must return (loss, outputs, targets)")
    if isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.numel() == targets.numel():
        outputs = outputs.reshape(targets.shape)  # [batch, 1] would broadcast against [batch]
    for name, metric in metrics.items():
        with report_task_errors(f"the metric {name!r}"):
            try:
                _add_states(totals[name], metric.compute_states(outputs, targets))
            except FloatingPointError:
                invalid_names.add(name)
    return invalid_names


def _add_states(totals: dict[str, Tensor], states: Mapping[str, Tensor]) -> None:
    for key, total in totals.items():
        state = torch.as_tensor(states[key]).cpu()
        if state.shape != total.shape and not state.numel() == total.numel() == 1:
            raise ValueError(f"its state {key!r} has shape {list(state.shape)}, but starts with {list(total.shape)}")
        total += state.reshape(total.shape)


def _iterate_figures(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _iterate_figures(f"{name}_{key}", item)
    elif isinstance(value, tuple | list) or math.prod(np.shape(value)) != 1:
        yield from _iterate_figures(name, dict(enumerate(value)))
    elif math.isfinite(figure := torch.as_tensor(value, dtype=torch.float64).item()):
        yield name, figure
