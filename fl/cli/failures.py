"""Turns two failures outside secagg into short errors: an unwritable output stream, and a bug in the user's code."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from secagg.errors import StorageError
from secagg.fl.user_code import find_user_location


class _GuardedStream:
    """Discards all output after an `OSError`. If `is_required`, it first raises a `StorageError`."""

    def __init__(self, stream: TextIO, is_required: bool) -> None:
        self._stream = stream
        self._is_required = is_required

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._handle_write_error():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._handle_write_error():
            self._stream.flush()

    @contextmanager
    def _handle_write_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python flushes the buffered text again at exit, and would report that failure too.
            with suppress(OSError), Path(os.devnull).open("wb") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())
            if self._is_required:
                raise StorageError(f"cannot write to standard output: {error.strerror}") from None


@contextmanager
def guard_streams() -> Iterator[None]:
    """Make a failed write to standard output raise `StorageError`. One to standard error never ends a run."""
    with Path(os.devnull).open("w") as null_device:  # A stream is None if its descriptor was closed at startup.
        stdout: Any = _GuardedStream(sys.stdout or null_device, is_required=True)
        stderr: Any = _GuardedStream(sys.stderr or null_device, is_required=False)
        with redirect_stdout(stdout), redirect_stderr(stderr):
            try:
                yield
            finally:
                stdout.flush()


def describe_user_error(error: BaseException) -> str | None:
    """Return `error` with its file and line in the user's code, or None if it did not pass through any."""
    location = find_user_location(error)
    if location is None:
        return None
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    return f"{location}: {type(error).__name__}: {message:.1000}\n(--log-level debug prints the traceback)"
