"""A site's record-level steps: its data as `Records`, and the reply time of each step (specs/privacy.md §8)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from secagg.dp import Clock, FixedTimeStep, RecordLevel
from secagg.dp.budget.costs import GROUP
from secagg.dp.budget.timing import estimate_upload_seconds, round_up_to_multiple
from secagg.dp.mechanisms.padding import plan_calls
from secagg.dp.mechanisms.record_level import MAX_GROUP_SIZE
from secagg.encoding.base import Update
from secagg.encoding.tensors import Array
from secagg.errors import InputError, PolicyViolation, StepOverrun
from secagg.fl.batches import Batch, get_device, map_tensors
from secagg.fl.client.record_check import RecordScan, scan_records, validate_record_level_task
from secagg.fl.client.timed_step import TorchStep, build_step_seconds_error, raise_if_device_failed, reseed_generator
from secagg.fl.clipping.gradients import CallInput, ModelGradients, select_gradient_pass
from secagg.fl.clipping.groups import GroupSelection, GroupTable, get_group_ids, get_max_group_size
from secagg.fl.clipping.isolation import ParameterModifiedError
from secagg.fl.clipping.terms import Term
from secagg.fl.config.site_policy import BudgetSettings
from secagg.fl.data import Data, is_tensor_backed, load_records
from secagg.fl.model_serialization import copy_state_dict
from secagg.fl.task import Task
from secagg.protocol.rounds import Round
from secagg.protocol.store import Store

_SLACK = 2.0
_MAX_SLOWDOWN = 1.5  # of real rows over synthetic ones; below _SLACK, and above the noise of a minimum
_MAX_COMPARISONS = 100  # on an overloaded machine, few calls run without preemption
_MATRIX_SECONDS_PER_VALUE = 1e-8  # to materialize a gradient, and select the values of a mask
_TIMING_REPEATS = 4
_LOAD_SECONDS_PER_ROW = 1e-3  # the public allowance for a data set's own `__getitem__`
_LOAD_RETRY_SECONDS = 1.0  # on a busy machine, one preemption can dominate the pass over a small data set
_SAMPLING_SECONDS_PER_RECORD = 2e-8
_SUGGESTED_ROW_COUNT = 1024
_FIRST_RECORD = GroupTable.from_records(np.zeros(1, np.int64))
_NOT_DERIVABLE = "so the time of a step cannot be derived from synthetic rows"


@dataclass(repr=False)
class _StepProfile:
    """Where a step's time went, to find the cause if it is late."""

    record_count: int = 0
    load_seconds: float = 0.0
    max_call_seconds: float = -math.inf
    slowest_call: CallInput = field(default_factory=list)

    def add_call(self, call_input: CallInput, load_seconds: float, call_seconds: float) -> None:
        self.record_count += sum(weights.numel() for _, weights in call_input)
        self.load_seconds += load_seconds
        if call_seconds > self.max_call_seconds:
            self.max_call_seconds = call_seconds
            self.slowest_call = call_input


class _TimedGradients(ModelGradients):
    run_timed_call: Callable[[Array], Sequence[Term | None]]

    def run_call(self, indices: Array) -> Sequence[Term | None]:
        return self.run_timed_call(indices)


class _RecordStep(TorchStep):
    has_slow_data: Callable[[], bool]

    def _is_overrun_data_dependent(self) -> bool:
        return self.data_dependent or self.has_slow_data()


class RecordSteps:
    """Checks the task, and times gradient calls on synthetic rows.

    Whether a step's work may vary follows from the settings and the data set's type alone. The contents can only
    stop the site from starting: if they chose between two reply times, the coordinator would see which.

    Raises:
        InputError: `budget` lacks a setting that this data needs, or training could only yield noise.
    """

    def __init__(self, task: Task, data: Data, budget: BudgetSettings, store: Store, clock: Clock) -> None:
        self._task = task
        self._data = data
        self._store = store
        self._clock = clock
        self._is_grouped = budget.unit == GROUP
        group_ids = get_group_ids(task, data, self._is_grouped)
        self._capacity = _validate_capacity(budget, int(group_ids.max(initial=-1)) + 1)
        self._step_seconds = budget.step_seconds
        self._load_seconds = 0.0 if is_tensor_backed(data) else _LOAD_SECONDS_PER_ROW
        self._call_seconds: dict[int, float] = {}  # by record count; empty if the work may vary with the data
        scan = validate_record_level_task(task, data, clock, budget.variable_shapes)
        zeros = self._create_zero_record(scan, budget)
        self._pass = select_gradient_pass(task, zeros)
        if scan.pass_spec != self._pass.spec:  # otherwise the first record would decide which of the others fail
            scan = scan_records(self._pass, data, clock)
        self._table = GroupTable.from_ids(group_ids, scan.usable_indices)
        self._pass.reseed = partial(reseed_generator, self._pass.device)
        if is_tensor_backed(data) or not budget.step_seconds:
            if not is_tensor_backed(data):
                self._validate_fixed_loading(scan, budget)
            self._synthetic = _create_synthetic_data(zeros, is_tensor_backed(data))
            self._initial_state = copy_state_dict(task.model)
            self._time_synthetic_calls()
        if budget.step_seconds and not self._has_fixed_work and scan.losses:
            self._validate_step_seconds(budget.step_seconds)

    @property
    def _has_fixed_work(self) -> bool:
        return bool(self._call_seconds)

    def create_step(self, secure_round: Round, mask: Array | None, context: bytes) -> FixedTimeStep:
        """Return the step of an admitted round. The task's model must already hold the round's weights."""
        for name, parameter in self._task.model.named_parameters():
            if not parameter.isfinite().all():  # some losses would raise for every record, and so overrun
                raise PolicyViolation(f"the round's weights hold NaN or infinity in {name!r}: the run has diverged")
        # An empty site does the same work as any other, on one synthetic record.
        is_synthetic = self._has_fixed_work and not len(self._table)
        data, table = (self._synthetic, _FIRST_RECORD) if is_synthetic else (self._data, self._table)
        selection = GroupSelection(table, get_max_group_size(secure_round.encoding))
        gradients = _TimedGradients(self._pass, data, selection, mask)
        profile = _StepProfile()

        def compute_update(step: FixedTimeStep) -> Update:
            gradients.run_timed_call = partial(self._run_call, gradients, step, profile, is_synthetic)
            return Update(gradients.create_records(self._capacity), context=context)

        seconds = self._get_step_seconds(secure_round, gradients)
        step = _RecordStep(
            self._store, seconds, compute_update, data_dependent=not self._has_fixed_work, clock=self._clock
        )
        step.has_slow_data = lambda: self._has_slow_data(gradients, profile)
        return step

    def _run_call(
        self, gradients: ModelGradients, step: FixedTimeStep, profile: _StepProfile, is_synthetic: bool, indices: Array
    ) -> Sequence[Term | None]:
        generator_state = None
        try:
            start_time = self._clock.get_time()
            call_input = gradients.load_call(indices)
            load_seconds = self._clock.get_time() - start_time
            if is_synthetic:
                call_input = [(records, weights * 0) for records, weights in call_input]
            generator = reseed_generator(self._pass.device)
            generator_state = generator.get_state()
            terms, call_seconds = self._time_terms(gradients, call_input)
        except BaseException as error:
            step.data_dependent = True  # the codec isolates the record by repeating the call
            raise_if_device_failed(error)
            if isinstance(error, ParameterModifiedError):
                raise StepOverrun(str(error)) from error
            if len(indices) > 1 and generator_state is not None and not generator_state.equal(generator.get_state()):
                # Repeats would draw other dropout masks, so one record could decide which of the others fail.
                raise StepOverrun("a call failed after the model had drawn random numbers") from error
            raise
        profile.add_call(call_input, load_seconds, call_seconds)
        return terms

    def _time_terms(self, gradients: ModelGradients, call_input: CallInput) -> tuple[Sequence[Term | None], float]:
        start_time = self._clock.get_time()
        terms = gradients.compute_terms(call_input)
        if self._pass.device.type != "cpu":
            torch.accelerator.synchronize(self._pass.device)
        return terms, self._clock.get_time() - start_time

    def _has_slow_data(self, gradients: ModelGradients, profile: _StepProfile) -> bool:
        """Tell a busy machine from records that load slowly, or that chosen weights send into a slow kernel path."""
        if self._load_seconds and profile.load_seconds > profile.record_count * self._load_seconds:
            return True
        model = self._task.model
        round_state = copy_state_dict(model)
        zeros = [(map_tensors(torch.zeros_like, records), weights) for records, weights in profile.slowest_call]
        trials = {"synthetic": (self._initial_state, zeros), "real": (round_state, profile.slowest_call)}
        min_seconds = dict.fromkeys(trials, math.inf)
        for repeat in range(_MAX_COMPARISONS):
            for name, (state, call_input) in trials.items():  # alternating, so that load affects both alike
                model.load_state_dict(state)
                min_seconds[name] = min(min_seconds[name], self._time_terms(gradients, call_input)[1])
            if repeat and min_seconds["real"] <= _MAX_SLOWDOWN * min_seconds["synthetic"]:
                return False
        return True

    def _get_step_seconds(self, secure_round: Round, gradients: ModelGradients) -> float:
        if self._step_seconds and not self._has_fixed_work:
            return self._step_seconds
        assert isinstance(secure_round.encoding, RecordLevel)
        plan = plan_calls(secure_round.encoding.cost, self._capacity, gradients.max_row_count)
        record_count = plan.row_count * get_max_group_size(secure_round.encoding)
        part_count = math.ceil(record_count / gradients.max_record_count)
        timed_counts, timed_seconds = zip(*self._call_seconds.items(), strict=True)
        call_seconds = part_count * float(np.interp(record_count / part_count, timed_counts, timed_seconds))
        if gradients.has_matrix and self._pass.device.type == "cpu":
            call_seconds += part_count * plan.row_count * sum(self._pass.sizes) * _MATRIX_SECONDS_PER_VALUE
        seconds = (
            plan.call_count * (_SLACK * call_seconds + record_count * self._load_seconds)
            + self._capacity * _SAMPLING_SECONDS_PER_RECORD
            + estimate_upload_seconds(secure_round.codec.length, secure_round.plan.neighbours)
        )
        if self._step_seconds:  # the coordinator must not be able to put the end of the work near the reply time
            return round_up_to_multiple(seconds, self._step_seconds)
        return 2 ** (math.ceil(2 * math.log2(seconds)) / 2)

    def _create_zero_record(self, scan: RecordScan, budget: BudgetSettings) -> Batch | None:
        """Return a batch of one with the structure that all records have, or None if that is not public."""
        device = get_device(self._task.model)
        if is_tensor_backed(self._data):
            return [tensor.new_zeros(1, *tensor.shape[1:]) for tensor in load_records(self._data, [], device)]
        if budget.variable_shapes or not scan.examples:
            return None
        if len(scan.examples) > 1:  # falling back to the loop would let one record change how the others are rounded
            raise InputError(
                "the records differ in shape. Pad them to a fixed length, or add `variable_shapes: true` and a "
                "`step_seconds` under `policy.privacy`, which computes their gradients one at a time"
            )
        return map_tensors(torch.zeros_like, load_records(self._data, list(scan.examples.values()), device))

    def _validate_fixed_loading(self, scan: RecordScan, budget: BudgetSettings) -> None:
        """Raise `InputError` unless a constant allowance for each record covers the data set's own code."""
        if budget.variable_shapes or not scan.losses:
            cause = "the records may differ in shape" if budget.variable_shapes else "the data set is empty"
            raise self._build_step_seconds_error(f"{cause}, {_NOT_DERIVABLE}")
        load_seconds = scan.load_seconds / len(scan.losses)
        deadline = self._clock.get_time() + _LOAD_RETRY_SECONDS
        while _SLACK * load_seconds > _LOAD_SECONDS_PER_ROW:
            if self._clock.get_time() >= deadline:
                cause = f"a record takes {load_seconds * 1000:.2g} ms to load"
                raise self._build_step_seconds_error(f"{cause}, {_NOT_DERIVABLE}")
            load_seconds = min(load_seconds, self._time_loading())

    def _validate_step_seconds(self, step_seconds: float) -> None:
        """Reject a reply time that the first step is certain to exceed, since an overrun ends the site's study."""
        min_seconds = self._time_call(self._data, self._table, 1) + estimate_upload_seconds(sum(self._pass.sizes), 1)
        if step_seconds < min_seconds:
            raise self._build_step_seconds_error(
                f"step_seconds={step_seconds:g} is below the {min_seconds:.2g} s of one gradient and its upload"
            )

    def _time_synthetic_calls(self) -> None:
        max_count = min(self._pass.get_max_record_count(), self._capacity * (MAX_GROUP_SIZE if self._is_grouped else 1))
        try:
            self._call_seconds = {
                count: self._time_call(self._synthetic, _FIRST_RECORD, count) for count in sorted({1, max_count})
            }
        except Exception as error:
            if not self._step_seconds:
                cause = f"the task fails on zeros with {error!r:.200}, {_NOT_DERIVABLE}"
                raise self._build_step_seconds_error(cause) from error

    def _time_loading(self) -> float:
        """Return the mean seconds to load a record, in another pass over the data."""
        start_time = self._clock.get_time()
        for index in self._table.indices[:, None]:
            self._pass.load_records(self._data, index)
        return (self._clock.get_time() - start_time) / len(self._table.indices)

    def _build_step_seconds_error(self, cause: str) -> InputError:
        row_seconds = self._time_call(self._data, self._table, 1) if len(self._table) else 0.0
        return build_step_seconds_error(cause, row_seconds * min(self._capacity, _SUGGESTED_ROW_COUNT))

    def _time_call(self, data: Data, table: GroupTable, row_count: int) -> float:
        gradients = ModelGradients(self._pass, data, GroupSelection(table, 1))
        clipped_sum = gradients.create_sum(1.0, 1 << 22, np.zeros(sum(self._pass.sizes), np.int32))
        durations = []
        for _ in range(_TIMING_REPEATS):
            start_time = self._clock.get_time()
            clipped_sum.add_rows(np.zeros(row_count, np.int64), np.ones(row_count, bool))
            durations.append(self._clock.get_time() - start_time)
        return min(durations)


def _create_synthetic_data(zeros: Batch, is_tensor_data: bool) -> Data:
    """Return a data set whose one record is the batch `zeros`."""
    placeholder = TensorDataset(torch.zeros(1))
    return TensorDataset(*zeros) if is_tensor_data else DataLoader(placeholder, collate_fn=lambda _: zeros)


def _validate_capacity(budget: BudgetSettings, count: int) -> int:
    noun = "groups" if budget.unit == GROUP else "records"
    if budget.capacity is None:
        raise InputError(
            f"a {budget.unit}-level budget needs a public upper bound on the number of {noun}, or the work would "
            f"reveal the count. Add a line such as `max_{noun}: 10000` under `policy.privacy`, or in Python pass it in "
            "SitePolicy's `privacy`. Choose a round number that you would be willing to publish"
        )
    if count > budget.capacity:
        raise InputError(f"the data has {count} {noun}, but policy.privacy.max_{noun} is {budget.capacity}")
    return budget.capacity
