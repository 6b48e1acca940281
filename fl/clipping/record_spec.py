"""The structure of a record, which is public, apart from its contents."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from secagg.errors import InputError
from secagg.fl.batches import Batch

# For each leaf: its path, then a tensor's shape and dtype, or the type of any other value.
type RecordSpec = tuple[tuple[Any, ...], ...]


class RecordSpecError(InputError):
    """A record does not have the structure that a pass requires."""


def get_record_spec(batch: Batch) -> RecordSpec:
    """Return the structure of `batch`, which holds one record."""
    return tuple(
        (path, leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else (path, type(leaf))
        for path, leaf in _iterate_leaves(batch, ())
    )


def has_only_tensors(batch: Batch) -> bool:
    """Whether all contents of `batch` are tensors, so that `vmap` can vary them by record."""
    return all(isinstance(leaf, Tensor | None) for _, leaf in _iterate_leaves(batch, ()))


def _iterate_leaves(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, tuple | list):
        children: Any = enumerate(value)
    elif isinstance(value, Mapping):
        children = value.items()
    elif dataclasses.is_dataclass(value):
        children = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    else:
        yield path, value
        return
    for key, child in children:
        yield from _iterate_leaves(child, (*path, key))
