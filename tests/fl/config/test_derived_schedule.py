"""A target ε, a batch size, epochs and a public bound give the sampling rate, the rounds and the noise."""

import pytest

from secagg import InputError, dp
from secagg.fl import load_config

DP = "security.differential_privacy"


def test_plan_shows_derived_rate_rounds_and_noise(secagg, tmp_path):
    path = tmp_path / "coordinator.yaml"
    path.write_text(
        "coordinator:\n  local_training: {batch_size: 250}\n  security:\n"
        "    differential_privacy: {enabled: true, unit: record, target_epsilon: 2, max_records: 10000, epochs: 2.5}\n"
    )
    result = secagg("plan", path)
    assert (result["sampling_rate"], result["rounds"]) == (0.025, 100)
    assert result["noise_multiplier"] == dp.noise_for(epsilon=2, delta=1e-5, steps=100, sampling_rate=0.025)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("unit: record", "either sampling_rate or max_records"),
        ("unit: record, sampling_rate: 0.1, max_records: 100", "either sampling_rate or max_records"),
        ("unit: record, max_records: 100, epochs: 32", "takes 100 rounds: remove either it or num_rounds"),
        ("unit: client, epochs: 3", "epochs goes with"),
        ("unit: group, max_records: 100, max_group_size: 2", "max_records goes with `unit: record`"),
        ("unit: group, max_groups: 100", "needs max_group_size"),
    ],
)
def test_conflicting_schedule_is_rejected(keys, message):
    with pytest.raises(InputError, match=message):
        load_config(overrides=[f"{DP}={{enabled: true, target_epsilon: 2, {keys}}}", "aggregation.num_rounds=7"])
