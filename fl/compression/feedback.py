"""A site's side of sparsification: the values that it sends now, and the remainder that it keeps for the next round."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from secagg.crypto.primitives import sha256
from secagg.encoding.tensors import Array
from secagg.errors import PolicyViolation
from secagg.fl.model_state import ModelState
from secagg.fl.rounds.train import CompressionParams


@dataclass(frozen=True, repr=False)
class Remainder:
    """The part of a change that a round did not send. FedNova has divided `values` by `divisor`."""

    values: Array
    divisor: float

    def add_to_model(self, model: nn.Module, is_pruned: bool) -> None:
        """Add it to `model`. From the global model a site would make the same progress again, and so overshoot."""
        state = ModelState.from_module(model)
        values = self.values[: state.trainable_count]  # statistics are sent in full
        if is_pruned:
            values[state.flatten_trainable() == 0] = 0
        state.add_floats(values * self.divisor)


class ErrorFeedback:
    """Holds the last round's remainder, in memory and for one use.

    Either every site in a sum adds its remainder from the same earlier round, or none does. Otherwise a coordinator
    could leave only one site with a remainder, ask for no training, and read that remainder in the sum.
    """

    def __init__(self) -> None:
        self._remainders: dict[str, Remainder] = {}  # at most one, under the digest of its round's context

    def take_remainder(self, compression: CompressionParams | None) -> Remainder | None:
        """Return the remainder that this round adds, and discard any other. It reads none of the values."""
        remainders = self._remainders
        self._remainders = {}
        if compression is None or compression.follows is None:
            return None
        if compression.follows not in remainders:
            raise PolicyViolation("the round adds the remainder of an earlier round, and this site does not have it")
        return remainders[compression.follows]

    def split_change(
        self, change: Array, mask: Array, compression: CompressionParams, context: bytes, divisor: float = 1
    ) -> Array:
        """Return the values under `mask`, with zeros below the threshold, and keep the rest if feedback is on."""
        sent_values = change[mask]
        if compression.threshold:
            sent_values[np.abs(sent_values) < compression.threshold] = 0
        if compression.feedback:
            remainder = change.copy()
            remainder[mask] -= sent_values
            self._remainders = {sha256(context).hex(): Remainder(remainder, divisor)}
        return sent_values
