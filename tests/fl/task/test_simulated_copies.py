"""A simulation reports what would otherwise go wrong unnoticed in the sites' copies of the model."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from secagg.errors import InputError
from secagg.fl import Task, simulate
from tests.support.plain_fedavg import make_config, make_datasets

CLIENT_DP = "security.differential_privacy={enabled: true, noise_multiplier: 8}"
DATASETS = make_datasets(4)


@pytest.mark.parametrize("overrides", [(), (CLIENT_DP,)])
def test_loss_that_reads_the_original_model_is_rejected(overrides):
    model = nn.Linear(4, 3)
    task = Task(model, DATASETS, loss=lambda logits, targets: cross_entropy(logits, targets) + model.weight.norm())
    with pytest.raises(InputError, match="depends on 'weight' of the task's original model"):
        simulate(make_config(*overrides), task)


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
def test_weight_norm_model_is_copied():
    assert simulate(make_config(), Task(nn.utils.weight_norm(nn.Linear(4, 3)), DATASETS)).rounds == 2


def test_site_error_is_logged_once(caplog):
    simulate(make_config(), Task(nn.Linear(4, 3), DATASETS, make_datasets(5)))
    assert caplog.text.count("shapes cannot be multiplied (5x5") == 1


def test_late_unfreezing_under_a_budget_is_rejected():
    def create_optimizer(model, training_round):
        model[0].requires_grad_(training_round.number >= 2)
        return torch.optim.SGD(model.parameters(), 0.1)

    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3))
    with pytest.raises(InputError, match=r"statistics=\['0.bias', '0.weight'\]"):
        simulate(make_config(CLIENT_DP), Task(model, DATASETS, optimizer=create_optimizer))
