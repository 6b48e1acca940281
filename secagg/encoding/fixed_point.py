"""The default encoding's parameters: weighted fixed point, with a bound and a precision for each tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import ClassVar

from secagg.encoding.fixed_point_codec import FixedPointCodec, TensorGroup
from secagg.encoding.formats import PRECISION, TensorLimits
from secagg.encoding.tensors import Layout, Tensor
from secagg.errors import InputError, PolicyViolation
from secagg.planning.plans import Plan
from secagg.validation import validate_float, validate_int

__all__ = [
    "MAX_PINNED_TOTAL_WEIGHT",
    "MAX_WEIGHT",
    "FixedPoint",
    "FixedPointCodec",
    "PerTensor",
    "validate_pinned_limits",
    "validate_weight_range",
]

MAX_WEIGHT = 1 << 40
# Under a policy with a pinned limit. It is not relative to the minimum weight, which the server may choose.
MAX_PINNED_TOTAL_WEIGHT = 1 << 24
_MIN_PINNED_STEP_COUNT = 63  # from 0 to `bound` at weight 1, as in a 32-bit lane at `MAX_PINNED_TOTAL_WEIGHT`

type PerTensor = float | Mapping[str, float]


@dataclass(frozen=True, init=False)
class FixedPoint:
    """The default encoding: weighted fixed point (specs/encoding.md).

    Each floating-point tensor gets the narrowest lanes that meet its precision. Integer tensors are summed exactly.
    Their values are limited only so that the weighted sum fits an int64.

    Args:
        layout: The layout of every input.
        bound: The maximum magnitude of a floating-point value, inclusive; or a mapping with one for each tensor. In a
            nested input, a key such as "params" applies to all tensors below it. The attribute is the smallest bound.
        weight_range: The minimum and maximum weight, inclusive.
        precision: The accepted error of the mean; or a mapping with one for some tensors. The default is
            `bound` × 2⁻²². Values above `precision` × 2⁴⁸ have the relative error of float64 instead.
        max_total_weight: An estimate of the largest total weight, which allows narrow lanes with a wide
            `weight_range`. A wrong estimate requires a repeat, so let `EncodingSelector` set it.
        tensor_limits: The announced form of the two mappings: one entry for each floating-point tensor, or none.

    Raises:
        InputError: A number is out of range, a key matches no tensor, or a tensor has no bound.
    """

    kind: ClassVar[str] = "fixed-point"

    layout: Layout
    bound: float
    weight_range: tuple[int, int]
    precision: float | None
    max_total_weight: int | None
    tensor_limits: tuple[TensorLimits, ...]

    def __init__(
        self,
        layout: Layout,
        bound: PerTensor = 8.0,
        weight_range: tuple[int, int] = (1, 1),
        precision: PerTensor | None = None,
        max_total_weight: int | None = None,
        tensor_limits: Sequence[TensorLimits] = (),
    ) -> None:
        if not isinstance(layout, Layout):
            raise InputError(f"layout must be a secagg.Layout, not {type(layout).__name__}: use Layout.of(example)")
        if isinstance(bound, Mapping) or isinstance(precision, Mapping):
            tensor_limits = _resolve_limits(layout, bound, precision)
            bound = min((limits.bound for limits in tensor_limits), default=8.0)
            precision = None
        elif tensor_limits:
            _validate_limits(layout, tensor_limits, bound, precision)
        if max_total_weight is not None:
            max_total_weight = validate_int(max_total_weight, "max_total_weight", 1)
        vars(self).update(
            layout=layout,
            bound=validate_float(bound, "bound"),
            weight_range=validate_weight_range(weight_range),
            precision=None if precision is None else validate_float(precision, "precision"),
            max_total_weight=max_total_weight,
            tensor_limits=tuple(tensor_limits),
        )

    def codec(self, plan: Plan) -> FixedPointCodec:
        """Specialize this encoding for a round.

        Args:
            plan: The round's plan.

        Returns:
            The codec.

        Raises:
            PlanError: No lanes meet a tensor's precision at this cohort size and `weight_range`.
        """
        return FixedPointCodec(self, plan.clients)

    @cached_property
    def _groups(self) -> list[TensorGroup]:
        tensors = self.layout.tensors
        float_indices = [index for index, tensor in enumerate(tensors) if tensor.is_floating]
        all_limits = self.tensor_limits or [TensorLimits(self.bound, self.precision, self.bound)] * len(float_indices)
        groups = []
        entries = zip(float_indices, all_limits, strict=True)
        for (dtype, limits), members in groupby(entries, lambda entry: (tensors[entry[0]].dtype, entry[1])):
            indices = [index for index, _ in members]
            is_whole = len(indices) == len(tensors)  # then the layout's cached block structure is reused
            layout = self.layout if is_whole else Layout(True, tuple(tensors[index] for index in indices))
            groups.append(TensorGroup(indices, layout, dtype, limits))
        return groups


def validate_pinned_limits(encoding: FixedPoint, client_count: int, is_bound_pinned: bool) -> None:
    """Reject parameters that would evade a policy's pinned `bound` or `weight_range`. No input is read.

    Raises:
        PolicyViolation: `encoding` may round the inputs of light clients to zero, leaving the heaviest client's.
    """
    if (encoding.max_total_weight or 0) > MAX_PINNED_TOTAL_WEIGHT:
        raise PolicyViolation(
            f"the round's max_total_weight is {encoding.max_total_weight}; "
            f"a policy that pins bound or weight_range allows {MAX_PINNED_TOTAL_WEIGHT}"
        )
    if not is_bound_pinned:
        return
    max_precision = encoding.bound * PRECISION
    for group in encoding._groups:
        precision = group.limits.get_precision(group.limits.bound)
        if precision > max_precision:
            raise PolicyViolation(
                f"the round's precision for {group.layout.tensors[0]} is {precision:.3g}; "
                f"the policy's bound {encoding.bound} allows {max_precision:.3g}"
            )
    if encoding.max_total_weight is None:
        return
    # These lanes meet the precision only if the total weight is as large as the server claims.
    for group, lane_format in FixedPointCodec(encoding, client_count).list_estimated_formats():
        if lane_format.scale * encoding.bound < _MIN_PINNED_STEP_COUNT:
            raise PolicyViolation(
                f"the round's quantization step for {group.layout.tensors[0]} is {1 / lane_format.scale:.3g}; "
                f"the policy's bound {encoding.bound} allows {encoding.bound / _MIN_PINNED_STEP_COUNT:.3g}"
            )


def validate_weight_range(weight_range: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(weight_range, tuple | list) or len(weight_range) != 2:
        raise InputError(f"weight_range must be (minimum, maximum), not {weight_range!r:.40}")
    min_weight = validate_int(weight_range[0], "the minimum weight", 1, MAX_WEIGHT)
    return min_weight, validate_int(weight_range[1], "the maximum weight", min_weight, MAX_WEIGHT)


def _resolve_limits(layout: Layout, bound: PerTensor, precision: PerTensor | None) -> list[TensorLimits]:
    bounds = _resolve_option(layout, bound, "bound")
    precisions = _resolve_option(layout, precision, "precision")
    tensor_limits = []
    for tensor in layout.tensors:
        if tensor.is_floating:
            if tensor.name not in bounds:
                raise InputError(f"bound has no entry for {tensor}")
            tensor_limits.append(TensorLimits(bounds[tensor.name], precisions.get(tensor.name), bounds[tensor.name]))
    return tensor_limits


def _resolve_option(layout: Layout, option: PerTensor | None, option_name: str) -> dict[str, float]:
    """Return the value of `option` for each tensor that it covers. The longest matching key applies."""
    if not isinstance(option, Mapping):
        return {} if option is None else dict.fromkeys(layout.names, validate_float(option, option_name))
    values = {key: validate_float(value, f"{option_name}[{key!r:.200}]") for key, value in option.items()}
    unmatched_keys = set(values)
    resolved = {}
    for tensor in layout.tensors:
        keys = [path for path in _list_paths(tensor) if path in values]
        unmatched_keys.difference_update(keys)
        if keys:
            resolved[tensor.name] = values[keys[-1]]
    if unmatched_keys:
        raise InputError(f"{option_name} has the key {min(unmatched_keys, key=str)!r:.200}, which matches no tensor")
    return resolved


def _list_paths(tensor: Tensor) -> list[str]:
    """Return the path of each container that holds `tensor`, from the outermost, and then its name."""
    return [*(tensor.name[:index] for index, character in enumerate(tensor.name) if character == "/"), tensor.name]


def _validate_limits(
    layout: Layout, tensor_limits: Sequence[TensorLimits], bound: float, precision: float | None
) -> None:
    float_tensor_count = len(layout.tensors) - len(layout.integer_indices)
    if len(tensor_limits) != float_tensor_count:
        raise InputError(
            f"tensor_limits has {len(tensor_limits)} entries for {float_tensor_count} floating-point tensors"
        )
    if bound != min(limits.bound for limits in tensor_limits) or precision is not None:
        raise InputError("with tensor_limits, bound must be the smallest of their bounds and precision must be None")
