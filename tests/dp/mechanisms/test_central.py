import numpy as np
import pytest

from secagg import BudgetExhausted, InputError, Layout, MemoryStore, Update
from secagg.dp import ClientLevel, Ledger, central_round
from tests.support.private_rounds import FOUR_FLOAT_LAYOUT


def test_central_round_clips_updates_and_adds_noise_once():
    one_hot = np.zeros(100_000)
    one_hot[0] = 1e9
    encoding = ClientLevel(Layout.of(one_hot), clip=2.0, noise_multiplier=0.01)
    result = central_round(encoding, dict.fromkeys("abc", Update(one_hot)), entropy=np.random.default_rng(0).bytes)
    assert result.included == list("abc")
    assert result.mean[0] == pytest.approx(2, abs=0.03)
    assert result.sum[1:].std() == pytest.approx(0.02, rel=0.01)


def test_central_round_enforces_budget_and_reports_trusted_server():
    encoding = ClientLevel(FOUR_FLOAT_LAYOUT, 1.0, 1.0)
    ledger = Ledger(MemoryStore(), unit="client", epsilon=5, delta=1e-5)
    with pytest.raises(InputError, match=r"client b: .* shape"):
        central_round(encoding, {"a": Update(np.ones(4)), "b": Update(np.ones(3))}, ledger)
    central_round(encoding, {"a": Update(np.ones(4))}, ledger)
    assert ledger.spent == encoding.guarantee(None, rounds=1, delta=1e-5)
    assert "the server is trusted" in str(ledger.spent)
    with pytest.raises(BudgetExhausted):
        central_round(encoding, {"a": Update(np.ones(4))}, ledger)
