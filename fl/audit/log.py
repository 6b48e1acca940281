"""An append-only file of JSON lines. Each line's hash covers all lines so far, and a site also signs it."""

import fcntl
import json
import logging
import os
import threading
from collections.abc import Container, Iterator
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from secagg.crypto.primitives import Primitives, encode_with_domain, sha256
from secagg.errors import InputError, SecAggError, StorageError
from secagg.fl.audit.schema import (
    FORMAT,
    FORMAT_VERSION,
    HASH_KEY,
    KIND_KEY,
    SIGNATURE_KEY,
    TIME_KEY,
    EntryKind,
    validate_entry_keys,
)
from secagg.fl.storage.files import format_json_line, sync_directory, sync_file
from secagg.protocol.identity import Identity, Roster
from secagg.validation import validate_format_version

MAX_LINE_BYTES = 32 << 20
Entry = dict[str, Any]

_NOT_AN_ENTRY = "the line is not an audit log entry"
_log = logging.getLogger(__name__)


class AuditFailure(SecAggError):
    """A log was modified after its party wrote it, or several logs contradict each other."""


def compute_entry_hash(previous_hash: str, entry: Entry) -> str:
    """Return the hash of `entry`, given the hash of the entry before it, which is "" for the first."""
    return sha256(encode_with_domain("audit-entry", previous_hash, format_json_line(entry))).hex()


def build_head_statement(head: str) -> bytes:
    """Return the bytes that a site signs for the entry whose hash is `head`."""
    return encode_with_domain("audit-head", head)


class AuditLogReader:
    """Iterates over the entries of a log, and raises `AuditFailure` where the hash chain is broken.

    Attributes:
        path: The log file.
        head: The hash of the last entry read.
        line_count: The number of lines read.
        complete_bytes: The total size of the complete lines read.
        truncated_bytes: After the iteration, the size of an incomplete last line, which a crash can leave.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.head = ""
        self.line_count = 0
        self.complete_bytes = 0
        self.truncated_bytes = 0

    def __iter__(self) -> Iterator[Entry]:
        try:
            with self.path.open("rb") as file:
                while (line := file.readline(MAX_LINE_BYTES)).endswith(b"\n"):
                    self.line_count += 1
                    self.complete_bytes += len(line)
                    yield self._parse_line(line)
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None
        if len(line) == MAX_LINE_BYTES or line[:1] not in b"{\0":  # A power failure can leave zero bytes.
            self.line_count += 1
            raise self.build_failure(_NOT_AN_ENTRY)
        self.truncated_bytes = len(line)

    def build_failure(self, cause: str) -> AuditFailure:
        """Return an error that names the current line."""
        return AuditFailure(f"{self.path}, line {self.line_count}: {cause}")

    def _parse_line(self, line: bytes) -> Entry:
        try:
            text = line.decode("utf-8-sig").rstrip("\r\n")
            body = {**json.loads(text)}
            trailer = {key: body.pop(key) for key in (HASH_KEY, SIGNATURE_KEY)}
            is_intact = trailer[HASH_KEY] == compute_entry_hash(self.head, body) and text == format_json_line(
                body | trailer
            )
        except ValueError, TypeError, KeyError, RecursionError:
            raise self.build_failure(_NOT_AN_ENTRY) from None
        if body.get(KIND_KEY) == EntryKind.START and body.get("version") != 1:
            validate_format_version(body.get("version"), FORMAT_VERSION, "the log", self.build_failure)
        if not is_intact:
            raise self.build_failure(
                "the hash chain is broken: this line was modified, or lines before it were added or removed"
            )
        self.head = trailer[HASH_KEY]
        return body | trailer


class AuditLog:
    """The only writer of a log. It is a context manager, and is thread-safe.

    Entering locks the file and verifies the hash chain of the entries that earlier processes wrote.

    Args:
        path: The log file. It is created if it does not exist.
        roster: The roster of this process's rounds.
        identity: The site that signs the entries, or None for a coordinator.
        retained_kinds: The kinds of existing entry to keep in `retained_entries`.

    Attributes:
        head: The hash of the last entry, or "" if the log is empty.
        retained_entries: The existing entries whose kind is in `retained_kinds`.
        last_announced_round: The highest round number that earlier processes logged under `roster`.
    """

    def __init__(
        self, path: Path, roster: Roster, identity: Identity | None = None, retained_kinds: Container[str] = ()
    ) -> None:
        self.path = path
        self.head = ""
        self.retained_entries: list[Entry] = []
        self.last_announced_round = 0
        self._roster = roster
        self._identity = identity
        self._site = identity.name if identity else None
        self._retained_kinds = retained_kinds
        self._lock = threading.Lock()
        self._complete_bytes = 0

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._file = cleanup.enter_context(self.path.open("ab", buffering=0))
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Released even if the process is killed.
                sync_directory(self.path.parent)
            except BlockingIOError:
                raise StorageError(
                    f"another process is writing {self.path}: each process needs its own output directory"
                ) from None
            except OSError as error:
                raise StorageError(f"cannot write {self.path}: {error.strerror}") from None
            self._read_existing_entries()
            cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._file.close()

    def start(self, **fields: object) -> None:
        """Append the "start" entry with which every process begins."""
        header = {"format": FORMAT, "version": FORMAT_VERSION, "site": self._site, "roster": self._roster.digest.hex()}
        self.append(EntryKind.START, **header, **fields)

    def end(self, outcome: str, file_digest: str, sent_digest: str) -> None:
        """Append the "end" entry of a saved model. Its two digests differ if it has constants or tied tensors."""
        fields = {} if sent_digest == file_digest else {"sent_model": sent_digest}
        self.append(EntryKind.END, outcome=outcome, model=file_digest, **fields)

    def append(self, kind: str, **fields: object) -> None:
        """Append an entry with the keys that `ENTRY_KEYS` allows for `kind`. It is durable when this method returns."""
        validate_entry_keys(kind, fields)
        with self._lock:
            entry = {KIND_KEY: kind, TIME_KEY: datetime.now(UTC).isoformat(timespec="milliseconds"), **fields}
            head = compute_entry_hash(self.head, entry)
            signature = None
            if self._identity:
                signature = Primitives().sign(self._identity.secret, build_head_statement(head)).hex()
            line = format_json_line(entry | {HASH_KEY: head, SIGNATURE_KEY: signature})
            data = f"{line}\n".encode()
            self._write_tail(data, should_sync=True)
            self._complete_bytes += len(data)
            self.head = head
        _log.debug("appended an entry of kind '%s' to %s", kind, self.path)

    def validate_writable(self, byte_count: int) -> None:
        """Raise the `StorageError` that appending `byte_count` bytes would raise now. The log does not change."""
        with self._lock:
            self._write_tail(bytes(byte_count))  # After a crash, readers take this for an incomplete last line.
            self._write_tail(b"")

    def _read_existing_entries(self) -> None:
        reader = AuditLogReader(self.path)
        is_same_roster = False
        for entry in reader:
            kind = entry.get(KIND_KEY, "")
            if kind == EntryKind.START:
                owner = entry.get("site")
                if owner != self._site:
                    raise InputError(
                        f"{self.path} is the log of {owner or 'a coordinator'}: use another output directory"
                    )
                is_same_roster = entry.get("roster") == self._roster.digest.hex()
            elif kind == EntryKind.ANNOUNCEMENT and is_same_roster:
                if not isinstance(number := entry.get("number"), int):
                    raise reader.build_failure(f"announcement entry has number={number!r:.40}; expected an integer")
                self.last_announced_round = max(self.last_announced_round, number)
            if isinstance(kind, str) and kind in self._retained_kinds:
                self.retained_entries.append(entry)
        self.head = reader.head
        self._complete_bytes = reader.complete_bytes

    def _is_at_path(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())
        except OSError:
            return False

    def _write_tail(self, data: bytes, *, should_sync: bool = False) -> None:
        """Replace whatever follows the last complete line by `data`."""
        if self._file.closed:
            raise StorageError(f"{self.path} is closed")
        if not self._is_at_path():  # Otherwise the run would spend its budget with no record of it.
            raise StorageError(f"{self.path} was moved, replaced or deleted while this process was writing it")
        try:
            self._file.truncate(self._complete_bytes)
            written_bytes = 0
            while written_bytes < len(data):
                written_bytes += self._file.write(data[written_bytes:])
            if should_sync:
                sync_file(self._file.fileno())
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(self._complete_bytes)
            raise StorageError(f"cannot write {self.path}: {error.strerror}") from None
