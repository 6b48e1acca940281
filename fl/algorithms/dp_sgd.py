"""DP-SGD, in which a round's mean is one noisy gradient instead of a change."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from secagg.encoding.tensors import Array, Layout
from secagg.fl.algorithms.base import Algorithm
from secagg.fl.model_state import ModelState
from secagg.fl.rounds.results import AggregationResult
from secagg.fl.rounds.train import RoundConfig

if TYPE_CHECKING:
    from torch import Tensor


class DpSgd(Algorithm):
    """Converts the gradient to the change of one SGD step, and passes that to `algorithm`."""

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__(algorithm.config)
        self._algorithm = algorithm

    def compute_step(self, change: Array, state: dict[str, Array]) -> Array:
        return self._algorithm.compute_step(change, state)

    def create_layout(self, model: ModelState[Tensor]) -> Layout:
        return Layout.of({"update": np.empty(model.trainable_count, np.float32)})

    def create_request(self, training_round: int) -> RoundConfig:
        return self._algorithm.create_request(training_round)

    def combine_results(self, results: list[AggregationResult]) -> AggregationResult:
        return self._algorithm.combine_results(results)

    def apply_result(
        self, model: ModelState[Tensor], result: AggregationResult, state: dict[str, Array], training_round: int
    ) -> None:
        change = result.mean["update"] * -self.config.local_training.get_learning_rate(training_round)
        self._algorithm.apply_result(model, replace(result, mean={"update": change}), state, training_round)
