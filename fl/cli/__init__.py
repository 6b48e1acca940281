"""The `secagg` command. Each subcommand is a lazily imported module with `add_arguments` and `run_command`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

import secagg
from secagg.errors import InputError, SecAggError
from secagg.fl.cli.common_options import add_common_options, log_to_stderr
from secagg.fl.cli.failures import describe_user_error, guard_streams

COMMANDS = {
    "simulate": "train a model among simulated sites, over WebSockets on this machine",
    "init": "write starter settings and, for a coordinator, its CA and certificate",
    "keygen": "generate a site's key pair",
    "roster": "change, accept or show the sites and their public keys",
    "plan": "preview a run: the dropouts and colluders tolerated, ε, the error bound and the bytes",
    "serve": "coordinate a training run, or resume it",
    "join": "train as a site of a coordinator's run",
    "sum": "coordinate one secure sum of the sites' array files",
    "stats": "describe the sites' tables together: counts, means, histograms and survival curves",
    "contribute": "add a site's array file to a coordinator's sum, or its table to a query",
    "audit": "verify audit logs, offline",
    "leakage": "try to reconstruct training examples from a plain update, a masked one and the sums",
    "epsilon": "compute ε for a noise multiplier",
    "calibrate": "compute the minimum noise multiplier for a target ε",
    "ledger": "show what a site has spent of its privacy budget",
}
_EXTRA_BY_MODULE = {
    "torch": "fl",
    "scikit-learn": "fl",
    "matplotlib": "fl",
    "jinja2": "fl",
    "duckdb": "stats",
    "pyarrow": "stats",
}


class _VersionAction(argparse.Action):
    """Like `action="version"`, but looks the version up only when `--version` is given."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"secagg {secagg.__version__}")
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 2 for invalid input, 1 for other failures, 130 after SIGINT, 143 after SIGTERM.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    summary = "Secure aggregation with differential privacy."
    parser = argparse.ArgumentParser(prog="secagg", description=summary, suggest_on_error=True)
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version and exit")
    add_common_options(parser)
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    options = argparse.Namespace(json=False, log_level="warning")
    command_name = next((argument for argument in arguments if argument in COMMANDS), None)
    try:
        for name, summary in COMMANDS.items():
            subparser = subparsers.add_parser(name, help=summary, description=summary)
            if name == command_name:
                command = import_module(f"secagg.fl.cli.{name}")
                command.add_arguments(subparser)
                add_common_options(subparser)
        with guard_streams():
            parser.parse_args(arguments, options)
            with log_to_stderr(options.log_level):
                return int(command.run_command(options) or 0)
    except InputError as error:
        return _report_failure(str(error), 2)
    except SecAggError as error:
        return _report_failure(str(error), getattr(error, "exit_status", 1))
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and (
            extra := _EXTRA_BY_MODULE.get((error.name or "").partition(".")[0])
        ):
            message = f"this command needs {error.name}: in secagg's checkout, run `pip install '.[{extra}]'`"
            return _report_failure(message, 1)
        if options.log_level == "debug" or not (description := describe_user_error(error)):
            raise
        return _report_failure(description, 1)
    except KeyboardInterrupt:
        return _report_failure("interrupted", 130)


def _report_failure(message: str, exit_status: int) -> int:
    with guard_streams():
        print(f"secagg: {message}", file=sys.stderr)
    return exit_status
