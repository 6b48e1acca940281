"""A user who copies the settings from an error gets a round that succeeds."""

import re
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.flower_federation import create_client_app, create_record, create_reply
from tests.support.flower_grid import LocalGrid

# isort: split
from flwr.app import Message, RecordDict

from secagg import PlanError, Policy, RoundAborted, ThreatModel
from secagg.fl.adapters.flower import SecureGrid, SecureMod, simulation

DP_OPTIONS = {"clip": 1.0, "noise_multiplier": 1.0}
SERVER_KINDS = st.sampled_from(["malicious", "curious"])
THREATS = st.builds(ThreatModel, st.none() | st.integers(0, 8), st.none() | st.integers(0, 6), SERVER_KINDS)
POLICIES = st.builds(
    Policy,
    server=SERVER_KINDS,
    colluders=st.none() | st.integers(1, 8),
    honest=st.none() | st.integers(0, 12),
    max_values=st.sampled_from([1, 100]),
    bound=st.sampled_from([None, 8.0]),
    weight_range=st.sampled_from([None, (1, 100)]),
)


def return_ones(message, context):
    return create_reply(message, create_record(w=[1.0, 1.0]), {"num-examples": 5})


def run_round(site_count, node_count, policy, options):
    """Return the error's text, or None if all sampled sites are in the sum."""
    grid = LocalGrid(create_client_app(return_ones, SecureMod(policy)), [{}] * node_count)
    secure_grid = SecureGrid(grid, grid.context, simulation=True, **options)
    content = RecordDict({"arrays": create_record(w=[0.0, 0.0])})
    try:
        with mock.patch.object(simulation, "is_simulation_runtime", lambda: True):
            secure_grid.send_and_receive([Message(content, node, "train") for node in grid.get_node_ids()[:site_count]])
    except (PlanError, RoundAborted) as error:
        return str(error)
    assert len(secure_grid.included) == site_count
    return None


def follow_advice(text, policy, options):
    names = {"ThreatModel": ThreatModel, "Policy": Policy, "SecureGrid": lambda _, **new: new, "SecureMod": dict}
    calls = [eval(call, names) for call in re.findall(r"`(Secure(?:Grid|Mod)\(.*?\))`", text)]
    assert calls, text
    return calls[1]["policy"] if len(calls) > 1 else policy, options | calls[0]


@pytest.mark.parametrize(("site_count", "node_count"), [(5, 50), (12, 50), (2, 2)])
def test_one_advice_fixes_the_default_settings(site_count, node_count):
    text = run_round(site_count, node_count, Policy(), {})
    assert run_round(site_count, node_count, *follow_advice(text, Policy(), {})) is None


def test_default_policy_accepts_the_advised_cohort():
    min_count = int(re.search(r"sample (\d+) sites", run_round(5, 20, Policy(), {}))[1])
    assert run_round(min_count, 20, Policy(), {}) is None


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(2, 9), st.integers(0, 50), THREATS, POLICIES, st.sampled_from([{}, {"precision": 1e-3}, DP_OPTIONS]))
@example(3, 47, ThreatModel(colluders=0), Policy(), DP_OPTIONS)
@example(2, 0, ThreatModel(), Policy(), DP_OPTIONS)
@example(5, 0, ThreatModel(), Policy(bound=8.0), {"precision": 1e-3})
def test_advice_leads_to_a_successful_round(site_count, unsampled_count, threat, policy, options):
    node_count = site_count + unsampled_count
    options = options | {"threat": threat}
    text = run_round(site_count, node_count, policy, options)
    if site_count == 2 and "clip" in options:
        assert "with DP needs at least 3 sites" in text
    elif text:
        assert run_round(site_count, node_count, *follow_advice(text, policy, options)) is None, text
