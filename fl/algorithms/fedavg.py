"""FedAvg, and the variants that change only the local loss or the server's optimizer."""

import numpy as np

from secagg.encoding.tensors import Array
from secagg.fl.algorithms.base import Algorithm
from secagg.fl.rounds.train import RoundConfig

# From Reddi et al., "Adaptive Federated Optimization" (2021).
_ADAM_LEARNING_RATE = 0.01
_ADAM_BETA_1 = 0.9
_ADAM_BETA_2 = 0.99
_ADAM_TAU = 1e-3
# These keys are stored in checkpoints.
_FIRST_MOMENT_KEY = "velocity"
_SECOND_MOMENT_KEY = "energy"


class FedAvg(Algorithm):
    """Adds the mean change to the model, with `server_momentum` and `server_learning_rate` if they are set."""

    def compute_step(self, change: Array, state: dict[str, Array]) -> Array:
        settings = self.config.aggregation
        if settings.server_momentum:
            change = settings.server_momentum * state.get(_FIRST_MOMENT_KEY, 0) + change
            state[_FIRST_MOMENT_KEY] = change
        return change if settings.server_learning_rate is None else settings.server_learning_rate * change


class FedProx(FedAvg):
    """FedAvg in which each site adds `proximal_mu`/2 · ‖w − w₀‖² to its loss."""

    def create_request(self, training_round: int) -> RoundConfig:
        request = super().create_request(training_round)
        return request.model_copy(update={"proximal_mu": self.config.aggregation.proximal_mu})


class FedAdam(Algorithm):
    """Applies Adam, without bias correction, to the mean change."""

    def compute_step(self, change: Array, state: dict[str, Array]) -> Array:
        settings = self.config.aggregation
        beta_1 = _ADAM_BETA_1 if settings.server_momentum is None else settings.server_momentum
        first_moment = beta_1 * state.get(_FIRST_MOMENT_KEY, 0) + (1 - beta_1) * change
        second_moment = _ADAM_BETA_2 * state.get(_SECOND_MOMENT_KEY, _ADAM_TAU**2) + (1 - _ADAM_BETA_2) * change**2
        state[_FIRST_MOMENT_KEY] = first_moment
        state[_SECOND_MOMENT_KEY] = second_moment
        learning_rate = settings.server_learning_rate or _ADAM_LEARNING_RATE
        return np.asarray(learning_rate * first_moment / (np.sqrt(second_moment) + _ADAM_TAU))
