"""Run the federation studies on Fashion-MNIST: heterogeneity, poisoning, compression and leakage."""

import argparse
from importlib import import_module

import torch

STUDY_NAMES = ("hospitals", "convergence", "poisoning", "compression", "leakage")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data-directory", default="/usr/share/datasets/fashion-mnist", help="directory of the four .gz files"
    )
    parser.add_argument("--seeds", type=int, default=3, help="number of seeds (default: 3)")
    parser.add_argument(
        "--only", nargs="+", choices=STUDY_NAMES, default=STUDY_NAMES, help="the studies to run (default: all)"
    )
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    torch.set_num_threads(1)  # the sites already train in parallel
    for name in options.only:
        module = import_module(f"benchmarks.studies.{name}")
        print(f"## {module.__doc__.splitlines()[0]}\n", flush=True)
        module.run_study(options.data_directory, range(options.seeds))
        print()


if __name__ == "__main__":
    main()
