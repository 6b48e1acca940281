"""A torch model's whole state as safetensors bytes."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from secagg.crypto.primitives import sha256
from secagg.errors import InputError


def validate_module(module: nn.Module) -> None:
    """Raise `InputError`, with the tensor's name, if the state of `module` cannot be sent or saved."""
    for name, entry in module.state_dict(keep_vars=True).items():
        if not isinstance(entry, Tensor):
            cause = f"is a {type(entry).__name__}: return a tensor from get_extra_state, or use a plain attribute"
        elif nn.parameter.is_lazy(entry):
            cause = "is not initialized: call the lazy model once, on any batch, in the task's function"
        elif entry.is_meta:
            cause = "is on the meta device, so it has no values"
        elif entry.layout is not torch.strided or entry.is_quantized:
            cause = "is sparse or quantized: register it as a buffer with persistent=False"
        elif entry.is_complex() and entry.dtype is not torch.complex64:
            cause = f"is {entry.dtype}; the only complex dtype that safetensors stores is complex64"
        else:
            continue
        raise InputError(f"the model's state {name!r} {cause}")
    _validate_distinct_memory(module)


def _validate_distinct_memory(module: nn.Module) -> None:
    """A round's change would be added to shared memory once for each parameter, and `deepcopy` would separate them."""
    name_by_address: dict[tuple[torch.device, int], str] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and parameter.data_ptr():
            first_name = name_by_address.setdefault((parameter.device, parameter.data_ptr()), name)
            if first_name != name:
                raise InputError(
                    f"the parameters {first_name!r} and {name!r} share memory but are separate objects: assign one "
                    "Parameter to both layers, or transpose it in `forward`"
                )


def copy_to_cpu(tensor: Tensor) -> Tensor:
    """Return a contiguous copy on the CPU. safetensors rejects tensors that share memory."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def copy_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return a copy of the state that safetensors can store."""
    return {name: copy_to_cpu(tensor) for name, tensor in model.state_dict().items()}


def serialize_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """Return `tensors` in the safetensors format."""
    return safetensors.torch.save({name: copy_to_cpu(tensor) for name, tensor in tensors.items()})


def serialize_model(model: nn.Module) -> bytes:
    """Return the model's `state_dict` in the safetensors format."""
    return serialize_tensors(model.state_dict())


def compute_model_digest(model: nn.Module) -> str:
    """Return the SHA-256 of `serialize_model(model)`, in hexadecimal."""
    return sha256(serialize_model(model)).hex()


def parse_tensors(data: bytes) -> dict[str, Tensor]:
    """Return the tensors in the safetensors bytes `data`, or raise `InputError`."""
    try:
        return safetensors.torch.load(data)
    except (safetensors.SafetensorError, RuntimeError, KeyError, ValueError) as error:
        raise InputError(f"the weights are not in the safetensors format: {error!s:.200}") from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a safetensors file, or raise `InputError`. A pickle could run code, so none is read."""
    try:
        return safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path} cannot be read as a safetensors file: {error!s:.200}") from None


def load_state_dict(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Load the whole state `tensors` into `model`, or raise `InputError`.

    A tied tensor needs only one of its names, as `safetensors.torch.save_model` and Hugging Face write it.
    """
    entries = model.state_dict(keep_vars=True)
    tensor_by_id = {id(entry): tensors[name] for name, entry in entries.items() if name in tensors}
    tied_tensors = {name: tensor_by_id[id(entry)] for name, entry in entries.items() if id(entry) in tensor_by_id}
    try:
        model.load_state_dict(tied_tensors | tensors)
    except RuntimeError as error:
        raise InputError(f"the weights do not fit this task's model: {error!s:.500}") from None
