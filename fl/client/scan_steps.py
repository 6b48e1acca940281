"""The timed step of a statistic in a training run: one call of the model for each record (specs/statistics.md §6)."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

import numpy as np
import torch

from secagg.dp import Clock, FixedTimeStep
from secagg.dp.budget.timing import estimate_upload_seconds, round_up_to_multiple
from secagg.dp.mechanisms.statistic import SCALE, BoundedSums
from secagg.encoding.base import Update
from secagg.encoding.tensors import Array
from secagg.errors import InputError
from secagg.fl.batches import Batch, get_device, map_tensors
from secagg.fl.client.record_check import iterate_loadable_records
from secagg.fl.client.timed_step import TorchStep, build_step_seconds_error, raise_if_device_failed, reseed_generator
from secagg.fl.clipping.isolation import DataCopyMode, ModelSnapshot, ParameterModifiedError
from secagg.fl.clipping.record_spec import get_record_spec
from secagg.fl.config.site_policy import BudgetSettings
from secagg.fl.data import Data, get_record_count, is_tensor_backed, load_records
from secagg.fl.modes import evaluation_mode
from secagg.fl.task import Task
from secagg.protocol.rounds import Round
from secagg.protocol.store import Store

type TermFunction = Callable[[Batch], Array]

_SLACK = 2.0
_MAX_SLOWDOWN = 1.5  # of one record over another
_MAX_COMPARISONS = 100  # on an overloaded machine, few calls run without preemption
_TIMING_REPEATS = 4
_MIN_STEP_SECONDS = 1.0
_LOAD_SECONDS_PER_RECORD = 1e-3  # the public allowance for a data set's own `__getitem__`
_OVERHEAD_SECONDS_PER_RECORD = 1e-3
_RECORDS_PER_STEP_SECONDS = 1024  # the count for which an error suggests `step_seconds`
_log = logging.getLogger(__name__)


@dataclass(repr=False)
class _Call:
    terms: Array | None = None  # None if the call failed
    error: str = ""
    load_seconds: float = 0.0
    seconds: float = 0.0  # with loading


type _Runner = Callable[[Callable[[], Batch]], _Call]


@dataclass(repr=False)
class ScanProfile:
    """Where a scan's time went, to find the cause if it is late."""

    failure_count: int = 0
    load_seconds: float = 0.0
    extreme_calls: list[tuple[float, int]] = field(default_factory=list)  # the fastest and slowest, with their indices

    def add_call(self, index: int, call: _Call) -> None:
        self.failure_count += call.terms is None
        self.load_seconds += call.load_seconds
        calls = [*self.extreme_calls, (call.seconds - call.load_seconds, index)]
        self.extreme_calls = [min(calls), max(calls)]


@contextmanager
def _open_runner(task: Task, compute_terms: TermFunction, clock: Clock) -> Iterator[_Runner]:
    """Yield a function that loads and runs one record, and then restores the model's state.

    Each record runs alone: in a batch, its rounding would vary with its row, which chosen weights can magnify.
    """
    device = get_device(task.model)

    def run_record(load_record: Callable[[], Batch]) -> _Call:
        call = _Call()
        start_time = clock.get_time()
        reseed_generator(device)
        try:
            with snapshot, DataCopyMode():
                load_start_time = clock.get_time()
                record = load_record()
                call.load_seconds = clock.get_time() - load_start_time
                call.terms = compute_terms(record)
        except ParameterModifiedError:
            raise
        except (Exception, SystemExit) as error:  # raising would reveal the record, or that there is padding
            raise_if_device_failed(error)
            call.terms, call.error = None, type(error).__name__
        call.seconds = clock.get_time() - start_time
        return call

    with torch.no_grad(), evaluation_mode(task.model):
        snapshot = ModelSnapshot(task.model, task.loss, task.batch_loss)
        yield run_record


def sum_record_terms(
    task: Task, data: Data, compute_terms: TermFunction, term_count: int, clock: Clock, profile: ScanProfile
) -> BoundedSums:
    """Add each record's terms, clamped to [-1, 1]. A record that raises an error adds nothing."""
    device = get_device(task.model)
    total = np.zeros(term_count, np.int64)
    with _open_runner(task, lambda record: compute_terms(record).reshape(term_count), clock) as run_record:
        for index in range(get_record_count(data)):
            call = run_record(partial(load_records, data, [index], device))
            profile.add_call(index, call)
            if call.terms is not None:
                total += np.rint(np.nan_to_num(call.terms).clip(-1, 1) * SCALE).astype(np.int64)
    if profile.failure_count:
        _log.warning("%d records raised an error, and are left out of the statistics", profile.failure_count)
    return BoundedSums(total, term_count)


class _ScanStep(TorchStep):
    has_slow_data: Callable[[], bool]

    def _is_overrun_data_dependent(self) -> bool:
        return self.data_dependent or self.has_slow_data()


class ScanSteps:
    """Checks at start-up that a scan of `data` fits its step. `compute_terms` is timed then, and not kept.

    As in training, the work is fixed if `data` is tensors or `budget` has no `step_seconds`. A scan is then padded to
    the capacity with a record of zeros.

    Raises:
        InputError: `data` exceeds the capacity, or needs a longer `step_seconds`.
    """

    def __init__(
        self,
        task: Task,
        data: Data,
        description: str,
        compute_terms: TermFunction,
        budget: BudgetSettings,
        store: Store,
        clock: Clock,
    ) -> None:
        self._task = task
        self._data = data
        self._description = description
        self._store = store
        self._clock = clock
        self._step_seconds = budget.step_seconds
        self._capacity = budget.capacity or 0
        self._record_count = get_record_count(data)
        self._load_seconds = 0.0 if is_tensor_backed(data) else _LOAD_SECONDS_PER_RECORD
        self._load_zeros: Callable[[], Batch] | None = None  # None if the work may vary with the data
        if self._record_count > self._capacity:
            raise InputError(
                f"{description} has {self._record_count} records, but policy.privacy.max_records is {self._capacity}: "
                "raise that bound, or pass fewer records"
            )
        with _open_runner(task, compute_terms, clock) as run_record:
            self._work_seconds = self._plan_work_seconds(run_record)

    def create_step(
        self, secure_round: Round, compute_terms: TermFunction, term_count: int, context: bytes
    ) -> FixedTimeStep:
        """Return the step of an admitted round. The task's model must already hold the round's weights."""
        profile = ScanProfile()

        def compute_update(step: FixedTimeStep) -> Update:
            sums = sum_record_terms(self._task, self._data, compute_terms, term_count, self._clock, profile)
            if self._load_zeros:
                with _open_runner(self._task, compute_terms, self._clock) as run_record:
                    for _ in range(self._record_count, self._capacity):
                        run_record(self._load_zeros)
            return Update(sums, context=context)

        upload_seconds = estimate_upload_seconds(secure_round.codec.length, secure_round.plan.neighbours)
        seconds = 2 ** math.ceil(math.log2(_MIN_STEP_SECONDS + self._work_seconds + upload_seconds))
        seconds = round_up_to_multiple(seconds, self._step_seconds or seconds)
        step = _ScanStep(self._store, seconds, compute_update, data_dependent=not self._load_zeros, clock=self._clock)
        step.has_slow_data = partial(self._has_slow_data, compute_terms, profile)
        return step

    def _plan_work_seconds(self, run_record: _Runner) -> float:
        """Return the public allowance for a scan. The contents can only stop the site from starting."""
        if is_tensor_backed(self._data) or not self._step_seconds:
            # Each call gets a copy, since the model may modify its input.
            load_zeros = partial(map_tensors, torch.clone, self._create_zero_record(run_record))
            call = min((run_record(load_zeros) for _ in range(_TIMING_REPEATS)), key=attrgetter("seconds"))
            if not call.error:
                self._load_zeros = load_zeros
                return self._capacity * (_SLACK * call.seconds + self._load_seconds + _OVERHEAD_SECONDS_PER_RECORD)
            if not self._step_seconds:
                raise self._build_error(f"fails on a record of zeros with {call.error}", run_record)
        seconds = self._step_seconds * math.ceil(self._capacity / _RECORDS_PER_STEP_SECONDS)
        if _SLACK * self._time_first_records(run_record) * self._record_count > _MIN_STEP_SECONDS + seconds:
            raise self._build_error(f"takes too long for step_seconds={self._step_seconds:g}", run_record)
        return seconds

    def _load_record(self, index: int) -> Batch:
        return load_records(self._data, [index], get_device(self._task.model))

    def _create_zero_record(self, run_record: _Runner) -> Batch:
        if is_tensor_backed(self._data):
            no_records = load_records(self._data, [], get_device(self._task.model))
            return [tensor.new_zeros(1, *tensor.shape[1:]) for tensor in no_records]
        for _ in range(2):  # the machine may have been busy
            start_time = self._clock.get_time()
            records = iterate_loadable_records(self._task, self._data)
            examples = {get_record_spec(record): record for record in records}
            if len(examples) != 1:
                raise self._build_error("is empty, or its records differ in shape", run_record)
            if _SLACK * (self._clock.get_time() - start_time) <= self._record_count * self._load_seconds:
                return map_tensors(torch.zeros_like, *examples.values())
        raise self._build_error("loads too slowly for a fixed allowance", run_record)

    def _time_first_records(self, run_record: _Runner) -> float:
        """Return the seconds to load and run the fastest of the first records."""
        indices = range(min(self._record_count, _TIMING_REPEATS))
        return min((run_record(partial(self._load_record, index)).seconds for index in indices), default=0.0)

    def _has_slow_data(self, compute_terms: TermFunction, profile: ScanProfile) -> bool:
        """Tell a busy machine from records that fail, load slowly, or take another time than the padding."""
        max_load_seconds = self._record_count * self._load_seconds if self._load_seconds else math.inf
        if profile.failure_count or profile.load_seconds > max_load_seconds or not self._load_zeros:
            return True
        extreme_loaders: list[Callable[[], Batch]] = [
            partial(self._load_record, index) for _, index in profile.extreme_calls
        ]
        loaders = [self._load_zeros, *(extreme_loaders or [self._load_zeros] * 2)]  # as many calls at an empty site
        min_seconds = np.full(len(loaders), np.inf)
        with _open_runner(self._task, compute_terms, self._clock) as run_record:
            for repeat in range(_MAX_COMPARISONS):  # alternating, so that load affects all alike
                durations = [call.seconds - call.load_seconds for call in map(run_record, loaders)]
                min_seconds = np.minimum(min_seconds, durations)
                if repeat and min_seconds.max() <= _MAX_SLOWDOWN * min_seconds.min():
                    return False
        return True

    def _build_error(self, cause: str, run_record: _Runner) -> InputError:
        return build_step_seconds_error(
            f"{self._description} {cause}, so a round of statistics could miss its reply time",
            self._time_first_records(run_record) * min(self._capacity, _RECORDS_PER_STEP_SECONDS),
        )
