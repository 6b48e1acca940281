"""Client-level DP in 16 bits, by rotation and conditional stochastic rounding (specs/compression.md §3)."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from secagg.crypto.masks import Lanes
from secagg.crypto.primitives import Entropy
from secagg.dp.discrete.clipping import SHRINK_FACTOR
from secagg.dp.mechanisms.client_level import ClientLevel, ClientLevelCodec
from secagg.dp.noisy import MIN_SHARE_VARIANCE, NOISE_DEVIATIONS, NoisyCodec
from secagg.encoding.base import Aggregate, Update
from secagg.encoding.rotation import flatten_floats, get_coordinate_bound, rotate, round_stochastically, unrotate
from secagg.encoding.tensors import Array
from secagg.errors import PlanError
from secagg.validation import validate_int

_BITS = 16
_MAX_RADIUS = 1 << 24
_MARGIN_DEVIATIONS = 4  # standard deviations by which rounding may raise the squared norm, so that a retry is rare
MAX_NOISE_INFLATION = 1.25  # the noise must also cover the norm that rounding adds


@dataclass(frozen=True)
class CompactClientLevel(ClientLevel):
    """The guarantee and cost of `ClientLevel` in 16 bits per value, with up to 25% more noise.

    Attributes:
        seed: The public seed of the random rotation.
    """

    kind: ClassVar[str] = "client-level-dp-16"

    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "seed", validate_int(self.seed, "seed"))

    def fitted(self, clients: int, honest: int) -> NoisyCodec:
        return CompactCodec(self, clients, honest)


class CompactCodec(ClientLevelCodec):
    """Scales the norm `clip` to `unrounded_radius` grid steps, and rounds to a norm of at most `radius`."""

    def __init__(self, encoding: CompactClientLevel, clients: int, honest: int) -> None:
        self._client_count = clients
        self._seed = encoding.seed
        # `grid` reserves the range for the contributions, from the bound on each coordinate.
        super().__init__(encoding, clients, honest, contributions=0)
        self.contributions = clients
        self.coordinate_limit = math.ceil(self.radius * get_coordinate_bound(self.length))
        margin = _MARGIN_DEVIATIONS * (self.radius + math.sqrt(self.length) / 2)
        max_squared_norm = self.radius**2 - self.length / 4 - margin
        self.unrounded_radius = SHRINK_FACTOR * math.sqrt(max(max_squared_norm, 0))
        if self.unrounded_radius * MAX_NOISE_INFLATION < self.radius:
            raise self._create_resolution_error()
        self.step = encoding.clip / self.unrounded_radius

    def grid(self, max_sum: float) -> tuple[int, int]:
        # The maximum that rounding up `coordinate_limit` and `variance` can add to a sum.
        margin = self._client_count + NOISE_DEVIATIONS * math.sqrt(self._client_count * MIN_SHARE_VARIANCE)
        max_input_sum = self._client_count * get_coordinate_bound(self.length)
        radius = int(((1 << _BITS - 1) - 1 - margin) / (max_sum + max_input_sum))
        if radius < 1:
            raise self._create_resolution_error()
        return _BITS, min(radius, _MAX_RADIUS)

    def write_clipped(self, update: Update, out: Array, entropy: Entropy) -> None:
        layout = self.encoding.layout
        floats, norm = flatten_floats(layout, layout.extract_arrays(update.values))
        rotated = rotate(floats, self._seed, self.unrounded_radius / max(norm, self.encoding.clip))
        while True:
            rounded = round_stochastically(rotated, self.coordinate_limit, entropy).astype(np.int64)
            if int(rounded @ rounded) <= self.radius**2:
                out[:] = rounded
                return

    def decode(self, total: Lanes, included: list[str]) -> Aggregate:
        rotated = super().decode(total, included)
        rounding_bound = NOISE_DEVIATIONS * self.step / (2 * math.sqrt(len(included)))
        float_steps = unrotate(rotated.float_steps, self._seed)
        return replace(rotated, float_steps=float_steps, error_bound=rotated.error_bound + rounding_bound)

    def _create_resolution_error(self) -> PlanError:
        return PlanError(
            f"16 bits are too coarse for {self.length} values from {self._client_count} clients at noise multiplier "
            f"{self.encoding.noise_multiplier:g}: send fewer values, or use the full width"
        )
