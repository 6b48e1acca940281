"""A site's durable record of the values that it uploaded without a budget, so that a repeat needs consent."""

from collections.abc import Iterator

import numpy as np

from secagg.crypto.primitives import encode_with_domain, sha256
from secagg.encoding.tensors import Array
from secagg.errors import InputError, StorageError
from secagg.protocol.identity import Identity, Roster
from secagg.protocol.store import Store

FORMAT_VERSION = 1
KEY = "uploaded/fingerprints"
# After the version byte, each record holds three digests: the site's name, its public key, and a fingerprint.
_DIGEST_BYTES = 16
_RECORD_BYTES = 3 * _DIGEST_BYTES


class UploadHistory:
    """Detects a repeat of one input: of all its values, or of one named array's.

    Values are compared as float32, without their order and without zeros. A repeat is therefore found under another
    weight, shape, label order or widened dtype. An array in which any value differs is not a repeat.

    Args:
        store: The site's store. Several sites of `roster` may share it.
        identity: The site.
        roster: The current roster.
        arrays: The input, by tensor name.
        again: Whether the caller consents to a repeat.
    """

    def __init__(self, store: Store, identity: Identity, roster: Roster, arrays: dict[str, Array], again: bool) -> None:
        self._store = store
        self._roster = roster
        self._again = again
        self._uploader = (_compute_digest("name", identity.name), _compute_digest("key", identity.public_key))
        self._fingerprints = dict(_compute_fingerprints(arrays))
        self._marker_key = _get_marker_key(identity.name, arrays)

    def validate_upload(self) -> None:
        """Raise `InputError` if the input is a repeat and `again` is false."""
        if not self._again and self._store.read(self._marker_key) is not None:
            raise _create_repeat_error("these values were")
        self._validate_records(_unpack_records(self._store.read(KEY)))

    def record_upload(self) -> None:
        """Record the input durably. Call this before the upload is sent, so that a crash cannot lose the record.

        Raises:
            InputError: A concurrent call recorded the same values first, and `again` is false.
        """

        def add_records(stored: bytes | None) -> bytes:
            records = _unpack_records(stored)
            self._validate_records(records)
            records |= {b"".join((*self._uploader, fingerprint)) for fingerprint in self._fingerprints}
            return bytes([FORMAT_VERSION]) + b"".join(sorted(records))

        self._store.update(KEY, add_records)

    def _validate_records(self, records: set[bytes]) -> None:
        if self._again:
            return
        uploaders: dict[bytes, list[tuple[bytes, bytes]]] = {}
        for record in records:
            fingerprint = record[2 * _DIGEST_BYTES :]
            if fingerprint in self._fingerprints:
                uploader = record[:_DIGEST_BYTES], record[_DIGEST_BYTES : 2 * _DIGEST_BYTES]
                uploaders.setdefault(fingerprint, []).append(uploader)
        if not uploaders:
            return
        roster_digests = {_compute_digest("name", name) for name in self._roster.names}
        roster_digests |= {_compute_digest("key", public_key) for public_key in self._roster.public_keys}
        for fingerprint, description in self._fingerprints.items():
            for uploader in uploaders.get(fingerprint, ()):
                # An uploader that is not on the roster may be this site, before a change of both name and key.
                if set(uploader) & set(self._uploader) or roster_digests.isdisjoint(uploader):
                    raise _create_repeat_error(description)


def _compute_fingerprints(arrays: dict[str, Array]) -> Iterator[tuple[bytes, str]]:
    """Yield each fingerprint, with the subject of its error message."""
    with np.errstate(all="ignore"):
        narrowed = (array.astype("<f4", copy=False) for array in arrays.values())
        nonzero_values = [array[array != 0] for array in narrowed]
    all_values = np.concatenate([np.empty(0, "<f4"), *nonzero_values])
    all_values.sort()
    yield _compute_digest("input", sha256(all_values.view(np.uint8).data)), "these values were"
    for name, values in zip(arrays, nonzero_values, strict=True):
        if name and values.size:  # by name, since small arrays of different statistics are often equal by chance
            values.sort()
            yield (
                _compute_digest("tensor", name, sha256(values.view(np.uint8).data)),
                f"the values of tensor {name!r:.200} were",
            )


def _get_marker_key(site: str, arrays: dict[str, Array]) -> str:
    """Return the key under which release 0.1.0 marked this exact input, whether or not its sum finished."""
    digests = sorted((name, sha256(np.ravel(array).view(np.uint8).data)) for name, array in arrays.items())
    return f"uploaded/{sha256(encode_with_domain('uploaded', digests)).hex()}/{site}"


def _compute_digest(purpose: str, *parts: object) -> bytes:
    return sha256(encode_with_domain(f"upload-history/{purpose}", *parts))[:_DIGEST_BYTES]


def _unpack_records(stored: bytes | None) -> set[bytes]:
    if stored is None:
        return set()
    if stored and stored[0] != FORMAT_VERSION:
        raise StorageError(f"the upload history has format {stored[0]}; this release reads {FORMAT_VERSION}")
    if len(stored) % _RECORD_BYTES != 1:
        raise StorageError(f"the upload history is damaged: its {len(stored)} bytes end inside a record")
    return {stored[start : start + _RECORD_BYTES] for start in range(1, len(stored), _RECORD_BYTES)}


def _create_repeat_error(subject: str) -> InputError:
    return InputError(
        f"{subject} already uploaded to a sum. If a site is in only one of two sums of the same inputs, their "
        "difference is that site's input. To upload them anyway, set the option `again` (--again); with a "
        "privacy budget, the ledger is charged instead"
    )
