"""A durable store in one SQLite file, for a client's ledger and its round journal."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from secagg.crypto.primitives import encode_with_domain, sha256
from secagg.errors import StorageError
from secagg.validation import validate_format_version

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"SAgg")
_LOCK_TIMEOUT_SECONDS = 60.0  # for another process to finish its update
# Closing any descriptor of a file releases all of this process's locks on it, including SQLite's.
_file_creation_lock = threading.Lock()


class SqliteStore:
    """A `secagg.Store` that survives a crash and that threads and processes may share.

    It holds no connection between calls, so it needs no closing, and can be pickled or inherited by a fork.

    Args:
        path: The database file. Unless `read_only` is true, it is created with mode 0600 if it does not exist.
        read_only: Whether the file must exist and `update` is rejected.

    Raises:
        StorageError: The file cannot be opened, is not a secagg store, is damaged, or has another format version.
    """

    def __init__(self, path: str | os.PathLike[str], *, read_only: bool = False) -> None:
        self.path = Path(path)
        self.read_only = read_only
        try:
            self.path = self.path.expanduser().resolve()
            if not read_only:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                with _file_creation_lock, suppress(FileExistsError):
                    self.path.touch(0o600, exist_ok=False)
            if not self.path.is_file():
                raise StorageError(f"there is no store at {self.path}: it is not a file")
            with self._open_transaction("BEGIN" if read_only else "BEGIN IMMEDIATE") as database:
                if not read_only and not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    self._create_schema(database)
                self._validate_database(database)
        except (OSError, RuntimeError, ValueError) as error:
            raise StorageError(f"the store {self.path} cannot be opened: {error}") from None

    def __repr__(self) -> str:
        return f"SqliteStore({str(self.path)!r})"

    def read(self, key: str) -> bytes | None:
        """Read one value.

        Args:
            key: The key of the value.

        Returns:
            The value, or None if the store has no such key.

        Raises:
            StorageError: The database failed, or the value's checksum does not match.
        """
        with self._open_transaction("BEGIN") as database:
            return self._read_value(database, key)

    def update(self, key: str, change: Callable[[bytes | None], bytes]) -> None:
        """Replace one value, atomically across threads and processes. The new value is on disk when this returns.

        Args:
            key: The key of the value.
            change: Maps the current value, or None, to the new one. If it raises, the value does not change.

        Raises:
            StorageError: The store is read-only, the database failed, or the value's checksum does not match.
        """
        if self.read_only:
            raise StorageError(f"{self.path} was opened read-only")
        # No write-ahead log: all committed data is in the one file that a user copies or moves.
        with self._open_transaction("PRAGMA journal_mode = TRUNCATE; BEGIN IMMEDIATE") as database:
            value = change(self._read_value(database, key))
            database.execute("REPLACE INTO entries VALUES (?, ?, ?)", (key, value, _compute_checksum(key, value)))

    @contextmanager
    def lock(self, name: str, *, exclusive: bool = False) -> Iterator[bool]:
        """Hold a lock among the threads and processes that use this store. A process that is killed releases it.

        Args:
            name: The name of the lock, which becomes part of the name of a hidden file beside the store.
            exclusive: Whether to exclude all other holders. An exclusive request does not wait.

        Yields:
            Whether the lock is held, which is false only if it is exclusive and has another holder.

        Raises:
            StorageError: The lock file cannot be used.
        """
        path = self.path.with_name(f".{self.path.name}.{name}.lock")
        with ExitStack() as stack:
            is_held = True
            try:
                timeout = 0 if exclusive else _LOCK_TIMEOUT_SECONDS
                database = stack.enter_context(closing(sqlite3.connect(path, timeout=timeout, isolation_level=None)))
                database.execute("BEGIN EXCLUSIVE" if exclusive else "BEGIN")
                database.execute("SELECT 1 FROM sqlite_master").fetchall()  # takes the shared lock
            except sqlite3.Error as error:
                if not exclusive or error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise StorageError(f"the lock {path} cannot be used: {error}") from None
                is_held = False
            yield is_held

    def _create_schema(self, database: sqlite3.Connection) -> None:
        self.path.chmod(0o600)  # it may be an empty file that another program created
        database.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, value BLOB, checksum BLOB) WITHOUT ROWID")
        database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _validate_database(self, database: sqlite3.Connection) -> None:
        if database.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            raise StorageError(f"{self.path} is not a secagg store")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        validate_format_version(version, FORMAT_VERSION, str(self.path))
        if database.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
            raise StorageError(f"{self.path} is damaged: SQLite's integrity check failed")
        for row in database.execute("SELECT key, value, checksum FROM entries"):
            self._verify_entry(*row)  # a damaged key would otherwise read as an unspent budget

    def _read_value(self, database: sqlite3.Connection, key: str) -> bytes | None:
        row = database.execute("SELECT key, value, checksum FROM entries WHERE key = ?", (key,)).fetchone()
        return None if row is None else self._verify_entry(*row)

    def _verify_entry(self, key: str, value: bytes, checksum: bytes) -> bytes:
        if checksum != _compute_checksum(key, value):
            raise StorageError(f"{self.path} is damaged: the checksum of {key!r:.80} does not match")
        return value

    @contextmanager
    def _open_transaction(self, begin_statement: str) -> Iterator[sqlite3.Connection]:
        uri = f"{self.path.as_uri()}?mode=rw"  # never creates, so a deleted file is an error and not a new budget
        try:
            with closing(
                sqlite3.connect(uri, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None, uri=True)
            ) as database:
                database.executescript(f"PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON; {begin_statement}")
                yield database
                database.execute("COMMIT")  # after an error, closing rolls back
        except sqlite3.Error as error:
            raise StorageError(f"the store {self.path} cannot be used: {error}") from None


def _compute_checksum(key: str, value: bytes) -> bytes:
    return sha256(encode_with_domain("store", key, value))
