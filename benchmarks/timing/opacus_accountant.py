"""The ε and the time of our accountant against Opacus's default, through the same interface."""

from collections.abc import Iterator

from opacus.accountants import create_accountant

from benchmarks.common import measure_min_time, print_table
from secagg.fl.adapters.opacus import MECHANISM

DELTA = 1e-5
# noise multiplier, sampling rate, steps
CASES = [(1.0, 0.05, 100), (1.1, 256 / 60_000, 14_062), (0.8, 0.001, 50_000), (5.0, 0.01, 1000)]


def time_epsilon(mechanism: str, case: tuple[float, float, int]) -> tuple[float, float]:
    accountant = create_accountant(mechanism)
    accountant.history = [case]
    seconds = measure_min_time(lambda: accountant.get_epsilon(DELTA), 1)
    return accountant.get_epsilon(DELTA), seconds


def generate_rows() -> Iterator[tuple[object, ...]]:
    for case in CASES:
        secagg_epsilon, secagg_seconds = time_epsilon(MECHANISM, case)
        default_epsilon, default_seconds = time_epsilon("prv", case)
        yield *case, f"{secagg_epsilon:.4f}", f"{default_epsilon:.4f}", default_seconds / secagg_seconds


if __name__ == "__main__":
    print_table(("noise", "sampling rate", "steps", "our ε", "default ε", "times faster"), generate_rows())
