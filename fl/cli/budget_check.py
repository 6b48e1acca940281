"""Keeps `secagg serve` from spending the sites' last steps on a new run that they cannot complete."""

import math
from pathlib import Path

from secagg.errors import BudgetExhausted
from secagg.fl.server.coordinator import Coordinator, CoordinatorCallback


class BudgetCheck(CoordinatorCallback):
    """Raises `BudgetExhausted` before a run's first charge. The usual cause is a missing `output_directory`."""

    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._steps_left: dict[str, int] = {}

    def on_budget_report(self, coordinator: Coordinator, steps_left: dict[str, int]) -> None:
        if coordinator.progress.completed_rounds or any(coordinator.progress.charged_round_counts.values()):
            return
        self._steps_left |= steps_left
        run_plan = coordinator.run_plan
        site_count = len(coordinator.roster)
        round_count = coordinator.config.aggregation.num_rounds
        rounds_per_site = math.ceil(round_count * run_plan.get_cohort_size(site_count) / site_count)
        needed_count = min(rounds_per_site, run_plan.rounds_per_site)
        short_sites = [f"{name}: {count}" for name, count in self._steps_left.items() if count < needed_count]
        if sum(map(bool, self._steps_left.values())) < run_plan.min_available:
            return  # no round begins
        # A site that has not connected yet may be able to pay, unless none of those that reported can.
        if site_count - len(short_sites) < run_plan.min_available or len(short_sites) == len(self._steps_left):
            raise BudgetExhausted(
                f"a new run needs {needed_count} rounds of each site, and these have the privacy budget for fewer: "
                f"{', '.join(short_sites):.300}. Nothing was spent. To resume an earlier run, restore its output "
                f"directory as {self._output_directory}, or name it with --output. If it is lost, stop `join` at one "
                "site, and set initial_weights to that site's latest.safetensors. Then, or to train from the start "
                "until the budget ends, add --allow-fewer-rounds"
            )
