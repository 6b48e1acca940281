"""The heterogeneity gap of the sites' data: Γ = L* − Σ (nₖ/n)·Lₖ*, where each L* is a minimum training loss."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from secagg.errors import InputError
from secagg.fl.batches import get_device
from secagg.fl.data import Data, get_record_count, iterate_counted_batches
from secagg.fl.gap import HeterogeneityGap
from secagg.fl.model_copy import copy_model
from secagg.fl.model_state import ModelState
from secagg.fl.step import compute_loss
from secagg.fl.task import Task
from secagg.validation import validate_int

__all__ = ["HeterogeneityGap", "heterogeneity_gap"]

DEFAULT_PASSES = 100
_BATCH_SIZE = 1024


def heterogeneity_gap(task: Task, shards: Sequence[Data], passes: int = DEFAULT_PASSES) -> HeterogeneityGap:
    """Fit one model to all shards and one to each shard, and compare their training losses.

    Args:
        task: The model and the loss. Every fit runs L-BFGS on a copy of the model, from the same weights.
        shards: Each site's training data. Empty shards are ignored.
        passes: The approximate maximum number of passes over the data in each fit. At least 2.

    Returns:
        The losses, and Γ as `gamma`.

    Raises:
        InputError: `passes` is out of range, or every shard is empty.
    """
    passes = validate_int(passes, "passes", 2)
    shards = [shard for shard in shards if get_record_count(shard)]
    if not shards:
        raise InputError("the heterogeneity gap needs at least one shard with examples")
    shared_loss, has_converged = _fit_model(task, shards, passes)
    site_losses, site_convergence = zip(*(_fit_model(task, [shard], passes) for shard in shards), strict=True)
    separate_loss = float(np.average(site_losses, weights=[get_record_count(shard) for shard in shards]))
    return HeterogeneityGap(shared_loss, separate_loss, has_converged and all(site_convergence))


def _fit_model(task: Task, shards: Sequence[Data], passes: int) -> tuple[float, bool]:
    """Return the minimum loss that L-BFGS reached on `shards`, and whether it converged."""
    model = copy_model(task.model).eval()  # Without dropout, the loss is deterministic.
    task = replace(task, model=model)
    optimizer = torch.optim.LBFGS(
        ModelState.from_module(model).trainable.values(),
        max_iter=passes,
        max_eval=passes,
        history_size=10,
        line_search_fn="strong_wolfe",
    )
    total_count = sum(map(get_record_count, shards))
    losses: list[float] = []

    def compute_total_loss() -> float:
        optimizer.zero_grad()
        total_loss = 0.0
        for shard in shards:
            for record_count, batch in iterate_counted_batches(shard, _BATCH_SIZE, get_device(model)):
                loss = compute_loss(task, batch) * (record_count / total_count)
                loss.backward()  # type: ignore[no-untyped-call]
                total_loss += loss.item()
        losses.append(total_loss)
        return total_loss

    optimizer.step(compute_total_loss)  # type: ignore[no-untyped-call]
    has_converged = len(losses) < passes and math.isfinite(losses[-1])
    return min(losses), has_converged
