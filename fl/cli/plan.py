"""`secagg plan`: preview a run from the coordinator's settings."""

import argparse
from pathlib import Path

from secagg.fl.cli.coordinator_files import CoordinatorFiles
from secagg.fl.cli.output import print_result
from secagg.fl.cli.settings import ROSTER_FLAG, TASK_FLAGS, add_overrides
from secagg.fl.config.coordinator import Config
from secagg.fl.config.references import import_reference
from secagg.planning.plans import MAX_ROSTER
from secagg.validation import validate_int

_DEFAULT_SITE_COUNT = 5
_DEFAULT_VALUE_COUNT = 10**6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="the coordinator's file; its address is not used")
    parser.add_argument("--sites", type=int, help="by default, the roster's size, or the minimum that CONFIG needs")
    parser.add_argument("--values", type=int, help="the model's size; by default, that of the task, which loads torch")
    add_overrides(parser, ROSTER_FLAG | TASK_FLAGS)


def run_command(options: argparse.Namespace) -> None:
    from secagg.fl.cli.preview import Preview
    from secagg.fl.config.run_plan import RunPlan

    coordinator_files = CoordinatorFiles(options.config, options.overrides)
    algorithm = coordinator_files.config.aggregation.algorithm
    if ":" in algorithm:
        import_reference(algorithm, "algorithm", "class")
    if options.sites is None:
        site_count = _infer_site_count(coordinator_files)
    else:
        site_count = validate_int(options.sites, "--sites", 1, MAX_ROSTER)
    run_plan = RunPlan(coordinator_files.config, site_count)
    if options.values is None:
        value_count = _infer_value_count(coordinator_files.config)
    else:
        value_count = validate_int(options.values, "--values", 1, 1 << 32)
    preview = Preview(run_plan, value_count)
    print_result(options.json, preview.as_json(), preview)


def _infer_site_count(coordinator_files: CoordinatorFiles) -> int:
    config = coordinator_files.config
    if config.roster or coordinator_files.roster_path.exists():
        return len(coordinator_files.roster)
    aggregation = config.aggregation
    min_site_count = max(_DEFAULT_SITE_COUNT, aggregation.min_available_clients or 0, aggregation.min_fit_clients)
    return config.simulation.sites or min_site_count


def _infer_value_count(config: Config) -> int:
    if not config.task.function:
        return _DEFAULT_VALUE_COUNT

    from secagg.fl.model_state import ModelState
    from secagg.fl.task import load_task

    return ModelState.from_module(load_task(config.task.function, config.task.arguments).model).float_count
