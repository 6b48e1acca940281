"""Gradient inversion on Fashion-MNIST: python -m benchmarks.studies.leakage DATA_DIRECTORY [PICTURES]"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import print_table
from secagg.fl.leakage import audit
from secagg.fl.storage.files import write_atomically
from secagg.fl.tasks import fashion_mnist

SETTINGS = (("cnn", 5, 1), ("mlp", 5, 1), ("cnn", 5, 8))  # model name, site count, examples per update


def run_study(data_directory: str, seeds: Sequence[int] = (0, 1, 2), output_directory: Path | None = None) -> None:
    header = ("model", "sites × examples", "attack on", "error", "correlation", "rank", "picked out")
    print_table(
        header,
        (row for setting in SETTINGS for row in _generate_rows(data_directory, seeds, output_directory, *setting)),
    )


def _generate_rows(
    data_directory: str,
    seeds: Sequence[int],
    output_directory: Path | None,
    model: str,
    site_count: int,
    example_count: int,
) -> Iterator[Sequence[object]]:
    results = []
    for seed in seeds:
        torch.manual_seed(seed)
        results.append(audit(fashion_mnist(data_directory, model), sites=site_count, examples=example_count, seed=seed))
        if output_directory:
            write_atomically(output_directory / f"leakage-{model}-{example_count}-{seed}.png", results[-1].picture())
    for name in results[0].views:
        error, correlation, rank = (
            np.concatenate([getattr(result.views[name], score) for result in results])
            for score in ("error", "correlation", "rank")
        )
        yield (
            model,
            f"{site_count} × {example_count}",
            name,
            f"{error.mean():.3f}",
            f"{correlation.mean():.2f}",
            f"{rank.mean():.0%} ± {100 * rank.std(ddof=1) / len(rank) ** 0.5:.0f}",
            f"{np.sum(rank == 0)} of {len(rank)}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", help="directory of the four .gz files")
    parser.add_argument("pictures", nargs="?", type=Path, help="output directory for the reconstructions")
    options = parser.parse_args()
    run_study(options.data_directory, output_directory=options.pictures)
