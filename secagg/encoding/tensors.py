"""Conversion between users' inputs (NumPy, torch, JAX or pandas, in any nesting) and the flat vectors of a round."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from secagg.encoding.labels import (
    ALIGNMENT_ADVICE,
    PandasTemplate,
    has_pandas_labels,
    is_pandas,
    split_by_label,
    validate_unlabelled,
)
from secagg.encoding.trees import flatten_tree, is_flat_input
from secagg.errors import InputError
from secagg.wire import MAX_ITEMS

if TYPE_CHECKING:
    from optree import PyTreeSpec

Array = NDArray[Any]
Values = Any  # an array, or nested mappings, lists and tuples of arrays

SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
INTEGER_DTYPES = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
# NumPy has no bfloat16, and float32 holds it exactly.
_STORAGE_DTYPES = {name: np.dtype(name.replace("bfloat16", "float32")) for name in (*SIGNIFICANT_BITS, *INTEGER_DTYPES)}
MAX_DIMENSIONS = 32
MAX_VALUES = 1 << 40
BLOCK_VALUES = 1 << 16  # processed at a time, so that the temporaries stay in cache


@dataclass(frozen=True, slots=True)
class Tensor:
    """The public description of one array."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if self.dtype not in _STORAGE_DTYPES:
            raise InputError(f"{self} has dtype {self.dtype!r:.40}; use one of {', '.join(_STORAGE_DTYPES)}")
        shape = self.shape
        if len(shape) > MAX_DIMENSIONS or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_VALUES:
            raise InputError(
                f"{self} has an invalid shape: the limits are {MAX_DIMENSIONS} non-negative dimensions "
                f"and {MAX_VALUES} values"
            )

    def __str__(self) -> str:
        return f"tensor {self.name!r:.200}" if self.name else "the array"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_floating(self) -> bool:
        return self.dtype in SIGNIFICANT_BITS

    @property
    def storage_dtype(self) -> np.dtype[Any]:
        """The NumPy dtype that holds the values."""
        return _STORAGE_DTYPES[self.dtype]


@dataclass(frozen=True)
class Layout:
    """The names, dtypes and shapes that every input of a round has.

    The floating-point tensors form one flat vector and the integer tensors another, each in order and row-major.

    Attributes:
        named: Whether an input has named arrays, rather than being a single array.
        tensors: The `name`, `dtype` and `shape` of each array. In a nested input, a name is a path such as "a/0/b".
    """

    named: bool
    tensors: tuple[Tensor, ...]

    def __post_init__(self) -> None:
        if len(self.tensors) > MAX_ITEMS:
            raise InputError(f"an input holds at most {MAX_ITEMS} tensors, not {len(self.tensors)}")
        if len(set(self.names)) != len(self.tensors) or not (self.named or self.names == [""]):
            raise InputError("a layout holds one unnamed array, or tensors with distinct names")

    @classmethod
    def of(cls, values: Values) -> Self:
        """Derive the layout from an example input.

        Args:
            values: An array, or mappings, lists, tuples and named tuples of arrays, up to 32 levels deep. Only the
                structure, dtypes and shapes are used. A list of numbers is one array. So is a list of arrays with
                equal shapes, unless the input has other nesting than one mapping with string keys. A pandas
                object has one tensor for each label, and one for each column if its rows have the default index.

        Returns:
            The layout. Results have the structure of `values`.

        Raises:
            InputError: A key or the nesting is invalid, a label is repeated, or an array is masked, has labels
                outside pandas or has an unsupported dtype.
        """
        tree = None if is_flat_input(values) else flatten_tree(values)
        if tree and tree.structure.is_leaf():  # not a container, so its dtype is reported below
            tree = None
        leaves = tree.leaves if tree else values if isinstance(values, Mapping) else {None: values}
        tensors = []
        for name, value in split_by_label(leaves, lambda _, value: has_pandas_labels(value)).items():
            array = value if type(value) is np.ndarray or _is_torch(value) else _convert_to_array(value, name)
            tensors.append(Tensor(name, _get_dtype_name(array.dtype), tuple(array.shape)))
        layout = cls(None not in leaves or has_pandas_labels(values), tuple(tensors))
        if any(map(is_pandas, leaves.values())):
            vars(layout)["_templates"] = {
                path: PandasTemplate.from_value(leaf) if is_pandas(leaf) else None for path, leaf in leaves.items()
            }
        vars(layout)["_structure"] = tree and tree.structure
        return layout

    @cached_property
    def names(self) -> list[str]:
        """The name of each tensor."""
        return [tensor.name for tensor in self.tensors]

    @cached_property
    def float_count(self) -> int:
        """The number of floating-point values."""
        return sum(self._sizes) - self.integer_count

    @cached_property
    def integer_count(self) -> int:
        """The number of integer and boolean values."""
        return sum(self._sizes[index] for index in self.integer_indices)

    @cached_property
    def integer_indices(self) -> list[int]:
        """The indices in `tensors` of the integer and boolean tensors."""
        return [index for index, tensor in enumerate(self.tensors) if not tensor.is_floating]

    @cached_property
    def dtypes(self) -> frozenset[str]:
        """The names of the dtypes that occur."""
        return frozenset(tensor.dtype for tensor in self.tensors)

    @property
    def has_labels(self) -> bool:
        """Whether some names are the pandas labels of the example given to `of`, which may depend on its data."""
        return any(template and template.has_labels for template in self._templates.values())

    def get_values_by_name(self, values: Values) -> Mapping[str, Values]:
        """Flatten the containers and pandas labels of an input, without validating its arrays.

        Args:
            values: An array, nested containers of arrays, or a mapping of the tensors' names to arrays.

        Returns:
            Each array under its name, which is "" for a single array.

        Raises:
            InputError: `values` is a container and this layout has a single array, or the reverse, or its pandas
                labels are not this layout's.
        """
        if not self.named:
            if isinstance(values, Mapping):
                raise InputError(
                    "the input must be one array, without names or labels. For pandas, agree on the labels with all "
                    "parties, and pass `values.reindex(labels, fill_value=0).to_numpy()`"
                )
            return {"": values}
        if isinstance(values, Mapping) and values.keys() <= self._name_set:
            return values
        leaves: Mapping[Any, Any] = {None: values}
        if not is_pandas(values):
            tree = flatten_tree(values)
            if tree.structure.is_leaf():
                raise InputError("the input must be a mapping of names to arrays, or nested containers of arrays")
            leaves = tree.leaves
        by_name = split_by_label(leaves, lambda path, _: path not in self._name_set)
        if any(map(is_pandas, leaves.values())):
            self._validate_names(by_name, f". {ALIGNMENT_ADVICE}")
        return by_name

    def extract_arrays(self, values: Values) -> list[Array]:
        """Validate an input against this layout and convert it to NumPy.

        Args:
            values: An array, nested containers of arrays, or a mapping of the tensors' names to arrays.

        Returns:
            The arrays, in the order of `tensors`.

        Raises:
            InputError: A name, dtype or shape does not match. The message names the tensor.
        """
        by_name = self.get_values_by_name(values)
        self._validate_names(by_name)
        ordered_values = map(by_name.__getitem__, self.names)
        arrays = [
            value if type(value) is np.ndarray else convert_to_numpy(value, name)
            for name, value in zip(self.names, ordered_values, strict=True)
        ]
        # Not a list: allocating many tuples at once triggers the garbage collector.
        has_shapes = all(array.shape == shape for array, shape in zip(arrays, self._shapes, strict=True))
        if not has_shapes or [array.dtype for array in arrays] != self._storage_dtypes:
            arrays = list(map(_widen_bfloat16, arrays))
            for tensor, array in zip(self.tensors, arrays, strict=True):
                if (array.shape, array.dtype.name) != (tensor.shape, tensor.storage_dtype.name):
                    raise InputError(
                        f"{tensor} is {array.dtype.name} of shape {array.shape}, "
                        f"but the round takes {tensor.dtype} of shape {tensor.shape}"
                    )
        return arrays

    def iterate_float_blocks(self, arrays: list[Array]) -> Iterator[tuple[slice, str, Array]]:
        """Iterate over the flat floating-point vector in cache-sized blocks of one dtype.

        Args:
            arrays: An input's arrays, in the order of `tensors`.

        Yields:
            Each block's slice of the flat vector, the name of its dtype, and its values.
        """
        offset = 0
        for dtype, indices in self._float_groups:
            group = [arrays[index] for index in indices]
            flat = np.concatenate(group, axis=None) if len(group) > 1 else group[0].reshape(-1)
            for start in range(0, len(flat), BLOCK_VALUES):
                block = flat[start : start + BLOCK_VALUES]
                yield slice(offset, offset + len(block)), dtype, block
                offset += len(block)

    def unflatten(self, floats: Array | list[Array], integers: Array, cast: bool = False) -> Values:
        """Restore the structure of an input from its flat vectors.

        Args:
            floats: The `float_count` floating-point values, as one vector or split between tensors into several.
            integers: The `integer_count` integer values.
            cast: Whether to convert each array to its dtype in this layout.

        Returns:
            The arrays in the structure of the example given to `of`; for any other layout, by name or alone.
        """
        parts = iter(floats if isinstance(floats, list) else [floats])
        part = next(parts, integers)
        float_offset = integer_offset = 0  # in `part` and in `integers`
        arrays = []
        for tensor, size in zip(self.tensors, self._sizes, strict=True):
            if tensor.is_floating:
                while float_offset + size > len(part):
                    float_offset -= len(part)
                    part = next(parts)
                flat = part[float_offset : (float_offset := float_offset + size)]
            else:
                flat = integers[integer_offset : (integer_offset := integer_offset + size)]
            arrays.append(flat.reshape(tensor.shape))
        if cast:
            arrays = [
                array.astype(dtype, copy=False) for array, dtype in zip(arrays, self._storage_dtypes, strict=True)
            ]
        paths: Sequence[str | None] = self.names if self.named else [None]
        if self._templates:
            paths, remaining_arrays = list(self._templates), iter(arrays)
            arrays = [
                template.restore_labels(remaining_arrays) if template else next(remaining_arrays)
                for template in self._templates.values()
            ]
        if self._structure is not None:
            return self._structure.unflatten(arrays)
        return arrays[0] if paths == [None] else dict(zip(paths, arrays, strict=True))

    def _validate_names(self, by_name: Mapping[str, Values], advice: str = "") -> None:
        if by_name.keys() != self._name_set:
            name = min(by_name.keys() ^ self._name_set, key=str)
            raise InputError(f"tensor {name!r:.200} is {'unexpected' if name in by_name else 'missing'}{advice}")

    @cached_property
    def _templates(self) -> dict[str | None, PandasTemplate | None]:
        """An entry for each leaf of an example with pandas objects, which `of` sets."""
        return {}

    @cached_property
    def _structure(self) -> PyTreeSpec | None:
        """The containers of the example, which `of` sets. They are not announced: a client needs only the names."""
        return None

    @cached_property
    def _name_set(self) -> frozenset[str]:
        return frozenset(self.names)

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [tensor.shape for tensor in self.tensors]

    @cached_property
    def _storage_dtypes(self) -> list[np.dtype[Any]]:
        return [tensor.storage_dtype for tensor in self.tensors]

    @cached_property
    def _sizes(self) -> list[int]:
        return list(map(math.prod, self._shapes))

    @cached_property
    def _float_groups(self) -> list[tuple[str, list[int]]]:
        """Consecutive small tensors of one dtype form a group, which keeps the overhead per tensor low."""
        groups: list[tuple[str, list[int]]] = []
        group_size = 0
        for index, (tensor, size) in enumerate(zip(self.tensors, self._sizes, strict=True)):
            if not tensor.is_floating:
                continue
            if not groups or groups[-1][0] != tensor.dtype or group_size + size > BLOCK_VALUES:
                groups.append((tensor.dtype, []))
                group_size = 0
            groups[-1][1].append(index)
            group_size += size
        return groups


def convert_like(example: Values, values: Values, cast: bool = True) -> Values:
    """Convert NumPy `values` to torch wherever `example` has tensors; with `cast`, to its array type, device and dtype.

    Without `cast`, values for JAX arrays stay in NumPy, since JAX would round them to 32 bits.
    """
    if not is_flat_input(example):
        tree = flatten_tree(example)
        pairs = zip(tree.leaves.values(), tree.structure.flatten_up_to(values), strict=True)
        return tree.structure.unflatten([_convert_array_like(leaf, array, cast) for leaf, array in pairs])
    if isinstance(example, Mapping):
        return {name: _convert_array_like(example[name], array, cast) for name, array in values.items()}
    return _convert_array_like(example, values, cast)


def _convert_array_like(example: Any, array: Any, cast: bool) -> Any:
    if _is_torch(example):
        tensor = sys.modules["torch"].from_numpy(array)
        return tensor.to(example) if cast else tensor
    jax = sys.modules.get("jax")
    if cast and jax is not None and isinstance(example, jax.Array):
        return jax.device_put(array.astype(example.dtype, copy=False), example.sharding)
    if cast and isinstance(example, np.ndarray) and _get_dtype_name(example.dtype) == "bfloat16":
        return array.astype(example.dtype)
    return array


def _is_torch(value: object) -> bool:
    # A caller with a tensor has already imported torch. Otherwise another thread may be in the middle of that import.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


@cache
def _get_dtype_name(dtype: Any) -> str:
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def convert_to_numpy(value: Any, name: str) -> Array:
    """Return one array of an input in NumPy, with bfloat16 as float32, or raise `InputError` that quotes `name`."""
    return _widen_bfloat16(_convert_to_array(value, name))


def _widen_bfloat16(array: Array) -> Array:
    return array.astype(np.float32) if _get_dtype_name(array.dtype) == "bfloat16" else array


def _convert_to_array(value: Any, name: str) -> Array:
    description = f"tensor {name!r:.200}" if name else "the input"
    validate_unlabelled(value, description)
    try:
        if _is_torch(value):
            array: Array = (value.float() if _get_dtype_name(value.dtype) == "bfloat16" else value).numpy(force=True)
            return array
        if hasattr(value, "filled"):
            raise TypeError("a masked array would lose its mask")
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{description} is not a plain array: {error}") from None
