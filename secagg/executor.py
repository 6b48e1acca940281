"""Executors that run masking and simulated clients in parallel."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from secagg.errors import InputError
from secagg.validation import validate_int


class Executor(Protocol):
    """Runs tasks in parallel. Its workers see mask keys and simulated inputs, so they are as trusted as the caller."""

    @property
    def workers(self) -> int:
        """The number of tasks that can run concurrently."""

    def map[Task, Result](self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        """Apply `function` to each task, with a bounded number of tasks in flight.

        Args:
            function: Called with one task. It may modify the task in place, or receive a copy.
            tasks: Consumed lazily.

        Returns:
            The results, in the order of `tasks`.
        """


def validate_executor(executor: Executor) -> Executor:
    # Not `isinstance` with a runtime protocol, which ignores the members that a wrapper delegates by `__getattr__`.
    if not (hasattr(executor, "workers") and hasattr(executor, "map")):
        raise InputError(
            f"executor must be a secagg.Executor, such as secagg.Threads(4), not {type(executor).__name__}"
        )
    return executor


def _get_cpu_count() -> int:
    return os.process_cpu_count() or 1


@dataclass(frozen=True)
class Threads:
    """The default executor. AES and NumPy release the GIL, so threads run in parallel.

    Attributes:
        workers: The number of threads; by default, of available CPUs. With 1, tasks run in the calling thread.
    """

    workers: int = field(default_factory=_get_cpu_count)

    def __post_init__(self) -> None:
        validate_int(self.workers, "workers", 1)

    def map[Task, Result](self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        """Apply `function` to each task, with at most `workers + 1` tasks in flight.

        Args:
            function: Called with one task.
            tasks: Consumed lazily, in the calling thread.

        Yields:
            The results, in the order of `tasks`.
        """
        if self.workers == 1:
            yield from map(function, tasks)
            return
        from concurrent.futures import ThreadPoolExecutor  # a tenth of the core's import time, mostly for `logging`

        # A pool per call costs microseconds, and is safe across forks and nested calls.
        with ThreadPoolExecutor(self.workers) as pool:
            yield from pool.map(function, tasks, buffersize=self.workers)


INLINE = Threads(1)
