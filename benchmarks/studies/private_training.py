"""Record-level DP on Fashion-MNIST: five sites with distributed noise, compared with central DP-SGD in Opacus."""

import argparse
import itertools
import math
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from opacus import PrivacyEngine

import secagg
from benchmarks.common import print_table
from benchmarks.studies.scattering import load_scattering_task
from secagg.fl import Task, load_config, simulate
from secagg.fl.evaluation import evaluate_task
from secagg.fl.tasks import fashion_mnist

EPSILON = 3.0
DELTA = 1e-5
SITE_COUNT = 5
RECORD_COUNT = 60_000
CLIP = 0.1
MOMENTUM = 0.9


class Recipe(NamedTuple):
    batch_size: int  # of all sites together
    epochs: int
    learning_rate: float

    @property
    def sampling_rate(self) -> float:
        return self.batch_size / RECORD_COUNT

    @property
    def step_count(self) -> int:
        return round(self.epochs / self.sampling_rate)


# The scattering recipe is that of Tramèr and Boneh, and was not tuned here.
RECIPES = {"linear": Recipe(2000, 20, 2.0), "cnn": Recipe(2000, 20, 4.0), "scattering": Recipe(8192, 40, 16.0)}


def train_centrally(task: Task, recipe: Recipe, seed: int) -> float:
    warnings.simplefilter("ignore")  # Opacus warns at each step that its generator is not secure
    device = next(task.model.parameters()).device
    model, optimizer, batches = PrivacyEngine().make_private_with_epsilon(
        module=task.model,
        optimizer=torch.optim.SGD(task.model.parameters(), recipe.learning_rate, MOMENTUM),
        data_loader=torch.utils.data.DataLoader(task.train, recipe.batch_size),
        target_epsilon=EPSILON,
        target_delta=DELTA,
        epochs=recipe.epochs,
        max_grad_norm=CLIP,
    )
    for _ in range(recipe.epochs):
        for inputs, targets in batches:
            optimizer.zero_grad()
            task.loss(model(inputs.to(device)), targets.to(device)).backward()
            optimizer.step()
    return evaluate_task(task, task.test).accuracy


def train_with_distributed_noise(
    task: Task, recipe: Recipe, seed: int, noise_setting: str = f"target_epsilon={EPSILON}"
) -> float:
    privacy = [
        "enabled=true",
        "unit=record",
        noise_setting,
        f"l2_norm_clip={CLIP}",
        f"sampling_rate={recipe.sampling_rate}",
    ]
    settings = [
        *(f"security.differential_privacy.{setting}" for setting in privacy),
        f"aggregation.num_rounds={recipe.step_count}",
        f"aggregation.evaluate_every={recipe.step_count}",
        f"aggregation.server_momentum={MOMENTUM}",
        f"local_training.batch_size={recipe.batch_size // SITE_COUNT}",
        f"local_training.learning_rate={recipe.learning_rate}",
        f"simulation.seed={seed}",
        "simulation.alpha=0.5",
        "security.secure_aggregation.dropouts=0",
    ]
    summary = simulate(load_config(overrides=settings), task)
    if summary.rounds != recipe.step_count or summary.epsilon > EPSILON:
        raise SystemExit(f"expected {recipe.step_count} rounds with epsilon <= {EPSILON}; got:\n{summary}")
    return summary.accuracy


def train_with_local_noise(task: Task, recipe: Recipe, seed: int) -> float:
    """Make every site add the full noise: a share has 1/h of the variance, so the multiplier is scaled by √h."""
    noise_multiplier = secagg.dp.noise_for(
        epsilon=EPSILON, delta=DELTA, steps=recipe.step_count, sampling_rate=recipe.sampling_rate
    )
    honest_count = secagg.plan(SITE_COUNT, secagg.ThreatModel(dropouts=0)).honest
    return train_with_distributed_noise(
        task, recipe, seed, f"noise_multiplier={noise_multiplier * math.sqrt(honest_count)}"
    )


METHODS = {
    "central": train_centrally,
    "shared": train_with_distributed_noise,
    "local": train_with_local_noise,
}


def measure_accuracy(options: argparse.Namespace, model: str, method: str, seed: int) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    is_scattering = model == "scattering"
    task = (
        load_scattering_task(options.data_directory, options.cache)
        if is_scattering
        else fashion_mnist(options.data_directory, model)
    )
    task.model.to(options.device)
    return METHODS[method](task, RECIPES[model], seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-directory", required=True, help="directory of the four .gz files of Fashion-MNIST")
    parser.add_argument("--models", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="who adds the noise")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/secagg", help="for scattering features")
    parser.add_argument("--workers", type=int, help="runs at a time; by default, one for each CPU")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if "scattering" in options.models:
        load_scattering_task(options.data_directory, options.cache)  # fills the cache once, before the workers read it
    with ProcessPoolExecutor(options.workers, mp_context=multiprocessing.get_context("spawn")) as pool:
        runs = {
            case: [pool.submit(measure_accuracy, options, *case, seed) for seed in range(options.seeds)]
            for case in itertools.product(options.models, options.methods)
        }
        results = ((case, [100 * run.result() for run in futures]) for case, futures in runs.items())
        rows = (
            (*case, f"{mean(scores):.2f}", ", ".join(f"{score:.2f}" for score in scores)) for case, scores in results
        )
        print_table(["model", "noise", "accuracy, %", "by seed"], rows)


if __name__ == "__main__":
    main()
