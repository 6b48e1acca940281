"""Client-level DP: each client clips its entire update and adds its share of the noise."""

from dataclasses import dataclass
from typing import ClassVar

from secagg.crypto.primitives import Entropy
from secagg.dp.budget.costs import CLIENT, RoundCost
from secagg.dp.discrete.clipping import clip_update
from secagg.dp.noisy import NoisyCodec, NoisyEncoding
from secagg.encoding.base import Update
from secagg.encoding.tensors import Array


@dataclass(frozen=True)
class ClientLevel(NoisyEncoding):
    """An encoding that protects all of one client's data (specs/privacy.md §5).

    Every update has weight 1, and integer tensors sum to zero. The fields are those of `NoisyEncoding`.
    """

    kind: ClassVar[str] = "client-level-dp"
    unit: ClassVar[str] = CLIENT

    @property
    def cost(self) -> RoundCost:
        return RoundCost(self.noise_multiplier)

    def fitted(self, clients: int, honest: int) -> NoisyCodec:
        return ClientLevelCodec(self, clients, honest, contributions=clients)


class ClientLevelCodec(NoisyCodec):
    """Clips the update as one vector, and divides the sum by the number of included clients."""

    def write_clipped(self, update: Update, out: Array, entropy: Entropy) -> None:
        layout = self.encoding.layout
        clip_update(layout, layout.extract_arrays(update.values), self.encoding.clip, self.radius, out)

    def divisor(self, included_count: int) -> int:
        return included_count
