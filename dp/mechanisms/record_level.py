"""Record-level DP: one step of distributed DP-SGD. The codec samples and clips, so neither can be omitted."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar

import numpy as np

from secagg.crypto.masks import Lanes
from secagg.crypto.primitives import Entropy
from secagg.dp.budget.costs import GROUP, RECORD, RunCost
from secagg.dp.budget.timing import MAX_STEP_SECONDS, Clock, round_up_to_multiple
from secagg.dp.discrete.sampler import draw_poisson_sample
from secagg.dp.mechanisms.clipped_sums import (
    MAX_CLIPPING_MARGIN,
    ClippedSum,
    RowSum,
    SummableGradients,
    convert_to_matrices,
)
from secagg.dp.mechanisms.padding import get_default_micro_batch, pad_sample, plan_calls
from secagg.dp.noisy import NoisyCodec, NoisyEncoding
from secagg.encoding.base import Update
from secagg.encoding.tensors import Array, Layout, Values
from secagg.errors import InputError, StepOverrun
from secagg.validation import validate_float, validate_int

MAX_RECORDS = 1 << 30
MAX_GROUP_SIZE = 1 << 10
_MAX_CHECKED_RECORDS = 256
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Records:
    """A site's data, as the `values` of an `Update`.

    Attributes:
        count: The number of records.
        gradients: Maps an array of record indices, which may repeat, to one gradient per index. The result is a float
            array of shape [examples, flat floats], or the layout's floating-point tensors with a leading axis.
            Privacy requires that each gradient depends on its own record only.
        capacity: A public upper bound on `count`, which determines the padding. Required unless `pad` is false.
        pad: Whether to pad each sample to a public size. Without padding, only `seconds` hides the sample size.
        seconds: If not 0, a step ends after this time, or at its next multiple.
        micro_batch: The maximum number of indices in one call of `gradients`. By default it depends on the model size.

    Raises:
        InputError: A field is out of range, or `pad` is true without a `capacity`.
    """

    count: int = field(repr=False)
    gradients: Callable[[Array], Values] = field(repr=False)
    _: KW_ONLY
    capacity: int | None = None
    pad: bool = True
    seconds: float = 0.0
    micro_batch: int | None = None

    def __post_init__(self) -> None:
        for name in ("capacity", "micro_batch"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, validate_int(getattr(self, name), name, 1, MAX_RECORDS))
        object.__setattr__(self, "count", validate_int(self.count, "count", 0, self.capacity or MAX_RECORDS))
        object.__setattr__(self, "seconds", validate_float(self.seconds, "seconds", 0, MAX_STEP_SECONDS))
        if self.pad and self.capacity is None:
            raise InputError(
                "Records needs a public upper bound on the number of records, or the work would reveal the count: "
                "write Records(count, gradients, capacity=10_000), with a bound that does not come from the data"
            )
        if not callable(self.gradients):
            raise InputError("gradients must be a function from indices to per-example gradients")

    def check(self, layout: Layout) -> None:
        """Check that `gradients` works. A round never raises its errors, since the server would observe them.

        Call it before joining, with this site's own model and layout. It stops at the first usable record.

        Args:
            layout: The layout of the model.

        Raises:
            InputError: None of up to 256 evenly spaced records has a finite, non-zero gradient.
        """
        first_error: Exception | None = None
        checked_count = min(self.count, _MAX_CHECKED_RECORDS)
        for index in np.linspace(0, self.count, checked_count, endpoint=False, dtype=np.int64):
            try:
                matrices = convert_to_matrices(layout, self.gradients(np.array([index])), 1)
            except Exception as error:
                first_error = first_error or error
                continue
            if all(np.isfinite(matrix).all() for matrix in matrices) and any(matrix.any() for matrix in matrices):
                return
        if checked_count:
            cause = f"fails with {first_error!r:.300}" if first_error else "returns zeros, NaN or infinity"
            raise InputError(
                f"none of {checked_count} checked records has a usable gradient: the function {cause}"
            ) from first_error


@dataclass(frozen=True)
class RecordLevel(NoisyEncoding):
    """An encoding that protects each record, for one step of DP-SGD per round (specs/privacy.md §5).

    The `values` of each update must be `Records`. The first fields are those of `NoisyEncoding`.

    Attributes:
        sampling_rate: The probability that a record is included in a step.
        steps: The maximum number of rounds in the run, including retries.
        batch_size: The divisor of the mean. It should be about `sampling_rate` × the records of all sites, but must be
            a configured constant.
        run_id: Identifies the run. At its first upload, a ledger reserves the `steps` that earlier runs have not
            left over.
        delta: The δ of the run.
    """

    kind: ClassVar[str] = "record-level-dp"
    unit: ClassVar[str] = RECORD

    sampling_rate: float
    steps: int
    batch_size: int
    run_id: str
    delta: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        cost = self.cost  # validates the fields of the run, and converts them to built-in types
        object.__setattr__(self, "sampling_rate", cost.sampling_rate)
        object.__setattr__(self, "steps", cost.steps)
        object.__setattr__(self, "delta", cost.delta)
        object.__setattr__(self, "batch_size", validate_int(self.batch_size, "batch_size", 1, MAX_RECORDS))

    @property
    def cost(self) -> RunCost:
        return RunCost(self.run_id, self.noise_multiplier, self.sampling_rate, self.steps, self.delta, self.unit)

    def create_zero_input(self) -> Records:
        return Records(0, np.zeros, capacity=1)

    def _validate_values(self, values: Values) -> None:
        _validate_records(values)

    def fitted(self, clients: int, honest: int) -> NoisyCodec:
        # With more examples than this, a sum may wrap around. Raising an error instead would reveal the sample size.
        return RecordLevelCodec(self, clients, honest, contributions=8 * self.batch_size + 64)


@dataclass(frozen=True)
class GroupLevel(RecordLevel):
    """An encoding that protects each group of records, such as a patient's (specs/privacy.md §5).

    It is `RecordLevel` with groups in place of records: `Records` counts groups, and its `gradients` returns each
    group's mean gradient.

    Attributes:
        max_group_size: The maximum number of a group's records in one gradient, which determines a site's work.
    """

    kind: ClassVar[str] = "group-level-dp"
    unit: ClassVar[str] = GROUP

    max_group_size: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        max_group_size = validate_int(self.max_group_size, "max_group_size", 1, MAX_GROUP_SIZE)
        object.__setattr__(self, "max_group_size", max_group_size)


class RecordLevelCodec(NoisyCodec):
    """Draws a Poisson sample, pads it, and sums the clipped per-example gradients."""

    encoding: RecordLevel
    clipping_margin = MAX_CLIPPING_MARGIN

    def encode(self, update: Update, out: Lanes, entropy: Entropy) -> None:
        seconds = _validate_records(update.values).seconds
        start_time = time.monotonic()
        super().encode(update, out, entropy)
        if seconds:
            elapsed = time.monotonic() - start_time
            if elapsed > seconds:
                _logger.warning("a step took %.3g s, so it ends at the next multiple of seconds=%g", elapsed, seconds)
            Clock().wait_until(start_time + round_up_to_multiple(elapsed, seconds))

    def write_clipped(self, update: Update, out: Array, entropy: Entropy) -> None:
        records = _validate_records(update.values)
        capacity = records.capacity or max(records.count, 1)
        plan = plan_calls(self.encoding.cost, capacity, records.micro_batch or get_default_micro_batch(self.length))
        sample = draw_poisson_sample(capacity, self.encoding.sampling_rate, entropy)
        sample = sample[sample < records.count]
        if not records.count:
            return
        if not records.pad:
            plan = plan._replace(call_count=0)
        indices, is_sampled = pad_sample(sample, records.count, plan, entropy)
        failure_counts = Counter[str]()
        clipped_sum = self._create_sum(records, out)
        for call_indices, is_row_sampled in zip(indices, is_sampled, strict=True):
            failure_counts += _add_call(clipped_sum, call_indices, is_row_sampled)
        clipped_sum.end_step()
        if failure_counts:
            details = ", ".join(f"{count} with {cause}" for cause, count in failure_counts.items())
            _logger.warning(
                "%d of %d sampled records counted as zero: %s", failure_counts.total(), len(sample), details
            )

    def divisor(self, included_count: int) -> int:
        return self.encoding.batch_size

    def _create_sum(self, records: Records, total: Array) -> ClippedSum:
        if isinstance(records.gradients, SummableGradients):
            return records.gradients.create_sum(self.encoding.clip, self.radius, total)
        return RowSum(records.gradients, self.encoding.layout, self.encoding.clip, self.radius, total)


def _add_call(clipped_sum: ClippedSum, indices: Array, is_sampled: Array) -> Counter[str]:
    """Add the sampled records of one call to `clipped_sum`, and return the number that counted as zero, by cause.

    A call that fails is bisected, since raising would reveal the record to the server. Each retry has the same
    shape and keeps its records in their rows, and a function that always fails gets a fixed number of calls.
    """
    failure_counts = Counter[str]()
    is_usable = np.zeros(len(indices), bool)

    def add_rows(is_included: Array, is_added: Array) -> str | None:
        """Return the name of the error, if the rows fail."""
        try:
            call_indices = np.where(is_included, indices, indices[is_included.argmax()])
            failure_counts["a non-finite gradient"] += clipped_sum.add_rows(call_indices, is_added)
        except StepOverrun:
            raise
        except (Exception, SystemExit) as error:
            return type(error).__name__
        return None

    def bisect_rows(rows: range, cause: str) -> None:
        if len(rows) == 1:
            failure_counts[cause] += int(is_sampled[rows.start])
            return
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            is_included = np.zeros(len(indices), bool)
            is_included[half.start : half.stop] = True
            if half_cause := add_rows(is_included, is_included & is_sampled & clipped_sum.is_additive):
                bisect_rows(half, half_cause)
            else:
                is_usable[is_included] = True

    if cause := add_rows(~is_usable, is_sampled):
        bisect_rows(range(len(indices)), cause)
        # In one piece, the sum is rounded exactly as if the failing rows had been padding.
        if not clipped_sum.is_additive and is_usable.any() and add_rows(is_usable, is_usable & is_sampled):
            raise StepOverrun("the records of a call fail together, although each of them works")
    return +failure_counts


def _validate_records(values: Values) -> Records:
    if not isinstance(values, Records):
        raise InputError("a record-level round takes Update(secagg.dp.Records(count, gradients, capacity=...))")
    return values
