"""A site's input to a one-off sum, with all data-dependent work done before the site connects."""

import math
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from secagg.encoding.base import Encoding, Update
from secagg.encoding.tensors import Array, Layout, Values
from secagg.errors import InputError
from secagg.protocol.policy import Policy

# Far outside the clipping norms and grid steps of a noisy encoding, so limiting values to this range changes no sum.
_MAX_EXPONENT = 130
_MIN_MAGNITUDE = 2.0**-90
_MIN_FRACTION_OF_PEAK = 2.0**-60


@runtime_checkable
class AddsNoise(Protocol):
    """The fields of `secagg.dp.NoisyEncoding` that a sum needs. This layer cannot import that class."""

    @property
    def clip(self) -> float: ...

    @property
    def noise_multiplier(self) -> float: ...


@dataclass(frozen=True)
class Clipping:
    """How a round clipped one site's input. It depends on the data, so it must not be sent.

    Attributes:
        clip: The round's L2 clipping norm.
        input_norm: The L2 norm of the input's floats, times its weight.
    """

    clip: float
    input_norm: float

    @property
    def factor(self) -> float:
        """The factor that scaled the input's floats: 1 if they were not clipped."""
        return self.clip / max(self.input_norm, self.clip)

    def __str__(self) -> str:
        if self.factor == 1:
            return f"this input was not clipped: its L2 norm is {self.input_norm:.6g}, and the limit is {self.clip!r}"
        return (
            f"this input was clipped from L2 norm {self.input_norm:.6g} to {self.clip!r}: "
            f"the sum holds {self.factor:.6g} times each of its floats"
        )


class SumInput:
    """Converts and validates `values`. Under a budget it keeps a copy that no accepted round can fail to encode.

    Raises:
        InputError: `values` is not an input, or is one that no round within the budget of `policy` accepts.
    """

    def __init__(self, values: Values, weight: int, policy: Policy) -> None:
        self._layout = Layout.of(values)
        self._weight = weight
        self.arrays = dict(zip(self._layout.names, self._layout.extract_arrays(values), strict=True))
        self._norm: float | None = None
        if policy.has_budget:
            if all(getattr(encoding, "unit", None) in ("record", "group") for encoding in policy.encodings):
                raise InputError("a sum of arrays has no records to clip: it needs a budget with `unit: client`")
            if self._layout.has_labels:  # the coordinator would see whether they are the announced ones
                raise InputError(
                    "a site with a budget takes no pandas labels, which can depend on its data: "
                    "pass `values.reindex(labels, fill_value=0).to_numpy()`"
                )
            self._validate_unweighted()
            self._validate_finite()
            self._norm = self._compute_norm()
            self._limit_magnitudes()

    def create_update(self, encoding: Encoding) -> Update:
        """Return the update for a round. Reads only names, shapes and dtypes.

        Raises:
            InputError: `encoding` has another layout, or would ignore the weight.
        """
        values = self.arrays if self._layout.named else self.arrays[""]
        encoding.layout.extract_arrays(values)
        if isinstance(encoding, AddsNoise):
            self._validate_unweighted()
        return Update(values, self._weight)

    def measure_clipping(self, encoding: Encoding) -> Clipping | None:
        """Return how `encoding` clips this input, or None if it clips no input."""
        if not isinstance(encoding, AddsNoise):
            return None
        norm = self._compute_norm() if self._norm is None else self._norm
        return Clipping(encoding.clip, norm * self._weight)

    def _get_floats(self) -> dict[str, Array]:
        return {tensor.name: self.arrays[tensor.name] for tensor in self._layout.tensors if tensor.is_floating}

    def _validate_unweighted(self) -> None:
        if self._weight != 1:
            raise InputError(f"a sum with differential privacy counts each input once, but weight is {self._weight}")

    def _validate_finite(self) -> None:
        for tensor in self._layout.tensors:
            if tensor.is_floating and not np.isfinite(self.arrays[tensor.name]).all():
                raise InputError(f"{tensor} holds NaN or infinity")

    def _compute_peak(self) -> float:
        return max((float(np.abs(array).max(initial=0)) for array in self._get_floats().values()), default=0.0)

    def _compute_norm(self) -> float:
        peak = self._compute_peak() or 1.0  # dividing by it keeps the squares from overflowing
        blocks = self._layout.iterate_float_blocks(list(self.arrays.values()))
        scaled_blocks = (np.divide(block, peak, dtype=np.float64) for _, _, block in blocks)
        return peak * math.sqrt(sum(float(np.einsum("i,i", block, block)) for block in scaled_blocks))

    def _limit_magnitudes(self) -> None:
        """Copy the floats without the overflows and subnormal numbers that would slow down the timed step."""
        peak = self._compute_peak()
        scale = 2.0 ** min(_MAX_EXPONENT - math.frexp(peak)[1], 0)
        min_magnitude = np.float64(max(_MIN_MAGNITUDE, peak * scale * _MIN_FRACTION_OF_PEAK))
        for name, array in self._get_floats().items():
            copy = np.multiply(array, scale, out=np.empty(array.shape, array.dtype), dtype=np.float64)
            copy[np.abs(copy) < min_magnitude] = 0
            self.arrays[name] = copy
