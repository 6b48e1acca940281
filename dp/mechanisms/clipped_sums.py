"""The sum of one step's clipped gradients: its interface, and the implementation for NumPy rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from secagg.dp.discrete.clipping import add_clipped_rows
from secagg.encoding.tensors import Array, Layout, Values, convert_to_numpy
from secagg.encoding.trees import is_flat_input
from secagg.errors import InputError

# The maximum relative amount by which a `ClippedSum` may lower the clipping norm, to cover its rounding errors.
MAX_CLIPPING_MARGIN = 0.02


class ClippedSum(ABC):
    """Accumulates the calls of one step in an integer vector.

    Postcondition: one sampled row changes the vector by an L2 norm of at most the codec's `radius`, and the other rows
    of a call do not change it (specs/privacy.md §4).

    Attributes:
        is_additive: Whether the rows of a call give the same integers when they are added in several parts.
    """

    is_additive: ClassVar[bool] = False

    @abstractmethod
    def add_rows(self, indices: Array, is_sampled: Array) -> int:
        """Add the clipped gradients of the sampled `indices`, or raise and leave the sum unchanged.

        Returns:
            The number of sampled rows that counted as zero, because their norm is not finite.
        """

    def end_step(self) -> None:  # noqa: B027
        """Write any pending result to the vector."""


class SummableGradients(ABC):
    """A gradient function for `Records` that can also compute the clipped sum without a row for each record."""

    @abstractmethod
    def __call__(self, indices: Array) -> Values:
        """Return one gradient for each index."""

    @abstractmethod
    def create_sum(self, clip: float, radius: int, total: Array) -> ClippedSum:
        """Return a sum that accumulates in `total`, in steps of `clip` / `radius`."""


@dataclass(frozen=True, repr=False)
class RowSum(ClippedSum):
    """Clips and rounds each row by itself, and adds the integers."""

    is_additive: ClassVar[bool] = True

    gradients: Callable[[Array], Values]
    layout: Layout
    clip: float
    radius: int
    total: Array

    def add_rows(self, indices: Array, is_sampled: Array) -> int:
        matrices = convert_to_matrices(self.layout, self.gradients(indices), len(indices))
        return add_clipped_rows(matrices, is_sampled, self.clip, self.radius, self.total)


def convert_to_matrices(layout: Layout, gradients: Values, example_count: int) -> list[Array]:
    """Return per-example gradients as [examples, values] arrays, in the order of the flat vector."""
    if layout.named and isinstance(gradients, Mapping | list | tuple) and not is_flat_input(gradients):
        gradients = layout.get_values_by_name(gradients)
    if not isinstance(gradients, Mapping):
        shape = (layout.float_count,) if layout.named else layout.tensors[0].shape
        return [_convert_to_matrix(gradients, "", example_count, shape)]
    tensors = [tensor for tensor in layout.tensors if tensor.is_floating]
    missing_names = {tensor.name for tensor in tensors} - gradients.keys()
    unexpected_names = gradients.keys() - set(layout.names)
    if missing_names or unexpected_names:
        name = min(missing_names | unexpected_names, key=str)
        raise InputError(f"the gradient of {name!r:.200} is {'missing' if name in missing_names else 'unexpected'}")
    return [_convert_to_matrix(gradients[tensor.name], tensor.name, example_count, tensor.shape) for tensor in tensors]


def _convert_to_matrix(gradients: Values, name: str, example_count: int, shape: tuple[int, ...]) -> Array:
    array = convert_to_numpy(gradients, name)
    matrix_shape = (example_count, math.prod(shape))
    if array.dtype.kind != "f" or array.shape not in ((example_count, *shape), matrix_shape):
        subject = f"the gradients of {name!r:.200}" if name else "the gradients"
        raise InputError(f"{subject} must be floats with an axis of examples and then the shape {shape}")
    return array.reshape(matrix_shape)
