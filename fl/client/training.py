"""Local training: some epochs over a site's own data, with the built-in step or the task's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from secagg.errors import InputError
from secagg.fl.batches import Batch, get_device
from secagg.fl.client.sgd import Sgd
from secagg.fl.data import Data, get_batch_count, iterate_batches
from secagg.fl.modes import training_mode
from secagg.fl.partition import get_labels
from secagg.fl.rounds.train import RoundConfig
from secagg.fl.step import compute_loss, get_logits
from secagg.fl.task import Task, TaskError, report_task_errors
from secagg.fl.training_round import TrainingRound

_DEFAULT_ADAM_MOMENTUM = 0.9
_OWN_MODEL_ADVICE = "use the model that it receives, since a site may train a copy"


def validate_round_for_task(task: Task, round_config: RoundConfig) -> None:
    """Raise `InputError` for a setting that the task's own step would ignore. No data is read."""
    if task.fit and round_config.proximal_mu:
        raise InputError("FedProx changes the built-in step, which the task's `fit` replaces: use FedAvg")
    if round_config.training.balance_classes and (task.fit or task.batch_loss):
        raise InputError("balance_classes changes the built-in loss, which the task's `fit` or `batch_loss` replaces")


def train_epochs(
    task: Task, data: Data, round_config: RoundConfig, should_stop: Callable[[int], bool]
) -> tuple[int, float]:
    """Train the task's model in place, for at least one step. Return the step count and the mean loss."""
    validate_round_for_task(task, round_config)
    _validate_loss_parameters(task)
    settings = round_config.training
    with report_task_errors("training"), training_mode(task.model):
        task.model.zero_grad()
        loop = _Loop(_balance_classes(task, data) if settings.balance_classes else task, should_stop)
        training_round = TrainingRound(
            number=round_config.round,
            learning_rate=settings.get_learning_rate(round_config.round),
            settings=settings,
            data=data,
            batch_count=settings.epochs * get_batch_count(data, settings.batch_size),
            batches=loop.iterate_epochs(data, settings.batch_size, settings.epochs),
            compute_loss=loop.compute_loss,
            should_stop=loop.count_own_step,
        )
        if not task.fit:
            _run_steps(task, training_round, round_config.proximal_mu)
            return loop.step_count, loop.get_mean_loss()
        loss = _run_fit(task.fit, task.model, training_round, loop)
    if round_config.per_step and not loop.step_count:
        raise TaskError("FedNova needs the step count, so the task's `fit` must use `batches` or call `should_stop`")
    return max(loop.step_count, 1), loss


class _Loop:
    """Counts the steps and losses of one round, whoever runs the loop."""

    def __init__(self, task: Task, should_stop: Callable[[int], bool]) -> None:
        self.loss_count = 0
        self._task = task
        self._should_stop = should_stop
        self._batch_count = 0
        self._own_step_count = 0
        self._total_loss: Tensor | float = 0.0

    @property
    def step_count(self) -> int:
        return max(self._batch_count, self._own_step_count)

    def iterate_epochs(self, data: Data, batch_size: int, epochs: int) -> Iterator[Batch]:
        rng = np.random.default_rng()
        device = get_device(self._task.model)
        for epoch in range(epochs):
            previous_count = self._batch_count
            for batch in iterate_batches(data, batch_size, device, rng):
                self._batch_count += 1
                yield batch
                if self._should_stop(self.step_count):
                    return
            if self._batch_count == previous_count:
                raise TaskError(
                    f"the data gave no batch in epoch {epoch + 1}: it can be read only once, "
                    "or its loader has drop_last and fewer records than one batch"
                )

    def count_own_step(self) -> bool:
        self._own_step_count += 1
        return self._should_stop(self.step_count)

    def compute_loss(self, batch: Batch) -> Tensor:
        loss = compute_loss(self._task, batch)
        self.loss_count += 1
        # Reading a value from a GPU would wait for it in every step.
        self._total_loss += loss.item() if loss.is_cpu else loss.detach().float()
        return loss

    def get_mean_loss(self) -> float:
        return float(self._total_loss) / self.loss_count if self.loss_count else math.nan


def _validate_loss_parameters(task: Task) -> None:
    parameters = _list_trainable(task.loss) if isinstance(task.loss, nn.Module) else []
    if parameters and not set(parameters) <= set(task.model.parameters()):
        raise TaskError(
            "the task's `loss` has trainable parameters that would never be averaged: freeze them with "
            "requires_grad_(False), or make the loss a part of the model and call it in `batch_loss`"
        )


def _run_fit(
    fit: Callable[[Any, TrainingRound], object], model: nn.Module, training_round: TrainingRound, loop: _Loop
) -> float:
    parameters = _list_trainable(model)
    initial_values = [parameter.detach().clone() for parameter in parameters]
    initial_versions = _get_versions(model)
    loss = fit(model, training_round)
    if all(map(torch.equal, parameters, initial_values, strict=True)) and _get_versions(model) == initial_versions:
        # A GradScaler skips the steps whose gradients overflow, so only finite ones show a missing step.
        gradients = [parameter.grad.to_dense() for parameter in parameters if parameter.grad is not None]
        has_unused_gradients = any(map(Tensor.any, gradients)) and all(item.isfinite().all() for item in gradients)
        if not loop.loss_count or has_unused_gradients:
            raise TaskError(f"the task's `fit` changed no parameter: step an optimizer, and {_OWN_MODEL_ADVICE}")
    if isinstance(loss, Tensor):
        return float(loss.detach().float().mean())
    return float(loss) if isinstance(loss, float | np.floating) else loop.get_mean_loss()


def _run_steps(task: Task, training_round: TrainingRound, proximal_mu: float) -> None:
    parameters = _list_trainable(task.model)
    optimizer, scheduler = _create_optimizer(task, parameters, training_round)
    global_values = [parameter.detach().clone() for parameter in parameters] if proximal_mu else []
    settings = training_round.settings
    needs_dense_gradients = not task.optimizer and (proximal_mu or settings.weight_decay or settings.optimizer != "SGD")
    for batch in training_round.batches:
        optimizer.zero_grad()
        training_round.compute_loss(batch).backward()  # type: ignore[no-untyped-call]
        for parameter in parameters if needs_dense_gradients else ():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        for parameter, global_value in zip(parameters, global_values, strict=False):  # FedProx's proximal term
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach() - global_value, alpha=proximal_mu)
        optimizer.step()
        if scheduler:
            scheduler.step()
    if all(parameter.grad is None for parameter in parameters):
        raise TaskError(
            f"the loss gave no parameter a gradient: do not detach it, and in `batch_loss`, {_OWN_MODEL_ADVICE}"
        )


def _create_optimizer(
    task: Task, parameters: list[nn.Parameter], training_round: TrainingRound
) -> tuple[Optimizer | Sgd, LRScheduler | None]:
    if task.optimizer:
        result = task.optimizer(task.model, training_round)
        optimizer, scheduler = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
        if not hasattr(optimizer, "param_groups") or isinstance(scheduler, Optimizer):
            raise TaskError(
                "the task's `optimizer` must return one optimizer, or an optimizer and a scheduler: "
                "for several optimizers, use `fit`"
            )
        optimized_ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if optimized_ids.isdisjoint(map(id, parameters)):
            raise TaskError(f"the task's `optimizer` holds no trainable parameter: {_OWN_MODEL_ADVICE}")
        return optimizer, scheduler
    if not parameters:
        raise TaskError("the model has no parameter that requires a gradient")
    settings = training_round.settings
    learning_rate = training_round.learning_rate
    if settings.optimizer == "Adam":
        betas = (settings.momentum or _DEFAULT_ADAM_MOMENTUM, 0.999)
        return torch.optim.Adam(parameters, learning_rate, betas, weight_decay=settings.weight_decay), None
    return Sgd(parameters, learning_rate, settings.momentum, settings.weight_decay), None


def _get_versions(model: nn.Module) -> list[int]:
    """Return torch's count of in-place operations on each parameter. A step with a learning rate of 0 raises it too."""
    return [parameter._version for parameter in model.parameters()]


def _list_trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _balance_classes(task: Task, data: Data) -> Task:
    """Add the site's log class frequencies to the logits, so that the model does not learn them."""
    class_counts = np.bincount(get_labels(data).clip(min=0))

    def compute_balanced_loss(outputs: Any, targets: Any) -> Tensor:
        logits = get_logits(outputs)
        has_classes = isinstance(targets, Tensor) and not targets.is_floating_point() and targets.ndim == 1
        if not (has_classes and isinstance(logits, Tensor) and logits.ndim == 2) or len(class_counts) > logits.shape[1]:
            raise InputError("balance_classes needs one class as each example's target, and a logit for each class")
        offsets = np.zeros(logits.shape[1])
        offsets[: len(class_counts)] = np.log1p(class_counts)
        return task.loss(logits + logits.new_tensor(offsets), targets)

    return replace(task, loss=compute_balanced_loss)
