"""Measure how tightly two runs compose in a ledger."""

import math
import time
from dataclasses import replace

from benchmarks.common import print_table
from secagg import dp
from secagg.dp.budget.account import LedgerBudget
from secagg.dp.budget.costs import RunCost

DELTA = 1e-5
# The ε, the sampling rate and the steps of each run.
RUNS = [
    (1, 0.2, 110),
    (1, 0.01, 1000),
    (1, 0.01, 100),
    (1, 0.001, 10_000),
    (1, 0.0001, 10_000),
    (1, 0.0001, 10),
    (3, 1 / 30, 600),
    (3, 0.004, 1000),
]


def measure_composition(epsilon: float, sampling_rate: float, steps: int) -> tuple[object, ...]:
    noise = dp.noise_for(epsilon=epsilon, delta=DELTA, steps=steps, sampling_rate=sampling_rate)
    run = RunCost("first", noise, sampling_rate, steps, DELTA)
    account = dp.Account("record", LedgerBudget(math.inf, DELTA)).apply_charge(run, None, steps)
    start_time = time.process_time()
    account = account.apply_charge(replace(run, run_id="second"), None)
    seconds = time.process_time() - start_time
    exact = dp.epsilon(noise_multiplier=noise, sampling_rate=sampling_rate, steps=2 * steps, delta=DELTA)
    totals = f"{account.spent.epsilon:.3f}", f"{exact:.3f}"
    return epsilon, sampling_rate, steps, noise, *totals, round(seconds * 1000)


def main() -> None:
    header = ["ε of a run", "q", "Steps", "z", "Two runs, ledger", "Two runs, exact", "CPU to price both, ms"]
    print_table(header, (measure_composition(*run) for run in RUNS))


if __name__ == "__main__":
    main()
