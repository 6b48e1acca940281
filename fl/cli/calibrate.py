"""`secagg calibrate`: compute the minimum noise multiplier for a target ε."""

import argparse

from secagg import dp
from secagg.errors import InputError
from secagg.fl.cli.epsilon import add_schedule_options, get_schedule, print_epsilon


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epsilon", type=float, required=True, help="the target ε")
    add_schedule_options(parser)


def run_command(options: argparse.Namespace) -> None:
    schedule = get_schedule(options)
    try:
        # Prefer `noise_for`: for the result of `calibrate`, a ledger would charge slightly more than the target.
        noise_multiplier = dp.noise_for(epsilon=options.epsilon, **schedule)
    except InputError:  # The target is outside the range that a ledger supports.
        noise_multiplier = dp.calibrate(epsilon=options.epsilon, **schedule)
    print_epsilon(options, noise_multiplier)
