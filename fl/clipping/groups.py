"""The records of each protected unit: one record, or all records of a group such as a patient."""

import secrets
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from secagg.dp import GroupLevel
from secagg.encoding.tensors import Array
from secagg.errors import InputError
from secagg.fl.data import Data, get_record_count, is_indexable
from secagg.fl.task import Task


@dataclass(frozen=True, repr=False)
class GroupTable:
    """Group i holds the records `indices[starts[i] : starts[i] + sizes[i]]`."""

    indices: Array
    starts: Array
    sizes: Array

    @staticmethod
    def from_ids(group_ids: Array, indices: Array) -> GroupTable:
        """Group the records at `indices` by their entry in `group_ids`."""
        order = np.argsort(group_ids[indices], kind="stable")
        _, starts, sizes = np.unique(group_ids[indices[order]], return_index=True, return_counts=True)
        return GroupTable(indices[order], starts, sizes)

    @staticmethod
    def from_records(indices: Array) -> GroupTable:
        """Make each record at `indices` a group of its own."""
        return GroupTable(indices, np.arange(len(indices)), np.ones(len(indices), np.int64))

    def __len__(self) -> int:
        return len(self.sizes)


@dataclass(frozen=True, repr=False)
class GroupSelection:
    """One step's choice of at most `max_size` records from each group of `table`."""

    table: GroupTable
    max_size: int

    def select_records(self, groups: Array) -> tuple[Array, Array]:
        """Return the records of `groups` and their weights in each group's mean, both as [groups, `max_size`].

        A small group is filled with its own records at weight 0. A large one gives consecutive records from a random
        start, which is fixed for the step so that a repeated call gets the same ones.
        """
        columns = np.arange(self.max_size)
        sizes = self.table.sizes[groups, None]
        offsets = self._offsets[groups, None]
        weights = (columns < sizes) / np.minimum(sizes, self.max_size)
        return self.table.indices[self.table.starts[groups, None] + (offsets + columns) % sizes], weights

    @cached_property
    def _offsets(self) -> Array:
        return np.random.default_rng(secrets.randbits(128)).integers(self.table.sizes)


def get_max_group_size(encoding: object) -> int:
    """Return the maximum number of records in one gradient of `encoding`."""
    return encoding.max_group_size if isinstance(encoding, GroupLevel) else 1


def get_group_ids(task: Task, data: Data, is_grouped: bool) -> Array:
    """Return an integer for each record of `data` that identifies its unit.

    Raises:
        InputError: `is_grouped` is true, and `task.groups` does not give each record an identifier.
    """
    record_count = get_record_count(data)
    if not is_grouped:
        return np.arange(record_count)
    if task.groups is None:
        raise InputError("`unit: group` needs an identifier for each training record: Task(..., groups=patient_ids)")
    if isinstance(data, DataLoader) and is_indexable(data) and record_count != get_record_count(data.dataset):
        raise InputError(
            "the loader's sampler draws only some records of its data set, so the order of `groups` is ambiguous: "
            "use Subset(dataset, indices) in place of the sampler, with groups=patient_ids[indices]"
        )
    groups = task.groups.numpy(force=True) if isinstance(task.groups, Tensor) else np.asarray(task.groups)
    if groups.shape != (record_count,):
        raise InputError(f"`groups` has shape {list(groups.shape)}, but `train` has {record_count} records")
    if missing_count := sum(value is None or value != value for value in groups.tolist()):
        raise InputError(f"{missing_count} records have None or NaN in `groups`, so their group cannot be protected")
    try:
        return np.unique(groups, return_inverse=True)[1]
    except TypeError as error:
        raise InputError(f"the identifiers in `groups` must have one type, such as int or str: {error}") from None
