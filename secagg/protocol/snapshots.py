"""The checksum of a saved client or session. Without it, a flipped bit in a key would corrupt a sum."""

from secagg.crypto.primitives import sha256
from secagg.errors import StorageError

_CHECKSUM_BYTES = 32


def append_checksum(record: bytes) -> bytes:
    return record + sha256(record)


def strip_checksum(saved: bytes, description: str) -> bytes:
    """Return the record in `saved`, or raise a `StorageError` that starts with `description`."""
    record = saved[:-_CHECKSUM_BYTES]
    if sha256(record) != saved[-_CHECKSUM_BYTES:]:
        raise StorageError(f"{description} cannot be restored: its checksum is wrong")
    return record
