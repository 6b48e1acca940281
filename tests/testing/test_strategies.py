import pytest
from hypothesis import Phase, find, settings

from secagg.testing import cohorts, scenarios, threat_models
from secagg.testing.strategies import SETTINGS
from tests.support.docs import run_page

# About 4% of the scenarios have a curious ring and a dropout, in clusters, so 200 examples can miss them all.
NO_SHRINK_SETTINGS = settings(SETTINGS, max_examples=600, phases=[Phase.generate])


def has_curious_ring(scenario):
    return (
        scenario.plan.server == "curious"
        and scenario.plan.threshold
        and not scenario.plan.is_complete
        and scenario.dropouts
    )


def has_colluders_and_dropouts(scenario):
    return scenario.plan.server == "malicious" and scenario.plan.colluders and scenario.dropouts


def has_weights_and_mixed_dtypes(scenario):
    return scenario.weights and scenario.layout.float_count and scenario.layout.integer_count


def has_one_message_round_with_colluders(scenario):
    return scenario.plan.is_one_message and scenario.plan.colluders and not scenario.plan.is_complete


def has_bystanders(scenario):
    return len(scenario.roster) > len(scenario.cohort)


def has_ring_with_committee(scenario):
    return scenario.plan.quorum and not scenario.plan.is_complete


@pytest.mark.parametrize(
    "predicate",
    [
        has_curious_ring,
        has_colluders_and_dropouts,
        has_weights_and_mixed_dtypes,
        has_one_message_round_with_colluders,
        has_bystanders,
    ],
)
def test_scenarios_generates_example(predicate):
    assert predicate(find(scenarios(), predicate, settings=NO_SHRINK_SETTINGS))


def test_scenarios_generates_ring_with_committee_for_large_cohort():
    scenario = find(scenarios(cohorts(33, 40)), has_ring_with_committee, settings=NO_SHRINK_SETTINGS)
    assert scenario.plan.committee < len(scenario.cohort)


def test_threat_models_shrinks_to_minimal_example():
    threat = find(threat_models(9), lambda threat: threat.dropouts, settings=SETTINGS)
    assert (threat.server, threat.colluders, threat.dropouts) == ("malicious", 0, 1)


def test_documentation_examples_run():
    assert {"carry", "make_client", "test_the_sum_is_right"} <= run_page("docs/testing.md").keys()
