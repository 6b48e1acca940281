"""The ties of a host's model: groups of names for one tensor, which a round sends, clips and noises once.

The server states them. Equal values do not distinguish a tie from a copy, in the server's model or in an app's result.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import numpy as np

from secagg.crypto.primitives import sha256
from secagg.encoding.tensors import Array
from secagg.errors import InputError, format_names
from secagg.fl.adapters.host.interface import Host, ModelArrays
from secagg.fl.adapters.host.torch_modules import get_module, get_state_tensors, map_state_keys

if TYPE_CHECKING:
    from torch import Tensor, nn

type TiedNames = Collection[Collection[str]]


@dataclass(frozen=True)
class Ties:
    """The `tied` option.

    Attributes:
        groups: The names of each tied tensor.
        state_keys: The `state_dict` keys of the module, if one was given, for a model whose tensors have indices.
    """

    groups: tuple[tuple[str, ...], ...]
    state_keys: tuple[str, ...] = ()

    @classmethod
    def parse(cls, tied: TiedNames | nn.Module | None, constants: object, has_dp: bool) -> Self | None:
        """Return the stated ties, or None if there is no statement. Under DP, a module in `constants` is the default.

        Raises:
            InputError: `tied` is neither a module nor a list of disjoint groups of names, or under DP is a module
                whose trainable tensors share memory in different views.
        """
        module = get_module(constants if tied is None and has_dp else tied)
        if module is not None:
            return cls(_group_module_keys(module, has_dp), tuple(module.state_dict()))
        if tied is None:
            return None
        if not (_is_collection(tied) and all(map(_is_valid_group, tied))):
            raise InputError(
                "tied must be a torch module or a list of groups of two or more tensor names, as in "
                f"[['embedding.weight', 'head.weight']] or, for a list of arrays, [['0', '2']], not {tied!r:.80}"
            )
        ties = cls(tuple(map(tuple, tied)))
        for name, count in Counter(name for group in ties.groups for name in group).most_common(1):
            if count > 1:
                raise InputError(f"tied lists {name!r:.80} more than once")
        return ties

    def select_aliases(self, model: ModelArrays, excluded_names: Collection[str]) -> dict[str, str]:
        """Map each name of a tied tensor, but the first, to the first. Groups in `excluded_names` are omitted.

        Raises:
            InputError: A name is not in `model`, or the names of a group differ in their value or in being excluded.
        """
        name_by_key = map_state_keys(self.state_keys, model)
        aliases = {}
        for keys in self.groups:
            if missing_keys := [key for key in keys if key not in name_by_key]:
                raise InputError(
                    f"{format_names(keys)} are tied, but {missing_keys[0]!r:.80} is none of the tensors "
                    f"{format_names(list(model))}. Pass `tied` the groups of names in the model, or `tied=[]`"
                )
            source, *others = (name_by_key[key] for key in keys)
            for alias in others:
                if not np.array_equal(model[alias], model[source], equal_nan=True):
                    raise InputError(
                        f"{format_names(keys)} are tied, but differ in the model. Give them the same values, or "
                        "omit them from `tied` if one is a copy"
                    )
                if (alias in excluded_names) != (source in excluded_names):
                    raise InputError(f"{format_names(keys)} are tied, so `constants` must list all of them or none")
                if alias not in excluded_names:
                    aliases[alias] = source
        return aliases


def validate_no_possible_ties(host: Host, model: ModelArrays, excluded_names: Collection[str]) -> None:
    """Raise `InputError` if a tensor that a DP round would send without `tied` may be tied, even to a constant."""
    groups = [names for names in group_identical_names(model) if not set(names).issubset(excluded_names)]
    if not groups:
        return
    error = InputError(
        f"the tensors {format_names(groups[0])} have identical values, and the server cannot see whether they are one "
        "tied tensor or copies. Under DP, separate noise on the names of a tied tensor would consume the clipping "
        f"norm. Pass {host.server_name} the torch module, as in `tied=model`. Without a module, pass `tied=[]` if the "
        "model has only copies, such as cloned layers or a target network. Otherwise pass a group of names for each "
        "tied tensor, including shared biases and normalization layers"
    )
    error.add_note(f"All groups of identical tensors: {groups!r}")
    vectors = {name: array for name, array in model.items() if name not in excluded_names and _is_uniform_vector(array)}
    if vector_groups := _group_names_by_content(vectors):
        error.add_note(f"Uniform vectors are identical by initialization too. Add only shared ones: {vector_groups!r}")
    raise error


def group_identical_names(arrays: ModelArrays) -> list[list[str]]:
    """Return the groups of names with identical arrays. Uniform vectors, such as initial biases, are ignored."""
    return _group_names_by_content({name: array for name, array in arrays.items() if not _is_uniform_vector(array)})


def _group_names_by_content(arrays: ModelArrays) -> list[list[str]]:
    names_by_content = defaultdict[object, list[str]](list)
    for name, array in arrays.items():
        names_by_content[array.shape, array.dtype, sha256(array.tobytes())].append(name)
    return [names for names in names_by_content.values() if len(names) > 1]


def _is_uniform_vector(array: Array) -> bool:
    return array.size <= 1 or (np.squeeze(array).ndim == 1 and bool(array.min() == array.max()))


def _group_module_keys(module: nn.Module, has_dp: bool) -> tuple[tuple[str, ...], ...]:
    """Return the groups of `state_dict` keys whose tensors are the same view of the same memory."""
    tensors = get_state_tensors(module)
    keys_by_view_by_address = defaultdict[object, dict[object, list[str]]](dict)
    for key, tensor in tensors.items():
        address, view = _locate_tensor(tensor)
        keys_by_view_by_address[address].setdefault(view, []).append(key)
    groups: list[tuple[str, ...]] = []
    for keys_by_view in keys_by_view_by_address.values():
        first_keys = [keys[0] for keys in keys_by_view.values()]
        if has_dp and len(first_keys) > 1 and any(tensors[key].requires_grad for key in first_keys):
            raise InputError(
                f"the module's tensors {format_names(first_keys)} share memory in different views, such as a "
                "transpose. Under DP, their separate noise would consume the clipping norm. Register one parameter, "
                "and compute the other view in `forward`"
            )
        groups += [tuple(keys) for keys in keys_by_view.values() if len(keys) > 1]
    return tuple(groups)


def _locate_tensor(tensor: Tensor) -> tuple[object, object]:
    """Return keys for the address of `tensor` and for its view of that memory."""
    import torch

    if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor), None  # a lazy, sparse, meta or empty tensor has no address
    return (tensor.device, tensor.data_ptr()), (tensor.dtype, tensor.shape, tensor.stride())


def _is_collection(value: object) -> TypeGuard[Collection[Any]]:
    return isinstance(value, Collection) and not isinstance(value, str)


def _is_valid_group(group: object) -> bool:
    return _is_collection(group) and len(group) > 1 and all(isinstance(name, str) for name in group)
