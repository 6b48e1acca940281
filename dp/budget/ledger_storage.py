"""Keeps an account in a store as a chain of segments, so that a charge writes little of a long ledger.

The value of the ledger's key is the head segment, and replacing it is the only commit (specs/ledger.md §7).
"""

from collections.abc import Callable
from typing import NamedTuple

from secagg import wire
from secagg.crypto.primitives import sha256
from secagg.dp.budget.account import Account
from secagg.dp.budget.ledger_format import Segment, create_segment, merge_segments, unpack_segment
from secagg.errors import StorageError
from secagg.protocol.store import Store

MAX_HEAD_ENTRIES = 64  # a head with more reservations and study entries is archived by the next update


class _Base(NamedTuple):
    """The account of an archived segment and its predecessors."""

    digest: bytes = b""
    account: Account | None = None


class _Head(NamedTuple):
    data: bytes
    segment: Segment
    base: _Base
    account: Account

    @property
    def is_full(self) -> bool:
        return len(self.segment.reservation_indices) + len(self.segment.study_indices) > MAX_HEAD_ENTRIES


class _ArchiveAccessNeeded(Exception):
    """Ends an update whose head needs other keys, since a store may hold a lock while it calls `change`."""


class AccountStorage:
    """Reads and updates the account whose head segment is the value of `key`. It is thread-safe."""

    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self._key = key
        self._cached_head: _Head | None = None  # parsing would be most of the time of a charge

    def read(self) -> Account | None:
        """Return the account, or None if the store has none. Raise `StorageError` if it is damaged."""
        data = self._store.read(self._key)
        return None if data is None else self._load_head(data).account

    def update(self, change: Callable[[Account | None], Account]) -> None:
        """Replace the account by `change(account)`, atomically and durably. `change` must not remove entries."""
        prepared_head: _Head | None = None
        archived_base: _Base | None = None

        def replace_head(data: bytes | None) -> bytes:
            if data is None:
                return self._pack_head(change(None), _Base())
            if prepared_head and prepared_head.data == data:
                return self._pack_head(change(prepared_head.account), archived_base or prepared_head.base)
            head = self._load_head(data, can_read=False)
            if head.is_full:
                raise _ArchiveAccessNeeded(data)
            return self._pack_head(change(head.account), head.base)

        while True:  # a second repetition means that another process has committed meanwhile
            try:
                return self._store.update(self._key, replace_head)
            except _ArchiveAccessNeeded as error:
                prepared_head = self._load_head(*error.args)
                archived_base = self._archive_head(prepared_head) if prepared_head.is_full else None

    def _pack_head(self, account: Account, base: _Base) -> bytes:
        segment = create_segment(account, base.account, base.digest)
        data = wire.pack(segment)
        self._cached_head = _Head(data, segment, base, account)
        return data

    def _load_head(self, data: bytes, can_read: bool = True) -> _Head:
        cached_head = self._cached_head
        if cached_head and cached_head.data == data:
            return cached_head
        segment = unpack_segment(data)
        if not segment.previous_digest:
            base = _Base()
        elif cached_head and cached_head.base.digest == segment.previous_digest:
            base = cached_head.base
        elif can_read:
            base = self._read_base(segment.previous_digest)
        else:
            raise _ArchiveAccessNeeded(data)
        head = self._cached_head = _Head(data, segment, base, merge_segments(base.account, [segment]))
        return head

    def _read_base(self, digest: bytes) -> _Base:
        segments: list[Segment] = []
        next_digest = digest
        while next_digest:
            key = self._get_archive_key(next_digest)
            data = self._store.read(key)
            if data is None or sha256(data) != next_digest:
                raise StorageError(f"the ledger is damaged: the value of {key!r:.80} is missing or was modified")
            segments.append(unpack_segment(data))
            next_digest = segments[-1].previous_digest
        return _Base(digest, merge_segments(None, segments[::-1]))

    def _archive_head(self, head: _Head) -> _Base:
        data = wire.pack(head.segment)  # `head.data` may have format 1
        self._store.update(self._get_archive_key(sha256(data)), lambda _: data)
        return _Base(sha256(data), head.account)

    def _get_archive_key(self, digest: bytes) -> str:
        return f"{self._key}/{digest.hex()}"
