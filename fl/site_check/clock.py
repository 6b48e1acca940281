"""The injected clock of `check_site_privacy`. Time passes only in calls of the model, and in waits."""

from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch
from torch import Tensor, nn

from secagg.dp import Clock
from secagg.fl.batches import Batch, list_tensors

_HALF_COST_ROW_COUNT = 1000


class WorkClock(Clock):
    """A call of `model` takes longer with more rows, and much longer for each denormal that a layer outputs.

    Args:
        model: Gets hooks that advance this clock.
        call_seconds: The duration of the slowest call without denormals.
    """

    def __init__(self, model: nn.Module, call_seconds: float) -> None:
        self.on_call: Callable[[tuple[int, ...]], None] = lambda shape: None
        self._time = 0.0
        self._call_seconds = call_seconds
        # Closures, since a copy of the model would copy the owner of a bound method.
        model.register_forward_pre_hook(lambda _, *inputs: self._charge_call(inputs), with_kwargs=True)
        for layer in model.modules():
            layer.register_forward_hook(lambda _, inputs, output: self._charge_denormals(output))

    def get_time(self) -> float:
        return self._time

    def wait_until(
        self, deadline: float, cancellation: futures.Future[None] | None = None, job: futures.Future[Any] | None = None
    ) -> None:
        if job:
            futures.wait([job])
        else:
            self._time = max(self._time, deadline)

    def _charge_call(self, inputs: Batch) -> None:
        tensors = list_tensors(inputs)
        shape = tuple(torch.func.debug_unwrap(tensors[0]).shape) if tensors else ()  # under vmap, with the axis of rows
        self.on_call(shape)
        row_count = shape[0] if shape else 1
        self._time += self._call_seconds * (1 + row_count / (row_count + _HALF_COST_ROW_COUNT)) / 2

    def _charge_denormals(self, output: object) -> None:
        if isinstance(output, Tensor) and output.is_cpu and output.dtype in (torch.float32, torch.float64):
            is_denormal = (output != 0) & (output.abs() < torch.finfo(output.dtype).tiny)  # never, if flushed
            self._time += self._call_seconds * int(torch.func.debug_unwrap(is_denormal).sum())
