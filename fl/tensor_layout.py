"""Reads and writes safetensors buffers that repeat a known header, as a model's do in each round, with few copies."""

import json
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from secagg.fl.model_serialization import serialize_tensors
from secagg.protocol.messages import Buffer

_MAX_ITEM_SIZE = 8
_LENGTH_BYTES = 8


class TensorLayout:
    """The header that the safetensors library writes for `tensors`. No header from a peer is parsed here."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        data = serialize_tensors(tensors)
        self._header = data[: _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")]
        self._size = len(data)
        entries = json.loads(self._header[_LENGTH_BYTES:])
        self._offsets = {name: len(self._header) + entries[name]["data_offsets"][0] for name in tensors}
        self._names = sorted(tensors, key=self._offsets.__getitem__)
        self._specs = _get_specs(tensors)

    def describes(self, tensors: Mapping[str, Tensor]) -> bool:
        """Return whether `tensors` have the names, dtypes and shapes of this layout."""
        return _get_specs(tensors) == self._specs

    def view_tensors(self, data: Buffer) -> dict[str, Tensor] | None:
        """Return views of `data`, which must not be written, or None unless it has this layout and is aligned."""
        array = np.frombuffer(data, np.uint8)
        if not self._has_header(data) or array.ctypes.data % _MAX_ITEM_SIZE:
            return None
        whole = from_dlpack(array)  # unlike `frombuffer`, it accepts read-only memory
        return {
            name: whole.narrow(0, self._offsets[name], shape.numel() * dtype.itemsize).view(dtype).view(shape)
            for name, (dtype, shape) in self._specs.items()
        }

    def pack_tensors(self, tensors: Mapping[str, Tensor], previous: bytes) -> bytes:
        """Return `tensors`, which have this layout, as safetensors. That is `previous` itself if it is equal."""
        parts = {name: view_bytes(tensors[name]).numpy(force=True).data for name in self._names}
        is_equal = all(previous.startswith(part, self._offsets[name]) for name, part in parts.items())
        return previous if is_equal and self._has_header(previous) else b"".join([self._header, *parts.values()])

    def _has_header(self, data: Buffer) -> bool:
        return len(data) == self._size and bytes(data[: len(self._header)]) == self._header


def view_bytes(tensor: Tensor) -> Tensor:
    """Return the bytes of `tensor` in row-major order. They are a copy only if it is not contiguous."""
    contiguous = tensor.detach().resolve_conj().contiguous()
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def _get_specs(tensors: Mapping[str, Tensor]) -> dict[str, tuple[torch.dtype, torch.Size]]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
