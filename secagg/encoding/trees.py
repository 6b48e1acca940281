"""Conversion between nested containers of arrays and flat mappings of names to arrays (specs/encoding.md §2)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Number
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from secagg.encoding.labels import has_pandas_labels
from secagg.errors import InputError
from secagg.wire import MAX_ITEMS

if TYPE_CHECKING:
    from optree import PyTreeSpec

MAX_NESTING_DEPTH = 32
_MAX_NODES = 4 * MAX_ITEMS  # shared references can make a small object an exponentially large tree


@dataclass(frozen=True)
class FlatTree:
    """The arrays of a nested input by path, and the containers that held them."""

    leaves: dict[str, Any] = field(repr=False)
    structure: PyTreeSpec


def is_flat_input(values: object) -> bool:
    """Return whether `values` is one array, or a mapping of strings to arrays. NumPy decides what an array is."""
    if isinstance(values, Mapping):
        return all(isinstance(name, str) and _is_array(value) for name, value in values.items())
    return _is_array(values)


def flatten_tree(values: object) -> FlatTree:
    """Flatten nested containers. A list or tuple of numbers is one leaf, and None is an empty container.

    Raises:
        InputError: `values` exceeds a limit, a key has no text form, or two paths have the same text.
    """
    import optree  # flat inputs, and so most processes, do not pay for this import

    node_count = 0

    def is_leaf(node: object) -> bool:
        nonlocal node_count
        node_count += 1
        if node_count > 2 * _MAX_NODES:  # two traversals visit each node
            raise InputError(f"the input has more than {_MAX_NODES} containers and arrays")
        return isinstance(node, (list, tuple)) and _starts_with_number(node) and _is_array(node)

    def convert_mappings(node: Any) -> Any:
        """Turn the mappings that optree does not know, such as Flax's FrozenDict, into dicts."""
        return optree.tree_map(
            lambda leaf: convert_mappings(dict(leaf)) if isinstance(leaf, Mapping) else leaf, node, is_leaf=is_leaf
        )

    try:
        leaves, structure = optree.tree_flatten(convert_mappings(values), is_leaf=is_leaf)
    except RecursionError:
        raise _create_depth_error() from None
    if len(leaves) > MAX_ITEMS:
        raise InputError(f"an input holds at most {MAX_ITEMS} tensors, not {len(leaves)}")
    names: list[str] = []

    def add_names(node: PyTreeSpec, path: tuple[str, ...]) -> None:
        if len(path) > MAX_NESTING_DEPTH:
            raise _create_depth_error()
        kind = node.kind
        if kind == optree.PyTreeKind.LEAF:
            names.append("/".join(path))
            return
        keys = cast(Any, node.type)._fields if kind == optree.PyTreeKind.NAMEDTUPLE else node.entries()
        for key, child in zip(keys, node.children(), strict=True):
            if child.num_leaves:
                add_names(child, (*path, _format_key(key)))

    add_names(structure, ())  # faster than `structure.accessors()`, which repeats each prefix
    by_name = {}
    for name, leaf in zip(names, leaves, strict=True):
        if name in by_name:
            raise InputError(f"two arrays of the input have the path {name!r:.200}: rename one")
        by_name[name] = leaf
    return FlatTree(by_name, structure)


def _format_key(key: object) -> str:
    if isinstance(key, str):
        return key
    parts = key if isinstance(key, tuple) and key else (key,)
    if not all(isinstance(part, (str, int, Integral)) for part in parts):
        raise InputError(f"keys must be strings, integers or tuples of those, not {key!r:.40}")
    return "/".join([part if isinstance(part, str) else str(int(part)) for part in parts])


def _is_array(value: object) -> bool:
    if type(value) is np.ndarray:  # the usual case, and faster than a check for `Mapping`
        return True
    if not isinstance(value, (list, tuple)):
        return value is not None and not isinstance(value, Mapping)
    first_element = _get_first_element(value)
    if isinstance(first_element, Mapping) or hasattr(type(first_element), "_fields"):  # a named tuple
        return False
    if has_pandas_labels(first_element):
        return False
    try:
        return np.asarray(value).dtype != object
    except TypeError, ValueError, RuntimeError:
        return False


def _starts_with_number(sequence: Sequence[object]) -> bool:
    return isinstance(_get_first_element(sequence), (Number, np.generic))


def _get_first_element(value: object) -> object:
    """Descend through lists and plain tuples by their first element, or raise `InputError` at the nesting limit."""
    for _ in range(MAX_NESTING_DEPTH + 1):
        if not isinstance(value, (list, tuple)) or not value or hasattr(value, "_fields"):
            return value
        value = value[0]
    raise _create_depth_error()


def _create_depth_error() -> InputError:
    return InputError(f"the input is nested more than {MAX_NESTING_DEPTH} levels deep, or contains itself")
