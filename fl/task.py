"""The user's model, data and step, and where they come from."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from secagg.encoding.tensors import Array
from secagg.errors import InputError, SecAggError
from secagg.fl.batches import Batch
from secagg.fl.config.references import import_reference
from secagg.fl.data import Data
from secagg.fl.metrics import Metric
from secagg.fl.training_round import TrainingRound
from secagg.fl.user_code import find_user_location


class TaskError(InputError):
    """A task's model, data, step or metric failed. If it raised an exception, that is the `__cause__`."""


@dataclass(frozen=True, repr=False)
class Task:
    """A model, its data and its step, as a `--task` function returns them.

    Attributes:
        model: The model, with its initial weights.
        train: A site's data set, iterable data set or `DataLoader`. A simulation splits it among the sites, unless it
            is already a list with one for each.
        test: The held-out data on which the model is evaluated, if any.
        loss: The mean loss of a batch, from the model's outputs and the targets. By default, the `loss` in the
            model's outputs, or else the cross-entropy.
        batch_loss: Replaces the forward pass and `loss`. From the model and a batch, it returns the mean loss, or
            (loss, outputs, targets) if accuracy and metrics are to be computed.
        optimizer: From the model and the round, it returns an optimizer, or an optimizer and a scheduler that is
            stepped after each batch.
        fit: Replaces local training. It trains the model that it receives in place, and may return the mean loss.
        metrics: The `secagg.fl.metrics.Metric` or torchmetrics object for each name.
        groups: An identifier for each record of `train`, such as its patient, or a list of them for each site.
        statistics: The names of buffers that training changes, other than a normalization layer's.

    Raises:
        InputError: Both `optimizer` and `fit` are given, or a field has the wrong type.
    """

    model: nn.Module
    train: Data | Sequence[Data] | None = None
    test: Data | Sequence[Data] | None = None
    loss: Callable[[Any, Any], Tensor] = nn.functional.cross_entropy
    _: KW_ONLY
    batch_loss: Callable[[Any, Batch], Tensor | tuple[Tensor, Any, Any]] | None = None
    optimizer: Callable[[Any, TrainingRound], Optimizer | tuple[Optimizer, LRScheduler]] | None = None
    fit: Callable[[Any, TrainingRound], float | None] | None = None
    metrics: Mapping[str, Metric | nn.Module] = field(default_factory=dict)
    groups: Sequence[Any] | Array | Tensor | None = None
    statistics: Collection[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise InputError(f"the task's `model` must be a torch.nn.Module instance, not {self.model!r:.60}")
        if isinstance(self.loss, type) or not callable(self.loss):
            raise InputError(f"the task's `loss` must be a function or a loss instance, not {self.loss!r:.60}")
        if not isinstance(self.metrics, Mapping | nn.ModuleDict):
            raise InputError(f"the task's `metrics` must map names to metrics, not be a {type(self.metrics).__name__}")
        for name in ("train", "test"):
            data = getattr(self, name)
            if isinstance(data, tuple) and len(data) == 2 and all(hasattr(item, "shape") for item in data):
                raise InputError(f"the task's `{name}` is a pair of arrays: pass TensorDataset(inputs, targets)")
        for name in ("batch_loss", "optimizer", "fit"):
            function = getattr(self, name)
            is_optimizer_class = isinstance(function, type) and issubclass(function, Optimizer)
            if function is not None and (is_optimizer_class or not callable(function)):
                raise InputError(
                    f"the task's `{name}` must be a function of the model and the "
                    f"{'batch' if name == 'batch_loss' else 'round'}, not {function!r:.60}"
                )
        if self.fit and self.optimizer:
            raise InputError("a task with `fit` creates its own optimizer there: remove `optimizer`")


@contextmanager
def report_task_errors(activity: str) -> Iterator[None]:
    """Raise `TaskError` for an exception of the user's code. A failed device keeps its type, since it ends a study."""
    try:
        yield
    except SecAggError, torch.AcceleratorError:
        raise
    except Exception as error:
        message = f"{activity} failed in the task with {type(error).__name__}: {error!s:.500}"
        location = find_user_location(error)
        raise TaskError(f"{message} ({location})" if location else message) from error


def load_task(reference: str, arguments: Mapping[str, str] | None = None) -> Task:
    """Call `module:function`, with `arguments`, and return its task."""
    function = import_reference(reference, "task", "function")
    try:
        inspect.signature(function).bind(**(arguments or {}))
    except TypeError as error:
        raise InputError(f"the arguments do not fit the task {reference}: {error}") from None
    task = function(**(arguments or {}))
    if not isinstance(task, Task):
        raise InputError(f"{reference} must return a secagg.fl.Task that holds a torch.nn.Module")
    return task
