"""An executor on Ray, for mask removal and simulated clients on more than one machine."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import ray
from ray.exceptions import RayTaskError

from secagg.errors import InputError
from secagg.executor import Threads
from secagg.fl.adapters.ray_internals import start_on_loopback
from secagg.validation import validate_int

__all__ = ["RayExecutor", "local_ray"]

_TASKS_PER_WORKER = 2  # one runs while the next is transferred


class RayExecutor:
    """A `secagg.Executor` that runs tasks on the Ray cluster to which this process is connected.

    The cluster sees mask keys and simulated inputs, so it must be as trusted as the caller.

    Args:
        workers: The number of tasks that run concurrently. By default, the cluster's CPU count.

    Raises:
        InputError: Ray is not initialized, or `workers` is not a positive integer.
    """

    def __init__(self, workers: int | None = None) -> None:
        _validate_ray_initialized()
        cpu_count = max(1, int(ray.cluster_resources().get("CPU", 0)))
        self.workers = cpu_count if workers is None else validate_int(workers, "workers", minimum=1)

    def map[Task, Result](self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        """Apply `function` to each task on the cluster, with at most two pending tasks per worker.

        Args:
            function: A function that Ray can serialize.
            tasks: Its arguments. They are consumed lazily, and each worker receives a copy.

        Yields:
            The results, in the order of `tasks`.

        Raises:
            InputError: Ray is not initialized.
            Exception: Whatever `function` raised, with its original type.
        """
        _validate_ray_initialized()
        pending: deque[Any] = deque()
        try:
            for task in tasks:
                pending.append(_run_task.remote(function, task))
                if len(pending) >= _TASKS_PER_WORKER * self.workers:
                    yield cast(Result, ray.get(pending.popleft()))
            while pending:
                yield cast(Result, ray.get(pending.popleft()))
        except RayTaskError as error:
            raise error.cause from error


@contextmanager
def local_ray(workers: int | None = None) -> Iterator[RayExecutor]:
    """Start a local Ray that binds and connects to loopback only, and shut it down on exit.

    It overrides private attributes of Ray, and issues a `RuntimeWarning` for an untested release.

    Args:
        workers: The number of worker processes. By default, the number of available CPUs.

    Yields:
        An executor on the new Ray instance.

    Raises:
        InputError: Ray is already initialized, `workers` is not a positive integer, or the installed Ray cannot be
            restricted to loopback.
    """
    if ray.is_initialized():
        raise InputError("Ray is already initialized in this process: use RayExecutor() instead of local_ray()")
    workers = Threads().workers if workers is None else validate_int(workers, "workers", minimum=1)
    try:
        start_on_loopback(workers)
        yield RayExecutor(workers)
    finally:
        ray.shutdown()


def _validate_ray_initialized() -> None:
    # Ray's automatic initialization would start an instance that listens on the network.
    if not ray.is_initialized():
        raise InputError("Ray is not running: call ray.init(address=...) first, or use local_ray()")


@ray.remote
def _run_task(function: Callable[[Any], Any], task: Any) -> Any:
    return function(task)
