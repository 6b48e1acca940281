"""Rules that tolerate a few poisoned rows. Each row is one group's mean update, or in plaintext one site's update."""

from abc import abstractmethod

import numpy as np

from secagg.encoding.tensors import Array
from secagg.errors import RoundAborted
from secagg.fl.algorithms.base import merge_results
from secagg.fl.algorithms.fedavg import FedAvg
from secagg.fl.rounds.results import AggregationResult
from secagg.protocol.messages import Phase


class RobustAlgorithm(FedAvg):
    """FedAvg with a robust rule in place of the mean. It tolerates `aggregation.poisoned` rows."""

    @abstractmethod
    def combine_rows(self, rows: Array) -> Array:
        """Apply the rule.

        Args:
            rows: The changes, with the shape [rows, values].

        Returns:
            One change.
        """

    def combine_results(self, results: list[AggregationResult]) -> AggregationResult:
        settings = self.config.aggregation
        if len(results) < settings.min_row_count:
            cause = f"too few groups finished for {settings.algorithm}"
            raise RoundAborted(Phase.UNMASK, len(results), settings.min_row_count, cause)
        mean = {}
        for key in results[0].mean:
            rows = np.stack([result.mean[key] for result in results])
            mean[key] = (
                self.combine_rows(rows) if key == "update" else np.asarray(np.sort(rows, axis=0)[len(rows) // 2])
            )
        norm = sorted(result.norm for result in results)[-1 - settings.poisoned]  # no poisoned group sets the scale
        return merge_results(results, mean, error_bound=None, norm=norm)


class TrimmedMean(RobustAlgorithm):
    """Each coordinate's mean, without its `poisoned` highest and lowest values (Yin et al., 2018)."""

    def combine_rows(self, rows: Array) -> Array:
        return _compute_trimmed_mean(rows, self.config.aggregation.poisoned)


class Median(RobustAlgorithm):
    """Each coordinate's median."""

    def combine_rows(self, rows: Array) -> Array:
        return _compute_trimmed_mean(rows, (len(rows) - 1) // 2)


class Krum(RobustAlgorithm):
    """The mean without the `poisoned` rows that are farthest from their nearest peers (Blanchard et al., 2017)."""

    def combine_rows(self, rows: Array) -> Array:
        kept_count = len(rows) - self.config.aggregation.poisoned
        products = rows.astype(np.float64) @ rows.T
        distances = np.diag(products)[:, None] + np.diag(products) - 2 * products
        scores = np.sort(distances, axis=1)[:, 1 : kept_count - 1].sum(axis=1)
        return np.asarray(rows[np.argsort(scores)[:kept_count]].mean(axis=0))


def _compute_trimmed_mean(rows: Array, trim_count: int) -> Array:
    return np.asarray(np.sort(rows, axis=0)[trim_count : len(rows) - trim_count].mean(axis=0))
