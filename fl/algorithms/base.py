"""The interface between the coordinator and an algorithm."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import numpy as np

from secagg.encoding.tensors import Array, Layout
from secagg.errors import InputError
from secagg.fl.config.coordinator import Config
from secagg.fl.model_state import ModelState
from secagg.fl.rounds.results import AggregationResult
from secagg.fl.rounds.train import RoundConfig

if TYPE_CHECKING:
    from torch import Tensor


class Algorithm(ABC):
    """The coordinator's side of a federated algorithm. Most subclasses only implement `compute_step`.

    An algorithm sees only aggregates, and no site runs its code, so it cannot weaken secrecy or DP.

    Args:
        config: The coordinator's settings, available as `self.config`.
    """

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def compute_step(self, change: Array, state: dict[str, Array]) -> Array:
        """Compute what to add to the trainable values.

        Args:
            change: The sites' mean change, as one flat vector.
            state: Arrays that are kept between rounds and saved in checkpoints. It starts empty; modify it in place.
                The keys "clip" and "normalization" are reserved.

        Returns:
            A vector with the shape of `change`.
        """

    def create_layout(self, model: ModelState[Tensor]) -> Layout:
        """Describe a site's upload, before compression.

        Args:
            model: The global model.

        Returns:
            Under DP, one flat change of the trainable values and the statistics, which is clipped as a whole.
            Otherwise these two apart, the counters, the step count and the loss.
        """
        if self.config.unit:
            return Layout.of({"update": np.empty(model.float_count, np.float32)})
        arrays = {"update": np.empty(model.trainable_count, np.float32), "statistics": model.flatten_statistics()}
        return Layout.of(arrays | {"counters": model.flatten_counters(), "steps": np.array(0), "loss": np.array(0)})

    def create_request(self, training_round: int) -> RoundConfig:
        """Choose what the sites do in a round.

        Args:
            training_round: The round's number, from 1.

        Returns:
            The settings that each site receives with the model.
        """
        return RoundConfig(round=training_round, training=self.config.local_training)

    def combine_results(self, results: list[AggregationResult]) -> AggregationResult:
        """Combine the aggregates of a round into one.

        Args:
            results: One secure sum, one for each group, or in plaintext one for each site.

        Returns:
            Their weighted mean.
        """
        if len(results) == 1:
            return results[0]
        total_weight = sum(result.weight for result in results)
        mean = {}
        for key, example in results[0].mean.items():
            terms = (
                np.multiply(result.mean[key], result.weight / total_weight, dtype=np.float64) for result in results
            )
            exact = np.asarray(sum(terms))
            mean[key] = np.asarray(exact if example.dtype.kind == "f" else np.rint(exact), example.dtype)
        return merge_results(results, mean, error_bound=0.0)

    def apply_result(
        self, model: ModelState[Tensor], result: AggregationResult, state: dict[str, Array], training_round: int
    ) -> None:
        """Update the model with a round's aggregate.

        Args:
            model: The global model, which is modified in place.
            result: The aggregate, in the layout of `create_layout`.
            state: As for `compute_step`.
            training_round: The round's number, from 1.

        Raises:
            InputError: `compute_step` returned an invalid step, or stored a value that is not an array. The model is
                unchanged.
        """
        change = result.mean["update"]
        step = self.compute_step(change[: model.trainable_count], state)
        _validate_step(step, model.trainable_count, state, type(self).__name__)
        model.add_floats(step)
        model.add_statistics(result.mean.get("statistics", change[model.trainable_count :]))
        if "counters" in result.mean:
            model.add_counters(result.mean["counters"])


def merge_results(
    results: list[AggregationResult], mean: dict[str, Array], error_bound: float | None, norm: float = 0.0
) -> AggregationResult:
    """Return `mean` as the aggregate of all the sites in `results`."""
    included = sorted(name for result in results for name in result.included)
    return AggregationResult(included, sum(result.weight for result in results), error_bound, mean, norm)


def _validate_step(step: object, value_count: int, state: dict[str, Array], algorithm_name: str) -> None:
    """A wrong step would corrupt the model silently, and a wrong state would fail only at the next checkpoint."""
    method_name = f"{algorithm_name}.compute_step"
    if not isinstance(step, np.ndarray) or step.shape != (value_count,) or step.dtype.kind not in "fiu":
        found = f"{step.dtype} of shape {step.shape}" if isinstance(step, np.ndarray) else type(step).__name__
        raise InputError(f"{method_name} returned {found}; expected a real NumPy array of shape ({value_count},)")
    limit = float(np.finfo(np.float32).max)
    if not -limit <= float(step.min(initial=0)) <= float(step.max(initial=0)) <= limit:
        raise InputError(f"{method_name} returned NaN or infinity, or a value that exceeds the range of float32")
    for key, value in state.items():
        state[key] = np.asarray(value)  # a number becomes an array without dimensions
        if not isinstance(key, str) or state[key].dtype.kind not in "fiub":
            raise InputError(f"{method_name} stored {type(value).__name__} in state[{key!r}]; expected a numeric array")
