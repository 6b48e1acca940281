"""Admits one process at a time for each site, roster and store."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from secagg.crypto.primitives import encode_with_domain, sha256
from secagg.errors import StorageError
from secagg.fl.cli.output import sanitize_text
from secagg.protocol.identity import Roster

_MAX_HOLDER_LENGTH = 500


@contextmanager
def lock_site(state_path: Path, roster: Roster, name: str, output_directory: Path) -> Iterator[None]:
    """Lock the round journal of `name` under `roster`. Two processes that shared it would abort each other's rounds.

    Raises:
        StorageError: Another process holds the lock. The message has its process ID and output directory.
    """
    journal_id = sha256(encode_with_domain("site-lock", roster.digest, name)).hex()[:16]
    # A separate file, since closing any descriptor of the database would release SQLite's own locks.
    lock_path = state_path.with_name(f".{state_path.name}.{journal_id}.lock")
    with ExitStack() as stack:
        try:
            file = stack.enter_context(lock_path.open("a+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Released even if the process is killed.
            file.truncate(0)
            file.write(os.fsencode(f"process {os.getpid()}, with output {output_directory.absolute()}"))
        except BlockingIOError:
            holder = sanitize_text(lock_path.read_text(errors="replace")[:_MAX_HOLDER_LENGTH]) or "another process"
            raise StorageError(
                f"{name!r} is already in a run with {state_path} ({holder}): wait until it ends, or stop it"
            ) from None
        except OSError as error:
            raise StorageError(f"cannot write {lock_path}: {error.strerror}") from None
        yield
