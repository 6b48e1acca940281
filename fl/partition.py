"""Non-IID splits of one data set, for simulations."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from torch import Tensor

from secagg.encoding.tensors import Array
from secagg.errors import InputError
from secagg.fl.batches import get_targets
from secagg.fl.data import (
    CPU,
    Data,
    get_record_count,
    is_indexable,
    is_split,
    is_tensor_backed,
    iterate_counted_batches,
    load_records,
    make_splittable,
    resolve_tensor_rows,
    select_records,
)
from secagg.fl.task import Task, report_task_errors

__all__ = ["class_counts", "split"]


def get_labels(data: Data) -> Array:
    """Return the class label of each example. If the targets are not class labels, every label is 0."""
    record_count = get_record_count(data)
    labels = [np.zeros(0, int)]
    with report_task_errors("reading the labels"):
        for targets in _iterate_targets(data):
            if not isinstance(targets, Tensor) or targets.is_floating_point() or targets.ndim != 1:
                return np.zeros(record_count, int)
            labels.append(targets.numpy(force=True))
    all_labels = np.concatenate(labels)
    return all_labels if len(all_labels) == record_count else np.zeros(record_count, int)


def split_indices(classes: Array, site_count: int, alpha: float, seed: int) -> list[Array]:
    """Return each site's indices into `classes`. Each class is split in proportions drawn from Dirichlet(`alpha`)."""
    if len(classes) < site_count:
        raise InputError(f"{len(classes)} examples cannot be split among {site_count} sites")
    rng = np.random.default_rng(seed)
    site_indices = np.empty(len(classes), int)
    for label in np.unique(classes):
        example_indices = np.flatnonzero(classes == label)
        proportions = rng.dirichlet(np.full(site_count, alpha))
        site_indices[example_indices] = rng.choice(site_count, len(example_indices), p=proportions)
    # Assign one example to every site, so that no shard is empty.
    site_indices[rng.choice(len(classes), site_count, replace=False)] = np.arange(site_count)
    return np.split(np.argsort(site_indices, kind="stable"), np.cumsum(np.bincount(site_indices))[:-1])


def split(train: Data | Sequence[Data], sites: int, alpha: float, seed: int) -> list[Data]:
    """Split a data set among sites, each class in proportions drawn from Dirichlet(`alpha`).

    Args:
        train: The data set or loader. A sequence of them counts as already split, and is returned as a list.
            An iterable data set is read into memory.
        sites: The number of sites.
        alpha: The concentration. The smaller it is, the more the sites differ.
        seed: The seed of the split.

    Returns:
        One data set for each site.

    Raises:
        InputError: `train` has fewer than `sites` examples, or is a loader with a sampler of its own.
    """
    if is_split(train):
        return list(cast(Sequence[Data], train))
    data = make_splittable(train)
    return [select_records(data, indices) for indices in split_indices(get_labels(data), sites, alpha, seed)]


def split_task(task: Task, sites: int, alpha: float, seed: int) -> list[Task]:
    """Return `task` with each site's part of `train` and of `groups`. All records of a group are at one site."""
    if task.train is None:
        raise InputError("a simulation needs a task with `train`")
    if task.groups is None:
        return [replace(task, train=shard) for shard in split(task.train, sites, alpha, seed)]
    if is_split(task.train):
        shards = split(task.train, sites, alpha, seed)
        if len(task.groups) != len(shards) or not np.ndim(task.groups[0]):
            raise InputError(f"`train` is a list for {len(shards)} sites, so `groups` must have a list for each")
        return [replace(task, train=shard, groups=ids) for shard, ids in zip(shards, task.groups, strict=True)]
    data = make_splittable(task.train)
    groups = np.asarray(task.groups)
    if groups.shape != (get_record_count(data),):
        raise InputError(f"`groups` has shape {list(groups.shape)}, but `train` has {get_record_count(data)} records")
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    site_groups = split_indices(get_labels(data)[first_indices], sites, alpha, seed)
    site_records = [np.flatnonzero(np.isin(group_indices, indices)) for indices in site_groups]
    return [replace(task, train=select_records(data, indices), groups=groups[indices]) for indices in site_records]


def class_counts(shards: Sequence[Data]) -> Array:
    """Count the examples of each class at each site.

    Args:
        shards: Each site's data set.

    Returns:
        A matrix with a row for each site and a column for each class, in ascending order of label.
    """
    shard_labels = [get_labels(shard) for shard in shards]
    classes = np.unique(np.concatenate(shard_labels))
    return np.stack([np.bincount(np.searchsorted(classes, row), minlength=len(classes)) for row in shard_labels])


def _iterate_targets(data: Data) -> Iterable[Any]:
    record_count = get_record_count(data)
    if is_tensor_backed(data):
        tensors, rows = resolve_tensor_rows(data, np.arange(record_count))
        targets = get_targets(tensors)
        return [targets[rows] if targets is not None and targets.ndim == 1 else None]
    if is_indexable(data):
        return (get_targets(load_records(data, [index], CPU)) for index in range(record_count))
    return (get_targets(batch) for _, batch in iterate_counted_batches(data, 1, CPU))
