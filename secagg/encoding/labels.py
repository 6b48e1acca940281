"""Labelled arrays. A tensor is added by index, so pandas labels become tensor names (specs/encoding.md §2)."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np

from secagg.errors import InputError
from secagg.wire import MAX_ITEMS

ALIGNMENT_ADVICE = "For pandas, agree on the labels with all parties, and pass `values.reindex(labels, fill_value=0)`"


@dataclass(frozen=True, eq=False, repr=False)
class PandasTemplate:
    """The type and the labels of a Series or DataFrame, without its values."""

    pandas_type: Any
    axes: list[Any]
    series_name: object

    @classmethod
    def from_value(cls, value: Any) -> Self:
        return cls(type(value), value.axes, value.name if value.ndim == 1 else None)

    @property
    def has_labels(self) -> bool:
        return not all(map(_is_default_index, self.axes))

    def restore_labels(self, arrays: Iterator[Any]) -> Any:
        """Consume the arrays that `split_by_label` produced from the example, and return them with its labels."""
        index = self.axes[0]
        if len(self.axes) == 1:
            return self.pandas_type(self._read_column(arrays), index=index, name=self.series_name)
        if not self.has_labels:
            return self.pandas_type(next(arrays), index=index, columns=self.axes[1])
        columns = {column_index: self._read_column(arrays) for column_index in range(len(self.axes[1]))}
        return self.pandas_type(columns, index=index).set_axis(self.axes[1], axis=1)

    def _read_column(self, arrays: Iterator[Any]) -> Any:
        index = self.axes[0]
        return next(arrays) if _is_default_index(index) else np.array(list(islice(arrays, len(index))))


def is_pandas(value: object) -> bool:
    """Return whether `value` is a Series or DataFrame, without importing pandas."""
    value_type = type(value)  # instances resolve labels as attributes
    return hasattr(value_type, "axes") and hasattr(value_type, "reindex")


def has_pandas_labels(value: Any) -> bool:
    """Return whether `value` is a Series or DataFrame with an axis other than the default `RangeIndex`."""
    return is_pandas(value) and not all(map(_is_default_index, value.axes))


def split_by_label(leaves: Mapping[Any, Any], should_split: Callable[[str | None, Any], bool]) -> dict[str, Any]:
    """Replace each DataFrame by its columns and each Series by its scalars, under their labels.

    Args:
        leaves: The arrays of an input by path. The path of an input without containers is None.
        should_split: Receives the path and the value of each pandas object and of each column.

    Raises:
        InputError: Two values have the same path, or there are more than `MAX_ITEMS`.
    """
    by_name: dict[str, Any] = {}

    def add_value(path: str | None, value: Any) -> None:
        if is_pandas(value) and should_split(path, value):
            axis = value.axes[-1]
            if len(by_name) + len(axis) > MAX_ITEMS or not axis.is_unique:
                problem = f"more than {MAX_ITEMS} labelled values" if axis.is_unique else "a duplicate label"
                raise _create_label_error(f"the input has {problem}{f' in {path!r:.200}' if path else ''}", value)
            children = np.asarray(value) if value.ndim == 1 else (column for _, column in value.items())
            for label, child in zip(_format_labels(axis), children, strict=True):
                add_value(label if path is None else f"{path}/{label}", child)
        elif (name := path or "") in by_name:
            raise InputError(f"two values of the input have the path {name!r:.200}: rename one")
        else:
            by_name[name] = value

    for path, value in leaves.items():
        add_value(path, value)
    return by_name


def _format_labels(axis: Any) -> Iterator[str]:
    if axis.nlevels == 1:
        return map(str, axis)
    if None in axis.names:
        return ("/".join(map(str, label)) for label in axis)
    # Two levels may have the same values, so a different order of levels must not exchange them.
    return (
        "/".join(sorted(f"{level}={part}" for level, part in zip(axis.names, label, strict=True))) for label in axis
    )


def validate_unlabelled(value: object, description: str) -> None:
    """Reject a named tuple, or a pandas, xarray or dataframe object, whose labels NumPy would drop, also in lists.

    Args:
        value: One array of an input. It is recognised by its attributes, so none of these libraries is imported.
        description: Names `value` in the error, which quotes no label.

    Raises:
        InputError: `value` has labels other than its indices. The message shows the call that aligns it.
    """
    pending = [value]
    visited = set()
    while pending:
        item = pending.pop()
        if id(item) in visited:
            continue
        visited.add(id(item))
        if isinstance(item, (list, tuple)):
            if hasattr(item, "_fields"):
                raise InputError(
                    f"{description} holds a named tuple, and this round would add its fields by position. "
                    "Use named tuples in every input, or agree on the order of the fields and pass `tuple(values)`"
                )
            if not set(map(type, item)) <= {bool, int, float}:
                pending.extend(item)
        elif _get_alignment_call(item):
            raise _create_label_error(
                f"{description} holds a labelled {type(item).__name__}, and this round would add it by position", item
            )


def _create_label_error(problem: str, value: Any) -> InputError:
    alignment = _get_alignment_call(value) or "values.to_numpy()"
    return InputError(f"{problem}. Agree on the labels and their order with all parties, then pass `{alignment}`")


def _get_alignment_call(value: Any) -> str | None:
    """Return the expression that turns `value` into an aligned array, or None if `value` is positional."""
    value_type = type(value)
    if is_pandas(value):
        axes = dict(zip(("index", "columns"), value.axes, strict=False))
        labelled_axes = {name: axis for name, axis in axes.items() if not _is_default_index(axis)}
        if not labelled_axes:
            return None
        if len(axes) == 1:
            arguments = "labels"
        else:
            arguments = ", ".join(f"{name}={'labels' if name == 'index' else name}" for name in labelled_axes)
        merge = ""
        index = axes["index"]
        if not index.is_unique:  # `reindex` rejects duplicates
            merge = f".groupby(level={list(range(index.nlevels)) if index.nlevels > 1 else 0}).sum()"
        return f"values{merge}.reindex({arguments}, fill_value=0).to_numpy()"
    if hasattr(value_type, "dims") and hasattr(value_type, "coords"):  # xarray
        return "values.reindex(labels_by_dimension, fill_value=0).transpose(*dimensions).to_numpy()"
    if hasattr(value_type, "columns") and hasattr(value_type, "select"):  # polars, Arrow
        return "numpy.asarray(values.select(columns))"
    return None


def _is_default_index(axis: object) -> bool:
    return (getattr(axis, "start", None), getattr(axis, "step", None)) == (0, 1)
