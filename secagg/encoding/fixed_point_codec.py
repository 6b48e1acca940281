"""The vector of the fixed-point encoding: narrow lanes, then 64-bit words (specs/encoding.md §4 and §5)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple, Protocol

import numpy as np

from secagg.crypto.masks import Lanes
from secagg.crypto.primitives import Entropy
from secagg.encoding import modular
from secagg.encoding.base import ScaledPart, SegmentedAggregate, Update
from secagg.encoding.formats import CohortWeights, LaneFormat, TensorLimits, get_integer_bound
from secagg.encoding.tensors import BLOCK_VALUES, Array, Layout
from secagg.errors import InputError, PlanError, ProtocolViolation

MAX_MULTIWORD_VALUES = 1 << 22  # limits the memory that an announcement can make a client allocate


class TensorGroup(NamedTuple):
    """Consecutive floating-point tensors with the same dtype and limits."""

    indices: list[int]  # in the layout of the input
    layout: Layout
    dtype: str
    limits: TensorLimits


class FixedPointParams(Protocol):
    """The attributes of `FixedPoint` that its codec reads."""

    @property
    def layout(self) -> Layout: ...
    @property
    def weight_range(self) -> tuple[int, int]: ...
    @property
    def max_total_weight(self) -> int | None: ...
    @property
    def _groups(self) -> list[TensorGroup]: ...


class _Segment(NamedTuple):
    group: TensorGroup
    lane_format: LaneFormat
    span: slice  # of the narrow lanes, or of the words


@dataclass(frozen=True, eq=False)
class FixedPointAggregate(SegmentedAggregate):
    """The aggregate of a `FixedPoint` round.

    Attributes:
        is_wrapped: Whether the sum may have overflowed its lanes. `sum` and the means then raise `InputError`.
        meets_precision: Whether the sum did not wrap, and each tensor's error bound is within its precision.
    """

    is_wrapped: bool
    meets_precision: bool

    def _get_parts(self) -> list[ScaledPart]:
        if self.is_wrapped:
            raise InputError(
                f"the sum overflowed its lanes at a total weight of {self.total_weight}: repeat the round without "
                "max_total_weight, among the included clients and with no dropouts, as EncodingSelector does"
            )
        return self._parts


class FixedPointCodec:
    """Narrow lanes hold weighted, scaled floats. Words hold wider floats, a checksum, the integers and the weight."""

    def __init__(self, encoding: FixedPointParams, clients: int) -> None:
        self.encoding = encoding
        self.layout = layout = encoding.layout
        groups = encoding._groups
        min_weight, max_weight = encoding.weight_range
        max_total_weight = encoding.max_total_weight
        if max_total_weight is not None:  # no total is outside this range, so no other scale has a use
            max_total_weight = min(max(max_total_weight, min_weight), clients * max_weight)
        self.weights = weights = CohortWeights(clients, min_weight, max_weight, max_total_weight)
        self.integer_bound = get_integer_bound(weights.client_count, weights.max_weight)
        self.bits, formats = _derive_formats(groups, weights)
        self._segments = []
        self._lane_count = word_count = 0
        for group, lane_format in zip(groups, formats, strict=True):
            if lane_format.word_count:
                span = slice(word_count, word_count := word_count + group.layout.float_count * lane_format.word_count)
            else:
                span = slice(self._lane_count, self._lane_count + group.layout.float_count)
                self._lane_count = span.stop
            self._segments.append(_Segment(group, lane_format, span))
        self._has_checksum = any(lane_format.has_checksum for lane_format in formats)
        self._integer_offset = word_count + self._has_checksum
        self.words = self._integer_offset + layout.integer_count + 1
        lanes_per_word = 64 // self.bits
        self._word_offset = self._lane_count + -self._lane_count % lanes_per_word
        self.length = self._word_offset + self.words * lanes_per_word

    def get_error_bound(self, included: int, total_weight: int) -> float:
        """Return the maximum error of any value in the mean of `included` inputs."""
        return max(
            (segment.lane_format.get_error_bound(included, total_weight) for segment in self._segments), default=0.0
        )

    def meets_precision(self, included: int, total_weight: int) -> bool:
        """Return whether each tensor's error bound for such a sum is within its precision."""
        return all(segment.lane_format.meets_precision(included, total_weight) for segment in self._segments)

    def list_estimated_formats(self) -> list[tuple[TensorGroup, LaneFormat]]:
        """Return each group whose scale follows from `max_total_weight`, with its format."""
        return [
            (group, lane_format)
            for group, lane_format, _ in self._segments
            if lane_format.max_total_weight or lane_format.has_checksum
        ]

    def encode(self, update: Update, out: Lanes, entropy: Entropy) -> None:
        min_weight, max_weight = self.weights.min_weight, self.weights.max_weight
        if not (isinstance(update.weight, Integral) and min_weight <= int(update.weight) <= max_weight):
            raise InputError(f"the weight must be an integer from {min_weight} to {max_weight}")
        weight = int(update.weight)
        arrays = self.layout.extract_arrays(update.values)
        lanes, words = self._split_vector(out)
        np.multiply(self._flatten_integers(arrays), weight, out=words[self._integer_offset :])
        coefficients = self._generate_coefficients()
        checksum = words[self._integer_offset - self._has_checksum : self._integer_offset]

        for group, lane_format, span in self._segments:
            target = (words if lane_format.word_count else lanes)[span]
            # A refusal or a saturated lane would tell the server about this client, so an overflow wraps exactly.
            may_overflow = lane_format.has_checksum or weight > (lane_format.max_total_weight or weight)
            factor = weight * lane_format.scale
            group_arrays = [arrays[index] for index in group.indices]
            # Scaling by a power of two is exact, so float32 then gives the same integers as float64, faster.
            is_float32_exact = weight.bit_count() == 1 and 2.0**-100 < factor < 2.0**100 and group.dtype != "float64"
            use_float32 = is_float32_exact and not may_overflow and lane_format.word_count < 2
            buffer = np.empty(min(BLOCK_VALUES, group.layout.float_count), np.float32 if use_float32 else np.float64)
            for block_span, _, block in group.layout.iterate_float_blocks(group_arrays):
                if not _is_within_limit(block, lane_format.limit):
                    raise _create_bound_error(group, group_arrays, lane_format.limit)
                scaled = np.multiply(block, factor, out=buffer[: len(block)], dtype=buffer.dtype)
                np.rint(scaled, out=scaled)
                if lane_format.word_count > 1:
                    rows = target.reshape(-1, lane_format.word_count)[block_span]
                    modular.split_into_words(scaled, rows, self.weights.client_count, entropy)
                elif may_overflow:
                    fits_int64 = lane_format.limit * factor < 2.0**63
                    integers = scaled.astype(np.int64) if fits_int64 else modular.reduce_to_int64(scaled)
                    target[block_span] = integers
                    if lane_format.has_checksum:
                        checksum += modular.compute_checksum(integers, coefficients[span][block_span])
                else:
                    target[block_span] = scaled

    def decode(self, total: Lanes, included: list[str]) -> FixedPointAggregate:
        included_count = len(included)
        lanes, words = self._split_vector(total)
        weight = int(words[-1])
        if not included_count * self.weights.min_weight <= weight <= included_count * self.weights.max_weight:
            raise ProtocolViolation(
                "the total weight is impossible for this weight_range, so a client violated the protocol"
            )
        is_wrapped = self._detect_wrap(lanes, words, weight)
        parts = []
        error_bounds: dict[str, float] = {}
        for group, lane_format, span in self._segments:
            steps = (words if lane_format.word_count else lanes)[span]
            if lane_format.word_count > 1:
                steps = modular.combine_words(steps.reshape(-1, lane_format.word_count))
            parts.append(ScaledPart(steps, 1 / lane_format.scale, group.dtype == "float64"))
            error_bound = math.inf if is_wrapped else lane_format.get_error_bound(included_count, weight)
            error_bounds |= dict.fromkeys(group.layout.names, error_bound)
        first_part = parts[0] if parts else ScaledPart(lanes, 1.0, False)
        return FixedPointAggregate(
            included,
            weight,
            max(error_bounds.values(), default=0.0),
            self.layout,
            first_part.steps,
            first_part.step,
            words[self._integer_offset : -1],
            parts,
            error_bounds,
            is_wrapped=is_wrapped,
            meets_precision=not is_wrapped and self.meets_precision(included_count, weight),
        )

    def _split_vector(self, vector: Lanes) -> tuple[Array, Array]:
        """Return signed views of the narrow lanes and of the words."""
        return vector[: self._lane_count].view(f"<i{vector.itemsize}"), vector[self._word_offset :].view("<i8")

    def _generate_coefficients(self) -> Array:
        return modular.generate_checksum_coefficients(self._lane_count) if self._has_checksum else np.empty(0)

    def _detect_wrap(self, lanes: Array, words: Array, total_weight: int) -> bool:
        if any(total_weight > (segment.lane_format.max_total_weight or total_weight) for segment in self._segments):
            return True
        if not self._has_checksum:
            return False
        coefficients = self._generate_coefficients()
        checksum = sum(
            int(modular.compute_checksum(lanes[span], coefficients[span]))
            for _, lane_format, span in self._segments
            if lane_format.has_checksum
        )
        return (checksum - int(words[self._integer_offset - 1])) % 2**64 != 0

    def _flatten_integers(self, arrays: list[Array]) -> Array:
        """Return the integer tensors as one vector, followed by a 1 that carries the weight."""
        integer_arrays = [arrays[index] for index in self.layout.integer_indices]
        for index, array in zip(self.layout.integer_indices, integer_arrays, strict=True):
            if array.size and max(int(array.max()), -int(array.min())) > self.integer_bound:
                raise InputError(
                    f"{self.layout.tensors[index]} has a value that exceeds the integer bound {self.integer_bound}"
                )
        return np.concatenate([*integer_arrays, [1]], axis=None, dtype=np.int64, casting="unsafe")


def _derive_formats(groups: Sequence[TensorGroup], weights: CohortWeights) -> tuple[int, list[LaneFormat]]:
    """Return the width of a lane and each group's format, or raise `PlanError`."""
    keys = [(group.dtype, group.limits) for group in groups]
    narrow_formats = {key: lane_format for key in set(keys) if (lane_format := weights.derive_narrow_format(*key, 32))}
    bits = 64 if groups and not narrow_formats else 32
    for narrower_bits in (16, 8) if narrow_formats else ():
        candidates = {
            key: lane_format
            for key in narrow_formats
            if (lane_format := weights.derive_narrow_format(*key, narrower_bits))
        }
        if len(candidates) < len(narrow_formats):
            break
        bits, narrow_formats = narrower_bits, candidates
    wide_formats = {key: weights.derive_wide_format(*key) for key in set(keys) - narrow_formats.keys()}

    formats = []
    multiword_count = 0
    for key, group in zip(keys, groups, strict=True):
        lane_format = narrow_formats.get(key) or wide_formats[key]
        if lane_format is None:
            is_default = group.limits.precision is None
            raise PlanError(
                f"{group.layout.tensors[0]} of {weights.client_count} clients with weights from {weights.min_weight} "
                f"to {weights.max_weight} needs over {'64 bits' if is_default else f'{modular.MAX_WORDS} words'}: "
                f"narrow weight_range, or {'set' if is_default else 'raise'} precision"
            )
        multiword_count += group.layout.float_count if lane_format.word_count > 1 else 0
        if multiword_count > MAX_MULTIWORD_VALUES:
            raise PlanError(
                f"with {group.layout.tensors[0]}, more than {MAX_MULTIWORD_VALUES} values need over 64 bits: "
                "lower bound, raise precision or narrow weight_range"
            )
        formats.append(lane_format)
    return bits, formats


def _create_bound_error(group: TensorGroup, arrays: list[Array], limit: float) -> InputError:
    tensor, array = next(
        (tensor, array)
        for tensor, array in zip(group.layout.tensors, arrays, strict=True)
        if array.size and not _is_within_limit(array, limit)
    )
    if np.isfinite(array).all():
        return InputError(
            f"{tensor} has a value that exceeds the bound {group.limits.bound}: clip it or raise the bound"
        )
    return InputError(f"{tensor} holds NaN or infinity")


def _is_within_limit(array: Array, limit: float) -> bool:
    return -limit <= float(array.min()) and float(array.max()) <= limit  # false for NaN
