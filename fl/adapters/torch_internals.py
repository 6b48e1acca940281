"""Every use of torch's private API by the DDP adapter."""

import torch
import torch.distributed as dist

from secagg.fl.adapters.versions import warn_if_untested

TESTED_RELEASE = "2.16"


def get_ignored_names(module: torch.nn.Module) -> set[str]:
    """Return the names that `DistributedDataParallel._set_params_and_buffers_to_ignore_for_model` has listed."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def create_single_rank_group() -> dist.ProcessGroup:
    """Return a gloo group that contains only this process, without registering it with `torch.distributed`.

    The public `new_group` increments a per-process counter that names groups, even with `use_local_synchronization`.
    Ranks that do not create this group would have a lower count, and the next collective `new_group` would hang.
    """
    warn_if_untested("torch", torch.__version__, TESTED_RELEASE, "SecureDDP may fail to create its process group")
    store = dist.HashStore()  # type: ignore[attr-defined]  # public, but missing from torch's type exports
    backend_type = dist.ProcessGroup.BackendType.GLOO
    backend = dist.ProcessGroupGloo(store, 0, 1, dist.default_pg_timeout)
    group = dist.ProcessGroup(store, 0, 1)
    group._set_default_backend(backend_type)
    for device_type in ("cpu", "cuda"):
        group._register_backend(torch.device(device_type), backend_type, backend)
    return group
