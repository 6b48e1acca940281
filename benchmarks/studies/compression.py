"""Bytes on the wire against accuracy, for each kind of compression, on Fashion-MNIST."""

import argparse
from collections.abc import Sequence
from statistics import mean

import torch

from benchmarks.common import print_table
from secagg.fl import Config, simulate
from secagg.fl.tasks import fashion_mnist

ROUND_COUNT = 24
FLOAT32_BYTES = 4
VARIANTS = {
    "none": {},
    "8 bits": {"bits": 8},
    "8 bits, keep 0.18": {"bits": 8, "keep": 0.18},
    "8 bits, prune 0.8": {"bits": 8, "prune": 0.8},
    "8 bits, federated_dropout 0.25": {"bits": 8, "federated_dropout": 0.25},
}


def run_training(data_directory: str, compression: dict[str, float], seed: int) -> tuple[float, float]:
    """Return the accuracy in percent, and the bytes sent per site, parameter and round, including probes."""
    config = Config.model_validate(
        {
            "aggregation": {"num_rounds": ROUND_COUNT, "evaluate_every": ROUND_COUNT},
            "local_training": {"epochs": 1, "batch_size": 128, "learning_rate": 0.1, "learning_rate_decay": 0.1},
            "compression": compression,
            "simulation": {"seed": seed, "dropout_rate": 0},  # dropouts would distort the byte count
        }
    )
    torch.manual_seed(seed)
    task = fashion_mnist(data_directory, "mlp")
    summary = simulate(config, task)
    upload_count = sum(len(record.included) for record in summary.history)
    parameter_count = sum(parameter.numel() for parameter in task.model.parameters())
    return 100 * summary.accuracy, sum(record.bytes_in for record in summary.history) / upload_count / parameter_count


def run_study(data_directory: str, seeds: Sequence[int]) -> None:
    def generate_rows():
        baseline = None
        for name, compression in VARIANTS.items():
            accuracies, sizes = zip(*(run_training(data_directory, compression, seed) for seed in seeds), strict=True)
            accuracy = mean(accuracies)
            size = mean(sizes)
            baseline = baseline or accuracy
            accuracy_summary = f"{accuracy:.2f}% ({min(accuracies):.1f} to {max(accuracies):.1f})"
            yield name, size, f"{FLOAT32_BYTES / size:.2f}×", accuracy_summary, f"{accuracy - baseline:+.2f}"

    print_table(["compression", "bytes a parameter", "smaller than float32", "accuracy", "points"], generate_rows())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data-directory", default="/usr/share/datasets/fashion-mnist", help="directory of the four .gz files"
    )
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    run_study(options.data_directory, range(options.seeds))
