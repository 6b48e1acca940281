"""A coordinator whose output directory is missing does not spend the sites' last steps."""

import shutil
from contextlib import ExitStack

import pytest

from secagg import BudgetExhausted
from secagg.fl.cli.budget_check import BudgetCheck
from tests.support.deployment import COORDINATOR
from tests.support.in_process import InProcessDeployment


def test_missing_output_stops_the_run_before_a_charge_and_the_restored_one_resumes(tmp_path):
    deployment = InProcessDeployment(tmp_path)
    deployment.coordinator_overrides.append("security.differential_privacy.spare_rounds=0")
    output_directory = deployment.get_log_path(COORDINATOR).parent

    def train():
        return deployment.train(prepare=lambda coordinator: coordinator.callbacks.append(BudgetCheck(output_directory)))

    deployment.train_until_round(1)
    output_directory.rename(tmp_path / "moved")
    with pytest.raises(BudgetExhausted, match=r"a new run needs 3 rounds of each site.* a: 2, b: 2"):
        train()
    assert deployment.count_uploads() == [1] * 5

    shutil.rmtree(output_directory)
    (tmp_path / "moved").rename(output_directory)
    summary = train()
    assert (summary.rounds, summary.stopped) == (3, "finished")


def test_one_short_budget_does_not_stop_a_run_that_the_other_sites_may_complete(tmp_path):
    with ExitStack() as stack:
        coordinator = InProcessDeployment(tmp_path).open_coordinator(stack)
    check = BudgetCheck(tmp_path)
    check.on_budget_report(coordinator, {"a": 1, "b": 3, "c": 3, "d": 3})  # the fifth site has not connected
    check.on_budget_report(coordinator, {"e": 3})
    with pytest.raises(BudgetExhausted, match="a: 1, e: 0"):
        check.on_budget_report(coordinator, {"e": 0})
