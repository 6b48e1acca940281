"""The process's limit on open file descriptors. Each connection uses one."""

import os
import sys
from contextlib import suppress

from secagg.errors import InputError

SPARE_DESCRIPTORS = 24  # for listening sockets, logs, checkpoints and imports


def reserve_file_descriptors(min_count: int, purpose: str, max_count: int = 0) -> int:
    """Raise the soft limit so that `max_count` more descriptors can be opened, and return how many of them can.

    Raises:
        InputError: The hard limit leaves fewer than `min_count`. The message starts with `purpose`.
    """
    max_count = max(min_count, max_count)
    if sys.platform == "win32":
        return max_count
    import resource

    used_count = SPARE_DESCRIPTORS
    with suppress(OSError):
        used_count += len(os.listdir("/dev/fd"))  # noqa: PTH208
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY:
        return max_count
    target = used_count + max_count
    if hard_limit != resource.RLIM_INFINITY:
        target = min(target, hard_limit)
    if target > soft_limit:
        with suppress(OSError, ValueError):  # macOS has a maximum below its hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard_limit))
            soft_limit = target
    if soft_limit < used_count + min_count:
        raise InputError(
            f"{purpose} needs {used_count + min_count} file descriptors, but this process is limited to {soft_limit}: "
            f"raise the limit with `ulimit -n {used_count + max_count}`, or with LimitNOFILE under systemd"
        )
    return min(soft_limit - used_count, max_count)
