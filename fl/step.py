"""From a batch to its loss: how the model is called, and which loss applies."""

import inspect
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor, nn

from secagg.errors import InputError
from secagg.fl.batches import Batch, RaggedBatch, get_target_key, get_targets
from secagg.fl.task import Task, TaskError


class BatchResult(NamedTuple):
    """`outputs` and `targets` are None if the task's `batch_loss` returns the loss alone."""

    loss: Tensor
    outputs: Any = None
    targets: Any = None


class _Signature(NamedTuple):
    names: frozenset[str]
    required_names: frozenset[str]
    has_keywords: bool


def compute_loss(task: Task, batch: Batch) -> Tensor:
    """Return the mean loss of `batch`. No branch depends on a tensor's values, so it can run under `vmap`."""
    if not isinstance(batch, RaggedBatch):
        return run_batch(task, batch).loss
    losses = [count * run_batch(task, part).loss for count, part in zip(batch.row_counts, batch.parts, strict=True)]
    return sum(losses[1:], losses[0]) / sum(batch.row_counts)


def run_batch(task: Task, batch: Batch) -> BatchResult:
    """Return the mean loss of `batch`, with the model's outputs and the targets."""
    if task.batch_loss:
        result = task.batch_loss(task.model, batch)
        loss, outputs, targets = result if isinstance(result, tuple) and len(result) == 3 else (result, None, None)
    else:
        outputs, targets = run_model(task.model, batch)
        loss = _apply_loss(task, outputs, targets)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TaskError(f"the task's loss must be a tensor with one value, the mean over the batch, not {found}")
    return BatchResult(loss.reshape(()) if loss.ndim else loss, outputs, targets)


def run_model(model: nn.Module, batch: Batch) -> tuple[Any, Any]:
    """Return the model's outputs for `batch`, and its targets or None."""
    targets = get_targets(batch)
    if isinstance(batch, Mapping):
        return _call_with_mapping(model, batch), targets
    if not isinstance(batch, tuple | list):
        return model(batch), None
    if len(batch) > 2:
        return model(*batch[:-1]), targets
    inputs = batch[0]
    if isinstance(inputs, Tensor):
        return model(inputs), targets
    signature = _get_signature(model)
    if isinstance(inputs, Mapping) and signature.names & inputs.keys() and signature.required_names <= inputs.keys():
        return model(**inputs), targets
    if isinstance(inputs, tuple | list) and len(signature.required_names) > 1:
        return model(*inputs), targets
    return model(inputs), targets


def get_logits(outputs: Any) -> Any:
    """Return the `logits` of `outputs` if it has them, and otherwise `outputs`."""
    logits = _get_field(outputs, "logits")
    return outputs if logits is None else logits


def validate_record_level_step(task: Task) -> None:
    """Raise `InputError` if `task` has a step that record-level DP would not run."""
    for name in ("fit", "optimizer"):
        if getattr(task, name):
            raise InputError(
                f"the task has its own `{name}`, which record-level DP cannot run: there, a site computes per-record "
                f"gradients and the coordinator takes the step. Remove `{name}`, or use `unit: client`"
            )


def _apply_loss(task: Task, outputs: Any, targets: Any) -> Any:
    if task.loss is nn.functional.cross_entropy:
        if (own_loss := _get_field(outputs, "loss")) is not None:
            return own_loss
        if targets is None and isinstance(outputs, Tensor) and not outputs.ndim:
            return outputs
        if targets is None:
            raise TaskError(
                "the batch has no targets and the model returns no `loss`: "
                "use (input, target) rows or a `labels` key, or give the task a `batch_loss`"
            )
        _validate_class_logits(get_logits(outputs), targets)
    # torch's own losses take only tensors. A user's function gets the outputs as they are.
    is_torch_loss = str(getattr(task.loss, "__module__", "")).startswith("torch.")
    return task.loss(get_logits(outputs) if is_torch_loss else outputs, targets)


def _validate_class_logits(logits: Any, targets: Any) -> None:
    """With one output for each record, torch's cross-entropy is always 0, or treats the records as the classes."""
    if isinstance(logits, Tensor) and isinstance(targets, Tensor) and logits.shape[1:2] in ((), (1,)) and targets.ndim:
        raise TaskError(
            "the default loss is the cross-entropy, which needs an output for each class, and the model has one "
            "output for each record: give the task a `loss`, such as binary_cross_entropy_with_logits or mse_loss"
        )


def _get_field(outputs: Any, name: str) -> Any:
    if isinstance(outputs, Tensor):
        return None
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def _call_with_mapping(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    signature = _get_signature(model)
    if len(signature.required_names) == 1 and not signature.required_names & batch.keys():
        return model(batch)
    keywords = {key: value for key, value in batch.items() if key in signature.names or not _is_text(value)}
    if (target_key := get_target_key(keywords)) and target_key not in signature.names:
        targets = keywords.pop(target_key)
        if "labels" in signature.names or signature.has_keywords:  # Hugging Face data sets say "label"
            keywords["labels"] = targets
    return model(**keywords)


def _is_text(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def _get_signature(model: nn.Module) -> _Signature:
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper, like DataParallel, takes any arguments
    if isinstance(model, nn.DataParallel):
        return _get_signature(model.module)
    signature = _inspect_forward(type(model).forward)
    if not signature.names and hasattr(model, "get_base_model"):  # PEFT, without a task type
        return _get_signature(model.get_base_model())  # type: ignore[operator]
    return signature


@lru_cache(maxsize=64)
def _inspect_forward(forward: Any) -> _Signature:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    named = [item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
    return _Signature(
        frozenset(item.name for item in named),
        frozenset(item.name for item in named if item.default is item.empty),
        any(item.kind is item.VAR_KEYWORD for item in parameters),
    )
