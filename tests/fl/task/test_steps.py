"""A task's own loss, optimizer and training function, and the modes of frozen layers."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from secagg.errors import InputError
from secagg.fl import Task, simulate
from secagg.fl.client.training import train_epochs
from secagg.fl.config.sections import LocalTraining
from secagg.fl.evaluation import evaluate_task
from secagg.fl.rounds.train import RoundConfig
from secagg.fl.step import validate_record_level_step
from tests.support.clocks import SkippingClock
from tests.support.plain_fedavg import (
    LEARNING_RATE,
    assert_same_state,
    make_config,
    make_datasets,
    train_plain_fedavg,
)
from tests.support.sites import CLIENT_BUDGET, advance_to_upload, make_context, make_encoding, make_site

DATASETS = make_datasets(4)
EPOCH_COUNT = 3
ROUND_CONFIG = RoundConfig(round=1, training=LocalTraining(epochs=EPOCH_COUNT, batch_size=2, learning_rate=0.01))


def compute_batch_loss(model, batch):
    inputs, targets = batch
    logits = model(inputs)
    return cross_entropy(logits, targets) + model.weight.abs().mean(), logits, targets


def create_adamw(model, training_round):
    optimizer = torch.optim.AdamW(model.parameters(), training_round.learning_rate / training_round.number, eps=0.01)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, training_round.batch_count)


def fit_with_batches(model, training_round):
    optimizer, scheduler = create_adamw(model, training_round)
    for batch in training_round.batches:
        optimizer.zero_grad()
        training_round.compute_loss(batch).backward()
        optimizer.step()
        scheduler.step()


def fit_with_own_loader(model, training_round):
    optimizer, scheduler = create_adamw(model, training_round)
    for _ in range(training_round.settings.epochs):
        for batch in DataLoader(training_round.data, training_round.settings.batch_size):
            optimizer.zero_grad()
            compute_batch_loss(model, batch)[0].backward()
            optimizer.step()
            scheduler.step()
            if training_round.should_stop():
                return


STEPS = {
    "optimizer": {"batch_loss": compute_batch_loss, "optimizer": create_adamw},
    "fit": {"batch_loss": compute_batch_loss, "fit": fit_with_batches},
    "fit_with_own_loader": {"fit": fit_with_own_loader},
}


def train_plain_adamw(model, data, round_number):
    """Return the parameters after one round of the steps above at one site, in plain torch."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), eps=0.01)
    for step in range(EPOCH_COUNT):
        factor = (1 + math.cos(math.pi * step / EPOCH_COUNT)) / 2
        optimizer.param_groups[0]["lr"] = factor * LEARNING_RATE / round_number
        optimizer.zero_grad()
        compute_batch_loss(model, data.tensors)[0].backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def train_locally(task, round_config=ROUND_CONFIG, should_stop=lambda step_count: False):
    return train_epochs(task, DATASETS[2], round_config, should_stop)


@pytest.mark.parametrize("step", STEPS)
def test_own_step_matches_plain_fedavg(step):
    model = nn.Linear(4, 3)
    expected = copy.deepcopy(model)
    for round_number in (1, 2):
        total = sum(len(data) * train_plain_adamw(expected, data, round_number) for data in DATASETS)
        nn.utils.vector_to_parameters(total / sum(map(len, DATASETS)), expected.parameters())
    summary = simulate(
        make_config(f"local_training.epochs={EPOCH_COUNT}"), Task(model, DATASETS, DATASETS[0], **STEPS[step])
    )
    assert_same_state(model, expected)
    assert summary.accuracy is not None


@pytest.mark.parametrize("step", STEPS)
def test_own_step_runs_under_a_client_level_budget(step):
    model = nn.Linear(4, 3)
    change = train_plain_adamw(model, DATASETS[2], 1) - nn.utils.parameters_to_vector(model.parameters()).detach()
    site = make_site(Task(model, DATASETS[2], **STEPS[step]), CLIENT_BUDGET, clock=SkippingClock())
    context = make_context(model, epochs=EPOCH_COUNT, learning_rate=LEARNING_RATE)
    client, request = advance_to_upload(site, make_encoding("client", len(change)), context)
    updates = []
    site.compute_update(client, context).run(lambda update: updates.append(update) or client.receive(request, update))
    assert sorted(updates[0].values["update"]) == pytest.approx(sorted(change.tolist()), abs=1e-6)


@pytest.mark.parametrize("step", STEPS)
def test_own_step_stops_when_the_time_is_over(step):
    task = Task(nn.Linear(4, 3), **STEPS[step])
    assert train_locally(task)[0] == 7 * EPOCH_COUNT
    assert train_locally(task, should_stop=lambda step_count: step_count == 9)[0] == 9


def test_start_up_check_runs_fit_and_restores_the_model():
    data = TensorDataset(DATASETS[2].tensors[0].clone(), DATASETS[2].tensors[1])
    task = Task(nn.Linear(4, 3), data, fit=fit_with_own_loader)
    expected = copy.deepcopy(task.model)
    make_site(task, CLIENT_BUDGET)
    assert_same_state(task.model, expected, tolerance=0)
    data.tensors[0][4, 0] = math.nan
    with pytest.raises(InputError, match=r"only yield noise.*for the records \[4\]"):
        make_site(task, CLIENT_BUDGET)


def test_start_up_check_refuses_a_fit_that_cannot_stop_in_time():
    def fit_slowly(model, training_round):
        clock.skipped_seconds += 30
        model.bias.data += 1

    clock = SkippingClock()
    with pytest.raises(InputError, match="one batch takes 30 s"):
        make_site(Task(nn.Linear(4, 3), DATASETS[0], fit=fit_slowly), CLIENT_BUDGET, clock=clock)


def test_bfloat16_autocast_matches_plain_fedavg():
    def compute_mixed_loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(batch[0])
            assert logits.dtype == torch.bfloat16
            return cross_entropy(logits, batch[1])

    model = nn.Linear(4, 3)
    expected = train_plain_fedavg(model, DATASETS)
    simulate(make_config(), Task(model, DATASETS, batch_loss=compute_mixed_loss))
    assert_same_state(model, expected, tolerance=5e-4)


def test_float16_with_gradient_scaler_matches_plain_fedavg():
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def fit_in_float16(model, training_round):
        optimizer = torch.optim.SGD(model.parameters(), training_round.learning_rate)
        scaler = torch.amp.GradScaler(device, init_scale=256)
        for batch in training_round.batches:
            with torch.autocast(device, torch.float16):
                loss = training_round.compute_loss(batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    model = nn.Linear(4, 3)
    expected = train_plain_fedavg(model, DATASETS)
    simulate(make_config(), Task(model.to(device), DATASETS, DATASETS[0], fit=fit_in_float16))
    assert_same_state(model.cpu(), expected, tolerance=2e-4)


def test_step_that_trains_another_model_is_rejected():
    other = nn.Linear(4, 3)
    for options in (
        {"optimizer": lambda _, training_round: create_adamw(other, training_round)},
        {"batch_loss": lambda _, batch: compute_batch_loss(other, batch)},
        {"fit": lambda _, training_round: fit_with_own_loader(other, training_round)},
    ):
        with pytest.raises(InputError, match="use the model that it receives"):
            train_locally(Task(nn.Linear(4, 3), **options))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"proximal_mu": 0.1}, "FedProx"),
        ({"per_step": True}, "FedNova needs the step count"),
        ({"training": LocalTraining(balance_classes=True)}, "balance_classes"),
    ],
)
def test_setting_that_fit_would_ignore_is_rejected(changes, cause):
    task = Task(nn.Linear(4, 3), fit=lambda model, _: nn.init.zeros_(model.bias).sum().item())
    with pytest.raises(InputError, match=cause):
        train_locally(task, ROUND_CONFIG.model_copy(update=changes))


@pytest.mark.parametrize("name", ["fit", "optimizer"])
def test_record_level_rejects_own_step(name):
    with pytest.raises(InputError, match=f"own `{name}`, which record-level DP cannot run"):
        validate_record_level_step(Task(nn.Linear(4, 3), **STEPS[name]))


def test_optimizer_must_be_a_function():
    task = Task(nn.Linear(4, 3))
    for optimizer in (torch.optim.AdamW, torch.optim.AdamW(task.model.parameters())):
        with pytest.raises(InputError, match="function of the model and the round"):
            replace(task, optimizer=optimizer)


def test_frozen_layers_keep_their_modes_through_training_and_evaluation():
    frozen = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).requires_grad_(False).eval()
    adapting_norm = nn.BatchNorm1d(4).requires_grad_(False)
    model = nn.Sequential(frozen, adapting_norm, nn.Dropout().eval(), nn.Linear(4, 3))
    modes = [module.training for module in model.modules()]
    expected = train_plain_fedavg(model, DATASETS)
    simulate(make_config(), Task(model, DATASETS, DATASETS[0]))
    assert_same_state(model, expected)
    assert [module.training for module in model.modules()] == modes


def test_model_that_was_loaded_in_eval_mode_trains_in_train_mode():
    backbone = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()).eval()
    task = Task(nn.Sequential(backbone, nn.Linear(4, 3)))
    evaluate_task(task, DATASETS[0])
    assert backbone[0].num_batches_tracked == 0
    assert train_locally(task)[0] == backbone[0].num_batches_tracked
    assert backbone[1].training
