"""One parameter's gradient for each row of a call, in a form that gives the norms and a weighted sum cheaply.

specs/privacy.md §4 bounds the rounding errors of each form. Changing a dtype here changes that argument.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from secagg.dp.discrete.clipping import TILE_COLUMNS

# Bounds the error that cancellation among positions causes in a sum, in clipping norms.
CANCELLATION_MARGIN = 2.0**-14
_FLOAT64_EPSILON = 2.0**-52  # twice the unit roundoff, which covers second-order terms


class Term(ABC):
    """Holds a gradient for each row. The first axis of each tensor is the row."""

    @abstractmethod
    def compute_squared_norms(self) -> Tensor:
        """Return each row's squared norm in float64, underestimated by a factor of at most about 2^-11."""

    @abstractmethod
    def write_sum(self, scales: Tensor, out: Tensor) -> None:
        """Write the sum of the rows, each times its float64 scale, to the flat `out`, using its dtype or float64."""

    @abstractmethod
    def to_matrix(self) -> Tensor:
        """Return the float32 gradients, with the shape [rows, values]."""

    @property
    @abstractmethod
    def tensors(self) -> tuple[Tensor, ...]:
        """The floating-point tensors that hold the gradients."""

    def zero_rows(self, rows: Tensor) -> None:
        """Set the gradients at the indices `rows` to zero, since a scale of zero does not remove NaN."""
        for tensor in self.tensors:
            tensor.index_fill_(0, rows, 0)


class DenseTerm(Term):
    """Materialized gradients."""

    def __init__(self, values: Tensor) -> None:
        reals = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        self._values = reals.reshape(len(values), -1).float().contiguous()

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self._values,)

    def compute_squared_norms(self) -> Tensor:
        return _compute_tiled_squared_norms(self._values)

    def write_sum(self, scales: Tensor, out: Tensor) -> None:
        torch.mv(self._values.to(out.dtype).T, scales.to(out.dtype), out=out)

    def to_matrix(self) -> Tensor:
        return self._values


class OuterProductTerm(Term):
    """The gradient of row i is the sum over positions t of the outer product of left[i, t] and right[i, t].

    The factors are float32 values held in float64, so no product of them overflows or underflows.
    """

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self._left, self._right = (
            factor.float().to(torch.float64, memory_format=torch.contiguous_format) for factor in (left, right)
        )

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self._left, self._right

    def compute_squared_norms(self) -> Tensor:
        left, right = self.tensors
        row_count, position_count, _ = left.shape
        if position_count == 1:
            return (_compute_position_norms(left) * _compute_position_norms(right)).square().flatten()
        products = (left @ left.mT).mul_(right @ right.mT)
        # The positions can cancel, so the errors of `products` and of `write_sum` scale with this sum, not the norm.
        position_sum = products.diagonal(dim1=1, dim2=2).sqrt().sum(1)
        gram_error = (left.shape[2] + right.shape[2] + position_count**2 + 2) * _FLOAT64_EPSILON
        sum_error = 2 * row_count * (row_count * position_count + 2) * _FLOAT64_EPSILON
        slack = max(gram_error, (sum_error / CANCELLATION_MARGIN) ** 2)
        return products.sum((1, 2)).clamp(min=0) + slack * position_sum.square()

    def write_sum(self, scales: Tensor, out: Tensor) -> None:
        left, right = self.tensors
        scales = scales[:, None, None]
        matrix = out.view(left.shape[2], right.shape[2])
        if left.shape[1] == 1 and out.dtype == torch.float32:
            # With one factor normalized, both fit float32 whatever their own magnitudes.
            norms = _compute_position_norms(right)[..., None]
            unit_right = (right / norms.clamp(min=2.0**-200)).float()
            torch.mm((left * (scales * norms)).float().flatten(0, 1).T, unit_right.flatten(0, 1), out=matrix)
        else:
            matrix.copy_((left * scales).flatten(0, 1).T @ right.flatten(0, 1))

    def to_matrix(self) -> Tensor:
        return (self._left.mT @ self._right).flatten(1).float()


class EmbeddingTerm(Term):
    """The gradient of row i is a table of `entry_count` entries, to which values[i, t] is added at indices[i, t]."""

    def __init__(self, indices: Tensor, values: Tensor, entry_count: int) -> None:
        self._indices = indices.sort(1).values.contiguous()
        self._entry_count = entry_count
        # Repeated indices are added up here, so that nothing can cancel after the norm is computed.
        ranks = torch.searchsorted(self._indices, indices.contiguous())
        offsets = torch.arange(len(ranks), device=ranks.device)[:, None] * ranks.shape[1]
        self._values = torch.zeros(values.shape, dtype=torch.float32, device=values.device)
        self._values.flatten(0, 1).index_add_(0, (ranks + offsets).flatten(), values.flatten(0, 1).float())

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self._values,)

    def compute_squared_norms(self) -> Tensor:
        return _compute_tiled_squared_norms(self._values.flatten(1))

    def write_sum(self, scales: Tensor, out: Tensor) -> None:
        scaled = self._values * scales.to(out.dtype)[:, None, None]
        out.view(self._entry_count, -1).zero_().index_add_(0, self._indices.flatten(), scaled.flatten(0, 1))

    def to_matrix(self) -> Tensor:
        row_count, _, width = self._values.shape
        tables = self._values.new_zeros(row_count, self._entry_count, width)
        return tables.scatter_add_(1, self._indices[..., None].expand_as(self._values), self._values).flatten(1)


def create_product_term(left: Tensor, right: Tensor) -> Term:
    """Return the smaller form of a sum of outer products. The factors have the shape [rows, positions, width]."""
    _, position_count, left_width = left.shape
    right_width = right.shape[2]
    if 2 * position_count * (left_width + right_width) <= left_width * right_width:
        return OuterProductTerm(left, right)
    return DenseTerm(left.float().mT @ right.float())


def _compute_position_norms(factor: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(factor, dim=2)
    return norms


def _compute_tiled_squared_norms(matrix: Tensor) -> Tensor:
    """Sum at most TILE_COLUMNS squares in float32, and those sums in float64."""
    tile_count, remainder = divmod(matrix.shape[1], TILE_COLUMNS)
    tiles, last_tile = torch.split(matrix, [tile_count * TILE_COLUMNS, remainder], 1)
    norms: Tensor = torch.linalg.vector_norm(last_tile, dim=1, keepdim=True)
    if tile_count:
        norms = torch.cat([norms, torch.linalg.vector_norm(torch.unflatten(tiles, 1, (-1, TILE_COLUMNS)), dim=2)], 1)
    return norms.double().square().sum(1)
