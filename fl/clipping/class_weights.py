"""Keeps class weights in the loss of a single record."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.nn import functional

from secagg.fl.clipping.isolation import DataCopyMode

_WEIGHTED_LOSSES = (functional.cross_entropy, functional.nll_loss)


class ClassWeightMode(DataCopyMode):
    """Divides a weighted loss by its number of targets. Torch divides by their weights, which cancel for one record."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_weighted_mean = func in _WEIGHTED_LOSSES and kwargs["weight"] is not None and kwargs["reduction"] == "mean"
        if not is_weighted_mean or args[1].is_floating_point():  # class probabilities are already divided by a count
            return super().__torch_function__(func, types, args, kwargs)
        return func(*args, **kwargs | {"reduction": "sum"}) / (args[1] != kwargs["ignore_index"]).sum()
