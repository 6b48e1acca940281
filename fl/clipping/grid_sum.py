"""Clips the rows of each call, and adds their sum to the integer grid on the model's device (specs/privacy.md §4)."""

import math
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from secagg.dp.discrete.clipping import SHRINK_FACTOR
from secagg.dp.mechanisms.clipped_sums import ClippedSum
from secagg.encoding.tensors import Array
from secagg.fl.clipping.terms import CANCELLATION_MARGIN, Term

# The margin grows with the square of the rows in a call. These keep it within MAX_CLIPPING_MARGIN.
MAX_CPU_ROWS = 256
MAX_GPU_ROWS = 4096
_EXTRA_ROUNDINGS = 4  # of each value, besides the additions: of its factors, of their product and of the result
_CPU_BLOCK_VALUES = 1 << 17  # stays in cache while it is rounded, converted and added


def select_sum_dtype(device: torch.device) -> torch.dtype:
    """Return float32 if its matrix products are certain to be IEEE, without TF32 or bfloat16, and else float64."""
    is_overridden = any(f"{prefix}_DEFAULT_FPMATH_MODE" in os.environ for prefix in ("ONEDNN", "DNNL"))
    is_ieee = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    return torch.float32 if device.type == "cpu" and is_ieee and not is_overridden else torch.float64


def compute_row_radius(radius: int, value_count: int, row_count: int, dtype: torch.dtype) -> float:
    """Return the norm to which rows are clipped, in grid steps, so that one moves the integers by at most `radius`."""
    summation_error = row_count * (row_count + _EXTRA_ROUNDINGS) * torch.finfo(dtype).eps
    return (radius - math.sqrt(value_count)) * SHRINK_FACTOR / (1 + summation_error + CANCELLATION_MARGIN)


class GridSum(ClippedSum):
    """Sums each call in floating point, rounds that sum once, and adds the calls as integers.

    Args:
        compute_terms: Maps indices to their gradients: a term for each part of the flat vector, or None for zeros.
        sizes: The number of values in each part.
        clip: The clipping norm.
        radius: The clipping norm in grid steps.
        total: The signed lanes that receive the sum.
        device: The device of the terms, which must support float64.
    """

    def __init__(
        self,
        compute_terms: Callable[[Array], Sequence[Term | None]],
        sizes: Sequence[int],
        clip: float,
        radius: int,
        total: Array,
        device: torch.device,
    ) -> None:
        self._compute_terms = compute_terms
        self._clip = clip
        self._radius = radius
        self._host_total = torch.from_numpy(total)
        self._total = self._host_total if device.type == "cpu" else torch.zeros_like(self._host_total, device=device)
        self._buffer = torch.empty(len(total), dtype=select_sum_dtype(device), device=device)
        self._parts = torch.split(self._buffer, list(sizes))

    def add_rows(self, indices: Array, is_sampled: Array) -> int:
        terms = self._compute_terms(indices)
        with torch.autocast(self._buffer.device.type, enabled=False):
            zeroed_count = self._write_clipped_sum(terms, torch.from_numpy(is_sampled).to(self._buffer.device))
        # A conversion that overflows is undefined, whereas the addition wraps like the ring.
        dtype = torch.int32 if len(indices) * self._radius < 1 << 31 else torch.int64
        block_size = _CPU_BLOCK_VALUES if self._total.is_cpu else len(self._total)
        blocks = (torch.split(vector, block_size) for vector in (self._total, self._buffer))
        for total, block in zip(*blocks, strict=True):
            total.add_(block.round_().to(dtype))
        return zeroed_count

    def end_step(self) -> None:
        if self._total is not self._host_total:
            self._host_total.copy_(self._total)

    def _write_clipped_sum(self, terms: Sequence[Term | None], is_sampled: Tensor) -> int:
        squared_norms = [term.compute_squared_norms() for term in terms if term]
        norms = torch.stack([torch.zeros_like(is_sampled, dtype=torch.float64), *squared_norms]).sum(0).sqrt()
        is_finite = norms.isfinite()
        non_finite_rows = (~is_finite).nonzero().flatten()
        row_radius = compute_row_radius(self._radius, len(self._buffer), len(norms), self._buffer.dtype)
        scales = (row_radius / norms).clamp(max=self._radius / self._clip).where(is_sampled & is_finite, 0)
        for term, part in zip(terms, self._parts, strict=True):
            if term is None:
                part.zero_()
                continue
            if len(non_finite_rows):
                term.zero_rows(non_finite_rows)
            term.write_sum(scales, part)
        return int(is_sampled[non_finite_rows].sum())
