"""A training site's answer to a round of normalization, or of evaluation with noise (specs/statistics.md §6)."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch

from secagg.dp import Clock, FixedTimeStep
from secagg.dp.mechanisms.statistic import Statistic
from secagg.encoding.base import Update
from secagg.errors import PolicyViolation
from secagg.fl.batches import get_device
from secagg.fl.client.round_checks import validate_reply_time
from secagg.fl.client.scan_steps import ScanProfile, ScanSteps, TermFunction, sum_record_terms
from secagg.fl.config.site_policy import BudgetSettings
from secagg.fl.data import Data, is_indexable, iterate_counted_batches
from secagg.fl.evaluation import DEFAULT_BATCH_SIZE
from secagg.fl.modes import evaluation_mode
from secagg.fl.normalization import compute_normalization_terms, count_normalization_terms, find_normalization
from secagg.fl.private_evaluation import EVALUATION_TERM_COUNT, compute_evaluation_terms
from secagg.fl.rounds.train import RoundConfig
from secagg.fl.task import Task, report_task_errors
from secagg.protocol.rounds import Round
from secagg.protocol.store import Store


def create_scan_steps(
    task: Task, train: Data, budget: BudgetSettings, store: Store, clock: Clock
) -> dict[str, ScanSteps]:
    """Return the steps for "normalize" and "evaluate", as far as the task has them.

    Raises:
        InputError: The data does not fit such a step.
    """
    steps = {}
    if layer := find_normalization(task.model):
        compute_terms = partial(compute_normalization_terms, task, layer)
        steps["normalize"] = ScanSteps(task, train, "the training set", compute_terms, budget, store, clock)
    if task.test is not None and is_indexable(task.test):
        compute_terms = partial(compute_evaluation_terms, task, 1.0)
        steps["evaluate"] = ScanSteps(task, task.test, "the test set", compute_terms, budget, store, clock)
    return steps


def create_statistic_update(
    task: Task,
    train: Data,
    secure_round: Round,
    round_config: RoundConfig,
    context: bytes,
    steps: Mapping[str, ScanSteps],
) -> Update | FixedTimeStep:
    """Return the update or, with `steps`, the timed step. The task's model must already hold the round's weights.

    Raises:
        PolicyViolation: The task or the round's encoding does not fit the request. No record decides this.
    """
    data: Data
    compute_terms: TermFunction
    if round_config.normalize and (layer := find_normalization(task.model)):
        purpose, data, term_count = "normalize", train, count_normalization_terms(layer)
        compute_terms = partial(compute_normalization_terms, task, layer)
    elif round_config.evaluate and task.test is not None and is_indexable(task.test):
        purpose, data, term_count = "evaluate", task.test, EVALUATION_TERM_COUNT
        compute_terms = partial(compute_evaluation_terms, task, round_config.max_loss)
    else:
        raise PolicyViolation("the round asks for statistics, and this task has no Normalize layer or test set for it")
    encoding = secure_round.encoding
    if not isinstance(encoding, Statistic):
        if steps:
            raise PolicyViolation(f"the round asks for statistics, but its encoding is {encoding.kind!r}")
        with report_task_errors("normalization"), torch.no_grad(), evaluation_mode(task.model):
            batches = iterate_counted_batches(data, DEFAULT_BATCH_SIZE, get_device(task.model))
            sums = sum((compute_terms(batch).sum(axis=0) for _, batch in batches), np.zeros(term_count))
        return Update(sums, context=context)
    if encoding.layout.float_count != term_count or not encoding.covers_sensitivity(term_count):
        raise PolicyViolation(f"the round's layout or noise is not that of {term_count} terms for each record")
    if not steps:
        return Update(sum_record_terms(task, data, compute_terms, term_count, Clock(), ScanProfile()), context=context)
    step = steps[purpose].create_step(secure_round, compute_terms, term_count, context)
    validate_reply_time(step, round_config)
    return step
