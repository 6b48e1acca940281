"""A torchmetrics object as a `Metric`. This is the only module that touches that library's private attributes."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from secagg.errors import InputError
from secagg.fl.batches import Batch, list_tensors
from secagg.fl.metrics import Metric


def wrap_torchmetric(metric: Any) -> Metric:
    """Return a torchmetrics object, which may be a `MetricCollection`, as a `Metric`."""
    if isinstance(metric, torch.nn.ModuleDict):
        return _Collection({name: wrap_torchmetric(member) for name, member in metric.items()})
    return _TorchMetric(metric)


class _Collection(Metric):
    def __init__(self, members: Mapping[str, Metric]) -> None:
        self._members = members

    def create_states(self) -> dict[str, Tensor]:
        return _join_states({name: member.create_states() for name, member in self._members.items()})

    def compute_states(self, outputs: Batch, targets: Batch) -> dict[str, Tensor]:
        return _join_states({name: member.compute_states(outputs, targets) for name, member in self._members.items()})

    def compute_value(self, states: Mapping[str, Tensor]) -> Any:
        return {
            name: member.compute_value({key: states[f"{name}.{key}"] for key in member.create_states()})
            for name, member in self._members.items()
        }


def _join_states(states_by_member: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{name}.{key}": state for name, states in states_by_member.items() for key, state in states.items()}


class _TorchMetric(Metric):
    """Uses a copy of `metric`, since simulated sites share the task's metrics."""

    def __init__(self, metric: Any) -> None:
        self._metric = copy.deepcopy(metric)
        self._metric.reset()
        self._metric.sync_on_compute = self._metric._to_sync = False
        if not metric._reductions or any(hasattr(child, "_reductions") for child in metric.children()):
            raise InputError(f"{type(metric).__name__} wraps other metrics: give the task those metrics themselves")
        for name, reduction in metric._reductions.items():
            state = getattr(self._metric, name)
            if getattr(reduction, "__name__", "") != "dim_zero_sum" or not isinstance(state, Tensor):
                raise InputError(
                    f"the state {name!r} of {type(metric).__name__} is not a sum, so it cannot be pooled without "
                    "revealing records. For a curve, pass `thresholds=` or use secagg.fl.metrics.AUROC; for "
                    "segmentation, use secagg.fl.metrics.Dice; otherwise subclass secagg.fl.metrics.Metric"
                )

    def create_states(self) -> dict[str, Tensor]:
        # Floats throughout: some metrics start with an integer zero and add floats to it.
        self._metric.reset()
        return {name: torch.zeros(state.shape) for name, state in self._metric.metric_state.items()}

    def compute_states(self, outputs: Batch, targets: Batch) -> dict[str, Tensor]:
        self._metric.reset()
        self._metric.to(list_tensors(outputs)[0].device).update(outputs, targets)
        return dict(self._metric.metric_state)

    def compute_value(self, states: Mapping[str, Tensor]) -> Any:
        self._metric.cpu().reset()
        for name, state in states.items():
            is_count = not getattr(self._metric, name).is_floating_point() and state.allclose(state.round(), rtol=0)
            setattr(self._metric, name, state.round().long() if is_count else state)
        self._metric._update_count = 1  # or `compute` warns
        return self._metric.compute()
