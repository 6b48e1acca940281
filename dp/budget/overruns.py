"""A site's durable record of the steps that exceeded their fixed reply time (specs/privacy.md §8)."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

from secagg import wire
from secagg.dp.budget.sqlite_store import SqliteStore
from secagg.errors import InputError
from secagg.protocol.store import Store
from secagg.validation import validate_int

FORMAT_VERSION = 1
KEY = "overruns"


@dataclass(frozen=True)
class Overruns:
    """Counts of the steps that exceeded their fixed reply time, over the lifetime of a store.

    Attributes:
        late_count: Steps that were late for a cause other than the data. ε covers them.
        uncovered_count: Steps whose timing may have depended on the data. ε does not cover them.
        exceeded_seconds: The longest reply time whose overrun made the site leave a study, or 0.
        open_count: Steps that have started and not ended. One that a later process finds becomes uncovered, since
            the server can choose a model or a batch size that kills the process on some data only.
        open_seconds: The reply time of an open step whose loss makes the site leave the study, or 0.
    """

    late_count: int = 0
    uncovered_count: int = 0
    exceeded_seconds: float = 0.0
    open_count: int = 0
    open_seconds: float = 0.0

    def add_uncovered(self, count: int, exceeded_seconds: float) -> Overruns:
        """Count more steps whose timing ε does not cover. This object does not change.

        Args:
            count: The number of steps.
            exceeded_seconds: The reply time that the site must exceed in order to join a study again, or 0.

        Returns:
            The updated counts.
        """
        max_seconds = max(self.exceeded_seconds, exceeded_seconds)
        return replace(self, uncovered_count=self.uncovered_count + count, exceeded_seconds=max_seconds)

    def __str__(self) -> str:
        parts = []
        if self.uncovered_count:
            parts.append(f"{self.uncovered_count} that may have depended on the data, which ε does not cover")
        if self.late_count:
            parts.append(f"{self.late_count} that did not depend on the data")
        if self.open_count:
            parts.append(f"{self.open_count} in progress, or ended by process termination")
        return "; ".join(parts)


@dataclass(frozen=True)
class _StoredOverruns:
    """The stored format. `wire.pack` stores fields by position, so the order of those of `Overruns` is fixed too."""

    version: int
    overruns: Overruns

    def __post_init__(self) -> None:
        for name in ("late_count", "uncovered_count", "open_count"):
            validate_int(getattr(self.overruns, name), name)


def read_overruns(store: Store) -> Overruns:
    """Read a site's overrun record without writing to the store.

    Args:
        store: The site's store.

    Returns:
        The recorded counts, which are zero if `store` has no record.

    Raises:
        StorageError: The store failed, or the record is damaged or has another format version.
    """
    return _unpack_overruns(store.read(KEY))


def update_overruns(store: Store, change: Callable[[Overruns], Overruns]) -> None:
    """Replace the overruns in `store` by `change(overruns)`, atomically and durably."""
    store.update(KEY, lambda stored: wire.pack(_StoredOverruns(FORMAT_VERSION, change(_unpack_overruns(stored)))))


@contextmanager
def track_open_step(store: Store, exceeded_seconds: float) -> Iterator[None]:
    """Mark a step as open until the context exits. If the process is killed, a later one records `exceeded_seconds`."""
    with _lock_steps(store, exclusive=False):
        update_overruns(store, lambda overruns: _add_open_steps(overruns, 1, exceeded_seconds))
        try:
            yield
        finally:
            update_overruns(store, lambda overruns: _add_open_steps(overruns, -1))


def validate_step_seconds(store: Store, seconds: float | None, setting: str) -> None:
    """Reject a reply time that has already been exceeded, so that a restart does not repeat the leak.

    It records the steps that an earlier process left open. One step that is still running on a `SqliteStore` is exempt.

    Args:
        store: The site's store.
        seconds: The configured reply time, or None for the default.
        setting: The line that sets the reply time, with `{}` for the value.

    Raises:
        InputError: The site left a study at a reply time of `seconds` or more.
    """
    if read_overruns(store).open_count:
        with _lock_steps(store, exclusive=True) as is_idle:
            update_overruns(store, lambda overruns: _close_lost_steps(overruns, running_count=0 if is_idle else 1))
    exceeded_seconds = read_overruns(store).exceeded_seconds
    if exceeded_seconds and (seconds or 0) <= exceeded_seconds:
        raise InputError(
            f"this site left a study because a step had no reply after {exceeded_seconds:g} s. Find the cause, "
            f"then set a longer reply time to take part again: {setting.format(f'{4 * exceeded_seconds:g}')}"
        )


def _lock_steps(store: Store, exclusive: bool) -> AbstractContextManager[bool]:
    return store.lock("steps", exclusive=exclusive) if isinstance(store, SqliteStore) else nullcontext(True)


def _add_open_steps(overruns: Overruns, count: int, seconds: float = 0.0) -> Overruns:
    open_count = max(overruns.open_count + count, 0)
    open_seconds = max(overruns.open_seconds, seconds) if open_count else 0.0
    return replace(overruns, open_count=open_count, open_seconds=open_seconds)


def _close_lost_steps(overruns: Overruns, running_count: int) -> Overruns:
    lost_count = overruns.open_count - running_count
    if lost_count <= 0:
        return overruns
    return _add_open_steps(overruns.add_uncovered(lost_count, overruns.open_seconds), -lost_count)


def _unpack_overruns(stored: bytes | None) -> Overruns:
    if stored is None:
        return Overruns()
    return wire.unpack_stored(_StoredOverruns, stored, FORMAT_VERSION, "the overrun record").overruns
