"""A model's tensors by name and role, for the trainer and the adapters. Importing it does not import torch."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from secagg.encoding.tensors import Array

if TYPE_CHECKING:
    from torch import Tensor, dtype, nn

_VARIANCE_SUFFIXES = ("running_var", "moving_variance")  # of torch and of Keras
_NORMALIZATION_VECTOR_COUNT = 4  # a BatchNorm layer's scale, shift, mean and variance


@dataclass(frozen=True, repr=False)
class ModelState[T: (Array, Tensor)]:
    """References to a model's tensors. A flat vector holds `trainable` and then `statistics`, each in its order.

    A module's tensors are sorted by name, so the order in which it declares its layers has no effect. A complex
    value counts as two real ones.

    Attributes:
        trainable: The parameters that an optimizer changes.
        statistics: Other floating-point tensors that training changes, such as BatchNorm's running mean.
        counters: Integer and boolean tensors that training changes, such as BatchNorm's batch count.
        constants: Frozen parameters, and buffers such as an attention mask.
    """

    trainable: dict[str, T]
    statistics: dict[str, T]
    counters: dict[str, T]
    constants: dict[str, T] = field(default_factory=dict)

    @staticmethod
    def from_module(
        module: nn.Module,
        statistic_names: Collection[str] | None = None,
        trainable_names: Collection[str] | None = None,
    ) -> ModelState[Tensor]:
        """Return the state of `module`, without its non-persistent buffers.

        Args:
            module: The model.
            statistic_names: The statistics and counters. By default, `get_statistic_names(module)`.
            trainable_names: By default, the parameters that require a gradient.
        """
        statistic_names = get_statistic_names(module) if statistic_names is None else statistic_names
        return ModelState.from_tensors(list_tensors(module), statistic_names, trainable_names)

    @staticmethod
    def from_tensors(
        tensors: Mapping[str, Tensor], statistic_names: Collection[str], trainable_names: Collection[str] | None
    ) -> ModelState[Tensor]:
        """Return `tensors` by role, in their order. The other arguments are those of `from_module`."""
        statistic_names = set(statistic_names)
        state: ModelState[Tensor] = ModelState({}, {}, {})
        for name, tensor in tensors.items():
            if _is_trainable(tensor) if trainable_names is None else name in trainable_names:
                state.trainable[name] = tensor
            elif name not in statistic_names:
                state.constants[name] = tensor
            elif tensor.is_floating_point() or tensor.is_complex():
                state.statistics[name] = tensor
            else:
                state.counters[name] = tensor
        return state

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> ModelState[Array]:
        """Return the state of a host's model. Arrays carry no role, so all floating-point ones count as trainable."""
        return ModelState(
            trainable={name: array for name, array in arrays.items() if not is_counter(array)},
            statistics={},
            counters={name: array for name, array in arrays.items() if is_counter(array)},
        )

    @property
    def variables(self) -> dict[str, T]:
        """All tensors but the constants."""
        return self.trainable | self.statistics | self.counters

    @property
    def trainable_count(self) -> int:
        """The number of trainable values."""
        return _count_values(self.trainable)

    @property
    def statistic_count(self) -> int:
        """The number of values in `statistics`."""
        return _count_values(self.statistics)

    @property
    def float_count(self) -> int:
        """The length of `flatten_floats()`."""
        return self.trainable_count + self.statistic_count

    def flatten_floats(self: ModelState[Tensor]) -> Array:
        """Return a float32 copy of the trainable values and the statistics."""
        return _flatten(self.trainable | self.statistics, "float32")

    def flatten_trainable(self: ModelState[Tensor]) -> Array:
        """Return a float32 copy of the trainable values."""
        return _flatten(self.trainable, "float32")

    def flatten_statistics(self: ModelState[Tensor]) -> Array:
        """Return a float64 copy of the statistics."""
        return _flatten(self.statistics, "float64")

    def flatten_counters(self: ModelState[Tensor]) -> Array:
        """Return an int64 copy of the counters."""
        return _flatten(self.counters, "int64")

    def compute_trainable_change(self: ModelState[Tensor], initial: Array) -> Array:
        """Return `flatten_trainable()` minus `initial`, in the memory of `initial`."""
        import torch

        vectors = _list_vectors(self.trainable, torch.float32)
        parts = torch.from_numpy(initial).split_with_sizes([vector.numel() for vector in vectors])
        for vector, part in zip(vectors, parts, strict=True):
            torch.sub(vector, part, out=part)
        return initial

    def add_floats(self: ModelState[Tensor], changes: Array) -> None:
        """Add `changes`, laid out like `flatten_floats()`, in place. It may end after the trainable values."""
        _add_in_place(self.trainable | self.statistics, changes)

    def add_statistics(self: ModelState[Tensor], changes: Array) -> None:
        """Add `changes`, laid out like `flatten_statistics()`, in place."""
        _add_in_place(self.statistics, changes)

    def add_counters(self: ModelState[Tensor], changes: Array) -> None:
        """Add `changes`, laid out like `flatten_counters()`, in place."""
        _add_in_place(self.counters, changes)

    def compute_updated_arrays(
        self: ModelState[Array], changes: Mapping[str, Array], variance_names: Collection[str]
    ) -> dict[str, Array]:
        """Return each array plus its entry in `changes`, if any. Counters become float64, as a mean of integers is.

        The arrays in `variance_names` stay non-negative, as do those whose names show a running variance.
        """
        updated = {}
        for name, array in self.variables.items():
            change = changes.get(name, 0.0)
            array_or_scalar = np.add(array, change, dtype=np.float64)
            total = np.asarray(array_or_scalar)
            if name in variance_names or name.endswith(_VARIANCE_SUFFIXES):
                _repair_variance(array, total)
            updated[name] = total if name in self.counters else total.astype(array.dtype, copy=False)
        return updated


def is_counter(array: Array) -> bool:
    """Return whether `array` holds integers or booleans."""
    return array.dtype.kind in "biu"


def find_unnamed_variances(arrays: Mapping[str, Array]) -> set[str]:
    """Return the running variances among arrays that have indices for names.

    In torch and Keras, each is the last of four or more vectors of one length. Unlike a shift, it is never negative.
    """
    runs = (list(names) for _, names in groupby(arrays, key=lambda name: arrays[name].shape))
    last_arrays = {run[-1]: arrays[run[-1]] for run in runs if len(run) >= _NORMALIZATION_VECTOR_COUNT}
    return {
        name
        for name, array in last_arrays.items()
        if name.isdigit() and array.ndim == 1 and array.any() and array.min() >= 0
    }


def list_tensors(module: nn.Module) -> dict[str, Any]:
    """Return the parameters, persistent buffers and extra state, sorted by name. A tied tensor has its first name."""
    entries = module.state_dict(keep_vars=True)
    persistent_ids = set(map(id, entries.values()))
    buffers = module.named_buffers(remove_duplicate=False)
    named_tensors: list[tuple[str, Any]] = list(module.named_parameters(remove_duplicate=False))
    named_tensors += [(name, buffer) for name, buffer in buffers if id(buffer) in persistent_ids or name in entries]
    registered_ids = {id(tensor) for _, tensor in named_tensors}
    candidates = {name: entry for name, entry in entries.items() if id(entry) not in registered_ids}
    candidates.update(named_tensors)
    name_by_id = {id(candidates[name]): name for name in sorted(candidates, reverse=True)}
    return {name: candidates[name] for name in sorted(name_by_id.values())}


def get_statistic_names(module: nn.Module) -> set[str]:
    """Return the buffers of the normalization layers that update them. A layer that stays in eval mode does not."""
    from secagg.fl.modes import list_eval_modules

    eval_modules = set(list_eval_modules(module))
    return {
        name
        for prefix, layer in module.named_modules(remove_duplicate=False)
        if (getattr(layer, "track_running_stats", False) and layer not in eval_modules)
        or getattr(layer, "has_pooled_statistics", False)
        for name, _ in layer.named_buffers(prefix, recurse=False)
    }


def get_real_view(tensor: Tensor) -> Tensor:
    """Return `tensor` without its gradient. A complex one gets a last dimension of real and imaginary parts."""
    import torch

    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def find_tensor_name(tensors: Mapping[str, Tensor], index: int) -> str:
    """Return the name of the tensor that holds the value at `index` of the flat vector of `tensors`."""
    ends = np.cumsum([get_real_view(tensor).numel() for tensor in tensors.values()])
    return list(tensors)[np.searchsorted(ends, index, side="right")]


def _is_trainable(tensor: object) -> bool:
    from torch import nn

    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def _count_values(tensors: Mapping[str, Any]) -> int:
    return sum(math.prod(tensor.shape) * (2 if "complex" in str(tensor.dtype) else 1) for tensor in tensors.values())


def _flatten(tensors: Mapping[str, Tensor], dtype_name: str) -> Array:
    import torch

    vectors = _list_vectors(tensors, getattr(torch, dtype_name))
    # NumPy asks for huge pages, so a large result takes far fewer page faults than in torch's memory.
    result = np.empty(sum(vector.numel() for vector in vectors), dtype_name)
    if vectors:
        torch.cat(vectors, out=torch.from_numpy(result))
    return result


def _list_vectors(tensors: Mapping[str, Tensor], vector_dtype: dtype) -> list[Tensor]:
    return [get_real_view(tensor).flatten().to("cpu", vector_dtype) for tensor in tensors.values()]


def _add_in_place(tensors: Mapping[str, Tensor], changes: Array) -> None:
    import torch

    offset = 0
    for name, tensor in tensors.items():
        if offset >= len(changes):
            break
        previous = get_real_view(tensor)
        change = torch.from_numpy(np.asarray(changes[offset : offset + previous.numel()]))
        change = change.view(previous.shape).to(tensor.device)
        is_variance = name.endswith(_VARIANCE_SUFFIXES)
        if previous.is_floating_point() and not is_variance:
            previous.add_(change)
        else:
            total = previous + change
            if is_variance:
                _repair_variance(previous, total)
            previous.copy_(total)
        offset += previous.numel()


def _repair_variance(previous: Any, updated: Any) -> None:
    """Noise can make a running variance negative, and the model NaN. Such values keep their previous value."""
    is_negative = updated < 0
    updated[is_negative] = 0
    updated[is_negative] += previous[is_negative]  # in two steps, since torch assigns only within one dtype
