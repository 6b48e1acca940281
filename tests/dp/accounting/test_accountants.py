"""Accountants: composing, adjacency, saving and loading."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

from secagg import dp
from secagg.dp import Accountant, Adjacency, GaussianAccountant, GaussianEvent, PldAccountant, RdpAccountant
from secagg.dp.accounting import schedule
from secagg.errors import InputError

parametrize_accountant_type = pytest.mark.parametrize(
    "accountant_type", [GaussianAccountant, RdpAccountant, PldAccountant]
)


def test_event_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        GaussianEvent(1.0).steps = 0


@parametrize_accountant_type
def test_unsampled_gaussians_compose_by_adding_precisions(accountant_type):
    assert accountant_type().epsilon(1e-5) == 0
    accountant = accountant_type().compose(GaussianEvent(2, steps=3), GaussianEvent(4, steps=4))
    assert accountant.epsilon(1e-5) == pytest.approx(
        accountant_type().compose(GaussianEvent(1)).epsilon(1e-5), rel=1e-12
    )


@parametrize_accountant_type
def test_adjacency_is_consistent_across_accountants(accountant_type):
    def compute_epsilon(noise, adjacency):
        return accountant_type(adjacency).compose(GaussianEvent(noise, steps=5, adjacency=adjacency)).epsilon(1e-5)

    assert (
        compute_epsilon(3, Adjacency.ADD_OR_REMOVE) == compute_epsilon(3, "zero-out") == compute_epsilon(6, "replace")
    )
    with pytest.raises(InputError, match="adjacency must be one of"):
        accountant_type("swap")


def test_event_rejects_sampling_under_replace_adjacency():
    with pytest.raises(InputError, match="replace"):
        GaussianEvent(1, 0.1, adjacency="replace")


@pytest.mark.parametrize(
    ("invalid_event", "message"),
    [
        (GaussianEvent(1, adjacency="zero-out"), "zero-out"),
        (GaussianEvent(1, 0.5), "sampling_rate"),
        (GaussianEvent(2, steps=10**15), "at most"),
        ((1.0, 1.0, 1), "tuple"),
    ],
)
def test_compose_is_atomic_on_invalid_event(invalid_event, message):
    accountant = GaussianAccountant().compose(GaussianEvent(2))
    with pytest.raises(InputError, match=message):
        accountant.compose(GaussianEvent(2), GaussianEvent(3), invalid_event)
    assert accountant.events == (GaussianEvent(2),)


def test_compose_merges_equal_events():
    accountant = PldAccountant()
    for _ in range(100):
        accountant.compose(GaussianEvent(1.1, 0.01))
    assert accountant.events == (GaussianEvent(1.1, 0.01, 100),)


@pytest.mark.parametrize("accountant_type", [RdpAccountant, PldAccountant])
def test_nearly_equal_events_match_epsilon_of_equal_events(accountant_type):
    events = [GaussianEvent(1.1 + index * 1e-9, 0.01, 10) for index in range(300)]
    expected = accountant_type().compose(GaussianEvent(1.1, 0.01, 3000)).epsilon(1e-5)
    assert accountant_type().compose(*events).epsilon(1e-5) == pytest.approx(expected, rel=1e-4)


def test_merging_stages_only_increases_epsilon(monkeypatch):
    events = map(GaussianEvent, np.linspace(1, 1.5, 200), np.linspace(0.02, 0.015, 200), [20] * 200, strict=True)
    accountant = PldAccountant().compose(*events)
    unmerged_epsilon = accountant.epsilon(1e-5)
    monkeypatch.setattr(schedule, "MAX_STAGES", 50)
    assert len(schedule.build_stages(accountant.events)) <= 50
    assert unmerged_epsilon < accountant.epsilon(1e-5) < unmerged_epsilon * 1.03


@parametrize_accountant_type
def test_loaded_accountant_continues_saved_history(accountant_type):
    rate = 1 if accountant_type is GaussianAccountant else np.float32(0.1)
    first, second = (GaussianEvent(noise, rate, np.int64(7), "zero-out") for noise in (1.3, 2))
    state = json.loads(json.dumps(accountant_type("zero-out").compose(first).save(), allow_nan=False))
    for loaded in Accountant.load(state), accountant_type.load(state):
        assert type(loaded) is accountant_type
        assert loaded.compose(second).epsilon(1e-5) == accountant_type("zero-out").compose(first, second).epsilon(1e-5)


SAVED_STATE = {
    "version": 1,
    "method": "pld",
    "adjacency": "add-or-remove",
    "events": [{"noise_multiplier": 1.1, "sampling_rate": 0.01, "steps": 100}],
}


def test_saved_state_matches_format_1():
    assert PldAccountant().compose(GaussianEvent(1.1, 0.01, 100)).save() == SAVED_STATE


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"version": 2}, "format 2"),
        ({}, "version"),
        (None, "not a saved accountant"),
        (json.dumps(SAVED_STATE), "not a saved accountant"),
        (SAVED_STATE | {"method": "rdp"}, "RdpAccountant"),
        (SAVED_STATE | {"method": ["pld"]}, "method"),
        (SAVED_STATE | {"adjacency": None}, "adjacency"),
        (SAVED_STATE | {"events": {}}, "list"),
        (SAVED_STATE | {"events": [{"noise_multiplier": 1.1, "sampling_rate": 0.01}]}, "steps"),
        (SAVED_STATE | {"events": [{"noise_multiplier": 1.1, "sampling_rate": 0.01, "steps": -5}]}, "steps"),
    ],
)
def test_load_rejects_malformed_state(state, message):
    with pytest.raises(InputError, match=message):
        PldAccountant.load(state)


def test_import_does_not_load_slow_modules():
    slow_modules = "torch", "scipy.stats", "scipy.signal", "scipy.optimize"
    script = f"import sys, secagg.dp; print([name for name in {slow_modules} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize(("method", "sampling_rate"), [("rdp", 0.01), ("rdp", 1.0), ("gaussian", 1.0), ("pld", 0.01)])
def test_calibrate_finds_minimum_noise_for_each_method(method, sampling_rate):
    run = {"sampling_rate": sampling_rate, "steps": 100, "delta": 1e-5, "method": method}
    noise = dp.calibrate(epsilon=2, **run)
    assert dp.epsilon(noise_multiplier=noise, **run) <= 2 < dp.epsilon(noise_multiplier=0.999 * noise, **run)
    with pytest.raises(InputError, match="method"):
        dp.calibrate(epsilon=2, **run | {"method": "moments", "steps": 0})
