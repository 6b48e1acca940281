"""Record-level input for a site without a fixed reply time: a simulated one, or one without a budget."""

from functools import cached_property

import numpy as np

from secagg.dp import GroupLevel, RecordLevel, Records
from secagg.encoding.tensors import Array
from secagg.fl.client.record_check import iterate_loadable_records
from secagg.fl.clipping.gradient_pass import GradientPass
from secagg.fl.clipping.gradients import ModelGradients, select_gradient_pass
from secagg.fl.clipping.groups import GroupSelection, GroupTable, get_group_ids, get_max_group_size
from secagg.fl.clipping.record_spec import get_record_spec
from secagg.fl.data import Data, is_tensor_backed
from secagg.fl.step import validate_record_level_step
from secagg.fl.task import Task


class UntimedRecords:
    """The site promises nothing, so its record count is its capacity, and its data may select the gradient pass."""

    def __init__(self, task: Task, data: Data) -> None:
        self._task = task
        self._data = data
        self._tables: dict[bool, GroupTable] = {}  # by whether the records are grouped

    def create_records(self, encoding: RecordLevel, mask: Array | None) -> Records:
        """Return the `values` of an update, at the model's current weights."""
        is_grouped = isinstance(encoding, GroupLevel)
        if is_grouped not in self._tables:
            group_ids = get_group_ids(self._task, self._data, is_grouped)
            self._tables[is_grouped] = GroupTable.from_ids(group_ids, np.arange(len(group_ids)))
        selection = GroupSelection(self._tables[is_grouped], get_max_group_size(encoding))
        return ModelGradients(self._pass, self._data, selection, mask).create_records(max(len(selection.table), 1))

    @cached_property
    def _pass(self) -> GradientPass:
        validate_record_level_step(self._task)
        records = iterate_loadable_records(self._task, self._data)
        first = next(records, None)
        spec = get_record_spec(first)
        is_uniform = is_tensor_backed(self._data) or all(get_record_spec(record) == spec for record in records)
        return select_gradient_pass(self._task, first if is_uniform else None)
