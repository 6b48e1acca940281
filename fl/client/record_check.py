"""The start-up check of a task under record-level DP. A private round cannot report a fault, so it is found here."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from secagg.dp import Clock, Records
from secagg.encoding.tensors import Array, Layout
from secagg.errors import InputError
from secagg.fl.batches import Batch, get_device
from secagg.fl.client.task_check import NOISE_ERROR_PREFIX
from secagg.fl.clipping.gradient_pass import GradientPass
from secagg.fl.clipping.gradients import ModelGradients, select_gradient_pass
from secagg.fl.clipping.groups import GroupSelection, GroupTable
from secagg.fl.clipping.isolation import ParameterModifiedError
from secagg.fl.clipping.loop_pass import LoopPass
from secagg.fl.clipping.record_spec import RecordSpec, RecordSpecError
from secagg.fl.data import Data, get_record_count, load_records, validate_indexable
from secagg.fl.step import validate_record_level_step
from secagg.fl.task import Task

_MAX_CHECKED_RECORDS = 256
_MIN_COUPLED_RECORDS = 8
_MAX_INITIAL_FAILURES = 1024
_COUPLING_RATIO = 1e-3  # for a mean or a sum over records, the ratio is at least 1 / _MAX_CHECKED_RECORDS
_log = logging.getLogger(__name__)


@dataclass(repr=False)
class RecordScan:
    """The result of one forward pass over a site's records. All of it depends on the data, and is not sent."""

    losses: dict[int, float] = field(default_factory=dict)  # by index, without the records that raised
    examples: dict[RecordSpec, int] = field(default_factory=dict)  # the index of one record with each structure
    pass_spec: RecordSpec | None = None  # the `spec` of the pass that ran
    load_seconds: float = 0.0
    first_error: Exception | None = None
    first_error_index: int | None = None

    @property
    def usable_indices(self) -> Array:
        """The records that did not raise."""
        return np.array(sorted(self.losses), np.int64)


def validate_record_level_task(task: Task, data: Data, clock: Clock, variable_shapes: bool = False) -> RecordScan:
    """Compute every record's loss, and the gradients of some.

    Raises:
        InputError: The task has a step of its own, or no record has a usable per-example gradient.
    """
    validate_record_level_step(task)
    validate_indexable(data)
    first_record = None if variable_shapes else next(iterate_loadable_records(task, data), None)
    gradient_pass = select_gradient_pass(task, first_record)
    record_count = get_record_count(data)
    if not record_count:
        _log.warning("this site has no records, so it contributes only noise")
        return RecordScan()
    scan = scan_records(gradient_pass, data, clock)
    finite_indices = [index for index, loss in scan.losses.items() if math.isfinite(loss)]
    if not scan.losses:
        cause = f"the task fails for every record, with {scan.first_error!r:.300}"
        raise InputError(f"{NOISE_ERROR_PREFIX}: {cause}") from scan.first_error
    if not finite_indices:
        raise InputError(f"{NOISE_ERROR_PREFIX}: the loss of every record is NaN or infinite; check the data for NaN")
    # A coupled loss may be NaN for a single record.
    for indices in dict.fromkeys([tuple(finite_indices), tuple(scan.losses)]):
        _validate_separable_loss(task, data, np.array(indices), gradient_pass.get_max_record_count())
    checked_indices = sorted(finite_indices, key=lambda index: -abs(scan.losses[index]))[:_MAX_CHECKED_RECORDS]
    records = Records(len(checked_indices), _create_gradients(task, data, np.array(checked_indices)), pad=False)
    try:
        records.check(Layout.of(np.empty(sum(gradient_pass.sizes), np.float32)))
    except InputError as error:
        raise InputError(f"{NOISE_ERROR_PREFIX}: {error}") from error.__cause__
    if failed_count := record_count - len(scan.losses):
        _log.warning(
            "%d of %d records count as zero in every step: the first raised %s, at index %d",
            failed_count,
            record_count,
            type(scan.first_error).__name__,
            scan.first_error_index,
        )
    if non_finite_indices := sorted(scan.losses.keys() - set(finite_indices)):
        _log.warning(
            "%d of %d records have a NaN or infinite loss, and count as zero while they do: the first has index %d",
            len(non_finite_indices),
            record_count,
            non_finite_indices[0],
        )
    return scan


def iterate_loadable_records(task: Task, data: Data) -> Iterator[Batch]:
    """Yield each record that loads, as a batch of one."""
    for index in range(get_record_count(data)):
        try:
            record = load_records(data, [index], get_device(task.model))
        except Exception:
            continue
        yield record


def scan_records(gradient_pass: GradientPass, data: Data, clock: Clock) -> RecordScan:
    """Compute each record's loss with `gradient_pass`, or with the loop if its structure does not fit that pass.

    The passes reject different records, so the pass of one record must not depend on the failure of another.

    Raises:
        InputError: The model modifies a parameter.
    """
    scan = RecordScan(pass_spec=gradient_pass.spec)
    loop_pass = LoopPass(gradient_pass.task)

    def add_records(current_pass: GradientPass, indices: Array) -> Exception | None:
        try:
            start_time = clock.get_time()
            records = current_pass.load_records(data, indices)
            load_seconds = clock.get_time() - start_time
            losses = current_pass.compute_losses(records).tolist()
        except ParameterModifiedError:
            raise
        except Exception as error:
            return error
        scan.losses.update(zip(indices.tolist(), losses, strict=True))
        scan.examples.update(zip(current_pass.list_specs(records), indices.tolist(), strict=False))
        scan.load_seconds += load_seconds
        return None

    record_count = get_record_count(data)
    call_size = gradient_pass.get_max_record_count()
    for start in range(0, record_count, call_size):
        if start >= _MAX_INITIAL_FAILURES and not scan.losses:
            break
        indices = np.arange(start, min(start + call_size, record_count))
        if add_records(gradient_pass, indices) is None:
            continue
        for single_index in indices[:, None]:
            error = add_records(gradient_pass, single_index)
            if isinstance(error, RecordSpecError):
                error = add_records(loop_pass, single_index)
            if error is not None and scan.first_error is None:
                scan.first_error = error
                scan.first_error_index = int(single_index[0])
    return scan


def _create_gradients(task: Task, data: Data, indices: Array) -> ModelGradients:
    return ModelGradients(LoopPass(task), data, GroupSelection(GroupTable.from_records(indices), 1))


def _validate_separable_loss(task: Task, data: Data, indices: Array, call_size: int) -> None:
    """A loss that only compares records, such as Cox's, has gradients of zero or of rounding error for one record."""
    count = min(len(indices), max(call_size, _MIN_COUPLED_RECORDS), _MAX_CHECKED_RECORDS)
    indices = indices[np.linspace(0, len(indices), count, endpoint=False, dtype=np.int64)]
    loop_pass = LoopPass(task)
    try:
        terms = loop_pass.compute_terms([load_records(data, indices, loop_pass.device)], torch.ones(1, 1))
        batch_norm = float(loop_pass.convert_to_matrix(terms, 1).double().norm())
        gradients = _create_gradients(task, data, indices)
        if any(gradients(row).norm() > _COUPLING_RATIO * batch_norm for row in np.arange(count)[:, None]):
            return
    except Exception:  # the records do not fit one batch, or the gradients fail, which the caller reports next
        return
    if 0 < batch_norm < math.inf:
        raise InputError(
            f"{NOISE_ERROR_PREFIX}: the loss couples records, as the Cox partial likelihood does. It has a gradient "
            "on a batch but none on a single record, and record-level DP uses per-record gradients. Use a loss that "
            "is a sum over records, such as a discrete-time hazard, or `unit: client`"
        )
