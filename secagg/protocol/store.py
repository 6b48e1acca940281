"""The interface for a client's state between rounds, and an in-memory implementation."""

from collections.abc import Callable
from typing import Protocol

from secagg.errors import InputError
from secagg.lock import Lock


class Store(Protocol):
    """A map from keys to bytes. A deployment needs a durable one, such as `secagg.dp.SqliteStore`."""

    def read(self, key: str) -> bytes | None:
        """Read a value.

        Args:
            key: The key.

        Returns:
            The value, or None if `key` is absent.
        """

    def update(self, key: str, change: Callable[[bytes | None], bytes]) -> None:
        """Replace a value atomically, and make it durable before returning.

        Args:
            key: The key.
            change: Maps the current value, or None, to the new value. If it raises, the value is unchanged and the
                exception propagates.
        """


def validate_store(store: Store) -> Store:
    # Not `isinstance` with a runtime protocol, which ignores the methods that a wrapper delegates by `__getattr__`.
    if not (hasattr(store, "read") and hasattr(store, "update")):
        raise InputError(
            f"store must be a secagg.Store, such as secagg.dp.SqliteStore(path), not {type(store).__name__}"
        )
    return store


class MemoryStore:
    """A `Store` whose contents are lost at exit, so it is safe only for identities that end with the process."""

    def __init__(self) -> None:
        self.values: dict[str, bytes] = {}
        self._lock = Lock()

    def read(self, key: str) -> bytes | None:
        """Read a value.

        Args:
            key: The key.

        Returns:
            The value, or None if `key` is absent.
        """
        return self.values.get(key)

    def update(self, key: str, change: Callable[[bytes | None], bytes]) -> None:
        """Replace a value atomically.

        Args:
            key: The key.
            change: Maps the current value, or None, to the new value. If it raises, the value is unchanged and the
                exception propagates.
        """
        with self._lock:
            self.values[key] = change(self.values.get(key))
