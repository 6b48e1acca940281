"""The operations whose weight gradient follows from their input and their output's gradient."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from secagg.fl.clipping.terms import DenseTerm, EmbeddingTerm, Term, create_product_term


@dataclass(repr=False)
class Layer(ABC):
    """One call of such an operation. It treats the first axis of its input as independent examples."""

    weight: Tensor
    bias: Tensor | None

    @property
    @abstractmethod
    def example_ndim(self) -> int:
        """The number of trailing axes of the input that belong to one example."""

    @abstractmethod
    def compute_output(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Apply the operation to a batch of examples, with `weight` and without a gradient for the bias."""

    @abstractmethod
    def get_factors(self, inputs: Tensor, gradients: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
        """Return the arguments of `create_term`, with the axes [rows, positions, ...], given the output's gradients."""

    def create_term(self, left: Tensor, right: Tensor) -> Term:
        """Return the weight's gradients. The factors of several calls may be concatenated along the positions."""
        return create_product_term(left, right)

    @property
    def factor_format(self) -> object:
        """Equal for calls of one weight whose factors can be concatenated."""
        return type(self)

    def compute_bias_gradients(self, gradients: Tensor, row_count: int) -> Tensor:
        """Return the bias's gradient for each row."""
        by_channel = gradients.reshape(row_count, -1, gradients.shape[1], math.prod(gradients.shape[2:]))
        return by_channel.sum((1, 3), dtype=torch.float32)

    def _detach_bias(self) -> Tensor | None:
        return None if self.bias is None else self.bias.detach()


class Linear(Layer):
    """`torch.nn.functional.linear`."""

    example_ndim = 1

    def compute_output(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(inputs, weight, self._detach_bias())

    def get_factors(self, inputs: Tensor, gradients: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
        return torch.unflatten(gradients, 0, (row_count, -1)), torch.unflatten(inputs, 0, (row_count, -1))


class TransposedLinear(Linear):
    """`torch.addmm(bias, inputs, weight)`, which GPT-2 uses."""

    def compute_output(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return super().compute_output(inputs, weight.T)

    def get_factors(self, inputs: Tensor, gradients: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
        left, right = super().get_factors(inputs, gradients, row_count)
        return right, left


@dataclass(repr=False)
class Convolution(Layer):
    """A convolution in one to three dimensions: for each channel group, a linear layer on patches."""

    function: Callable[..., Tensor]
    stride: Sequence[int]
    padding: Sequence[int] | str
    dilation: Sequence[int]
    groups: int

    @property
    def example_ndim(self) -> int:
        return self.weight.ndim - 1

    @property
    def factor_format(self) -> object:
        return type(self), self.groups

    def compute_output(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return self.function(inputs, weight, self._detach_bias(), self.stride, self.padding, self.dilation, self.groups)

    def get_factors(self, inputs: Tensor, gradients: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
        patches = self._extract_patches(inputs)
        return _merge_positions(gradients, 1, row_count), _merge_positions(patches, self.example_ndim, row_count)

    def create_term(self, left: Tensor, right: Tensor) -> Term:
        if self.groups == 1:
            return super().create_term(left, right)
        left, right = (torch.unflatten(factor.float().mT, 1, (self.groups, -1)) for factor in (left, right))
        return DenseTerm(left @ right.mT)

    def _extract_patches(self, inputs: Tensor) -> Tensor:
        """Return a view with the axes [examples, channels, *kernel, *positions]."""
        kernel_shape = self.weight.shape[2:]
        spans = [dilation * (size - 1) + 1 for size, dilation in zip(kernel_shape, self.dilation, strict=True)]
        if isinstance(self.padding, str):
            paddings = [((span - 1) // 2, span // 2) if self.padding == "same" else (0, 0) for span in spans]
        else:
            paddings = [(size, size) for size in self.padding]
        patches = functional.pad(inputs, [size for pair in reversed(paddings) for size in pair])
        axes = tuple(range(2, inputs.ndim))
        for axis, span, stride, dilation in zip(axes, spans, self.stride, self.dilation, strict=True):
            patches = patches.unfold(axis, span, stride)[..., ::dilation]
        return patches.movedim(axes, tuple(range(-len(axes), 0)))


@dataclass(repr=False)
class Embedding(Layer):
    """`torch.nn.functional.embedding`."""

    padding_index: int | None
    example_ndim = 0

    def compute_output(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return functional.embedding(inputs, weight)

    def get_factors(self, inputs: Tensor, gradients: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
        if self.padding_index is not None:
            gradients = gradients.masked_fill((inputs == self.padding_index % len(self.weight))[:, None], 0)
        return torch.unflatten(inputs.long(), 0, (row_count, -1)), torch.unflatten(gradients, 0, (row_count, -1))

    def create_term(self, left: Tensor, right: Tensor) -> Term:
        return EmbeddingTerm(left, right, len(self.weight))


def _merge_positions(tensor: Tensor, channel_ndim: int, row_count: int) -> Tensor:
    """Convert [rows × examples, *channels, *positions] to [rows, examples × positions, channels]."""
    by_row = torch.unflatten(tensor, 0, (row_count, -1)).movedim(1, 1 + channel_ndim)
    return by_row.reshape(row_count, math.prod(tensor.shape[1 : 1 + channel_ndim]), -1).mT


# Each parser has the signature of its torch function, and returns the input and the layer, or None if no rule applies.
type _Parsed = tuple[Tensor, Layer] | None


def _parse_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> _Parsed:
    has_standard_shapes = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    return (input, Linear(weight, bias)) if has_standard_shapes else None


def _parse_addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> _Parsed:
    return None if options or input.shape != mat2.shape[1:] else (mat1, TransposedLinear(mat2, input))


def _parse_convolution(
    function: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> _Parsed:
    def expand_sizes(sizes: Any) -> Any:
        sizes = [sizes] if isinstance(sizes, int) else sizes
        return sizes if isinstance(sizes, str) or len(sizes) > 1 else list(sizes) * (weight.ndim - 2)

    stride, padding, dilation = map(expand_sizes, (stride, padding, dilation))
    return input, Convolution(weight, bias, function, stride, padding, dilation, groups)


def _parse_embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    scale_grad_by_freq: bool = False,
    **_: Any,
) -> _Parsed:
    return None if max_norm is not None or scale_grad_by_freq else (input, Embedding(weight, None, padding_idx))


LAYER_PARSERS: dict[Any, Callable[..., _Parsed]] = {
    functional.linear: _parse_linear,
    functional.embedding: _parse_embedding,
    torch.addmm: _parse_addmm,
    **{function: partial(_parse_convolution, function) for function in (torch.conv1d, torch.conv2d, torch.conv3d)},
}
