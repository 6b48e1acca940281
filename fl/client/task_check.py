"""Start-up checks of a site's task. A private round cannot report a fault, so it must be found before one."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from secagg.dp import Clock
from secagg.errors import InputError
from secagg.fl.batches import Batch, get_device, list_tensors
from secagg.fl.client.model_sync import SiteModel
from secagg.fl.client.training import train_epochs
from secagg.fl.config.sections import LocalTraining
from secagg.fl.config.site_policy import BudgetSettings
from secagg.fl.data import CPU, Data, get_record_count, is_indexable, iterate_batches, load_records
from secagg.fl.model_serialization import copy_state_dict
from secagg.fl.rounds.train import RoundConfig
from secagg.fl.step import compute_loss
from secagg.fl.task import Task, TaskError, report_task_errors

_MAX_BATCH_VALUES = 1 << 22
_TRAINING_BATCH_SIZE = 32
_MAX_NAMED_RECORDS = 20
_WARM_UP_LEARNING_RATE = 1e-12
_TRIAL_LEARNING_RATE = 1e-4  # changes the weights, and does not diverge
NOISE_ERROR_PREFIX = "training could only yield noise, so no budget is spent"
_LATE_TRIAL_ROUND = 1000
_log = logging.getLogger(__name__)


def detect_statistics(task: Task, data: Data, model: SiteModel, budget: BudgetSettings | None) -> None:
    """Take two trial steps if a constant might change, since a moving average may only follow the first.

    Raises:
        InputError: Under a `budget`, training changes a constant. Reporting it would depend on the data.
    """
    constants = model.state.constants.values()
    has_buffers = not all(isinstance(constant, nn.Parameter) for constant in constants)
    needs_trial = (budget.unit == "client" and bool(constants)) if budget else has_buffers
    # Under a budget no later round can report a change, so a late round is tried too: it may unfreeze layers.
    trial_rounds = (1, _LATE_TRIAL_ROUND) if budget else (1,)

    def run_trial() -> None:
        for number in trial_rounds:
            trial_config = RoundConfig(round=number, training=LocalTraining(epochs=2, batch_size=2))
            train_epochs(task, data, trial_config, lambda step_count: step_count >= 2)

    changed_names = model.detect_statistics(run_trial if needs_trial else None)
    if changed_names and budget:
        raise InputError(
            f"training changes {', '.join(changed_names):.300}, which would never be averaged. Under a privacy "
            f"budget the task must declare such tensors: Task(..., statistics={changed_names!r:.300})"
        )


def validate_client_level_task(task: Task, data: Data, clock: Clock) -> tuple[float, float]:
    """Compute the gradients of one epoch, and leave the model as it was.

    Returns:
        The seconds of one batch, and of the epoch.

    Raises:
        InputError: An epoch fails, or gives NaN or no gradient, at each batch size tried.
    """
    if not get_record_count(data):
        _log.warning("this site has no records, so it contributes only noise")
        return 0.0, 0.0
    state = copy_state_dict(task.model)
    time_epoch = _time_fit if task.fit else _time_epoch
    errors = []
    try:
        for batch_size in _iterate_batch_sizes(data):
            try:
                with report_task_errors("training"):
                    return time_epoch(task, data, batch_size, clock)
            except InputError as error:
                errors.append(error)
                task.model.load_state_dict(state)  # running statistics may now hold NaN
    finally:
        task.model.load_state_dict(state)
        task.model.zero_grad()
    raise InputError(f"{NOISE_ERROR_PREFIX}: {errors[0]}") from errors[0]


def _iterate_batch_sizes(data: Data) -> Iterator[int]:
    """The coordinator chooses the batch size, and some losses work only on large batches or on single records."""
    if isinstance(data, DataLoader):  # which has its own
        yield _TRAINING_BATCH_SIZE
        return
    try:
        max_batch_size = _get_max_batch_size(data, 0)
    except Exception:  # the data has no indices, or the epoch reports the error
        max_batch_size = _TRAINING_BATCH_SIZE
    yield from dict.fromkeys([min(_TRAINING_BATCH_SIZE, max_batch_size), max_batch_size, 1])


def _get_max_batch_size(data: Data, index: int) -> int:
    value_count = max(tensor.numel() for tensor in list_tensors(load_records(data, [index], CPU)))
    return max(3, _MAX_BATCH_VALUES // max(value_count, 1))


def _warm_up_adam() -> None:
    """A process's first Adam spends a second on imports, too long for a timed step.

    It does not step the task's model, since it would turn float16 weights with a zero gradient into NaN.
    """
    parameter = nn.Parameter(torch.zeros(1))
    parameter.grad = torch.ones(1)
    torch.optim.Adam([parameter]).step()


def _time_epoch(task: Task, data: Data, batch_size: int, clock: Clock) -> tuple[float, float]:
    _warm_up_adam()
    _train_one_epoch(task, data, batch_size, _WARM_UP_LEARNING_RATE, lambda step_count: True)  # warms up the task
    end_times = [clock.get_time()]
    max_norm = 0.0
    for batch in iterate_batches(data, batch_size, get_device(task.model), np.random.default_rng(0)):
        norm = _compute_gradient_norm(task, batch)
        end_times.append(clock.get_time())
        if not np.isfinite(norm):
            raise _build_non_finite_error(data)
        max_norm = max(max_norm, norm)
    if not max_norm:
        raise InputError("the gradient of every batch is zero")
    return float(np.diff(end_times).min()), end_times[-1] - end_times[0]


def _time_fit(task: Task, data: Data, batch_size: int, clock: Clock) -> tuple[float, float]:
    """A `fit` that reports no step cannot be stopped, so all of it counts as one batch."""
    parameters = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
    initial_values = [parameter.detach().clone() for parameter in parameters]
    end_times: list[float] = []

    def record_step(step_count: int) -> bool:
        if step_count >= len(end_times):
            end_times.append(clock.get_time())
        return False

    with suppress(TaskError):  # only a warm-up
        _train_one_epoch(task, data, batch_size, _WARM_UP_LEARNING_RATE, lambda step_count: True)
    start_time = clock.get_time()
    end_times.append(start_time)
    _train_one_epoch(task, data, batch_size, _TRIAL_LEARNING_RATE, record_step)
    epoch_seconds = clock.get_time() - start_time
    if not all(parameter.isfinite().all() for parameter in parameters):
        raise _build_non_finite_error(data)
    if all(map(torch.equal, parameters, initial_values, strict=True)):
        raise InputError("an epoch of the task's `fit` changes no parameter")
    return float(np.diff(end_times).min(initial=epoch_seconds)), epoch_seconds


def _train_one_epoch(
    task: Task, data: Data, batch_size: int, learning_rate: float, should_stop: Callable[[int], bool]
) -> None:
    settings = LocalTraining(epochs=1, batch_size=batch_size, learning_rate=learning_rate)
    train_epochs(task, data, RoundConfig(round=1, training=settings), should_stop)


def _build_non_finite_error(data: Data) -> InputError:
    def has_non_finite_value(index: int) -> bool:
        return not all(tensor.isfinite().all() for tensor in list_tensors(load_records(data, [index], CPU)))

    all_indices = range(get_record_count(data) if is_indexable(data) else 0)
    indices = list(itertools.islice(filter(has_non_finite_value, all_indices), _MAX_NAMED_RECORDS))
    return InputError(
        f"the gradient is NaN or infinite for {f'the records {indices}' if indices else 'a batch'}, "
        "and one such batch makes the whole update zero; check the data for NaN"
    )


def _compute_gradient_norm(task: Task, batch: Batch) -> float:
    task.model.zero_grad()
    compute_loss(task, batch).backward()  # type: ignore[no-untyped-call]
    gradients = [parameter.grad.to_dense() for parameter in task.model.parameters() if parameter.grad is not None]
    return math.sqrt(sum(float(gradient.abs().double().square().sum()) for gradient in gradients))
