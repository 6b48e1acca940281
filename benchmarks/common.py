"""Inputs, timing and tables that the benchmarks share."""

import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np


def generate_updates(client_count: int, value_count: int) -> list[np.ndarray]:
    """Return distinct float32 inputs. They are overlapping views of one array, so that large cohorts fit in memory."""
    base = np.random.default_rng(0).normal(0, 0.1, value_count + client_count).astype(np.float32)
    return [base[index : index + value_count] for index in range(client_count)]


def compute_max_error(mean: np.ndarray, inputs: Sequence[np.ndarray]) -> float:
    """Return the maximum absolute difference between `mean` and the float64 mean of `inputs`."""
    exact_sum = np.zeros(len(mean))
    for values in inputs:
        exact_sum += values
    return float(np.abs(mean - exact_sum / len(inputs)).max())


def measure_min_time(
    function: Callable[[], object], repeat_count: int = 3, clock: Callable[[], float] = time.process_time
) -> float:
    """Return the minimum duration of `repeat_count` calls, by default in CPU seconds summed over all threads."""
    durations = []
    for _ in range(repeat_count):
        start_time = clock()
        function()
        durations.append(clock() - start_time)
    return min(durations)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, flushing each row as soon as `rows` yields it."""
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |", flush=True)
