"""What local training changed in a model, as the arrays of an upload."""

import math

import numpy as np
from torch import Tensor

from secagg.encoding.tensors import Array
from secagg.errors import InputError
from secagg.fl.model_state import ModelState, find_tensor_name


def flatten_variables(state: ModelState[Tensor]) -> dict[str, Array]:
    """Return a copy of the variables, under the names that their changes have in an upload."""
    return {
        "update": state.flatten_trainable(),
        "statistics": state.flatten_statistics(),
        "counters": state.flatten_counters(),
    }


def compute_change(initial: dict[str, Array], state: ModelState[Tensor]) -> dict[str, Array]:
    """Return `flatten_variables(state)` minus `initial`, whose "update" is overwritten to save a copy of the model."""
    changes = {"statistics": state.flatten_statistics(), "counters": state.flatten_counters()}
    is_unchanged = changes["statistics"] == initial["statistics"]  # an infinite value has no difference
    if len(indices := np.flatnonzero(np.isinf(initial["statistics"]) & ~is_unchanged)):  # as in a quantization observer
        raise InputError(
            f"the running statistic {find_tensor_name(state.statistics, int(indices[0]))!r} starts at infinity, so its "
            "change cannot be averaged: run the model on one batch in the coordinator's task function"
        )
    with np.errstate(invalid="ignore"):
        for key, values in changes.items():
            values -= initial[key]
    changes["statistics"][is_unchanged] = 0
    return {"update": state.compute_trainable_change(initial["update"])} | changes


def validate_change(
    values: dict[str, Array], state: ModelState[Tensor], mask: Array | None, bound: float = math.inf
) -> None:
    """Raise `InputError` for a value that the round cannot carry, with the name that its tensor has in the model.

    Args:
        values: The upload.
        state: The model's names and shapes.
        mask: Which trainable values "update" holds, or None for all.
        bound: The maximum magnitude in "update".
    """
    for key, tensors, limit in (("update", state.trainable, bound), ("statistics", state.statistics, math.inf)):
        change = values[key]
        magnitude = float(np.maximum(change.max(initial=0), -change.min(initial=0)))
        if math.isfinite(magnitude) and magnitude <= limit:
            continue
        index = int(np.abs(change).argmax())  # that of the first NaN, if there is one
        if key == "update" and mask is not None:
            index = int(np.flatnonzero(mask)[index])
        name = find_tensor_name(tensors, index)
        if math.isfinite(magnitude):
            raise InputError(
                f"the change of the tensor {name!r} exceeds the bound {bound:g}: lower local_training.learning_rate, "
                "or raise security.secure_aggregation.bound"
            )
        raise InputError(f"the tensor {name!r} holds NaN or infinity after training")
