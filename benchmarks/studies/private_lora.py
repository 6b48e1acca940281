"""Train the LoRA example under record-level DP, on three simulated sites with 64 sentences each."""

import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from benchmarks.common import print_table
from secagg.fl import load_config, simulate
from secagg.fl.evaluation import evaluate_task

SETTINGS = [
    "security.differential_privacy={enabled: true, unit: record, target_epsilon: 8, max_records: 64, epochs: 6}",
    "local_training={batch_size: 64, learning_rate: 0.5}",
]


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "lora"))
    task = import_module("lora_task").create_task(token_count="16", example_count="64")
    test = task.test[0]
    before = evaluate_task(task, test)
    summary = simulate(load_config(overrides=SETTINGS), replace(task, test=None))
    results = {0: before, summary.rounds: evaluate_task(task, test)}
    rows = ((rounds, result.loss, result.accuracy, result.metrics["auroc"]) for rounds, result in results.items())
    print_table([f"rounds, for ε = {summary.epsilon:.3g}", "loss", "accuracy", "AUROC"], rows)


if __name__ == "__main__":
    main()
