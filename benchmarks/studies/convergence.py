"""Secure training on a strongly convex task, least squares, against its exact optimum."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.stats import norm
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.common import print_table
from benchmarks.studies.federations import (
    format_mean_and_range,
    get_site_index,
    load_downsampled_fashion,
    run_federation,
)
from secagg.encoding.tensors import Array
from secagg.fl import RoundRecord, Task
from secagg.fl.partition import split_indices
from secagg.fl.rounds.train import RoundConfig
from secagg.fl.simulation import SimulatedSite
from secagg.transport import ClientMachine

EQUAL_STEPS = (6, 6, 6, 6, 6)
UNEVEN_STEPS = (10, 8, 6, 4, 2)
TRAINING = {"batch_size": 32, "learning_rate": 0.06, "learning_rate_decay": 0.25, "epochs": 10}
CHECKPOINTS = (16, 64, 256)
# Twenty sites whose training times are log-normal with median 10 s: from 1.4 s to 71 s.
TRAINING_SECONDS = 10 * np.exp(norm.ppf((np.arange(20) + 0.5) / 20))
SELECTION_ROUNDS = 80


def compute_half_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs - targets).square().sum(1).mean() / 2


def create_least_squares_task(data: TensorDataset, site_count: int, seed: int) -> tuple[Task, Tensor]:
    """Return a regression task from whitened pixels to one-hot labels, and its optimal weights.

    Whitening gives the loss over all the data a curvature of 1.
    """
    pixels, labels = data.tensors
    basis, _ = torch.linalg.qr(nn.functional.pad(pixels.double(), (0, 1), value=1))
    inputs = basis * len(basis) ** 0.5
    targets = nn.functional.one_hot(labels).double()
    model = nn.Linear(inputs.shape[1], targets.shape[1], bias=False)
    nn.init.zeros_(model.weight)
    partitions = split_indices(labels.numpy(), site_count, 0.5, seed)
    shards = [TensorDataset(inputs[indices].float(), targets[indices].float()) for indices in partitions]
    return Task(model, shards, loss=compute_half_squared_error), torch.linalg.lstsq(inputs, targets).solution.T


def create_step_limited_site_type(steps: Sequence[int], seconds: Sequence[float] | None = None) -> type[SimulatedSite]:
    """Return a site class whose site `i` runs `steps[i]` steps per round and reports `seconds[i]` as its time."""

    class StepLimitedSite(SimulatedSite):
        def has_timed_out(self, round_config: RoundConfig, step_count: int, start_time: float) -> bool:
            return step_count >= steps[get_site_index(self)]

        def create_client(self, message: bytes) -> ClientMachine:
            if seconds is not None:  # simulated, so that results do not depend on the machine
                self.training_seconds = seconds[get_site_index(self)]
            return super().create_client(message)

    return StepLimitedSite


def track_convergence(
    task: Task, optimum: Tensor, site_type: type[SimulatedSite], **aggregation: Any
) -> tuple[Array, list[RoundRecord]]:
    """Train, and return the squared distance from `optimum` after each round, and the round records."""
    errors = []

    def record_error(event: object) -> None:
        if isinstance(event, RoundRecord) and not event.aborted:
            errors.append(float((task.model.weight.detach() - optimum).square().sum()))

    security = {"secure_aggregation": {"colluders": 1}}
    summary = run_federation(
        task, site_type, record_error, aggregation=aggregation, local_training=TRAINING, security=security
    )
    return np.array(errors), summary.history


def fit_log_slope(errors: Array) -> float:
    """Return the slope of log error against log round, ignoring the first eighth of the run. O(1/T) gives -1."""
    rounds = np.arange(len(errors) // 8, len(errors)) + 1
    return float(np.polyfit(np.log(rounds), np.log(errors[rounds - 1]), 1, w=rounds**-0.5)[0])


def measure_convergence_rate(
    data: TensorDataset, seeds: Sequence[int], algorithm: str, steps: Sequence[int]
) -> list[str]:
    settings = {"algorithm": algorithm, "num_rounds": CHECKPOINTS[-1]}
    runs = [
        track_convergence(
            *create_least_squares_task(data, len(steps), seed), create_step_limited_site_type(steps), **settings
        )[0]
        for seed in seeds
    ]
    errors = [f"{np.mean([run[round_number - 1] for run in runs]):.1e}" for round_number in CHECKPOINTS]
    return [
        algorithm,
        ", ".join(map(str, steps)),
        *errors,
        format_mean_and_range([fit_log_slope(run) for run in runs], ".2f"),
    ]


def measure_selection(data: TensorDataset, seeds: Sequence[int], selection: str) -> list[str]:
    """Return a table row for `selection`. A round's duration is the maximum training time in its cohort."""
    settings = {"selection": selection, "fraction_fit": 0.2, "num_rounds": SELECTION_ROUNDS}
    site_type = create_step_limited_site_type([6] * len(TRAINING_SECONDS), TRAINING_SECONDS)
    runs = [
        track_convergence(*create_least_squares_task(data, len(TRAINING_SECONDS), seed), site_type, **settings)
        for seed in seeds
    ]
    seconds_by_site = {f"site-{index:02}": seconds for index, seconds in enumerate(TRAINING_SECONDS)}
    round_seconds = [
        np.mean([max(map(seconds_by_site.get, record.cohort)) for record in history]) for _, history in runs
    ]
    return [
        selection,
        format_mean_and_range(round_seconds),
        format_mean_and_range([errors[-1] for errors, _ in runs], ".1e"),
    ]


def run_study(data_directory: str, seeds: Sequence[int]) -> None:
    data, _ = load_downsampled_fashion(data_directory, 4)
    cases = [("FedAvg", EQUAL_STEPS), ("FedAvg", UNEVEN_STEPS), ("FedNova", UNEVEN_STEPS)]
    print_table(
        ["algorithm", "steps a round", *(f"error, round {round_number}" for round_number in CHECKPOINTS), "slope"],
        (measure_convergence_rate(data, seeds, *case) for case in cases),
    )
    print()
    print_table(
        ["selection", "mean round, s", f"error, round {SELECTION_ROUNDS}"],
        (measure_selection(data, seeds, selection) for selection in ("Uniform", "PowerOfChoice")),
    )
