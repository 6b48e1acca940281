"""FedNova (Wang et al., 2020), which corrects for sites that take different numbers of steps."""

from dataclasses import replace
from typing import TYPE_CHECKING

from secagg.encoding.tensors import Array
from secagg.fl.algorithms.fedavg import FedAvg
from secagg.fl.model_state import ModelState
from secagg.fl.rounds.results import AggregationResult
from secagg.fl.rounds.train import STEP_UNIT, RoundConfig

if TYPE_CHECKING:
    from torch import Tensor


class FedNova(FedAvg):
    """Each site divides its change by its step count, and the coordinator multiplies by the mean step count."""

    def create_request(self, training_round: int) -> RoundConfig:
        return super().create_request(training_round).model_copy(update={"per_step": True})

    def apply_result(
        self, model: ModelState[Tensor], result: AggregationResult, state: dict[str, Array], training_round: int
    ) -> None:
        change = result.mean["update"] * (int(result.mean["steps"]) / STEP_UNIT)
        super().apply_result(model, replace(result, mean=result.mean | {"update": change}), state, training_round)
