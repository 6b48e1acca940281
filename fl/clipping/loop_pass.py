"""One forward and backward pass for each record, which works for any model and any shapes."""

import math

import torch
from torch import Tensor

from secagg.encoding.tensors import Array
from secagg.fl.batches import Batch
from secagg.fl.clipping.class_weights import ClassWeightMode
from secagg.fl.clipping.gradient_pass import GradientPass
from secagg.fl.clipping.isolation import ModelSnapshot, ParameterModifiedError
from secagg.fl.clipping.record_spec import RecordSpec, get_record_spec
from secagg.fl.clipping.terms import DenseTerm, Term
from secagg.fl.data import Data
from secagg.fl.step import compute_loss


class LoopPass(GradientPass):
    """A record that raises gets a gradient of NaN, so that the others need not be computed again."""

    def load_records(self, data: Data, indices: Array) -> list[Batch]:
        return [self._load_record(data, index, self.device) for index in indices.tolist()]

    def list_specs(self, records: list[Batch]) -> list[RecordSpec]:
        return [get_record_spec(record) for record in records]

    def compute_losses(self, records: list[Batch]) -> Tensor:
        snapshot = self._prepare_model()
        losses = []
        for record in records:
            with snapshot, ClassWeightMode():  # with gradients, since a loss may differentiate the model
                losses.append(compute_loss(self.task, record).detach())
        return torch.stack(losses)

    def compute_terms(self, records: list[Batch], weights: Tensor) -> list[Term | None]:
        snapshot = self._prepare_model()
        matrices = [torch.zeros(len(weights), size, device=self.device) for size in self.sizes]
        for index, (record, weight) in enumerate(zip(records, weights.flatten().tolist(), strict=True)):
            row = index // weights.shape[1]
            try:
                gradients = self._compute_gradients(record, snapshot)
            except Exception as error:
                if len(records) == 1 or isinstance(error, torch.AcceleratorError | ParameterModifiedError):
                    raise
                matrices[0][row] = math.nan
                continue
            for matrix, gradient in zip(matrices, gradients, strict=True):
                if gradient is not None:
                    matrix[row].add_(DenseTerm(gradient.to_dense()[None]).to_matrix()[0], alpha=weight)
        return [DenseTerm(matrix) for matrix in matrices]

    def _compute_gradients(self, record: Batch, snapshot: ModelSnapshot) -> tuple[Tensor | None, ...]:
        self.reseed()
        with snapshot:
            with ClassWeightMode():
                loss = compute_loss(self.task, record)
            return torch.autograd.grad(loss, self.parameters, allow_unused=True)
