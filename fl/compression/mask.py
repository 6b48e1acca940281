"""Which values a round carries. All parties derive the same mask from the model and the round's settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from secagg.encoding.tensors import Array
from secagg.errors import InputError
from secagg.fl.compression.subnetwork import open_subnetwork, select_units
from secagg.fl.model_state import ModelState
from secagg.fl.rounds.train import CompressionParams

_HASH_RANGE = 1 << 32
_GOLDEN_RATIO_MULTIPLIER = 0x9E3779B9  # its multiples are evenly distributed modulo _HASH_RANGE
_MIN_SENT_VALUES = 16  # a tensor that would send fewer values is sent in full


def compute_mask(
    model: nn.Module, compression: CompressionParams, training_round: int, statistic_count: int = 0
) -> Array:
    """Return whether each trainable value is sent, followed by true for `statistic_count` statistics."""
    state = ModelState.from_module(model)
    mask = np.ones(state.trainable_count + statistic_count, bool)
    selections = select_units(model, compression.dropout, training_round) if compression.dropout else {}
    selection_by_parameter = {
        id(parameter): selection for layer, selection in selections.items() for parameter in layer.parameters()
    }
    offset = 0
    for name, parameter in state.trainable.items():
        if parameter.is_complex():
            raise InputError(f"compression does not support the complex parameter {name!r}")
        parameter_mask = mask[offset : offset + parameter.numel()]
        offset += len(parameter_mask)
        if selection := selection_by_parameter.get(id(parameter)):
            parameter_mask[:] = False
            torch.from_numpy(parameter_mask).view(parameter.shape)[selection.get_index(parameter)] = True
        if parameter.ndim < 2:
            continue
        if compression.pruned:
            parameter_mask &= ~_find_smallest_weights(parameter, compression.pruned)
        if compression.keep < 1 and parameter_mask.sum() * compression.keep >= _MIN_SENT_VALUES:
            parameter_mask &= _compute_rotating_mask(len(parameter_mask), compression.keep, training_round)
    return mask


@contextmanager
def open_trainable_model(
    model: nn.Module, compression: CompressionParams | None, training_round: int
) -> Iterator[nn.Module]:
    """Yield the model that a site trains: a sub-network, or `model` with zero gradients for its pruned weights."""
    with ExitStack() as stack:
        if compression and compression.dropout:
            model = stack.enter_context(open_subnetwork(model, compression.dropout, training_round))
        elif compression and compression.pruned:
            for parameter, is_pruned in _iterate_pruning_masks(model, compression.pruned):
                stack.enter_context(parameter.register_hook((~is_pruned).mul))  # type: ignore[no-untyped-call]
        yield model


def prune_model(model: nn.Module, fraction: float) -> None:
    """Zero the `fraction` of each weight matrix that has the smallest magnitude."""
    for parameter, is_pruned in _iterate_pruning_masks(model, fraction):
        parameter.detach().masked_fill_(is_pruned, 0)


def _iterate_pruning_masks(model: nn.Module, fraction: float) -> Iterator[tuple[Tensor, Tensor]]:
    for parameter in ModelState.from_module(model).trainable.values():
        if parameter.ndim > 1:
            is_pruned = torch.from_numpy(_find_smallest_weights(parameter, fraction))
            yield parameter, is_pruned.view(parameter.shape).to(parameter.device)


def _find_smallest_weights(parameter: Tensor, fraction: float) -> Array:
    magnitudes = parameter.detach().abs().flatten().float().numpy(force=True)
    count = int(len(magnitudes) * fraction)
    if not count:
        return np.zeros(len(magnitudes), bool)
    threshold = np.partition(magnitudes, count)[count]
    is_smallest: Array = magnitudes < threshold
    # Ties are broken by index, so that every machine gets the same mask.
    is_smallest[np.flatnonzero(magnitudes == threshold)[: count - is_smallest.sum()]] = True
    return is_smallest


def _compute_rotating_mask(length: int, keep: float, training_round: int) -> Array:
    """Select a hash interval that advances by its width each round, so every value is sent within 1 / `keep` rounds."""
    width = int(keep * _HASH_RANGE)
    hashes = np.arange(length, dtype=np.uint32) * np.uint32(_GOLDEN_RATIO_MULTIPLIER)
    return hashes - np.uint32(training_round * width % _HASH_RANGE) < width
