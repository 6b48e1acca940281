"""The timed steps in which a site with a budget reads its data."""

from dataclasses import dataclass, field

from secagg.dp import Clock
from secagg.dp.budget.overruns import validate_step_seconds
from secagg.fl.client.client_steps import ClientSteps
from secagg.fl.client.record_steps import RecordSteps
from secagg.fl.client.scan_steps import ScanSteps
from secagg.fl.client.statistic_rounds import create_scan_steps
from secagg.fl.client.timed_step import STEP_SECONDS_SETTING
from secagg.fl.config.site_policy import BudgetSettings
from secagg.fl.data import Data
from secagg.fl.task import Task
from secagg.protocol.store import Store


@dataclass(frozen=True, repr=False)
class PrivateSteps:
    """A site without a fixed reply time has none of these.

    Attributes:
        record: The steps of DP-SGD, under a budget for records or groups.
        client: Local training, under a client-level budget.
        scans: Under a record-level budget, the steps for "normalize" and "evaluate".
    """

    record: RecordSteps | None = None
    client: ClientSteps | None = None
    scans: dict[str, ScanSteps] = field(default_factory=dict)

    @property
    def is_training(self) -> bool:
        """Whether a batch of an earlier step is still running, and so still uses the model."""
        return self.client is not None and self.client.is_training


def create_private_steps(task: Task, data: Data, budget: BudgetSettings, store: Store, clock: Clock) -> PrivateSteps:
    """Check and time `task`, or raise `InputError` if training under `budget` could only yield noise."""
    validate_step_seconds(store, budget.step_seconds, STEP_SECONDS_SETTING)
    arguments = (task, data, budget, store, clock)
    if budget.unit == "client":
        return PrivateSteps(client=ClientSteps(*arguments))
    return PrivateSteps(RecordSteps(*arguments), scans=create_scan_steps(*arguments) if budget.unit == "record" else {})
