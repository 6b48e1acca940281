"""Canonical msgpack for frozen dataclasses: a record is the array of its fields, in order.

Decoding follows the type annotations, so a peer can cause only the allocations that the schema describes.
"""

import dataclasses
import types
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, cast, get_args, get_origin, get_type_hints

import msgpack

from secagg.errors import MalformedMessage, StorageError
from secagg.validation import validate_format_version

Bytes32 = Annotated[bytes, 32]
Bytes64 = Annotated[bytes, 64]
_Reader = Callable[[msgpack.Unpacker], Any]

MAX_RECORD_BYTES = 8 << 20
MAX_ITEMS = 1 << 16
_INITIAL_BUFFER_BYTES = 512  # most records fit; msgpack's default allocates 256 KiB for each


def pack(value: object) -> bytes:
    """Return the canonical encoding of a record, or of a tuple of scalars and records."""
    packed: bytes = msgpack.Packer(default=_get_field_values, buf_size=_INITIAL_BUFFER_BYTES).pack(value)
    return packed


def unpack[Record](record_type: type[Record], data: bytes | memoryview) -> Record:
    """Return the record that `pack` encodes as exactly `data`.

    Raises:
        MalformedMessage: `data` is too long, or is not the canonical encoding of a `record_type`.
    """
    if len(data) > MAX_RECORD_BYTES:
        raise MalformedMessage(f"{record_type.__name__} of {len(data)} bytes exceeds the limit of {MAX_RECORD_BYTES}")
    # With these limits a container can only be entered by `read_array_header`, where the schema has one.
    unpacker = msgpack.Unpacker(max_buffer_size=len(data) + 1, max_array_len=0, max_map_len=0, max_ext_len=0)
    unpacker.feed(data)
    try:
        record = cast(Record, _create_reader(cast(Any, record_type))(unpacker))
    except (ValueError, msgpack.UnpackException) as error:
        raise MalformedMessage(f"bad {record_type.__name__}: {str(error) or type(error).__name__}") from None
    if pack(record) != bytes(data):
        raise MalformedMessage(f"{record_type.__name__} is not in canonical form")
    return record


def unpack_stored[Record](record_type: type[Record], data: bytes, version: int, description: str) -> Record:
    """Unpack a stored record whose first field is its format version. `description` names the record in errors.

    Raises:
        StorageError: `data` has a format other than `version`, or is damaged.
    """
    # The version is read first, because other formats have other fields.
    if len(data) > 1 and data[0] >> 4 == 9 and data[1] < 128:  # a msgpack fixarray that starts with a positive fixint
        validate_format_version(data[1], version, description)
    try:
        record = unpack(record_type, data)
    except MalformedMessage as error:
        raise StorageError(f"{description} is damaged: {error}") from None
    if _get_field_values(record)[0] != version:
        raise StorageError(f"{description} is damaged: it has no format version")
    return record


def validate_item_count(blob: bytes, size: int, count: int, item_description: str) -> None:
    """Raise `MalformedMessage` unless a peer's `blob` is a concatenation of `count` items of `size` bytes."""
    if len(blob) != size * count:
        raise MalformedMessage(f"expected {count} {item_description} of {size} bytes, got {len(blob)} bytes")


def split_fixed_size(blob: bytes, size: int, count: int, item_description: str) -> list[bytes]:
    """Split a peer's concatenation of `count` items of `size` bytes."""
    validate_item_count(blob, size, count, item_description)
    return [blob[start : start + size] for start in range(0, len(blob), size)]


@cache
def _get_field_names(record_type: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(record_type))


def _get_field_values(record: Any) -> list[Any]:
    return [getattr(record, name) for name in _get_field_names(record.__class__)]


@cache
def _create_reader(annotation: Any) -> _Reader:
    if dataclasses.is_dataclass(annotation):
        annotations = get_type_hints(annotation, include_extras=True)
        read_fields = _create_array_reader(
            [_create_reader(annotations[name]) for name in _get_field_names(cast(Any, annotation))]
        )
        record_type: Any = annotation
        return lambda unpacker: record_type(*read_fields(unpacker))
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is tuple:
        if arguments[-1] is ...:
            return _create_sequence_reader(_create_reader(arguments[0]))
        return _create_array_reader([_create_reader(argument) for argument in arguments])
    if origin is Annotated:
        return _create_scalar_reader((bytes,), size=arguments[1])
    return _create_scalar_reader(arguments if origin is types.UnionType else (annotation,))


def _create_array_reader(readers: list[_Reader]) -> _Reader:
    def read(unpacker: msgpack.Unpacker) -> tuple[Any, ...]:
        if unpacker.read_array_header() != len(readers):
            raise ValueError(f"expected an array of {len(readers)} fields")
        return tuple([read_field(unpacker) for read_field in readers])

    return read


def _create_sequence_reader(read_item: _Reader) -> _Reader:
    def read(unpacker: msgpack.Unpacker) -> tuple[Any, ...]:
        count = unpacker.read_array_header()
        if count > MAX_ITEMS:
            raise ValueError(f"the item count {count} exceeds the limit of {MAX_ITEMS}")
        return tuple([read_item(unpacker) for _ in range(count)])

    return read


def _create_scalar_reader(allowed_types: tuple[type, ...], size: int | None = None) -> _Reader:
    def read(unpacker: msgpack.Unpacker) -> Any:
        value = unpacker.unpack()
        if type(value) not in allowed_types:
            raise ValueError(f"expected {allowed_types[0].__name__}, got {type(value).__name__}")
        if size is not None and len(value) != size:
            raise ValueError(f"expected {size} bytes, got {len(value)}")
        return value

    return read
