"""One forward pass under `vmap`, which isolates the records, and one backward pass to each layer's output."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from secagg.encoding.tensors import Array
from secagg.errors import InputError
from secagg.fl.batches import Batch, list_tensors, map_tensors
from secagg.fl.clipping.gradient_pass import GradientPass
from secagg.fl.clipping.layers import Layer
from secagg.fl.clipping.record_spec import RecordSpec, RecordSpecError, get_record_spec
from secagg.fl.clipping.recorder import LayerCall, ParameterRecorder
from secagg.fl.clipping.terms import DenseTerm, Term
from secagg.fl.data import Data, is_tensor_backed, load_records
from secagg.fl.step import compute_loss
from secagg.fl.task import Task

type _Factors = tuple[Layer, Tensor, Tensor]


class VectorizedPass(GradientPass):
    """Its records are the tensors of `template`, each with a further first axis for the records.

    Args:
        task: The model and its loss.
        template: A batch of one record, whose contents are public.

    Raises:
        Exception: The task does not run under `vmap`.
    """

    def __init__(self, task: Task, template: Batch) -> None:
        super().__init__(task)
        owners: list[Tensor | nn.Module] = [*self.parameters, *task.model.modules()]
        if any(owner._backward_hooks for owner in owners):
            raise InputError("a parameter or module has a backward hook, which the layer rules would bypass")
        self._template = template
        self.spec: RecordSpec = get_record_spec(template)
        # The backward pass holds about as much again.
        self.record_bytes = 2 * max(self._measure_bytes(3) - self._measure_bytes(2), 1)

    def load_records(self, data: Data, indices: Array) -> list[Tensor]:
        if is_tensor_backed(data):
            return [tensor[:, None] for tensor in load_records(data, indices, self.device)]
        records = [self._load_record(data, index, torch.device("cpu")) for index in indices.tolist()]
        if any(get_record_spec(record) != self.spec for record in records):
            raise RecordSpecError("a record differs from the others in its shapes or dtypes")
        return [torch.stack(column).to(self.device) for column in zip(*map(list_tensors, records), strict=True)]

    def list_specs(self, records: list[Tensor]) -> list[RecordSpec]:
        return [self.spec]

    @torch.no_grad()
    def compute_losses(self, records: list[Tensor]) -> Tensor:
        with self._prepare_model():
            return self._run_forward(records, self._create_replicas(len(records[0])), [])

    def compute_terms(self, records: list[Tensor], weights: Tensor) -> list[Term | None]:
        row_count = len(weights)
        replicas = self._create_replicas(weights.numel())
        calls: list[LayerCall] = []
        with self._prepare_model():
            losses = self._run_forward(records, replicas, calls)
            sources: list[Any] = [*self.parameters, *replicas, *(call.output_edge for call in calls)]
            gradients = torch.autograd.grad(losses, sources, weights.flatten().to(losses), allow_unused=True)
        parameter_count = len(self.parameters)
        if any(gradient is not None for gradient in gradients[:parameter_count]):
            raise InputError("the model uses a parameter in an operation that cannot be intercepted")
        dense = defaultdict[int, list[Tensor]](list)
        for parameter, gradient in zip(self.parameters, gradients[parameter_count:], strict=False):
            if gradient is not None:
                by_row = torch.unflatten(gradient, 0, weights.shape)
                dense[id(parameter)].append(by_row.sum(1) if weights.shape[1] > 1 else by_row)
        factors = defaultdict[int, list[_Factors]](list)
        for call, gradient in zip(calls, gradients[2 * parameter_count :], strict=True):
            if gradient is None:
                continue
            if call.inputs._version != call.input_version:
                raise InputError("the model modifies a layer's input in place, which the layer's gradient needs")
            layer = call.layer
            factors[id(layer.weight)].append((layer, call.inputs, gradient))
            if layer.bias is not None and layer.bias.requires_grad:
                dense[id(layer.bias)].append(layer.compute_bias_gradients(gradient, row_count))
        return [_combine_uses(factors[id(value)], dense[id(value)], row_count) for value in self.parameters]

    def _create_replicas(self, count: int) -> list[Tensor]:
        return [parameter.detach().expand(count, *parameter.shape).requires_grad_() for parameter in self.parameters]

    def _run_forward(self, records: list[Tensor], replicas: list[Tensor], calls: list[LayerCall]) -> Tensor:
        def compute_record_loss(tensors: list[Tensor], replicas: list[Tensor]) -> Tensor:
            remaining = iter(tensors)
            batch = map_tensors(lambda _: next(remaining), self._template)
            with ParameterRecorder(dict(zip(map(id, self.parameters), replicas, strict=True)), calls):
                return compute_loss(self.task, batch)

        losses: Tensor = torch.vmap(compute_record_loss, randomness="different")(records, replicas)
        return losses

    def _measure_bytes(self, record_count: int) -> int:
        """Return the size of the tensors that autograd saves, and of the terms, for copies of the template."""
        storages = {}

        def add_storage(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        records = [torch.stack([tensor] * record_count) for tensor in list_tensors(self._template)]
        with torch.autograd.graph.saved_tensors_hooks(add_storage, lambda tensor: tensor):
            terms = self.compute_terms(records, torch.ones(record_count, 1))
        term_bytes = sum(tensor.nbytes for term in terms if term for tensor in term.tensors)
        return term_bytes + sum(storage.nbytes() for storage in storages.values())


def _combine_uses(uses: Sequence[_Factors], dense: Sequence[Tensor], row_count: int) -> Term | None:
    """Return the sum of a parameter's gradients. Several calls of one kind count as one call with more positions."""
    uses_by_format = defaultdict[object, list[_Factors]](list)
    for layer, inputs, gradient in uses:
        uses_by_format[layer.factor_format].append((layer, *layer.get_factors(inputs, gradient, row_count)))
    terms: list[Term] = [DenseTerm(values) for values in dense]
    for similar_uses in uses_by_format.values():
        layers, lefts, rights = zip(*similar_uses, strict=True)
        left, right = (torch.cat(parts, 1) if len(parts) > 1 else parts[0] for parts in (lefts, rights))
        terms.append(layers[0].create_term(left, right))
    if len(terms) > 1:
        return DenseTerm(reduce(torch.add, (term.to_matrix() for term in terms)))
    return terms[0] if terms else None
