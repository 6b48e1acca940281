"""Five hospitals with uneven data and hardware, in 50 secure rounds, against central training of the same network."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from benchmarks.common import print_table
from benchmarks.studies.federations import (
    create_mlp_task,
    format_mean_and_range,
    get_site_index,
    load_downsampled_fashion,
    run_federation,
)
from secagg.fl import Task
from secagg.fl.data import CPU, get_record_count, load_records
from secagg.fl.evaluation import evaluate_task
from secagg.fl.rounds.train import RoundConfig
from secagg.fl.simulation import SimulatedSite

EPOCHS = (10, 8, 6, 4, 2)  # the epochs that each hospital completes within the time budget
BATCH_SIZE = 256
# Both methods were tuned on a held-out sixth of the training images, with seeds that are not reported.
CENTRAL_OPTIMIZER_OPTIONS = {"lr": 0.003, "weight_decay": 0.1}
AGGREGATION = {"algorithm": "FedNova", "num_rounds": 50, "server_momentum": 0.75}
TRAINING = {
    "epochs": max(EPOCHS),
    "batch_size": BATCH_SIZE,
    "learning_rate": 0.3,
    "learning_rate_decay": 0.1,
    "weight_decay": 4e-4,
    "balance_classes": True,
}


class Hospital(SimulatedSite):
    """A site whose time budget is counted in steps, so that results do not depend on the machine."""

    def has_timed_out(self, round_config: RoundConfig, step_count: int, start_time: float) -> bool:
        return step_count >= EPOCHS[get_site_index(self)] * math.ceil(
            get_record_count(self.data) / round_config.training.batch_size
        )


def train_centrally(task: Task, epochs: int = 40) -> float:
    """Return the accuracy in percent after AdamW on all the data, with a cosine schedule."""
    optimizer = torch.optim.AdamW(task.model.parameters(), **CENTRAL_OPTIMIZER_OPTIONS)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(get_record_count(task.train)).split(BATCH_SIZE):
            inputs, targets = load_records(task.train, batch.numpy(), CPU)
            optimizer.zero_grad()
            task.loss(task.model(inputs), targets).backward()
            optimizer.step()
        scheduler.step()
    return 100 * evaluate_task(task, task.test).accuracy


def train_federated(task: Task, alpha: float, seed: int, **overrides: Any) -> float:
    simulation = {"sites": len(EPOCHS), "alpha": alpha, "seed": seed}
    summary = run_federation(
        task, Hospital, aggregation=AGGREGATION | overrides, local_training=TRAINING, simulation=simulation
    )
    return 100 * summary.accuracy


def run_study(data_directory: str, seeds: Sequence[int]) -> None:
    def create_task(seed: int) -> Task:
        return create_mlp_task(*load_downsampled_fashion(data_directory, 14), hidden_size=128, seed=seed)

    def generate_rows():
        baseline = [train_centrally(create_task(seed)) for seed in seeds]
        yield "central", format_mean_and_range(baseline, ".2f"), ""
        for alpha in (0.5, 0.1):
            accuracies = [train_federated(create_task(seed), alpha, seed) for seed in seeds]
            yield (
                f"secure, α = {alpha}",
                format_mean_and_range(accuracies, ".2f"),
                format_mean_and_range(np.subtract(baseline, accuracies), ".2f"),
            )

    print_table(["training", "accuracy, %", "points short of central"], generate_rows())
