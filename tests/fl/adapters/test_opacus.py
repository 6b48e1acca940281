import io
import json
import math

import pytest
import torch
from dp_accounting.pld import privacy_loss_distribution
from opacus import PrivacyEngine
from opacus.accountants import create_accountant
from opacus.schedulers import StepNoise

from secagg import InputError
from secagg.fl.adapters.opacus import Accountant
from tests.support.docs import run_page

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Opacus's advice on secure mode and hooks
DELTA = 1e-5


@pytest.fixture
def dataset():
    torch.manual_seed(0)
    features = torch.randn(1000, 20)
    return torch.utils.data.TensorDataset(features, (features[:, 0] > 0).long())


def compute_epsilon_lower_bound(history):
    """Return dp_accounting's optimistic estimate, which is below every valid ε."""
    composed_loss = privacy_loss_distribution.identity(2e-5, pessimistic_estimate=False)
    for noise_multiplier, sampling_rate, steps in history:
        step_loss = privacy_loss_distribution.from_gaussian_mechanism(
            noise_multiplier,
            1,
            False,
            2e-5,
            log_mass_truncation_bound=-25,
            sampling_prob=sampling_rate,
            use_connect_dots=False,
        )
        composed_loss = composed_loss.compose(step_loss.self_compose(steps))
    return composed_loss.get_epsilon_for_delta(DELTA)


def create_private_training(mechanism, dataset):
    engine = PrivacyEngine(accountant=mechanism)
    model = torch.nn.Linear(20, 2)
    return engine, *engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=torch.utils.data.DataLoader(dataset, batch_size=50),
        noise_multiplier=2.0,
        max_grad_norm=1.0,
    )


def train_model(mechanism, dataset):
    engine, model, optimizer, loader = create_private_training(mechanism, dataset)
    scheduler = StepNoise(optimizer, step_size=2, gamma=0.75)
    for _ in range(3):
        for features, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(features), labels).backward()
            optimizer.step()
        scheduler.step()
    return engine, model


def test_epsilon_is_valid_and_below_default_accountant(dataset):
    secagg_engine, _ = train_model("secagg", dataset)
    default_engine, _ = train_model("prv", dataset)
    assert secagg_engine.accountant.history == default_engine.accountant.history == [(2.0, 0.05, 40), (1.5, 0.05, 20)]
    assert len(secagg_engine.accountant) == 60
    assert (
        0.5
        < compute_epsilon_lower_bound(secagg_engine.accountant.history)
        <= secagg_engine.get_epsilon(DELTA)
        < default_engine.get_epsilon(DELTA)
    )


def test_docs_page_reaches_target_epsilon(dataset):
    page = run_page("docs/opacus.md", dataset=dataset)
    assert isinstance(page["engine"].accountant, Accountant)
    assert 2.98 <= compute_epsilon_lower_bound(page["engine"].accountant.history) <= page["epsilon"] <= 3.0


@pytest.mark.parametrize("mechanism", ["secagg", "prv", "rdp"])
def test_checkpoint_restores_history(dataset, mechanism):
    saved_engine, model = train_model(mechanism, dataset)
    checkpoint = io.BytesIO()
    saved_engine.save_checkpoint(path=checkpoint, module=model)
    restored_engine, model, *_ = create_private_training("secagg", dataset)
    restored_engine.load_checkpoint(path=io.BytesIO(checkpoint.getvalue()), module=model)
    assert restored_engine.accountant.history == saved_engine.accountant.history != []


def test_state_dict_is_json_serializable_copy():
    original = Accountant()
    restored = Accountant()
    original.step(noise_multiplier=1.0, sample_rate=0.1)
    state = original.state_dict()
    original.step(noise_multiplier=1.0, sample_rate=0.1)
    restored.load_state_dict(json.loads(json.dumps(state)))
    restored.step(noise_multiplier=1.0, sample_rate=0.1)
    assert state["history"] == [(1.0, 0.1, 1)]
    assert restored.history == original.history == [(1.0, 0.1, 2)]


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"version": 2}, "format 2"),
        ({"mechanism": "other"}, "not the saved state"),
        ({"history": None}, "history"),
        ({"history": [(1.0, 0.1)]}, "history"),
        ({"history": [(1.0, 0.1, -5)]}, "steps"),
        ({"history": [(math.nan, 0.1, 5)]}, "noise_multiplier"),
    ],
)
def test_invalid_state_is_rejected_and_history_is_unchanged(overrides, expected_text):
    accountant = Accountant()
    accountant.step(noise_multiplier=1.0, sample_rate=0.1)
    with pytest.raises(InputError, match=expected_text):
        accountant.load_state_dict(accountant.state_dict() | overrides)
    assert accountant.history == [(1.0, 0.1, 1)]


def test_accountant_handles_boundary_values():
    accountant = create_accountant("secagg")
    assert accountant.get_epsilon(DELTA) == 0
    accountant.step(noise_multiplier=20, sample_rate=1e-4)
    assert accountant.get_epsilon(0.1) == 0
    with pytest.raises(InputError, match="sampling_rate"):
        accountant.step(noise_multiplier=20, sample_rate=2)
    accountant.step(noise_multiplier=0, sample_rate=0.1)
    assert accountant.get_epsilon(DELTA) == math.inf
    assert len(accountant) == 2


def test_tensor_arguments_count_like_floats():
    accountant, expected = Accountant(), Accountant()
    accountant.step(noise_multiplier=torch.tensor(1.5, requires_grad=True), sample_rate=torch.tensor([0.25]))
    expected.step(noise_multiplier=1.5, sample_rate=0.25)
    assert accountant.state_dict() == expected.state_dict()
    with pytest.raises(InputError, match="noise_multiplier"):
        accountant.step(noise_multiplier=torch.ones(2), sample_rate=0.25)
