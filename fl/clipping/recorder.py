"""Intercepts each use of a trainable parameter under `vmap`, so that its per-record gradient can be assembled."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

from secagg.fl.clipping.class_weights import ClassWeightMode
from secagg.fl.clipping.layers import LAYER_PARSERS, Layer

_GET_REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"].__get__
_INVALID_INDEX = -(1 << 62)  # stays negative when `vmap` adds a record's offset
# These functions of transformers test a mask only to skip an equivalent general path, which also works under `vmap`.
_MASK_SHORTCUT_MODULE = "transformers.masking_utils"
_MASK_SHORTCUTS = ("_ignore_", "sdpa_mask", "find_packed_sequence_indices", "create_recurrent_attention_mask")


@dataclass(frozen=True, repr=False)
class LayerCall:
    """A call of `layer` on the examples of all records."""

    layer: Layer
    inputs: Tensor
    input_version: int
    output_edge: GradientEdge


class ParameterRecorder(ClassWeightMode):
    """Records a parameter's use by a `Layer` as a `LayerCall`. Any other use gets the record's own replica of it.

    Args:
        replicas: By the `id` of each trainable parameter, a view of it that `vmap` maps over.
        calls: Receives the calls.
    """

    def __init__(self, replicas: dict[int, Tensor], calls: list[LayerCall]) -> None:
        super().__init__()
        self._replicas = replicas
        self._calls = calls
        self._mapped_tensor = next(iter(replicas.values()))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in LAYER_PARSERS and (parsed := LAYER_PARSERS[func](*args, **kwargs)):
            inputs, layer = parsed
            is_trainable = id(layer.weight) in self._replicas and not layer.weight.is_complex()
            if is_trainable and isinstance(layer.bias, nn.Parameter | None):
                return _RunUnmapped.apply(
                    lambda inputs: self._run_layer(layer, inputs), self._mapped_tensor, self._replace(inputs)
                )
        if func is functional.multi_head_attention_forward and hasattr(torch.overrides, "redispatch_function"):
            with self:  # otherwise the layers inside it are not intercepted
                return torch.overrides.redispatch_function(func, types, tuple(args), kwargs)  # type: ignore[no-untyped-call]
        if func is Tensor.__bool__ and _is_mask_shortcut():
            return False
        args = self._replace(args)
        kwargs = {name: self._replace(value) for name, value in kwargs.items()}
        if func == _GET_REQUIRES_GRAD:  # `vmap` always reports False, so a model would skip its gradient hooks
            return torch.func.debug_unwrap(args[0]).requires_grad
        if func is functional.scaled_dot_product_attention:
            return self._run_attention(*args, **kwargs)
        if func is functional.embedding:
            return _run_embedding(*args, **kwargs)
        if func is torch.embedding:
            raise NotImplementedError("`vmap` does not isolate the records in torch.embedding")
        if func is functional.max_pool2d and args[0].is_cpu and args[0].ndim == 4 and not kwargs["return_indices"]:
            return _RunUnmapped.apply(
                lambda inputs: _run_max_pool(inputs, *args[1:], **kwargs), self._mapped_tensor, args[0]
            )
        return super().__torch_function__(func, types, args, kwargs)

    def _replace(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)([self._replace(item) for item in value])
        return self._replicas.get(id(value), value)

    def _run_layer(self, layer: Layer, inputs: Tensor) -> Tensor:
        batch_shape = inputs.shape[: inputs.ndim - layer.example_ndim]
        examples = inputs.flatten(0, len(batch_shape) - 1)
        # This alias makes autograd track the output. Its own gradient is never requested, so it is not computed.
        outputs = layer.compute_output(examples, layer.weight.detach().requires_grad_())
        if outputs.requires_grad:
            self._calls.append(LayerCall(layer, examples.detach(), examples._version, get_gradient_edge(outputs)))
        return torch.unflatten(outputs, 0, batch_shape)

    def _run_attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """`vmap` has no rule for the CPU's fused kernel, and its fallback takes quadratic time."""
        tensors = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
        ndim = max(3, *(tensor.ndim for tensor in tensors))
        output_ndim = max(tensor.ndim for tensor in tensors)
        tensors = [tensor[(None,) * (ndim - tensor.ndim)] for tensor in tensors]
        batch_size = max(len(tensor) for tensor in tensors)

        def attend(*tensors: Tensor) -> Tensor:
            merged: list[Any] = [tensor.expand(-1, batch_size, *tensor.shape[2:]).flatten(0, 1) for tensor in tensors]
            merged += [None] * (attn_mask is None)
            outputs = functional.scaled_dot_product_attention(*merged, *args, **kwargs)
            return torch.unflatten(outputs, 0, (-1, batch_size)) if output_ndim == ndim else outputs

        return _RunUnmapped.apply(attend, self._mapped_tensor, *tensors)


class _RunUnmapped(torch.autograd.Function):
    """Calls a function below `vmap`, with the records as the first axis of its arguments and of its result.

    `mapped_tensor` makes `vmap` use this rule even if no other argument varies by record.
    """

    @staticmethod
    def forward(*args: Any) -> Any:
        raise NotImplementedError("the model applies a function transform of its own to a trainable layer")

    @staticmethod
    def setup_context(*args: Any, **kwargs: Any) -> None:
        """Nothing is saved: autograd records the operations that `vmap` calls."""

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[int | None], function: Callable[..., Tensor], mapped_tensor: Tensor, *args: Tensor
    ) -> tuple[Tensor, int]:
        if in_dims[1] is None:
            raise NotImplementedError("the model calls a trainable layer under a vmap of its own")
        unmapped = (
            tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
            for tensor, axis in zip(args, in_dims[2:], strict=True)
        )
        return function(*unmapped), 0


def _run_embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """`vmap` concatenates the records' tables, so an invalid index would read and train an adjacent record's table.

    It also applies `padding_idx` to the first record only.
    """
    if isinstance(weight, nn.Parameter):  # frozen, so there is one table for all records
        return functional.embedding(input, weight, padding_idx, **options)
    indices = input.long().masked_fill((input < 0) | (input >= len(weight)), _INVALID_INDEX)
    outputs = functional.embedding(indices, weight, **options)
    if padding_idx is None:
        return outputs
    return outputs.where((indices != padding_idx % len(weight))[..., None], outputs.detach())


def _run_max_pool(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The CPU kernel is vectorized only with the channels last, which repays both copies."""
    examples = inputs.flatten(0, 1).contiguous(memory_format=torch.channels_last)
    return torch.unflatten(functional.max_pool2d(examples, *args, **kwargs).contiguous(), 0, inputs.shape[:2])


def _is_mask_shortcut() -> bool:
    frame = sys._getframe(2)  # the caller of `Tensor.__bool__`
    return frame.f_globals.get("__name__") == _MASK_SHORTCUT_MODULE and frame.f_code.co_name.startswith(_MASK_SHORTCUTS)
