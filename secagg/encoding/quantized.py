"""Uploads of 8 or 16 bits per value: clipped, rotated and stochastically rounded (specs/compression.md)."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from secagg.crypto.masks import Lanes
from secagg.crypto.primitives import Entropy
from secagg.encoding.base import ScaledPart, SegmentedAggregate, Update
from secagg.encoding.fixed_point import FixedPoint, FixedPointCodec, validate_weight_range
from secagg.encoding.formats import TensorLimits, get_max_step_count
from secagg.encoding.rotation import flatten_floats, get_coordinate_bound, rotate, round_stochastically, unrotate
from secagg.encoding.tensors import Array, Layout
from secagg.errors import InputError, PlanError
from secagg.planning.plans import Plan
from secagg.validation import validate_float, validate_int

NORM_RANGE_FACTOR = 64  # a round measures norms within this factor of `clip`, in both directions
_MIN_STEPS = 2
_ERROR_DEVIATIONS = 12


@dataclass(frozen=True)
class Quantized:
    """A lossy encoding with 8 or 16 bits per floating-point value. Integer tensors are summed exactly.

    Attributes:
        layout: The layout of every input. It must have floating-point values.
        clip: The L2 norm to which each client's floating-point values, times its weight, are clipped.
        bits: The width of a lane, 8 or 16.
        weight_range: The minimum and maximum weight, inclusive.
        seed: Determines the rotation.
        probe: If true, no floating-point values are sent: the aggregate's `norm` only indicates a suitable `clip`.
        exact: `(name, bound, precision)` for each floating-point tensor to send as in `FixedPoint` instead, in 64-bit
            words. These tensors are neither clipped nor rotated, and a probe sends them too.
    """

    kind: ClassVar[str] = "quantized"

    layout: Layout
    clip: float
    bits: int = 8
    weight_range: tuple[int, int] = (1, 1)
    seed: int = 0
    probe: bool = False
    exact: tuple[tuple[str, float, float], ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.layout, Layout) or not self.layout.float_count:
            raise InputError("layout must be a secagg.Layout with floating-point values")
        object.__setattr__(self, "clip", validate_float(self.clip, "clip"))
        object.__setattr__(self, "bits", validate_int(self.bits, "bits"))
        object.__setattr__(self, "weight_range", validate_weight_range(self.weight_range))
        object.__setattr__(self, "seed", validate_int(self.seed, "seed"))
        object.__setattr__(self, "probe", bool(self.probe))
        if self.bits not in (8, 16):
            raise InputError(f"bits must be 8 or 16, not {self.bits}")
        exact = tuple(
            (name, validate_float(bound, "bound"), validate_float(precision, "precision"))
            for name, bound, precision in self.exact
        )
        object.__setattr__(self, "exact", exact)
        sizes = {tensor.name: tensor.size for tensor in self.layout.tensors if tensor.is_floating}
        for name, _, _ in exact:
            if sizes.pop(name, None) is None:
                raise InputError(f"exact lists {name!r:.200} twice, or it is not a floating-point tensor of layout")
        if not any(sizes.values()):
            raise InputError("exact lists every floating-point value: use FixedPoint")

    def codec(self, plan: Plan) -> QuantizedCodec:
        """Specialize this encoding for a round.

        Args:
            plan: The round's plan.

        Returns:
            The codec.

        Raises:
            PlanError: The sum of the cohort does not fit in `bits` bits.
        """
        return QuantizedCodec(self, plan.clients)


@dataclass(frozen=True, eq=False)
class QuantizedAggregate(SegmentedAggregate):
    """The aggregate of a `Quantized` round.

    Attributes:
        norm: The 4-norm of the clients' weighted norms before clipping, which slightly exceeds the largest of them.
    """

    norm: float


def get_step_limit(bits: int, clients: int) -> int:
    """Return the maximum magnitude of one client's value in a lane, so that no sum overflows."""
    steps = get_max_step_count(bits, clients)
    if steps < _MIN_STEPS:
        max_clients = get_max_step_count(bits, _MIN_STEPS)
        raise PlanError(f"{bits} bits hold the sum of at most {max_clients} clients, not {clients}: use more bits")
    return steps


class QuantizedCodec:
    """Lanes hold the rotated floats. Then words hold the norm's fourth power, and the other tensors in fixed point."""

    def __init__(self, encoding: Quantized, clients: int) -> None:
        self.encoding = encoding
        self.layout = encoding.layout
        self.bits = encoding.bits
        self.limit = get_step_limit(self.bits, clients)
        limits = {name: TensorLimits(bound, precision, max_mean=0) for name, bound, precision in encoding.exact}
        tensors = self.layout.tensors
        self._rotated_layout = Layout(
            True, tuple(tensor for tensor in tensors if tensor.is_floating and tensor.name not in limits)
        )
        exact_layout = Layout(
            True, tuple(tensor for tensor in tensors if not tensor.is_floating or tensor.name in limits)
        )
        exact_encoding = FixedPoint(
            exact_layout,
            min((entry.bound for entry in limits.values()), default=1.0),
            encoding.weight_range,
            tensor_limits=[limits[name] for name in exact_layout.names if name in limits],
        )
        self._exact_codec = FixedPointCodec(exact_encoding, clients)
        self.step = encoding.clip * get_coordinate_bound(self._rotated_layout.float_count) / self.limit
        self._float_count = 0 if encoding.probe else self._rotated_layout.float_count
        lanes_per_word = 64 // self.bits
        self.words = 1 + self._exact_codec.words
        self._word_offset = self._float_count + -self._float_count % lanes_per_word
        self.length = self._word_offset + self.words * lanes_per_word

    def encode(self, update: Update, out: Lanes, entropy: Entropy) -> None:
        arrays = dict(zip(self.layout.names, self.layout.extract_arrays(update.values), strict=True))
        words = self._get_words(out)
        clip = self.encoding.clip
        exact_arrays = {name: arrays[name] for name in self._exact_codec.layout.names}
        self._exact_codec.encode(Update(exact_arrays, update.weight), self._get_exact_vector(words), entropy)
        flat, norm = flatten_floats(self._rotated_layout, [arrays[name] for name in self._rotated_layout.names])
        norm_to_clip_ratio = int(update.weight) * norm / clip
        # A saturated word gets a random offset. Otherwise the server could subtract the known saturated words and
        # obtain the exact norm of the smallest client.
        random_offset = int.from_bytes(entropy(6)) if norm_to_clip_ratio >= NORM_RANGE_FACTOR else 0
        words[0] = round((NORM_RANGE_FACTOR * min(norm_to_clip_ratio, NORM_RANGE_FACTOR)) ** 4) + random_offset
        if self._float_count:
            scale = int(update.weight) / max(norm_to_clip_ratio, 1) / self.step
            rotated = rotate(flat, self.encoding.seed, scale, overwrite=True)
            round_stochastically(rotated, self.limit, entropy, out.view(f"<i{out.itemsize}")[: self._float_count])

    def decode(self, total: Lanes, included: list[str]) -> QuantizedAggregate:
        words = self._get_words(total)
        included_count = len(included)
        clip = self.encoding.clip
        exact_aggregate = self._exact_codec.decode(self._get_exact_vector(words), included)
        norm = clip * max(int(words[0]), 1) ** 0.25 / NORM_RANGE_FACTOR
        if self._float_count:
            steps = unrotate(total[: self._float_count].view(f"<i{total.itemsize}"), self.encoding.seed)
        else:
            steps = np.zeros(self._rotated_layout.float_count, np.float32)
        rounding_error = _ERROR_DEVIATIONS * math.sqrt(included_count) * self.step / 2
        clipping_error = (
            included_count * max(norm - clip, 0) if self._float_count and norm < clip * NORM_RANGE_FACTOR else math.inf
        )
        weight = exact_aggregate.total_weight
        error_bounds = dict.fromkeys(self._rotated_layout.names, (rounding_error + clipping_error) / weight)
        error_bounds |= exact_aggregate.error_bounds
        return QuantizedAggregate(
            included,
            weight,
            max(error_bounds.values()),
            self.layout,
            steps,
            self.step,
            exact_aggregate.integers,
            self._merge_parts(steps, exact_aggregate.sum),
            error_bounds,
            norm,
        )

    def _merge_parts(self, steps: Array, exact_sums: dict[str, Array]) -> list[ScaledPart]:
        """Return the sum of each floating-point tensor, in the layout's order."""
        tensor_steps = self._rotated_layout.unflatten(steps, np.empty(0))
        return [
            ScaledPart(tensor_steps[tensor.name].reshape(-1), self.step, tensor.dtype == "float64")
            if tensor.name in tensor_steps
            else ScaledPart(exact_sums[tensor.name].reshape(-1), 1.0, tensor.dtype == "float64")
            for tensor in self.layout.tensors
            if tensor.is_floating
        ]

    def _get_exact_vector(self, words: Lanes) -> Lanes:
        return words[1:].view(f"<u{self._exact_codec.bits // 8}")

    def _get_words(self, vector: Lanes) -> Lanes:
        return vector[self._word_offset :].view("<u8")
