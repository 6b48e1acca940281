"""Time the accountants against Google's dp-accounting on the reference cases."""

import argparse
import json
import logging
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import dp_accounting as google

from secagg import dp

REFERENCE_PATH = Path(__file__).parents[2] / "tests" / "dp" / "reference_epsilons.json"
DEFAULT_GRID = 1e-4
GRIDS = [digit * 10.0**exponent for exponent in range(-1, -5, -1) for digit in (7, 5, 3, 2, 1.5, 1)]


@dataclass
class ReferenceCase:
    noise_multiplier: float
    sampling_rate: float
    steps: int
    delta: float
    target_epsilon: float

    def compute_secagg_epsilon(self, method: str) -> float:
        return dp.epsilon(
            noise_multiplier=self.noise_multiplier,
            sampling_rate=self.sampling_rate,
            steps=self.steps,
            delta=self.delta,
            method=method,
        )

    def calibrate_secagg_noise(self) -> float:
        return dp.calibrate(
            epsilon=self.target_epsilon, delta=self.delta, sampling_rate=self.sampling_rate, steps=self.steps
        )

    def compute_google_epsilon(self, grid: float | None) -> float:
        accountant = create_pld_accountant(grid) if grid else google.rdp.RdpAccountant()
        return float(accountant.compose(self.create_event(self.noise_multiplier)).get_epsilon(self.delta))

    def calibrate_google_noise(self, grid: float, is_tuned: bool) -> float:
        """Calibrate to 0.1% if `is_tuned`. The bracket is explicit: the default search can use many gigabytes."""
        bracket = google.ExplicitBracketInterval(self.noise_multiplier / 1.4, self.noise_multiplier * 1.5)
        create_accountant = partial(create_pld_accountant, grid)
        tolerance = self.noise_multiplier / 1000 if is_tuned else None
        return float(
            google.calibrate_dp_mechanism(
                create_accountant, self.create_event, self.target_epsilon, self.delta, bracket, tol=tolerance
            )
        )

    def create_event(self, noise_multiplier: float) -> google.DpEvent:
        step = google.GaussianDpEvent(noise_multiplier)
        if self.sampling_rate < 1:
            step = google.PoissonSampledDpEvent(self.sampling_rate, step)
        return google.SelfComposedDpEvent(step, self.steps)

    def find_coarsest_grid(self) -> float:
        """Return the coarsest grid that gives ε within 0.5% + 0.001 for this case, a looser tolerance than secagg's."""
        return next(grid for grid in GRIDS if self.compute_google_epsilon(grid) <= self.target_epsilon * 1.005 + 0.001)


def create_pld_accountant(grid: float) -> google.PrivacyAccountant:
    return google.pld.PLDAccountant(value_discretization_interval=grid)


def measure_cpu_time(function: Callable[[], float]) -> float:
    """Return the minimum CPU time of up to five calls, stopping once they total 50 ms."""
    durations: list[float] = []
    while len(durations) < 5 and sum(durations) < 0.05:
        start_time = time.process_time()
        function()
        durations.append(time.process_time() - start_time)
    return min(durations)


def time_case(case: ReferenceCase) -> dict[str, tuple[float, float]]:
    grid = case.find_coarsest_grid()
    pld_seconds = measure_cpu_time(partial(case.compute_secagg_epsilon, "pld"))
    calibration_seconds = measure_cpu_time(case.calibrate_secagg_noise)
    return {
        "PLD ε, their defaults": (pld_seconds, measure_cpu_time(partial(case.compute_google_epsilon, DEFAULT_GRID))),
        "PLD ε, their grid tuned": (pld_seconds, measure_cpu_time(partial(case.compute_google_epsilon, grid))),
        "calibration, their defaults": (
            calibration_seconds,
            measure_cpu_time(partial(case.calibrate_google_noise, DEFAULT_GRID, is_tuned=False)),
        ),
        "calibration, their grid tuned": (
            calibration_seconds,
            measure_cpu_time(partial(case.calibrate_google_noise, grid, is_tuned=True)),
        ),
        "RDP ε": (
            measure_cpu_time(partial(case.compute_secagg_epsilon, "rdp")),
            measure_cpu_time(partial(case.compute_google_epsilon, None)),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="time only every Nth case")
    rows = json.loads(REFERENCE_PATH.read_text())["cases"][:: parser.parse_args().every]
    logging.disable(logging.WARNING)  # Google's RDP accountant logs a warning for each order that does not converge.
    columns = "noise_multiplier", "sampling_rate", "steps", "delta", "pld_upper"
    results = [time_case(ReferenceCase(*(row[column] for column in columns))) for row in rows]
    print(f"{f'CPU time over {len(rows)} cases':32}{'median':>10}{'theirs':>12}{'ratio':>9}{'our slowest':>14}")
    for name in results[0]:
        secagg_times, google_times = zip(*(result[name] for result in results), strict=True)
        secagg_ms = statistics.median(secagg_times) * 1e3
        google_ms = statistics.median(google_times) * 1e3
        ratio = google_ms / secagg_ms
        print(f"{name:32}{secagg_ms:7.2f} ms{google_ms:9.2f} ms{ratio:8.1f}×{max(secagg_times) * 1e3:11.1f} ms")


if __name__ == "__main__":
    main()
