"""`secagg epsilon`: compute ε for a noise multiplier."""

import argparse
from typing import TypedDict

from secagg import dp
from secagg.dp.budget.costs import format_upper_bound
from secagg.fl.cli.output import print_result


class Schedule(TypedDict):
    """The accounting parameters that `epsilon` and `calibrate` share."""

    sampling_rate: float
    steps: int
    delta: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--noise-multiplier", type=float, required=True, help="the noise's standard deviation over the clipping norm"
    )
    add_schedule_options(parser)
    parser.add_argument("--method", type=str.lower, choices=["pld", "rdp"], help="by default, the tightest bound")


def run_command(options: argparse.Namespace) -> None:
    print_epsilon(options, options.noise_multiplier, options.method)


def add_schedule_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sampling-rate", type=float, default=1.0, help="a record's probability to be in a step (1)")
    parser.add_argument("--steps", type=int, required=True, help="the number of steps, or of a client's rounds")
    parser.add_argument("--delta", type=float, default=1e-5, help="the δ at which ε holds (1e-5)")


def get_schedule(options: argparse.Namespace) -> Schedule:
    return {"sampling_rate": options.sampling_rate, "steps": options.steps, "delta": options.delta}


def print_epsilon(options: argparse.Namespace, noise_multiplier: float, method: str | None = None) -> None:
    """Compute and print ε for `noise_multiplier` under the schedule in `options`."""
    schedule = get_schedule(options)
    epsilon = dp.epsilon(noise_multiplier=noise_multiplier, method=method, **schedule)
    unit = "one record, added or removed" if options.sampling_rate < 1 else "whatever is clipped: a client or a record"
    print_result(
        options.json,
        {"epsilon": epsilon, "noise_multiplier": noise_multiplier, **schedule, "unit": unit},
        f"ε = {format_upper_bound(epsilon)}, δ = {format_upper_bound(options.delta)} "
        f"at noise multiplier {format_upper_bound(noise_multiplier)}\n"
        f"for {unit}, against anyone who sees only the noisy sums",
    )
