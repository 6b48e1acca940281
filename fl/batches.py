"""Batches of any nesting: how rows are collated, and how a batch's tensors are found and moved."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

type Batch = Any

_TARGET_KEYS = ("labels", "label", "targets", "target")


@dataclasses.dataclass(repr=False)
class RaggedBatch:
    """Rows of different shapes, as one batch for each shape. Padding them would change most models' outputs."""

    row_counts: list[int]
    parts: list[Batch]


def collate_rows(rows: Sequence[Any]) -> Batch:
    """Return torch's default batch, except that a list of numbers in a mapping is one tensor."""
    return default_collate([_convert_lists(row) for row in rows])


def collate_ragged_rows(rows: Sequence[Any]) -> Batch:
    """Return `collate_rows(rows)`, or a `RaggedBatch` if their shapes differ."""
    rows = [_convert_lists(row) for row in rows]
    try:
        return default_collate(rows)
    except RuntimeError:
        rows_by_shape: dict[object, list[Any]] = {}
        for row in rows:
            rows_by_shape.setdefault(_get_shape(row), []).append(row)
        groups = rows_by_shape.values()
        return RaggedBatch([len(group) for group in groups], [default_collate(group) for group in groups])


def map_tensors(function: Callable[[Tensor], Any], batch: Batch) -> Batch:
    """Return `batch` with `function` applied to each tensor in its tuples, lists, mappings and dataclasses."""
    return _map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, batch)


def list_tensors(batch: Batch) -> list[Tensor]:
    """Return the tensors of `batch`, in the order in which `map_tensors` visits them."""
    tensors: list[Tensor] = []

    def append_tensor(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(append_tensor, batch)
    return tensors


def move_batch(batch: Batch, device: torch.device) -> Batch:
    """Return `batch` on `device`. An object with a `to` method, such as a packed sequence, moves itself."""
    return _map_leaves(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, batch, leaf_attribute="to")


def get_device(model: nn.Module) -> torch.device:
    """Return the device of the first parameter of `model`."""
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def get_target_key(batch: Mapping[str, Any]) -> str | None:
    """Return the key of a mapping batch's targets, if it has one."""
    return next((key for key in _TARGET_KEYS if key in batch), None)


def get_targets(batch: Batch) -> Any:
    """Return the last of several items, or a mapping's labels, or None."""
    if isinstance(batch, tuple | list):
        return batch[-1] if len(batch) > 1 else None
    if isinstance(batch, Mapping) and (key := get_target_key(batch)):
        return batch[key]
    return None


def _map_leaves(function: Callable[[Any], Any], value: Any, leaf_attribute: str = "") -> Any:
    if isinstance(value, Tensor) or hasattr(value, leaf_attribute):
        return function(value)
    if isinstance(value, tuple | list):
        items = [_map_leaves(function, item, leaf_attribute) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapped = {key: _map_leaves(function, item, leaf_attribute) for key, item in value.items()}
        if not hasattr(value, "__setitem__"):
            return mapped
        result: Any = copy.copy(value)  # keeps the type, whose constructor may take other arguments
        for key, item in mapped.items():
            result[key] = item
        return result
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(result, field.name, _map_leaves(function, getattr(value, field.name), leaf_attribute))
        return result
    return function(value)


def _convert_lists(row: Any) -> Any:
    """Hugging Face rows hold lists, which `default_collate` would transpose, and floats, which it makes float64."""
    if type(row) is tuple:
        return tuple(item if isinstance(item, Tensor) else _convert_lists(item) for item in row)
    if not isinstance(row, Mapping):
        return row
    return {key: torch.tensor(value) if _is_numeric(value) else _convert_lists(value) for key, value in row.items()}


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return not value or isinstance(value[0], int) or _is_numeric(value[0])
    return type(value) is float


def _get_shape(value: Any) -> object:
    if isinstance(value, Mapping):
        return tuple((key, _get_shape(item)) for key, item in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(_get_shape, value))
    return value.shape if isinstance(value, Tensor | np.ndarray) else None
