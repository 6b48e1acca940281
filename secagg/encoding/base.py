"""The interfaces that convert inputs to ring elements and back. Noise and compression implement them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol, runtime_checkable

import numpy as np

from secagg.crypto.masks import Lanes
from secagg.crypto.primitives import Entropy
from secagg.encoding.tensors import Array, Layout, Values
from secagg.planning.plans import Plan
from secagg.validation import validate_type


@dataclass(frozen=True, eq=False)
class Update:
    """A client's input to one round.

    Attributes:
        values: An array, or nested containers of arrays, in NumPy, torch or JAX.
        weight: A positive integer within the encoding's `weight_range`.
        context: All data from the server that `values` depends on, such as the model, as the bytes actually used.
    """

    values: Values = field(repr=False)
    weight: int = field(default=1, repr=False)
    context: bytes = field(default=b"", repr=False)

    def __post_init__(self) -> None:
        validate_context(self.context)


def validate_context(context: object) -> None:
    validate_type(context, "the context", (bytes, bytearray, memoryview), "bytes")


class ScaledPart(NamedTuple):
    """The flat sum of consecutive floating-point tensors, in units of `step`."""

    steps: Array
    step: float
    has_float64: bool

    def compute_mean(self, total_weight: int, dtype: type[np.floating]) -> Array:
        mean = np.empty(len(self.steps), dtype)
        self.write_mean(total_weight, mean)
        return mean

    def write_mean(self, total_weight: int, out: Array) -> None:
        np.divide(self.steps, total_weight / self.step, out=out, dtype=np.float64)


@dataclass(frozen=True, eq=False)
class Aggregate:
    """The result of a round. Sums and means are weighted, shaped like one input, and computed on first use.

    Attributes:
        included: The names of the clients in the sum.
        total_weight: The sum of their weights.
        error_bound: Bounds the error of `float64_mean` in each value of a floating-point tensor. It excludes the cast
            in `mean`, and does not apply to integer tensors, whose `sum` is exact. With an encoding of `secagg.dp` it
            includes the noise and is relative to the inputs after clipping, and integer tensors are zero.
        layout: The layout of one input.
        float_steps: The flat floating-point sum, in units of `step`.
        step: The quantization step.
        integers: The flat integer sum.
    """

    included: list[str]
    total_weight: int
    error_bound: float
    layout: Layout = field(repr=False)
    float_steps: Array = field(repr=False)
    step: float = field(repr=False)
    integers: Array = field(repr=False)

    @cached_property
    def error_bounds(self) -> dict[str, float]:
        """The `error_bound` of each floating-point tensor, by name."""
        return {tensor.name: self.error_bound for tensor in self.layout.tensors if tensor.is_floating}

    @cached_property
    def sum(self) -> Values:
        """The weighted sum, in float64 and int64."""
        floats = [np.multiply(part.steps, part.step, dtype=np.float64) for part in self._get_parts()]
        return self.layout.unflatten(floats, self.integers.copy())

    @cached_property
    def float64_mean(self) -> Values:
        """The weighted mean in float64, for integer tensors too, where its relative error is below 2⁻⁵¹."""
        floats = [part.compute_mean(self.total_weight, np.float64) for part in self._get_parts()]
        return self.layout.unflatten(floats, self.integers / self.total_weight)

    @cached_property
    def mean(self) -> Values:
        """The weighted mean in the input's dtypes, for a `state_dict`: integers round half up, bfloat16 is float32."""
        floats = [
            part.compute_mean(self.total_weight, np.float64 if part.has_float64 else np.float32)
            for part in self._get_parts()
        ]
        quotient, remainder = np.divmod(self.integers, self.total_weight)
        return self.layout.unflatten(floats, quotient + (remainder >= self.total_weight - remainder), cast=True)

    def write_flat_mean(self, out: Array) -> None:
        """Write the weighted mean of the floating-point tensors as one vector, without allocating it.

        Args:
            out: A float32 or float64 array of `layout.float_count` values.
        """
        offset = 0
        for part in self._get_parts():
            part.write_mean(self.total_weight, out[offset : offset + len(part.steps)])
            offset += len(part.steps)

    def _get_parts(self) -> list[ScaledPart]:
        return [ScaledPart(self.float_steps, self.step, "float64" in self.layout.dtypes)]


@dataclass(frozen=True, eq=False)
class SegmentedAggregate(Aggregate):
    """An aggregate whose tensors have different steps. `float_steps` and `step` cover only some of them."""

    _parts: list[ScaledPart] = field(repr=False)
    _error_bounds: dict[str, float] = field(repr=False)

    @cached_property
    def error_bounds(self) -> dict[str, float]:
        """The `error_bound` of each floating-point tensor, by name."""
        return self._error_bounds

    def _get_parts(self) -> list[ScaledPart]:
        return self._parts


class Codec(Protocol):
    """An encoding specialized for a plan. Construction must be cheap, whatever sizes a server announces.

    The server sees the sum of each lane, so a value that spans several lanes must hide its carries.
    """

    @property
    def bits(self) -> int:
        """The width of a lane: 8, 16, 32 or 64."""

    @property
    def length(self) -> int:
        """The size of the vector, in lanes."""

    @property
    def words(self) -> int:
        """The number of 64-bit lanes at the end of the vector, for values wider than `bits`."""

    def encode(self, update: Update, out: Lanes, entropy: Entropy) -> None:
        """Encode one client's input.

        Args:
            update: The input.
            out: The `length` lanes to fill, initially zero.
            entropy: The source of random bytes.

        Raises:
            InputError: `update` does not fit the encoding.
        """

    def decode(self, total: Lanes, included: list[str]) -> Aggregate:
        """Decode the sum of the included clients' vectors.

        Args:
            total: The unmasked sum.
            included: The names of the clients in the sum.

        Returns:
            The aggregate.

        Raises:
            ProtocolViolation: No honest inputs sum to `total`.
        """


@runtime_checkable
class Encoding(Protocol):
    """The parameters that convert inputs to ring elements. The server announces them.

    An implementation is a frozen dataclass that `secagg.wire` can pack and that validates its own fields. Its `kind`
    identifies it in the announcement.
    """

    kind: ClassVar[str]

    @property
    def layout(self) -> Layout:
        """The layout of every input."""

    def codec(self, plan: Plan) -> Codec:
        """Specialize this encoding for a round.

        Args:
            plan: The round's plan.

        Returns:
            The codec.
        """
