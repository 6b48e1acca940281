"""A coordinator's whole state in one safetensors file, replaced atomically."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from secagg.encoding.tensors import Array
from secagg.errors import StorageError
from secagg.fl.storage.files import format_json_line, replace_atomically
from secagg.validation import validate_format_version

FORMAT = "secagg-checkpoint"
FORMAT_VERSION = 2
_MODEL_PREFIX = "model/"
_ARRAYS_PREFIX = "arrays/"
_BEST_MODEL_KEY = "best_model"


@dataclass(frozen=True, repr=False)
class Checkpoint:
    model: dict[str, Tensor]
    arrays: dict[str, Array]
    metadata: dict[str, Any]  # JSON, stored under the header key "facts"
    best_model: bytes = b""
    version: int = FORMAT_VERSION

    def write(self, path: Path) -> None:
        tensors = {_MODEL_PREFIX + name: tensor for name, tensor in self.model.items()}
        tensors |= {_ARRAYS_PREFIX + name: torch.from_numpy(array.copy()) for name, array in self.arrays.items()}
        if self.best_model:
            tensors[_BEST_MODEL_KEY] = torch.frombuffer(bytearray(self.best_model), dtype=torch.uint8)
        metadata = format_json_line(self.metadata)
        header = {
            "format": FORMAT,
            "version": str(self.version),
            "facts": metadata,
            "sha256": _compute_checksum(metadata, tensors),
        }
        try:
            with replace_atomically(path) as temp_path:
                safetensors.torch.save_file(tensors, temp_path, header)  # `save` would take four times as long
        except safetensors.SafetensorError as error:
            raise StorageError(f"cannot write {path}: {error!s:.200}") from None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = file.metadata() or {}
                if header.get("format") != FORMAT:
                    raise StorageError(f"{path} is not a secagg checkpoint")
                if header.get("version") != "1":
                    validate_format_version(header.get("version"), str(FORMAT_VERSION), str(path))
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (OSError, safetensors.SafetensorError) as error:
            raise StorageError(f"{path} cannot be read: {error!s:.200}") from None
        metadata = header.get("facts", "")
        if header.get("sha256") != _compute_checksum(metadata, tensors):
            raise StorageError(f"{path} is damaged: its checksum is wrong")
        arrays = {name: tensor.numpy() for name, tensor in _select_by_prefix(_ARRAYS_PREFIX, tensors).items()}
        best_model = tensors[_BEST_MODEL_KEY].numpy().tobytes() if _BEST_MODEL_KEY in tensors else b""
        model = _select_by_prefix(_MODEL_PREFIX, tensors)
        return cls(model, arrays, json.loads(metadata), best_model, int(header["version"]))


def _select_by_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _compute_checksum(metadata: str, tensors: dict[str, Tensor]) -> str:
    checksum = hashlib.sha256(metadata.encode())
    for name, tensor in sorted(tensors.items()):
        checksum.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            checksum.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()
