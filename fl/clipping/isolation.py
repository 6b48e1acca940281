"""Prevents one record from reaching another's gradient through the model's own state."""

import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain
from types import NoneType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from secagg.encoding.tensors import Array
from secagg.errors import InputError
from secagg.fl.modes import list_eval_modules

_IGNORED_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
_SCALAR_TYPES = frozenset({NoneType, bool, int, float, str})
_GET_DATA = vars(torch._C.TensorBase)["data"].__get__


def validate_per_example_model(model: nn.Module) -> None:
    """Raise `InputError` for a layer that needs several records, or that writes them into the model."""
    eval_modules = set(list_eval_modules(model))
    for name, layer in model.named_modules():
        subject = f"layer {name!r} ({type(layer).__name__})"
        has_statistics = getattr(layer, "track_running_stats", False)
        is_constant = has_statistics and layer in eval_modules
        if (has_statistics or isinstance(layer, nn.modules.batchnorm._BatchNorm)) and not is_constant:
            raise InputError(
                f"{subject} mixes records, which record-level DP forbids: use GroupNorm, or freeze the layer's running "
                "statistics with `layer.requires_grad_(False).eval()`"
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise InputError(f"{subject} has max_norm, so each record would modify the weights: set max_norm=None")


class ParameterModifiedError(InputError):
    """The model has modified a parameter in place. No copy is kept, so every later record would be affected."""


class ModelSnapshot:
    """A reusable context manager that restores, on exit, the state that is reachable from `model` and `others`.

    It follows containers and instance attributes, but not functions, hooks or other types of the standard library.
    Run the model under a `DataCopyMode`.

    Raises:
        ParameterModifiedError: The model has modified a parameter in place.
    """

    def __init__(self, model: nn.Module, *others: object) -> None:
        self._model = model
        self._containers: list[tuple[Any, list[Any]]] = []
        self._dicts: list[dict[Any, Any]] = []
        self._arrays: list[tuple[Array, Array]] = []
        self._tensors: list[tuple[Tensor, Tensor, bool]] = []
        self._parameters: list[tuple[Tensor, Tensor, int]] = []
        visited_ids = set()
        pending = [model, *others]
        while pending:
            value = pending.pop()
            if type(value) not in _SCALAR_TYPES and id(value) not in visited_ids:
                visited_ids.add(id(value))
                pending += self._save_value(value)
        self._saved_dicts = list(map(dict, self._dicts))

    def __enter__(self) -> None:
        pass

    @torch.no_grad()
    def __exit__(self, *exception_info: object) -> None:
        self._restore_dicts()
        for container, items in self._containers:
            if not _has_same_items(container, items):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(items)
        for array, saved_array in self._arrays:
            array[...] = saved_array
        for tensor, saved, was_leaf in self._tensors:
            if was_leaf and not tensor.is_leaf:
                tensor.detach_()
            if not torch.equal(tensor, saved):
                tensor.data = saved.clone()  # unlike `copy_`, this also undoes a resize
        for parameter, alias, version in self._parameters:
            if parameter._version != version:
                names = {id(value): repr(name) for name, value in self._model.named_parameters()}
                name = names.get(id(parameter), "a parameter")
                raise ParameterModifiedError(
                    f"the model modifies {name} while it runs, so one record would affect the others"
                )
            if parameter.layout == torch.strided and parameter.data_ptr() != alias.data_ptr():
                parameter.data = alias

    def _restore_dicts(self) -> None:
        """Write only to those that changed, since another thread may be reading a shared one."""
        if _are_dicts_identical(self._dicts, self._saved_dicts):
            return
        for mapping, saved in zip(self._dicts, self._saved_dicts, strict=True):
            if not _are_dicts_identical([mapping], [saved]):
                mapping.clear()
                mapping.update(saved)

    def _save_value(self, value: Any) -> Iterable[Any]:
        """Save the shallow state of `value`, and return the objects that it refers to."""
        if isinstance(value, nn.Module):
            attributes = vars(value)
            self._dicts.append(attributes)
            return [item for name, item in attributes.items() if name not in _IGNORED_MODULE_ATTRIBUTES]
        if isinstance(value, dict):
            self._dicts.append(value)
            return value.values()
        if isinstance(value, list | set | deque):
            self._containers.append((value, list(value)))
            return value
        if isinstance(value, tuple):
            return value
        if isinstance(value, nn.Parameter):
            self._parameters.append((value, value.detach(), value._version))
        elif isinstance(value, Tensor):
            if value.layout == torch.strided:
                self._tensors.append((value, value.detach().clone(), value.is_leaf))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._arrays.append((value, value.copy()))
        elif _has_instance_state(value):
            return [vars(value)]
        return ()


class DataCopyMode(TorchFunctionMode):
    """Gives a parameter a temporary copy of its values when its `data` is read, since no version counts its writes."""

    def __init__(self) -> None:
        self._copied_ids: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch._cudnn_rnn_flatten_weight:  # `flatten_parameters` moves the weights, which counts as a write
            return None
        if func == _GET_DATA and isinstance(args[0], nn.Parameter) and id(args[0]) not in self._copied_ids:
            self._copied_ids.add(id(args[0]))
            args[0].data = args[0].detach().clone()
        return func(*args, **kwargs or {})


def _are_dicts_identical(first: list[dict[Any, Any]], second: list[dict[Any, Any]]) -> bool:
    """Compare all keys and values by identity, without a Python loop: a model has thousands of them."""
    items = (chain(*dicts, *map(dict.values, dicts)) for dicts in (first, second))
    return list(map(len, first)) == list(map(len, second)) and all(map(operator.is_, *items, strict=True))


def _has_same_items(first: Collection[Any], second: Collection[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second, strict=True))


def _has_instance_state(value: object) -> bool:
    """Types of the standard library, such as loggers and queues, refer to state that other threads share."""
    is_standard_type = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    has_attributes = isinstance(getattr(value, "__dict__", None), dict)
    return has_attributes and (not is_standard_type or isinstance(value, SimpleNamespace))
