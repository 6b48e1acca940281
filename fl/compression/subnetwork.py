"""Federated Dropout: the narrower network that a whole cohort trains in one round."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from secagg.crypto.masks import generate_keystream
from secagg.crypto.primitives import encode_with_domain, sha256
from secagg.errors import InputError

_WEIGHTED_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMALIZATION_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus, nn.Hardswish)
_DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_ELEMENTWISE_LAYERS = (*_ACTIVATIONS, nn.Tanh, nn.Sigmoid, nn.Identity, *_DROPOUT_LAYERS)


@dataclass(frozen=True)
class UnitSelection:
    """The units that a layer keeps: its outputs (`rows`) and, if it has a weight matrix, its inputs (`columns`)."""

    rows: Tensor
    columns: Tensor | None = None

    def get_index(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Return the index of the kept values in one of the layer's tensors."""
        if tensor.ndim > 1 and self.columns is not None:
            return self.rows[:, None], self.columns
        return (self.rows,)[: tensor.ndim]


def select_units(model: nn.Module, dropout: float, training_round: int) -> dict[nn.Module, UnitSelection]:
    """Drop the fraction `dropout` of each hidden layer's units. `training_round` determines which."""
    layers = list(_iterate_layers(model))
    weighted_indices = [index for index, layer in enumerate(layers) if type(layer) in _WEIGHTED_LAYERS]
    if len(weighted_indices) < 2:
        raise InputError("Federated Dropout needs an nn.Sequential with a hidden Linear or Conv layer")
    if len(list(model.parameters())) != len(list(model.named_parameters(remove_duplicate=False))):
        raise InputError("Federated Dropout cannot narrow tied weights")
    selections = {}
    columns = torch.arange(_get_weight_shape(layers[weighted_indices[0]])[1])
    for index, next_index in pairwise(weighted_indices):
        width = _get_weight_shape(layers[index])[0]
        intermediate_layers = layers[index + 1 : next_index]
        key = sha256(encode_with_domain("sub-network", training_round, index))
        order = generate_keystream(key, width, "<u8").argsort(kind="stable")
        rows = torch.from_numpy(np.sort(order[: width - int(width * dropout)]))
        selections[layers[index]] = UnitSelection(rows, columns)
        selections |= {
            layer: UnitSelection(rows) for layer in intermediate_layers if type(layer) in _NORMALIZATION_LAYERS
        }
        inputs_per_unit = _count_inputs_per_unit(layers[index], intermediate_layers, layers[next_index])
        columns = (rows[:, None] * inputs_per_unit + torch.arange(inputs_per_unit)).flatten()
    output_layer = layers[weighted_indices[-1]]
    selections[output_layer] = UnitSelection(torch.arange(_get_weight_shape(output_layer)[0]), columns)
    return selections


@contextmanager
def open_subnetwork(model: nn.Module, dropout: float, training_round: int) -> Iterator[nn.Module]:
    """Yield a copy of `model` with smaller tensors, and write its values back into `model` afterwards."""
    subnetwork = copy.deepcopy(model)
    index_by_tensor = {}
    for layer, selection in select_units(subnetwork, dropout, training_round).items():
        if selection.columns is not None:  # the kept inputs must have the expected sum of all inputs
            gain = _get_weight_shape(layer)[1] / len(selection.columns)
            layer.register_forward_pre_hook(lambda _, inputs, gain=gain: inputs[0] * gain)
        for tensor in layer.state_dict(keep_vars=True).values():
            index_by_tensor[id(tensor)] = selection.get_index(tensor)
            tensor.grad = None
            tensor.data = tensor.data[index_by_tensor[id(tensor)]]
    yield subnetwork
    trained_tensors = subnetwork.state_dict(keep_vars=True).values()
    for full_tensor, trained_tensor in zip(model.state_dict().values(), trained_tensors, strict=True):
        full_tensor[index_by_tensor.get(id(trained_tensor), ())] = trained_tensor.detach()


def _iterate_layers(model: nn.Module) -> Iterator[nn.Module]:
    if isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward:
        for layer in model:
            yield from _iterate_layers(layer)
    else:
        yield model


def _get_weight_shape(layer: nn.Module) -> torch.Size:
    if getattr(layer, "groups", 1) != 1:
        raise InputError("Federated Dropout cannot narrow a grouped convolution")
    return layer.get_parameter("weight").shape


def _count_inputs_per_unit(source: nn.Module, intermediate_layers: list[nn.Module], target: nn.Module) -> int:
    """Return 1, or the size of a flattened channel. Raise `InputError` for a layer that mixes units."""
    has_channels = not isinstance(source, nn.Linear)
    is_flattened = False
    for layer in intermediate_layers:
        is_pooling = has_channels and type(layer).__module__ == nn.MaxPool2d.__module__
        is_normalization = type(layer) in _NORMALIZATION_LAYERS and not is_flattened
        if has_channels and type(layer) is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1):
            has_channels = False
            is_flattened = True
        elif not (is_pooling or is_normalization or type(layer) in _ELEMENTWISE_LAYERS):
            raise InputError(f"Federated Dropout cannot follow a unit through {type(layer).__name__}")
    if has_channels == isinstance(target, nn.Linear):
        raise InputError(f"Federated Dropout cannot follow a unit into {type(target).__name__}")
    return _get_weight_shape(target)[1] // _get_weight_shape(source)[0]
