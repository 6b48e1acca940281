"""A task's gradients as the input of a record-level or group-level round."""

import logging
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secagg.dp import Records
from secagg.dp.mechanisms.clipped_sums import SummableGradients
from secagg.encoding.tensors import Array
from secagg.fl.batches import Batch, get_device, map_tensors
from secagg.fl.clipping.gradient_pass import GradientPass
from secagg.fl.clipping.grid_sum import GridSum
from secagg.fl.clipping.groups import GroupSelection
from secagg.fl.clipping.isolation import validate_per_example_model
from secagg.fl.clipping.loop_pass import LoopPass
from secagg.fl.clipping.record_spec import has_only_tensors
from secagg.fl.clipping.terms import DenseTerm, Term
from secagg.fl.clipping.vectorized_pass import VectorizedPass
from secagg.fl.data import Data
from secagg.fl.task import Task

# The loaded records of one call, and their weights. There are several parts if one group exceeds a call's memory.
type CallInput = list[tuple[Any, Tensor]]

_MATRIX_BYTES_PER_VALUE = 12  # a product in float64, then in float32
_log = logging.getLogger(__name__)


def select_gradient_pass(task: Task, record: Batch | None) -> GradientPass:
    """Return the fastest pass that runs `task`. It is tried on zeros, so the choice depends on public values only.

    Args:
        task: The model and its loss.
        record: A batch of one, with the shapes of every record. None if the shapes may vary.

    Raises:
        InputError: The model has a layer that mixes records.
    """
    validate_per_example_model(task.model)
    if record is not None and has_only_tensors(record) and get_device(task.model).type != "mps":
        try:
            return VectorizedPass(task, map_tensors(torch.zeros_like, record))
        except torch.AcceleratorError:
            raise
        except Exception as error:
            _log.info("gradients are computed one record at a time, since vmap fails with %.200r", error)
    return LoopPass(task)


class ModelGradients(SummableGradients):
    """The mean gradient of each group of `selection`, at the model's current weights.

    Args:
        gradient_pass: Runs the task.
        data: The records.
        selection: The records of each index.
        mask: Which values of the flat vector are sent, if not all. Only those are clipped.
    """

    def __init__(
        self, gradient_pass: GradientPass, data: Data, selection: GroupSelection, mask: Array | None = None
    ) -> None:
        self._pass = gradient_pass
        self._data = data
        self._selection = selection
        value_count = sum(gradient_pass.sizes)
        self._columns = None if mask is None else torch.from_numpy(np.flatnonzero(mask[:value_count]))
        matrix_bytes = 0 if mask is None else _MATRIX_BYTES_PER_VALUE * value_count
        self.max_record_count = gradient_pass.get_max_record_count(matrix_bytes)
        self.max_row_count = max(1, self.max_record_count // selection.max_size)
        lacks_float64 = gradient_pass.device.type == "mps"
        self._sum_device = torch.device("cpu") if lacks_float64 else gradient_pass.device
        self.has_matrix = mask is not None or selection.max_size > self.max_record_count or lacks_float64

    def __call__(self, indices: Array) -> Tensor:
        return self._compute_matrix(self.load_call(indices))

    def create_records(self, capacity: int) -> Records:
        """Return the `values` of an update, for a site with at most `capacity` groups."""
        return Records(len(self._selection.table), self, capacity=capacity, micro_batch=self.max_row_count)

    def create_sum(self, clip: float, radius: int, total: Array) -> GridSum:
        sizes = [len(total)] if self.has_matrix else self._pass.sizes
        return GridSum(self.run_call, sizes, clip, radius, total, self._sum_device)

    def run_call(self, indices: Array) -> Sequence[Term | None]:
        """Return the gradients at `indices`."""
        return self.compute_terms(self.load_call(indices))

    def load_call(self, indices: Array) -> CallInput:
        """Read the records of the groups at `indices`."""
        record_indices, weights = self._selection.select_records(indices)
        size = self.max_record_count
        parts = [slice(start, start + size) for start in range(0, self._selection.max_size, size)]
        return [
            (self._pass.load_records(self._data, record_indices[:, part].flatten()), torch.from_numpy(weights[:, part]))
            for part in parts
        ]

    def compute_terms(self, call_input: CallInput) -> Sequence[Term | None]:
        """Return the gradients of loaded records."""
        if self.has_matrix:
            return [DenseTerm(self._compute_matrix(call_input))]
        return self._pass.compute_terms(*call_input[0])

    def _compute_matrix(self, call_input: CallInput) -> Tensor:
        matrices = (
            self._pass.convert_to_matrix(self._pass.compute_terms(records, weights), len(weights))
            for records, weights in call_input
        )
        matrix = reduce(Tensor.add_, matrices).to(self._sum_device)
        return matrix if self._columns is None else matrix[:, self._columns]
