"""A task's data: data sets, iterable data sets and loaders, read as batches."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from secagg.encoding.tensors import Array
from secagg.errors import InputError
from secagg.fl.batches import (
    Batch,
    RaggedBatch,
    collate_ragged_rows,
    collate_rows,
    get_targets,
    list_tensors,
    move_batch,
)

type Data = Dataset[Any] | DataLoader[Any] | Iterable[Any]

MAX_COUNTED_RECORDS = 10**7
CPU = torch.device("cpu")


def is_split(data: object) -> bool:
    """Whether `data` is a list with one data set for each site, and not a data set that is a list of rows."""
    if not isinstance(data, Sequence) or not data:
        return False
    first = data[0]
    if isinstance(first, list):
        return all(isinstance(row, tuple | Mapping) for row in first)
    if isinstance(first, tuple | Mapping | Tensor | np.ndarray | str | bytes):
        return False
    return first is None or isinstance(first, Dataset | DataLoader) or _is_map_style(first)


def is_indexable(data: Data) -> bool:
    """Whether single records of `data` can be read by index."""
    return _has_indices(data) and not _overrides_iteration(data)


def validate_indexable(data: Data) -> None:
    """Raise `InputError` unless `is_indexable(data)`."""
    if not is_indexable(data):
        raise InputError(
            f"records must be read by index here, which this {type(data).__name__} does not allow: "
            "use a data set with __getitem__ and __len__, or a DataLoader that batches one"
        )


def is_tensor_backed(data: Data) -> bool:
    """Whether `data` is read from tensors, without running any of the user's code."""
    return is_tensor_backed(data.dataset) if type(data) is Subset else type(data) is TensorDataset


def get_record_count(data: Data) -> int:
    """Return the number of records. Data without a length is read once to count them."""
    if _has_indices(data):
        return len(_get_dataset(data))
    if not isinstance(data, DataLoader):
        return len(data) if isinstance(data, Sized) else _count_records(data)
    return _count_records(data) if data.batch_sampler is None else get_record_count(data.dataset)


def get_batch_count(data: Data, batch_size: int) -> int:
    """Return the number of batches in one epoch of `iterate_batches`."""
    if isinstance(data, DataLoader):
        try:
            return len(data)
        except TypeError:
            return _count_loader_batches(data)
    record_count = get_record_count(data)
    batch_count = math.ceil(record_count / batch_size)
    if _is_map_style(data):  # BatchNorm fails on a batch of one
        return batch_count if batch_size == 1 else min(batch_count, max(record_count // 2, 1))
    return batch_count - (batch_count > 1 and record_count % batch_size == 1)


def load_records(data: Data, indices: Array | Sequence[int], device: torch.device) -> Batch:
    """Return the records at `indices` as one batch on `device`."""
    if is_tensor_backed(data):
        tensors, rows = resolve_tensor_rows(data, indices)
        return _select_rows(tensors, rows, device)
    validate_indexable(data)
    dataset = _get_dataset(data)
    keys = np.asarray(indices).tolist()
    get_items = getattr(dataset, "__getitems__", None)
    records = get_items(keys) if get_items else [dataset[key] for key in keys]
    return move_batch(data.collate_fn(records) if _has_own_collate(data) else collate_rows(records), device)  # type: ignore[union-attr]


def select_records(data: Data, indices: Array | Sequence[int]) -> Data:
    """Return the records at `indices`. For a loader, the result is a loader with the same batches but no sampler."""
    validate_indexable(data)
    subset = Subset(_get_dataset(data), np.asarray(indices).tolist())
    return _replace_dataset(data, subset) if isinstance(data, DataLoader) else subset


def make_splittable(data: Data) -> Data:
    """Return `data` in a form for `select_records`. An iterable data set is read into memory."""
    if not isinstance(data, DataLoader):
        return data if _is_map_style(data) else _read_rows(data)
    has_plain_sampler = type(data.sampler) in (SequentialSampler, RandomSampler, SubsetRandomSampler)
    if data.batch_size is None or _overrides_iteration(data) or (is_indexable(data) and not has_plain_sampler):
        raise InputError(
            "a DataLoader with its own sampler or batches cannot be split: pass a list with a loader for each site"
        )
    return data if is_indexable(data) else _replace_dataset(data, _read_rows(data.dataset))


def resolve_tensor_rows(data: Any, indices: Array | Sequence[int]) -> tuple[tuple[Tensor, ...], Tensor]:
    """Return the tensors behind tensor-backed `data`, and the rows of those that `indices` denote."""
    while isinstance(data, Subset):
        indices = [data.indices[index] for index in np.asarray(indices).tolist()]
        data = data.dataset
    return data.tensors, torch.from_numpy(np.asarray(indices, np.int64))


def iterate_batches(
    data: Data, batch_size: int, device: torch.device, rng: np.random.Generator | None = None
) -> Iterator[Batch]:
    """Yield one epoch on `device`. A loader keeps its own batches and order; `rng` shuffles a data set."""
    if isinstance(data, DataLoader):
        loader = data if _has_own_collate(data) else _replace_collate(data, collate_ragged_rows)
        return (move_batch(batch, device) for batch in loader)
    return (batch for _, batch in _iterate_dataset(data, batch_size, device, rng))


def iterate_counted_batches(data: Data, batch_size: int, device: torch.device) -> Iterator[tuple[int, Batch]]:
    """Yield each batch of one epoch with its record count. The parts of a `RaggedBatch` are yielded one by one."""
    batches = (
        _iterate_loader(data, device) if isinstance(data, DataLoader) else _iterate_dataset(data, batch_size, device)
    )
    for record_count, batch in batches:
        if isinstance(batch, RaggedBatch):
            yield from zip(batch.row_counts, batch.parts, strict=True)
        else:
            yield record_count, batch


def _cache_per_object[T](function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Like `functools.cache`, but does not keep the argument alive, and accepts an unhashable one."""
    results: WeakKeyDictionary[Any, T] = WeakKeyDictionary()

    @wraps(function)
    def get_result(data: Any) -> T:
        with suppress(KeyError, TypeError):
            return results[data]
        result = function(data)
        with suppress(TypeError):
            results[data] = result
        return result

    return get_result


class _IterableRows(IterableDataset[Any]):
    def __init__(self, rows: Any) -> None:
        if isinstance(rows, Iterator) and not isinstance(rows, IterableDataset):
            raise InputError("the data is an iterator, which can be read only once: use a list or an IterableDataset")
        if not isinstance(rows, Iterable):
            raise InputError(f"the data needs __getitem__ and __len__, or __iter__, which {type(rows).__name__} lacks")
        self._rows = rows

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rows)


def _is_map_style(data: object) -> bool:
    return isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)


def _has_indices(data: Data) -> bool:
    if isinstance(data, DataLoader):
        return data.batch_sampler is not None and _is_map_style(data.dataset)
    return _is_map_style(data)


def _overrides_iteration(data: Data) -> bool:
    return isinstance(data, DataLoader) and type(data).__iter__ is not DataLoader.__iter__


def _has_own_collate(data: Data) -> bool:
    return isinstance(data, DataLoader) and (data.collate_fn is not default_collate or not _is_plain_loader(data))


def _is_plain_loader(loader: DataLoader[Any]) -> bool:
    """Whether a copy of `loader` with another `collate_fn` behaves alike. Persistent workers hold the old one."""
    return loader.batch_sampler is not None and not _overrides_iteration(loader) and not loader.persistent_workers


def _get_dataset(data: Any) -> Any:
    return _get_sampled_dataset(data) if isinstance(data, DataLoader) else data


@_cache_per_object
def _get_sampled_dataset(loader: Any) -> Any:
    """Return the part of the data set that the loader draws from. A sampler often holds out a validation set."""
    dataset = loader.dataset
    sampler = loader.sampler if loader.batch_size else None
    if isinstance(sampler, WeightedRandomSampler):
        indices = sampler.weights.nonzero().flatten().tolist()
        return dataset if len(indices) == len(dataset) else Subset(dataset, indices)
    if isinstance(sampler, SequentialSampler | RandomSampler):
        record_count = len(sampler.data_source)
        return dataset if record_count == len(dataset) else Subset(dataset, range(record_count))
    # With `drop_last`, the batches omit records that the sampler draws, and one more record would add a whole batch.
    index_stream = itertools.chain.from_iterable(loader.batch_sampler) if sampler is None else sampler
    draws = [int(index) for index in itertools.islice(index_stream, len(dataset))]
    return dataset if len(draws) == len(dataset) else Subset(dataset, sorted(set(draws)))


@_cache_per_object
def _count_records(data: Data) -> int:
    counts = (count for count, _ in _iterate_loader(data, CPU)) if isinstance(data, DataLoader) else None
    total = 0
    for count in counts or (1 for _ in _IterableRows(data)):
        total += count
        if total > MAX_COUNTED_RECORDS:
            raise InputError(f"the data has no length and over {MAX_COUNTED_RECORDS} records: end it, or add __len__")
    return total


@_cache_per_object
def _count_loader_batches(loader: DataLoader[Any]) -> int:
    get_record_count(loader)  # rejects endless data
    return sum(1 for _ in iterate_batches(loader, 1, CPU))


def _read_rows(data: Data) -> Any:
    rows: Any = list(itertools.islice(_IterableRows(data), get_record_count(data)))
    return Subset(rows, range(len(rows)))


def _replace_dataset(loader: DataLoader[Any], dataset: Any) -> DataLoader[Any]:
    batch_size = loader.batch_size or 1
    return DataLoader(
        dataset,
        batch_size,
        shuffle=len(dataset) > 0 and isinstance(loader.sampler, RandomSampler | SubsetRandomSampler),
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        drop_last=loader.drop_last and len(dataset) >= batch_size,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def _replace_collate(loader: DataLoader[Any], collate: Callable[[Any], Any]) -> DataLoader[Any]:
    loader = copy.copy(loader)
    loader.collate_fn = collate
    return loader


def _select_rows(tensors: Sequence[Tensor], rows: Tensor, device: torch.device) -> Batch:
    """Read the whole batch at once, which is several times as fast as a `DataLoader`."""
    return [tensor.index_select(0, rows.to(tensor.device)).to(device) for tensor in tensors]


def _collate_with_count(collate: Callable[[Any], Batch], rows: Any) -> tuple[int, Batch]:
    return len(rows) if isinstance(rows, list) else _infer_record_count(rows), collate(rows)


def _infer_record_count(batch: Batch) -> int:
    targets = get_targets(batch)
    if isinstance(targets, tuple | list) and targets and all(isinstance(item, Mapping) for item in targets):
        return len(targets)  # one for each image, as in detection
    tensors = [tensor for tensor in list_tensors([targets, batch]) if tensor.ndim]
    if not tensors:
        raise InputError("the loader's batches hold no tensor whose first dimension gives their record count")
    return len(tensors[0])


def _iterate_loader(loader: DataLoader[Any], device: torch.device) -> Iterator[tuple[int, Batch]]:
    batches: Iterable[tuple[int, Batch]]
    if loader.persistent_workers:  # only new workers can count the rows of a batch
        loader = copy.copy(loader)
        vars(loader).update(persistent_workers=False, _iterator=None)
    if _is_plain_loader(loader):
        collate = loader.collate_fn if _has_own_collate(loader) else collate_ragged_rows
        batches = _replace_collate(loader, partial(_collate_with_count, collate))
    else:
        batches = ((_infer_record_count(batch), batch) for batch in loader)
    return ((count, move_batch(batch, device)) for count, batch in batches)


def _iterate_dataset(
    data: Any, batch_size: int, device: torch.device, rng: np.random.Generator | None = None
) -> Iterator[tuple[int, Batch]]:
    if not _is_map_style(data):
        for records in _iterate_row_lists(data, batch_size):
            yield len(records), move_batch(collate_ragged_rows(records), device)
        return
    if not len(data):
        return
    order = rng.permutation(len(data)) if rng else np.arange(len(data))
    batch_count = get_batch_count(data, batch_size)
    if is_tensor_backed(data):
        tensors, rows = resolve_tensor_rows(data, order)
        for part in rows.to(tensors[0].device).tensor_split(batch_count):
            yield len(part), _select_rows(tensors, part, device)
    else:
        index_lists = [part.tolist() for part in np.array_split(order, batch_count)]
        loader = DataLoader(data, batch_sampler=index_lists, collate_fn=collate_ragged_rows)
        for indices, batch in zip(index_lists, loader, strict=True):
            yield len(indices), move_batch(batch, device)


def _iterate_row_lists(data: Data, batch_size: int) -> Iterator[list[Any]]:
    """A single last row joins the batch before it, since BatchNorm fails on a batch of one."""
    pending: list[Any] = []
    for rows in DataLoader(_IterableRows(data), batch_size, collate_fn=list):
        if pending and (len(rows) > 1 or batch_size == 1):
            yield pending
            pending = []
        pending += rows
    if pending:
        yield pending
