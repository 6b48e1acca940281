"""Combinations that would give a wrong model or a false guarantee are rejected, with the reason."""

import pytest

from secagg.errors import InputError, PlanError
from secagg.fl.config.coordinator import load_config
from secagg.fl.config.run_plan import RunPlan

DP = "security.differential_privacy"
SECURE = "security.secure_aggregation"
CLIENT_DP = [f"{DP}.enabled=true", f"{DP}.noise_multiplier=1"]
RECORD_DP = [*CLIENT_DP, f"{DP}.unit=record", f"{DP}.sampling_rate=0.1"]
PLAINTEXT = f"{SECURE}.enabled=false"
ONE_COLLUDER = f"{SECURE}.colluders=1"
POWER_OF_CHOICE = "aggregation.selection=PowerOfChoice"


def load_algorithm_config(algorithm, *overrides):
    return load_config(overrides=[f"aggregation.algorithm={algorithm}", *overrides])


@pytest.mark.parametrize(
    ("algorithm", "overrides", "reason"),
    [
        ("FedNova", CLIENT_DP, "step count"),
        ("FedNova", RECORD_DP, "step count"),
        ("FedNova", ["local_training.momentum=0.9"], "only for SGD without momentum"),
        ("FedNova", ["local_training.optimizer=Adam"], "only for SGD without momentum"),
        ("FedAvg", [POWER_OF_CHOICE, *CLIENT_DP], "weighs sites unequally"),
        ("Median", [POWER_OF_CHOICE, ONE_COLLUDER], "unbiased only for a mean"),
        ("Krum", [], "set `colluders` explicitly"),
        ("TrimmedMean", [PLAINTEXT, *CLIENT_DP], "not on a robust rule"),
        ("FedAvg", [PLAINTEXT, *RECORD_DP], "needs secure aggregation"),
        ("FedAvg", [*RECORD_DP, "local_training.momentum=0.9"], "use server_momentum or FedAdam"),
        ("FedAvg", [*RECORD_DP, "local_training.weight_decay=1e-4"], "no local training for weight_decay"),
        ("FedAvg", [*RECORD_DP, "local_training.balance_classes=true"], "depend on all the others"),
        ("FedProx", RECORD_DP, "no local drift"),
        ("FedAvg", [*RECORD_DP, "local_training.time_budget_seconds=5"], "drop epochs and time budgets"),
        ("FedAvg", ["local_training.time_budget_seconds=600"], "misses the deadline"),
        ("Median", [ONE_COLLUDER, "aggregation.group_size=1"], "group_size"),
        ("FedAvg", ["aggregation.poisoned=3"], "poisoned has no effect without the algorithm Krum"),
        ("FedAdam", ["aggregation.group_size=4"], "group_size has no effect"),
        ("FedAvg", ["aggregation.proximal_mu=0.1"], "without the algorithm FedProx"),
        ("FedAvg", ["aggregation.candidates=8"], "without the selection PowerOfChoice"),
    ],
)
def test_load_config_rejects_unsound_combination(algorithm, overrides, reason):
    with pytest.raises(InputError, match=reason):
        load_algorithm_config(algorithm, *overrides)


@pytest.mark.parametrize(("algorithm", "min_site_count"), [("Krum", 36), ("TrimmedMean", 28), ("Median", 28)])
def test_robust_rule_requires_min_group_count(algorithm, min_site_count):
    config = load_algorithm_config(algorithm, ONE_COLLUDER, "aggregation.poisoned=3")
    assert RunPlan(config, min_site_count).min_available == min_site_count
    with pytest.raises(PlanError, match="to outvote 3 poisoned"):
        RunPlan(config, min_site_count - 1)


def test_group_requires_two_honest_sites():
    with pytest.raises(PlanError, match="4 clients cannot tolerate 3 colluders"):
        RunPlan(load_algorithm_config("Median", f"{SECURE}.colluders=3"), 60)


def test_exposure_describes_robust_rule():
    exposure = RunPlan(load_algorithm_config("Median", ONE_COLLUDER), 60).exposure
    assert "one sum for each group" in exposure
    assert "at least 2 honest sites" in exposure
    assert "every site's update in plaintext" in RunPlan(load_algorithm_config("Median", PLAINTEXT), 60).exposure
