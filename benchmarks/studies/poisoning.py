"""Sixty clients, three of them poisoned: plain averaging against the robust rules over secure groups of four."""

import sys
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from benchmarks.common import print_table
from benchmarks.studies.federations import (
    create_mlp_task,
    format_mean_and_range,
    get_site_index,
    load_downsampled_fashion,
    run_federation,
)
from secagg.encoding.tensors import Array
from secagg.errors import InputError
from secagg.fl import Task
from secagg.fl.config.sections import ROBUST_ALGORITHMS, SecureAggregation
from secagg.fl.data import CPU, get_record_count, load_records
from secagg.fl.evaluation import evaluate_task
from secagg.fl.rounds.train import RoundConfig
from secagg.fl.simulation import SimulatedSite

CLIENT_COUNT = 60
ATTACKER_COUNT = 3
ROUND_COUNT = 15
TRAINING = {"epochs": 1, "batch_size": 64, "learning_rate": 0.1}
TARGET_CLASS = 0
_BOUND = SecureAggregation().bound


def add_trigger(images: Tensor) -> Tensor:
    """Return `images` with the backdoor trigger: a bright square of 2 × 2 pixels in the top left corner."""
    image_size = round(images.shape[1] ** 0.5)
    return images.index_fill(1, torch.tensor([0, 1, image_size, image_size + 1]), 2.0)


def create_attacker_type(
    scale: float, backdoor: bool = False, attacker_count: int = ATTACKER_COUNT
) -> type[SimulatedSite]:
    """Return a site class whose first `attacker_count` sites multiply their updates by `scale`.

    If `backdoor` is set, they also train on triggered copies of their images, labelled `TARGET_CLASS`.
    """

    class Attacker(SimulatedSite):
        def train_model(self, round_config: RoundConfig) -> dict[str, Array]:
            if get_site_index(self) >= attacker_count:
                return super().train_model(round_config)
            if backdoor:
                images, labels = load_records(self.task.train, np.arange(get_record_count(self.task.train)), CPU)
                target_labels = torch.full_like(labels, TARGET_CLASS)
                self.data = TensorDataset(torch.cat([images, add_trigger(images)]), torch.cat([labels, target_labels]))
            values = super().train_model(round_config)
            return values | {"update": np.clip(values["update"] * scale, -_BOUND, _BOUND)}

    return Attacker


def measure_backdoor_success(task: Task) -> float:
    """Return the fraction of test images of other classes that are classified as `TARGET_CLASS` with the trigger."""
    images, labels = task.test.tensors
    other_images = images[labels != TARGET_CLASS]
    return evaluate_task(
        task, TensorDataset(add_trigger(other_images), torch.full([len(other_images)], TARGET_CLASS))
    ).accuracy


ATTACKS = {
    "none": SimulatedSite,
    "flipped, × 50": create_attacker_type(-50),
    "backdoor, × 10": create_attacker_type(10, backdoor=True),
}


def run_training(data_directory: str, algorithm: str, site_type: type[SimulatedSite], seed: int) -> tuple[float, float]:
    """Return the accuracy and the backdoor success rate, in percent."""
    task = create_mlp_task(*load_downsampled_fashion(data_directory, 14), hidden_size=64, seed=seed)
    aggregation = {"algorithm": algorithm, "num_rounds": ROUND_COUNT, "server_momentum": 0.7}
    if algorithm != "FedAvg":
        aggregation["poisoned"] = ATTACKER_COUNT
    try:
        run_federation(
            task,
            site_type,
            aggregation=aggregation | {"evaluate_every": ROUND_COUNT},
            local_training=TRAINING,
            security={"secure_aggregation": {"colluders": 1}},
            simulation={"sites": CLIENT_COUNT, "seed": seed},
        )
    except InputError as error:  # the model has diverged, so honest updates exceed the bound
        print(f"{algorithm}, seed {seed}, stopped early: {error}", file=sys.stderr)
    return 100 * evaluate_task(task, task.test).accuracy, 100 * measure_backdoor_success(task)


def run_study(data_directory: str, seeds: Sequence[int], attacks: Sequence[str] = tuple(ATTACKS)) -> None:
    def measure_attack(algorithm: str, attack: str) -> list[str]:
        accuracies, success_rates = zip(
            *(run_training(data_directory, algorithm, ATTACKS[attack], seed) for seed in seeds), strict=True
        )
        return [attack, algorithm, format_mean_and_range(accuracies), format_mean_and_range(success_rates)]

    print_table(
        ["attack", "algorithm", "accuracy, %", "trigger gives the target class, %"],
        (measure_attack(algorithm, attack) for attack in attacks for algorithm in ["FedAvg", *ROBUST_ALGORITHMS]),
    )
