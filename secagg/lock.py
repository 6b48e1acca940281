"""A mutex that supports `copy` and `pickle`, unlike `threading.Lock`."""

import threading


class Lock:
    """A mutex whose copies are new, unlocked mutexes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[type[Lock], tuple[()]]:
        return Lock, ()
