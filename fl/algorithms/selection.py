"""Selects each round's cohort: uniformly, or by Power-of-Choice, which favours fast sites and reweights them."""

from dataclasses import replace

import numpy as np

from secagg.encoding.tensors import Array
from secagg.fl.config.coordinator import Config
from secagg.fl.rounds.progress import Progress
from secagg.fl.rounds.queries import create_poll
from secagg.fl.rounds.results import AggregationResult
from secagg.fl.rounds.train import CohortSample
from secagg.transport import Hub

MAX_PROBABILITY_RATIO = 8.0  # between any two candidates, which bounds the variance of the estimate


class UniformSelector:
    """Gives every available site the same probability."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng()

    async def select_cohort(self, hub: Hub, available: list[str], count: int) -> CohortSample:
        """Return a cohort of `count` of the `available` sites, or raise `RoundAborted`."""
        return CohortSample(self._sample_uniformly(available, count))

    def reweight_result(self, result: AggregationResult, sample: CohortSample) -> AggregationResult:
        """Return the cohort's mean `result` as an estimate of the mean of all available sites."""
        return result

    def _sample_uniformly(self, names: list[str], count: int) -> list[str]:
        return sorted(names[index] for index in self._rng.choice(len(names), count, replace=False))


class PowerOfChoiceSelector(UniformSelector):
    """Polls uniformly sampled candidates for their training time, and samples the cohort from them."""

    def __init__(self, config: Config, progress: Progress) -> None:
        super().__init__()
        self._config = config
        self._progress = progress

    async def select_cohort(self, hub: Hub, available: list[str], count: int) -> CohortSample:
        if not self._progress.mean_example_count:  # a first round of all sites gives the divisor and their times
            return CohortSample(available)
        candidate_count = min(max(self._config.aggregation.candidates or 2 * count, count), len(available))
        poll = create_poll(self._sample_uniformly(available, candidate_count), count)
        seconds = await hub.run_round(poll, deadlines=self._config.network.deadlines)
        return sample_by_speed(seconds, count, self._rng)

    def reweight_result(self, result: AggregationResult, sample: CohortSample) -> AggregationResult:
        if not sample.divisor:
            self._progress.mean_example_count = result.weight / len(result.included)
            return result
        scale = result.weight / (sample.divisor * self._progress.mean_example_count)
        return replace(result, mean=result.mean | {"update": result.mean["update"] * scale})


def sample_by_speed(seconds: dict[str, float], count: int, rng: np.random.Generator) -> CohortSample:
    """Sample `count` candidates by their training `seconds`, with Horvitz-Thompson weights."""
    names = sorted(seconds, key=seconds.__getitem__)
    durations = np.array([seconds[name] for name in names]) + 1e-6
    # The slowest member sets a round's duration, so all members of the fastest cohort get the same weight.
    sampling_weights = np.clip((durations[count - 1] / durations) ** 4, 1 / MAX_PROBABILITY_RATIO, 1)
    probabilities = _compute_inclusion_probabilities(sampling_weights, count)
    # Systematic sampling selects exactly `count` candidates, each with its own probability.
    indices = np.searchsorted(np.cumsum(probabilities)[:-1], rng.random() + np.arange(count), side="right")
    factors = {names[index]: float(probabilities.min() / probabilities[index]) for index in indices}
    return CohortSample(sorted(factors), factors, len(names) * float(probabilities.min()))


def _compute_inclusion_probabilities(sampling_weights: Array, count: int) -> Array:
    """Return probabilities that are proportional to `sampling_weights`, capped at 1, and sum to `count`."""
    is_capped = np.zeros(len(sampling_weights), bool)
    while not is_capped.all():
        proportional = sampling_weights * (count - is_capped.sum()) / sampling_weights[~is_capped].sum()
        probabilities: Array = np.where(is_capped, 1, proportional)
        if probabilities.max() <= 1:
            return probabilities
        is_capped |= probabilities >= 1
    return np.ones(len(sampling_weights))
