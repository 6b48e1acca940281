"""Audits the server's view, with the maximum number of dropouts and the colluders' noise subtracted."""

import numpy as np
import pytest

from benchmarks.studies.privacy_audit import AUDITS, Adversary, audit_client_level, audit_linear_layer
from secagg import Layout, ThreatModel, Update
from secagg.dp import ClientLevel, RecordLevel, Records


@pytest.mark.parametrize(("audit", "fault"), AUDITS)
def test_canaries_refute_claimed_epsilon_only_with_injected_fault(audit, fault):
    if audit is audit_linear_layer:
        pytest.importorskip("torch")
    trial_count = 150 if audit is audit_client_level else 500
    result = audit(fault, trial_count, delta=0.1)
    assert (result.lower_bound > result.claimed) == (fault is not None), result


@pytest.mark.parametrize(("clients", "colluders", "dropouts"), [(3, 1, 0), (5, 1, 1), (12, 3, 4)])
@pytest.mark.parametrize("unit", ["client", "record"])
def test_residual_noise_has_guaranteed_variance(unit, clients, colluders, dropouts):
    zeros = np.zeros(200_000, np.float32)
    clip = 0.5
    noise_multiplier = 1.3
    if unit == "client":
        encoding = ClientLevel(Layout.of(zeros), clip, noise_multiplier)
        update = Update(zeros)
    else:
        encoding = RecordLevel(Layout.of(zeros), clip, noise_multiplier, 0.01, 1, 64, "run")
        update = Update(Records(0, np.zeros, capacity=1))
    noise = Adversary(encoding, 1e-5, ThreatModel(colluders, dropouts), clients, seed=1).observe_round(update, update)
    assert noise.var() / (clip * noise_multiplier) ** 2 == pytest.approx(1, abs=4 * (2 / noise.size) ** 0.5)
    assert abs(noise.mean()) < 4 * noise.std() / noise.size**0.5
