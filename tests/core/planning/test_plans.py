"""Plans, and the errors for threat models that have none."""

import dataclasses
import itertools
import re

import pytest

import secagg
from secagg import PlanError, ThreatModel
from secagg.planning.sizing import find_malicious_sizes
from secagg.planning.version1 import derive_version1_plan


@pytest.mark.parametrize(
    ("clients", "sizes"),
    [(3, (1, 0, 2, 3)), (5, (1, 1, 4, 4)), (32, (3, 6, 31, 18)), (33, (3, 6, 10, 4)), (1000, (100, 200, 116, 61))],
)
def test_default_plans(clients, sizes):
    plan = secagg.plan(clients)
    assert (plan.colluders, plan.dropouts, plan.neighbours, plan.threshold) == sizes


def test_plan_error_suggests_only_valid_values():
    error_count = 0
    suggestion_count = 0
    for clients, colluders, dropouts, server in itertools.product(
        range(9), range(6), range(5), ["malicious", "curious"]
    ):
        try:
            secagg.plan(clients, ThreatModel(colluders, dropouts, server))
        except PlanError as error:
            error_count += 1
            suggested_clients = int(re.search(r"at least (\d+)", str(error))[1])
            assert secagg.plan(suggested_clients, ThreatModel(colluders, dropouts, server)).honest >= 2
            for numbers in re.findall(r"colluders=(\d+) with dropouts=(\d+)", str(error)):
                suggestion_count += 1
                assert secagg.plan(clients, ThreatModel(*map(int, numbers), server)).honest >= 2
    assert error_count > 300
    assert suggestion_count > 100


def test_plan_without_dropouts_is_one_message_and_counts_every_non_colluder():
    plan = secagg.plan(100, ThreatModel(dropouts=0))
    assert (plan.is_one_message, plan.honest, plan.pair_masks, plan.quorum) == (True, 90, 11, 0)
    assert not secagg.plan(100, ThreatModel(dropouts=1)).is_one_message


def test_plan_without_dropouts_uses_ring_for_many_colluders():
    assert secagg.plan(5000, ThreatModel(255, 0)).is_one_message
    assert secagg.plan(5000, ThreatModel(256, 0)).pair_masks < 100


def test_plans_up_to_128_clients_tolerate_any_placement_of_colluders():
    plans = [secagg.plan(128, ThreatModel(colluders, 5)) for colluders in range(1, 118, 4)]
    assert all(plan.threshold > plan.colluders < 2 * plan.quorum - plan.committee for plan in plans)
    assert {plan.is_complete for plan in plans} == {True, False}


def test_complete_graph_is_chosen_where_ring_costs_more():
    assert find_malicious_sizes(41, 35, 2).neighbours == 38
    assert secagg.plan(41, ThreatModel(35, 2)).neighbours == 38
    assert find_malicious_sizes(40, 35, 1).neighbours == 38
    assert secagg.plan(40, ThreatModel(35, 1)).is_complete


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        ((3, 1, 0, "malicious"), (2, 3, 3, 3, 0)),
        ((128, 12, 25, "malicious"), (127, 71, 128, 71, 0)),
        ((1000, 100, 200, "malicious"), (204, 75, 211, 142, 56)),
        ((1000, 50, 330, "curious"), (72, 24, 0, 0, 0)),
        ((5, 1, 2, "curious"), (4, 2, 0, 0, 0)),
    ],
)
def test_version1_plans_match_released_sizes(model, sizes):
    assert dataclasses.astuple(derive_version1_plan(*model))[4:] == sizes


def test_small_cohort_of_large_roster_requires_explicit_colluders():
    with pytest.raises(PlanError, match="100 colluders"):
        secagg.plan(10, roster=1000)
    assert secagg.plan(10, ThreatModel(colluders=2), roster=1000).honest == 6


def test_plan_rejects_oversized_complete_graph():
    with pytest.raises(PlanError, match="complete graph is limited"):
        secagg.plan(10_000, ThreatModel(3000, 3400))
