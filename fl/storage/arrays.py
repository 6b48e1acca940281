"""Arrays in .npy, .npz and .safetensors files, without torch and without pickle."""

import io
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
import safetensors.numpy

from secagg.encoding.tensors import Array, Layout, Values
from secagg.errors import InputError
from secagg.wire import MAX_ITEMS

MAX_BYTES = 1 << 31  # The limit on a file, and on its decompressed content.
SUFFIXES = (".npy", ".npz", ".safetensors")
_DTYPES = {"BOOL": "?"} | {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)}
_READ_ERRORS = (ValueError, TypeError, OSError, EOFError, MemoryError, OverflowError, RuntimeError, SyntaxError)
_FORMAT_ERRORS = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, safetensors.SafetensorError)


def read_arrays(path: Path) -> Values:
    """Return one array from a .npy file, and otherwise a mapping sorted by name. bfloat16 is read as float32.

    Raises:
        InputError: The file is unreadable, malformed or too large, or has an unsupported suffix or dtype.
    """
    suffix = _get_suffix(path)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"its size exceeds the limit of {MAX_BYTES} bytes")
        if suffix == ".npy":
            with path.open("rb") as file:
                values: Values = _read_npy(file)
        else:
            arrays = _read_npz(path) if suffix == ".npz" else _read_safetensors(path)
            values = dict(sorted(arrays.items()))
        Layout.of(values)  # Rejects unsupported dtypes, such as strings and complex numbers.
    except (*_READ_ERRORS, *_FORMAT_ERRORS) as error:
        raise InputError(f"{path} cannot be read as {suffix}: {error!s:.300}") from None
    return values


def validate_suffix(path: Path, layout: Layout) -> None:
    """Raise `InputError` unless the format that the suffix of `path` selects can store arrays of `layout`."""
    suffix = _get_suffix(path)
    if (suffix == ".npy") == layout.named:
        raise InputError(
            f"the suffix of {path} does not match the input: .npy is for one array, .npz and .safetensors for "
            "named ones"
        )
    for name in layout.names:
        # The tensor would be stored under another name, or make the file unreadable.
        is_reserved = name == "__metadata__" if suffix == ".safetensors" else "\0" in name
        if is_reserved:
            raise InputError(f"{path} cannot hold a tensor named {name!r:.80}: rename it, or use the other format")


def pack_arrays(path: Path, values: Values) -> bytes:
    """Serialize `values` in the format that the suffix of `path` selects."""
    suffix = _get_suffix(path)
    if suffix == ".safetensors":
        return safetensors.numpy.save(values)
    stream = io.BytesIO()
    if suffix == ".npy":
        np.save(stream, values, allow_pickle=False)
    else:
        # np.savez cannot be used: a tensor named "file" collides with its first parameter.
        with zipfile.ZipFile(stream, "w") as archive:
            for name, array in values.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    return stream.getvalue()


def _get_suffix(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"the name {path} must end in one of {', '.join(SUFFIXES)}")
    return suffix


def _read_npy(file: IO[bytes]) -> Array:
    array: Array = np.lib.format.read_array(file, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _read_npz(path: Path) -> dict[str, Array]:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if len(members) > MAX_ITEMS or sum(member.file_size for member in members) > MAX_BYTES:
            raise InputError(f"its decompressed content exceeds the limit of {MAX_ITEMS} arrays or {MAX_BYTES} bytes")
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise InputError("it uses a compression method that NumPy does not write")
        arrays = {member.filename.removesuffix(".npy"): _read_npy(archive.open(member)) for member in members}
    if len(arrays) < len(members):
        raise InputError("two arrays have the same name")
    return arrays


def _read_safetensors(path: Path) -> dict[str, Array]:
    arrays = {}
    for name, view in safetensors.deserialize(path.read_bytes()):  # type: ignore[no-untyped-call]
        if view["dtype"] == "BF16":
            flat_array: Array = (np.frombuffer(view["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        elif view["dtype"] in _DTYPES:
            flat_array = np.frombuffer(view["data"], _DTYPES[view["dtype"]])
        else:
            raise InputError(f"tensor {name!r:.80} has the unsupported dtype {view['dtype']}")
        arrays[name] = flat_array.reshape(view["shape"])
    return arrays
