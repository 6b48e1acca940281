"""The leakage audit: run gradient inversion on each view that a server may have, and score the reconstructions."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, TensorDataset

from secagg.encoding.tensors import Array
from secagg.errors import InputError
from secagg.fl.batches import get_device
from secagg.fl.data import get_record_count, is_split, load_records
from secagg.fl.leakage.inversion import compute_gradient, invert_gradient
from secagg.fl.leakage.result import LeakageResult, Reconstruction
from secagg.fl.leakage.server_view import capture_server_view
from secagg.fl.model_state import ModelState
from secagg.fl.partition import get_labels
from secagg.fl.task import Task
from secagg.validation import validate_int

__all__ = ["LeakageResult", "Reconstruction", "audit"]

MAX_SCORED_SITES = 5
# Holdout examples belong to no site. They are the baseline for the rank.
_MAX_HOLDOUT_COUNT = 500
_MIN_HOLDOUT_COUNT = 10


def audit(
    task: Task, *, sites: int = 5, examples: int = 1, epsilon: float = 3.0, steps: int = 300, seed: int = 0
) -> LeakageResult:
    """Try to reconstruct training examples from a plain update, a masked upload, a secure sum and a DP sum.

    Each site sends one gradient. The attacker knows the model and the targets.

    Args:
        task: The model, the loss and the training data. The model is not modified.
        sites: The number of sites in a sum.
        examples: The number of examples in each site's gradient.
        epsilon: The ε that the one DP sum spends, at δ = 1e-5.
        steps: The number of optimizer steps in each attack.
        seed: The seed for the choice of examples and the attack. It does not affect masks or noise.

    Returns:
        The reconstructions and their scores.

    Raises:
        InputError: An argument is out of range, or `task` has too few examples, inputs that are not floating-point,
            or no usable gradient.
    """
    sites = validate_int(sites, "sites", 1, 1000)
    examples = validate_int(examples, "examples", 1, 1000)
    steps = validate_int(steps, "steps", 1)
    rng = np.random.default_rng(validate_int(seed, "seed"))
    task = replace(task, model=copy.deepcopy(task.model).eval())

    member_count = sites * examples
    inputs, targets = _sample_examples(task, member_count, rng)
    min_input = float(inputs.min())
    max_input = float(inputs.max())
    input_range = max_input - min_input
    site_slices = [slice(start, start + examples) for start in range(0, member_count, examples)]
    updates = [compute_gradient(task, inputs[rows], targets[rows]).float().numpy(force=True) for rows in site_slices]
    if not (min_input < max_input and np.isfinite(np.stack(updates)).all() and np.any(updates)):
        raise InputError("there is nothing to invert: the inputs are all equal, or the gradients zero or not finite")
    server_view = capture_server_view(updates, epsilon)

    def scale_inputs(values: Tensor) -> Tensor:
        return ((values - min_input) / input_range).float().cpu()

    scored_slices = site_slices[:MAX_SCORED_SITES]
    scored_count = scored_slices[-1].stop
    scaled_inputs = scale_inputs(inputs)
    classes = torch.from_numpy(get_labels(TensorDataset(inputs, targets)))
    holdout_inputs = scaled_inputs[member_count:]
    holdout_classes = classes[member_count:]

    def attack_view(gradients: Sequence[Array], slices: list[slice]) -> Reconstruction:
        """Invert each of `gradients`, which was computed from the examples in the corresponding slice."""
        scores = []
        for gradient, rows in zip(gradients, slices, strict=False):
            initial = torch.tensor(min_input + input_range * rng.uniform(0.2, 0.4, inputs[rows].shape)).to(inputs)
            candidates = scale_inputs(
                invert_gradient(task, torch.tensor(gradient), targets[rows], initial, (min_input, max_input), steps)
            )
            for index in range(rows.start, min(rows.stop, scored_count)):
                same_class = holdout_inputs[holdout_classes == classes[index]]
                holdout = same_class if len(same_class) >= _MIN_HOLDOUT_COUNT else holdout_inputs
                scores.append(_score_candidates(candidates, scaled_inputs[index], holdout))
        return Reconstruction(*map(np.array, zip(*scores, strict=True)))

    views = {
        "plain update": attack_view(updates, scored_slices),
        "masked upload": attack_view(server_view.masked_uploads, scored_slices),
        "secure sum": attack_view([server_view.secure_mean], [slice(0, member_count)]),
        "DP sum": attack_view([server_view.private_mean], [slice(0, member_count)]),
        "chance": attack_view([rng.standard_normal(len(updates[0])) for _ in scored_slices], scored_slices),
    }
    return LeakageResult(scaled_inputs[:scored_count].numpy(), views, server_view.privacy)


def _sample_examples(task: Task, member_count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return the inputs and targets of `member_count` examples for the sites, followed by the holdout examples."""
    if not task.train or not ModelState.from_module(task.model).trainable:
        raise InputError("the audit needs a task with `train`, and a model with trainable parameters")
    shards: Any = task.train
    data = ConcatDataset(shards) if is_split(shards) else shards
    record_count = get_record_count(data)
    if record_count < member_count + _MIN_HOLDOUT_COUNT:
        raise InputError(f"the audit needs {member_count + _MIN_HOLDOUT_COUNT} examples; the task has {record_count}")
    indices = rng.choice(record_count, min(record_count, member_count + _MAX_HOLDOUT_COUNT), replace=False)
    batch = load_records(data, indices, get_device(task.model))
    if not (isinstance(batch, tuple | list) and len(batch) == 2 and all(isinstance(part, Tensor) for part in batch)):
        raise InputError("gradient inversion needs records that are pairs of an input tensor and a target")
    inputs, targets = batch
    if not inputs.is_floating_point():
        raise InputError(f"gradient inversion needs floating-point inputs, not {inputs.dtype}")
    return inputs, targets


def _score_candidates(candidates: Tensor, original: Tensor, holdout: Tensor) -> tuple[Array, float, float, float]:
    """Return the candidate most similar to `original`, with its error, correlation and rank.

    Each holdout example is also scored by its best candidate, so that more candidates alone do not improve the rank.
    """
    references = torch.cat([original[None], holdout])
    correlations, best_indices = (_standardize_rows(references) @ _standardize_rows(candidates).T).max(1)
    best_candidate = candidates[best_indices[0]]
    error = (best_candidate - original).square().mean().sqrt()
    rank = float((correlations[1:] - correlations[0]).sign().mean() + 1) / 2
    return best_candidate.numpy(), float(error), float(correlations[0]), rank


def _standardize_rows(batch: Tensor) -> Tensor:
    """Flatten each example to zero mean and unit norm, so that a dot product is a correlation."""
    rows = batch.reshape(len(batch), -1)
    return nn.functional.normalize(rows - rows.mean(1, keepdim=True))
