"""Lane limits for a host's model, whose arrays have no roles and share one loose bound."""

import math
from collections.abc import Mapping

import numpy as np

from secagg.encoding.formats import TensorLimits
from secagg.encoding.tensors import Array

_HEADROOM = 32  # the factor by which a tensor's change may grow in one round without a repeat
_MIN_MAX_MEAN = 2.0**-6
_MAX_MAX_MEAN = 8.0
_MAX_NARROW_CHANGE = _MAX_MAX_MEAN / 4


class ModelLimits:
    """Scales each tensor's narrow lanes to its last mean change. A tensor with large changes stays in 64-bit words.

    Args:
        bound: The maximum magnitude of a site's change.
        precision: The accepted error of the mean, or None for 2⁻²² of the magnitude that the lanes hold.
    """

    def __init__(self, bound: float, precision: float | None) -> None:
        self._wide_limits = TensorLimits(bound, precision, max_mean=0)
        self._narrow_limits: dict[str, TensorLimits] = {}

    def get_limits(self, name: str) -> TensorLimits:
        """Return the limits of the tensor `name` for the next round."""
        return self._narrow_limits.get(name, self._wide_limits)

    def record_changes(self, mean_changes: Mapping[str, Array]) -> None:
        """Derive the next round's limits from this round's mean, which every site sees in the next model."""
        bound = self._wide_limits.bound
        self._narrow_limits = {}
        for name, change in mean_changes.items():
            max_change = max(float(np.max(change, initial=0)), -float(np.min(change, initial=0)))
            if max_change <= _MAX_NARROW_CHANGE:
                max_mean = 2.0 ** math.ceil(math.log2(max(_HEADROOM * max_change, _MIN_MAX_MEAN)))
                max_mean = min(max_mean, _MAX_MAX_MEAN, bound)
                self._narrow_limits[name] = TensorLimits(bound, self._wide_limits.precision, max_mean)
