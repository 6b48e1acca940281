"""The interface of the two ways to run a task on records that must not affect each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from secagg.encoding.tensors import Array
from secagg.fl.batches import Batch, get_device
from secagg.fl.clipping.grid_sum import MAX_CPU_ROWS, MAX_GPU_ROWS
from secagg.fl.clipping.isolation import ModelSnapshot
from secagg.fl.clipping.record_spec import RecordSpec
from secagg.fl.clipping.terms import Term
from secagg.fl.data import Data, load_records
from secagg.fl.model_state import ModelState
from secagg.fl.modes import set_training_mode
from secagg.fl.task import Task

# The memory of one call. It grows with the model, since each call also reads all weights and rounds a whole sum.
_MIN_CPU_CALL_BYTES = 1 << 26
_CALL_BYTES_PER_PARAMETER = 48
_MAX_CALL_BYTES = 1 << 30


class GradientPass(ABC):
    """Runs the task on each record as a batch of one.

    Attributes:
        parameters: The trainable parameters, in the order of the flat vector.
        sizes: The number of values that each has in that vector.
        record_bytes: An estimate of the memory that each record of a call needs.
        spec: The structure that every record must have, or None for any.
        reseed: Called before the task's code runs on a single record, to separate the records' random numbers.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        self.device = get_device(task.model)
        self.parameters = list(ModelState.from_module(task.model).trainable.values())
        self.sizes = [parameter.numel() * (1 + parameter.is_complex()) for parameter in self.parameters]
        self.record_bytes = 4 * sum(self.sizes)
        self.spec: RecordSpec | None = None
        self.reseed: Callable[[], object] = lambda: None

    @abstractmethod
    def load_records(self, data: Data, indices: Array) -> Any:
        """Return the input of the methods below. Each record is collated alone, since a collation can mix records."""

    @abstractmethod
    def list_specs(self, records: Any) -> list[RecordSpec]:
        """Return the structure of each record, or of the first if all are alike."""

    @abstractmethod
    def compute_losses(self, records: Any) -> Tensor:
        """Return each record's loss."""

    @abstractmethod
    def compute_terms(self, records: Any, weights: Tensor) -> list[Term | None]:
        """Return the gradients of each parameter, or None if they are zero.

        Args:
            records: As many records as `weights` has values.
            weights: For each row, the weights of its records in the row's gradient.
        """

    def get_max_record_count(self, extra_bytes: int = 0) -> int:
        """Return the number of records that fit one call, if each needs `extra_bytes` more."""
        is_cpu = self.device.type == "cpu"
        parameter_count = sum(parameter.numel() for parameter in self.task.model.parameters())
        min_bytes = _MIN_CPU_CALL_BYTES if is_cpu else _MAX_CALL_BYTES
        call_bytes = min(max(min_bytes, _CALL_BYTES_PER_PARAMETER * parameter_count), _MAX_CALL_BYTES)
        return min(MAX_CPU_ROWS if is_cpu else MAX_GPU_ROWS, max(1, call_bytes // (self.record_bytes + extra_bytes)))

    def convert_to_matrix(self, terms: list[Term | None], row_count: int) -> Tensor:
        """Return the flat gradient of each row."""
        parts = zip(terms, self.sizes, strict=True)
        zero = torch.zeros((), device=self.device)
        return torch.cat([term.to_matrix() if term else zero.expand(row_count, size) for term, size in parts], 1)

    def _load_record(self, data: Data, index: int, device: torch.device) -> Batch:
        self.reseed()
        return load_records(data, [index], device)

    def _prepare_model(self) -> ModelSnapshot:
        set_training_mode(self.task.model)
        return ModelSnapshot(self.task.model, self.task.loss, self.task.batch_loss)
