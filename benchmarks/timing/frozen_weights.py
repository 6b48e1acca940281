"""The cost of a round as the frozen part grows. That part is an embedding, so the passes cost the same at any size."""

import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.common import print_table
from secagg.fl import Federation, RoundRecord, Task, load_config
from secagg.fl.event_loop import run_coroutine

SITE_COUNT = 3
WIDTH = 500
ROW_COUNTS = (100, 10_000, 100_000)


def measure_rounds(row_count: int) -> tuple[str, float, float]:
    """Return the frozen size, and the median CPU ms of all parties and kB down per site of a round after the first."""
    model = nn.Sequential(nn.Embedding(row_count, WIDTH).requires_grad_(False), nn.Linear(WIDTH, 10))
    datasets = [TensorDataset(torch.randint(100, (64,)), torch.randint(10, (64,))) for _ in range(SITE_COUNT)]
    config = load_config(
        overrides=["aggregation.num_rounds=30", "local_training.learning_rate=0.01", "simulation.dropout_rate=0"]
    )
    end_times = []

    def record_time(event: object) -> None:
        if isinstance(event, RoundRecord):
            end_times.append(time.process_time())

    summary = run_coroutine(Federation(config, Task(model, datasets, datasets), record_time).run())
    bytes_down = np.median([record.bytes_out for record in summary.history[1:]]) / SITE_COUNT
    return f"{row_count * WIDTH:,}", 1000 * float(np.median(np.diff(end_times))), float(bytes_down) / 1000


if __name__ == "__main__":
    print_table(("frozen parameters", "CPU ms per round", "kB down per site"), map(measure_rounds, ROW_COUNTS))
