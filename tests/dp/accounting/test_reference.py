"""Compares the accountants with independent reference values and with the dp_accounting library."""

import json
from pathlib import Path

import numpy as np
import pytest

from secagg import dp

CASES = json.loads((Path(__file__).parents[1] / "reference_epsilons.json").read_text())["cases"]


def get_schedule(case):
    return {name: case[name] for name in ("sampling_rate", "steps", "delta")}


@pytest.mark.parametrize("case", CASES)
def test_epsilon_is_valid_and_tight(case):
    arguments = {"noise_multiplier": case["noise_multiplier"], **get_schedule(case)}
    assert case["lower"] - 1e-9 <= dp.epsilon(**arguments) <= case["pld_upper"] * 1.002
    assert case["lower"] <= dp.epsilon(**arguments, method="rdp") <= case["rdp_epsilon"] * 1.00001


@pytest.mark.parametrize("case", CASES)
def test_calibrate_meets_target_with_minimum_noise(case):
    target = case["pld_upper"]
    noise = dp.calibrate(epsilon=target, **get_schedule(case))
    assert noise <= case["noise_multiplier"] * 1.002
    assert dp.epsilon(noise_multiplier=noise, **get_schedule(case)) <= target
    assert dp.epsilon(noise_multiplier=noise * 0.999, **get_schedule(case)) > target


@pytest.mark.parametrize("seed", range(12))
def test_random_schedules_match_dp_accounting(seed):
    google = pytest.importorskip("dp_accounting")
    rng = np.random.default_rng(seed)
    events = []
    reference_events = []
    for noise, rate, steps in np.exp(rng.uniform(np.log([0.7, 5e-3, 1]), np.log([8, 1, 1000]), (1 + seed % 3, 3))):
        events.append(dp.GaussianEvent(noise, rate, int(steps)))
        step = google.PoissonSampledDpEvent(rate, google.GaussianDpEvent(noise))
        reference_events.append(google.SelfComposedDpEvent(step, int(steps)))
    delta = 10 ** rng.uniform(-9, -4)
    composed_event = google.ComposedDpEvent(reference_events)
    reference_pld_epsilon = (
        google.pld.PLDAccountant(value_discretization_interval=4e-4).compose(composed_event).get_epsilon(delta)
    )
    reference_rdp_epsilon = google.rdp.RdpAccountant().compose(composed_event).get_epsilon(delta)
    assert dp.PldAccountant().compose(*events).epsilon(delta) == pytest.approx(reference_pld_epsilon, rel=0.003)
    assert reference_pld_epsilon < dp.RdpAccountant().compose(*events).epsilon(delta) <= reference_rdp_epsilon * 1.001
