"""Crash-safe writes, size-limited reads and JSON lines."""

import errno
import fcntl
import json
import logging
import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from secagg.crypto.primitives import sha256
from secagg.errors import InputError, StorageError

FilePath = str | os.PathLike[str]

_TEMP_NAME_BYTES = 8
# How FAT, network and FUSE file systems report an operation that they do not implement.
_UNSUPPORTED_ERRNOS = frozenset(
    {errno.EPERM, errno.EACCES, errno.EINVAL, errno.EBADF, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY}
)
_log = logging.getLogger(__name__)


def write_atomically(path: FilePath, data: bytes, *, private: bool = False, overwrite: bool = True) -> None:
    """Write `data` to `path`, so that after a crash `path` holds either all of `data` or its previous content.

    Args:
        path: The target file. Missing parent directories are created.
        data: The new content.
        private: Whether only the owner may read the file.
        overwrite: Whether an existing file may be replaced.

    Raises:
        InputError: `path` exists and `overwrite` is false.
        StorageError: The file cannot be written.
    """
    target = Path(os.path.realpath(path) if overwrite else path)
    with _stage_file(path, target, Path.replace if overwrite else _publish_exclusively) as temp_path:
        _write_new_file(temp_path, data, private)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a library to write, and then replace `path` with it, as `write_atomically` does.

    Raises:
        StorageError: The file cannot be written.
    """
    target = path.resolve()
    temp_directory = _make_temp_path(target.parent)  # It also holds the library's own temporary files.
    library_path = temp_directory / target.name
    with _stage_file(path, target, Path.replace) as temp_path:
        try:
            temp_directory.mkdir()
            yield library_path
            with _ignore_unsupported():
                library_path.chmod(temp_directory.stat().st_mode & 0o666)  # The umask decides, as for the other files.
            with library_path.open("r+b") as file:
                sync_file(file.fileno())
            library_path.replace(temp_path)
        finally:
            shutil.rmtree(temp_directory, ignore_errors=True)


def write_result(path: FilePath, data: bytes, *, private: bool = False) -> None:
    """Write `data` to `path`. An existing file with different content is renamed to its `get_backup_path`.

    Raises:
        StorageError: The file cannot be written. The previous file is intact.
    """
    target = Path(path)
    if not target.exists():
        write_atomically(path, data, private=private)
        return
    with _convert_os_error(path):
        previous_data = target.read_bytes()
    if previous_data == data:
        return
    backup_path = get_backup_path(target, previous_data)

    def publish_with_backup(temp_path: Path, target: Path) -> None:
        target.replace(backup_path)
        temp_path.replace(target)

    with _stage_file(path, target, publish_with_backup) as temp_path:
        _write_new_file(temp_path, data, private)
    _log.warning("the earlier %s is kept as %s", path, backup_path.name)


def validate_path_unused(path: FilePath) -> None:
    """Raise `InputError` if `path` exists, even as a dangling symbolic link."""
    if os.path.lexists(path):
        raise _build_exists_error(path)


def get_backup_path(path: Path, content: bytes) -> Path:
    """Return the path for a backup of `content`: in the directory of `path`, with the digest in the name."""
    return path.with_stem(f"{path.stem}-{sha256(content).hex()[:16]}")


def remove_temp_files(directory: Path) -> None:
    """Delete the temporary files that a killed process left. No other process may write to `directory`."""
    hex_digits = "[0-9a-f]" * (2 * _TEMP_NAME_BYTES)
    for temp_path in directory.glob(f".{hex_digits}.tmp"):
        if temp_path.is_dir(follow_symlinks=False):
            shutil.rmtree(temp_path)
        else:
            temp_path.unlink(missing_ok=True)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, so that a new or renamed file survives a power failure."""
    with _ignore_unsupported():
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)


def sync_file(descriptor: int) -> None:
    """Flush a file to disk. On macOS that takes `F_FULLFSYNC`, since `fsync` leaves it in the drive's cache.

    A regular file's `descriptor` must be writable, or Linux's SMB client does not ask the server to flush.
    """
    if full_sync_command := getattr(fcntl, "F_FULLFSYNC", None):
        with _ignore_unsupported():
            fcntl.fcntl(descriptor, full_sync_command)
            return
    os.fsync(descriptor)


def read_limited_file(path: FilePath, max_bytes: int) -> bytes:
    """Return the content of `path`. Raise `InputError` if it is unreadable or exceeds `max_bytes`."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise InputError(f"{path} exceeds the limit of {max_bytes} bytes")
    return data


def format_json_line(fields: Mapping[str, object]) -> str:
    """Return `fields` as one line of JSON, without a line terminator."""
    return json.dumps(_replace_non_finite(fields))


def _replace_non_finite(value: object) -> object:
    """Replace infinity and NaN with strings. JSON has neither, and a null ε would mean that there is no DP."""
    if isinstance(value, Mapping):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


@contextmanager
def _ignore_unsupported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise


@contextmanager
def _convert_os_error(path: FilePath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _stage_file(path: FilePath, target: Path, publish: Callable[[Path, Path], object]) -> Iterator[Path]:
    """Yield a path to write and flush, then call `publish` with it and `target`. Messages name `path`."""
    temp_path = _make_temp_path(target.parent)
    with _convert_os_error(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temp_path
            publish(temp_path, target)
        finally:
            temp_path.unlink(missing_ok=True)
        sync_directory(target.parent)
    _log.debug("wrote %s", path)


def _publish_exclusively(temp_path: Path, target: Path) -> None:
    """Give `temp_path` the name `target`. Unlike a rename, this raises `InputError` if `target` exists."""
    try:
        with _ignore_unsupported():
            os.link(temp_path, target)
            return
        target.touch(0o600, exist_ok=False)  # Without hard links, a crash at this point leaves an empty file.
    except FileExistsError:
        raise _build_exists_error(target) from None
    try:
        temp_path.replace(target)
    except OSError:
        target.unlink()
        raise


def _build_exists_error(path: FilePath) -> InputError:
    return InputError(f"{path} already exists and was not overwritten")


def _make_temp_path(directory: Path) -> Path:
    return directory / f".{secrets.token_hex(_TEMP_NAME_BYTES)}.tmp"


def _write_new_file(path: Path, data: bytes, private: bool) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
    with os.fdopen(descriptor, "wb") as file:
        file.write(data)
        file.flush()
        sync_file(descriptor)
