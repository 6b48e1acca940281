"""What the timed steps of both units share: torch's settings, and the `step_seconds` that errors suggest."""

import math
import random
import secrets
from collections.abc import Callable

import numpy as np
import torch

from secagg.dp import FixedTimeStep
from secagg.encoding.base import Update
from secagg.errors import InputError, StepOverrun

STEP_SECONDS_SETTING = "`step_seconds: {}` under `policy.privacy`"


class TorchStep(FixedTimeStep):
    """Flushes denormals, with which chosen weights could make some records many times slower than others."""

    def run(self, encode: Callable[[Update], bytes]) -> bytes:
        torch.set_flush_denormal(True)  # for this thread, and the worker threads that torch starts from it
        try:
            return super().run(encode)
        finally:
            torch.set_flush_denormal(False)

    def _get_crash_seconds(self) -> float | None:
        return 0.0 if self.data_dependent else None  # recorded, but a site may resume after a crash or a reboot


def reseed_generator(device: torch.device) -> torch.Generator:
    """Seed the global generators of torch, NumPy and Python from the OS, and return that of `device`.

    Otherwise their positions would depend on earlier calls and records.
    """
    random.seed(secrets.randbits(64))
    np.random.seed(secrets.randbits(32))
    generator = torch.default_generator.manual_seed(secrets.randbits(63))
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index].manual_seed(secrets.randbits(63))
    return generator


def raise_if_device_failed(error: BaseException) -> None:
    """Raise `StepOverrun` for an error that disables the GPU, since one record would then zero all the others."""
    if isinstance(error, torch.AcceleratorError):
        raise StepOverrun("the device failed") from error


def build_step_seconds_error(cause: str, measured_seconds: float) -> InputError:
    """Return the error that asks for `step_seconds`. The suggestion is a power of 4, since the value is public."""
    suggestion = 4 ** math.ceil(math.log(max(3 * measured_seconds, 1), 4))
    return InputError(
        f"{cause}. Add {STEP_SECONDS_SETTING.format(suggestion)}, or in Python pass it in SitePolicy's `privacy`. "
        "Every upload then leaves that long after it is requested, so the coordinator cannot time the work"
    )
