"""Accuracy, for the batches whose outputs are known to be class scores for their targets."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from secagg.fl.metrics import IGNORED_TARGET

_LOSS_TOLERANCE = 1e-4  # relative
_HALF_PRECISION_LOSS_TOLERANCE = 0.02


def count_correct(logits: Any, targets: Any, loss: float) -> tuple[int, int] | None:
    """Return the numbers of correct and of all predictions, or None if accuracy has no certain meaning.

    Shapes decide for [batch, class, ...] logits. One logit may be a regression, and a sequence's targets may be
    shifted, so such a reading counts only if its cross-entropy is the batch's `loss`.
    """
    if not isinstance(logits, Tensor) or not isinstance(targets, Tensor) or not logits.is_floating_point():
        return None
    if (targets.long() == IGNORED_TARGET).all():
        return 0, 0
    readings = [reading for reading in _iterate_readings(logits, targets) if _are_classes(*reading[:2])]
    if len(readings) != 1 or not readings[0][2]:
        errors = [abs(float(nn.functional.cross_entropy(rows.float(), ids.long())) - loss) for rows, ids, _ in readings]
        tolerance = _LOSS_TOLERANCE if logits.itemsize > 2 else _HALF_PRECISION_LOSS_TOLERANCE
        if min(errors, default=math.inf) <= tolerance * loss + 1e-6:
            readings = [readings[errors.index(min(errors))]]
        else:  # under another loss, a square image with as many classes as rows is still [batch, class, ...]
            readings = [reading for reading in readings if reading[2] and logits.ndim > 3]
    if not readings:
        return None
    scores, classes, _ = readings[0]
    return int((scores.argmax(dim=1) == classes).sum()), int((classes.long() != IGNORED_TARGET).sum())


def _iterate_readings(logits: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor, bool]]:
    """Yield scores with the classes in dimension 1, their targets, and whether the shapes alone imply this reading."""
    if logits.numel() == targets.numel():
        yield torch.stack([torch.zeros_like(logits.flatten()), logits.flatten()], dim=1), targets.flatten(), False
    elif logits.ndim == targets.ndim + 1 and not targets.is_floating_point():
        if logits.shape[:1] + logits.shape[2:] == targets.shape:
            yield logits, targets, True
        if logits.ndim > 2 and logits.shape[:-1] == targets.shape:
            yield logits.flatten(0, -2), targets.flatten(), False
            if targets.shape[1] > 1:  # a causal language model predicts the next token
                yield logits[:, :-1].flatten(0, -2), targets[:, 1:].flatten(), False


def _are_classes(scores: Tensor, targets: Tensor) -> bool:
    classes = targets.long()
    is_valid = (classes == targets) & (classes >= 0) & (classes < scores.shape[1])
    return bool((is_valid | (classes == IGNORED_TARGET)).all())
