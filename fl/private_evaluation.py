"""Loss and accuracy under record-level DP, from bounded terms of each test record (specs/statistics.md §6)."""

import math
from statistics import NormalDist

import numpy as np

from secagg.encoding.tensors import Array
from secagg.fl.accuracy import count_correct
from secagg.fl.batches import Batch
from secagg.fl.step import get_logits, run_batch
from secagg.fl.task import Task

EVALUATION_TERM_COUNT = 4
_Z_95 = NormalDist().inv_cdf(0.975)
_MIN_COUNT_DEVIATIONS = 4  # a smaller noisy count may stand for no records at all


def compute_evaluation_terms(task: Task, max_loss: float, record: Batch) -> Array:
    """Return 1 and the loss, then 1 and the accuracy if it is defined, each scaled to [-1, 1]. NaN is `max_loss`."""
    result = run_batch(task, record)
    loss = float(result.loss)
    correct_count, prediction_count = count_correct(get_logits(result.outputs), result.targets, loss) or (0, 0)
    accuracy_term = (2 * correct_count - prediction_count) / max(prediction_count, 1)
    return np.array([1, 2 * max(np.fmin(loss / max_loss, 1), 0) - 1, prediction_count > 0, accuracy_term])


def estimate_metrics(sums: Array, max_loss: float, noise_deviation: float) -> dict[str, float]:
    """Return "loss" and "accuracy" where there are enough records, each with the half-width of its 95% interval."""
    metrics = {}
    for name, scale, (count, total) in zip(("loss", "accuracy"), (max_loss, 1), sums.reshape(2, 2), strict=True):
        if count > _MIN_COUNT_DEVIATIONS * noise_deviation:
            mean = min(max(total / count, -1), 1)
            metrics[name] = float(scale * (mean + 1) / 2)
            metrics[f"{name}_margin"] = float(_Z_95 * scale / 2 * noise_deviation * math.hypot(1, mean) / count)
    return metrics
