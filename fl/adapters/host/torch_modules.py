"""Reads a torch module that describes the host's model in an option. Importing it does not import torch."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from secagg.fl.adapters.host.interface import ModelArrays

if TYPE_CHECKING:
    from torch import Tensor, nn


def get_module(option: object) -> nn.Module | None:
    """Return `option` if it is a torch module."""
    torch_nn = getattr(sys.modules.get("torch"), "nn", None)
    return cast("nn.Module", option) if torch_nn and isinstance(option, torch_nn.Module) else None


def get_state_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's own tensors by `state_dict` key, without extra state."""
    from torch import Tensor

    return {key: entry for key, entry in module.state_dict(keep_vars=True).items() if isinstance(entry, Tensor)}


def map_state_keys(state_keys: Sequence[str], model: ModelArrays) -> dict[str, str]:
    """Return the name in `model` for each key that an option may use. A model that is a list has indices as names."""
    has_indices = list(model) == list(map(str, range(len(state_keys))))
    return dict(zip(state_keys if has_indices else model, model, strict=True))
