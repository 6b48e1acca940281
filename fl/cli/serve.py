"""`secagg serve`: coordinate a training run, or resume it."""

import argparse
import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from secagg.errors import InputError, StorageError
from secagg.fl.audit.log import AuditLog
from secagg.fl.cli.connection_errors import explain_coordinator_errors
from secagg.fl.cli.coordinator_files import CoordinatorFiles
from secagg.fl.cli.events import EventPrinter
from secagg.fl.cli.output import print_result
from secagg.fl.cli.settings import TASK_FLAGS, add_coordinator_settings
from secagg.fl.cli.signals import SignalInterrupt, run_with_audit_log
from secagg.fl.keyfiles import load_and_archive_roster
from secagg.fl.storage.output import AUDIT_LOG_FILE_NAME, MODEL_FILE_NAME, REPORT_FILE_NAME

if TYPE_CHECKING:
    from secagg.fl.rounds.results import Summary
    from secagg.fl.server.coordinator import Coordinator
    from secagg.transport import HubOptions

_FLAGS = {"--output": ("output", "the run's directory (output, next to CONFIG)")} | TASK_FLAGS
_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="the coordinator's file")
    parser.add_argument(
        "--allow-fewer-rounds", action="store_true", help="begin a run although the sites cannot pay for all its rounds"
    )
    add_coordinator_settings(parser, _FLAGS)


def run_command(options: argparse.Namespace) -> None:
    coordinator_files = CoordinatorFiles(options.config, options.overrides)
    config = coordinator_files.config
    output_directory = coordinator_files.output_directory
    hub_options = coordinator_files.build_hub_options(options.front, output_directory)
    if not config.task.function:
        raise InputError("coordinator.task.function is missing: name the module:function that makes the model")

    from secagg.fl.cli.budget_check import BudgetCheck
    from secagg.fl.server.durability import RESUME_ENTRY_KINDS, open_durable_coordinator
    from secagg.fl.task import load_task

    task = load_task(config.task.function, config.task.arguments)
    roster = load_and_archive_roster(coordinator_files.roster_path)
    with AuditLog(output_directory / AUDIT_LOG_FILE_NAME, roster, retained_kinds=RESUME_ENTRY_KINDS) as log:
        coordinator = open_durable_coordinator(config, roster, task, log)
        if not options.allow_fewer_rounds:
            coordinator.callbacks.append(BudgetCheck(output_directory))
        try:
            summary = run_with_audit_log(_serve(coordinator, options.json, hub_options), log)
        except Exception as error:
            if isinstance(error, SignalInterrupt):
                coordinator.save_progress()  # removes the charge of sites that were never asked to upload
            _save_latest_model(coordinator, output_directory)
            raise
        with suppress(ModuleNotFoundError):  # a coordinator runs without matplotlib and Jinja
            from secagg.fl.report import write_report

            write_report(output_directory / REPORT_FILE_NAME, summary, config)
    if summary.stopped == "budget":
        _log.warning(
            "the run ended after %d of %d rounds, because too few sites have steps left. Aborted rounds and lost "
            "output use steps too; in a new study, security.differential_privacy.spare_rounds reserves some for them",
            summary.rounds,
            config.aggregation.num_rounds,
        )
    fields = summary.as_json() | {"model": str(output_directory / MODEL_FILE_NAME), "audit_head": log.head}
    print_result(options.json, fields, f"{summary}\noutput    {output_directory}\naudit     head {log.head}")


def _save_latest_model(coordinator: Coordinator, output_directory: Path) -> None:
    """Save the model of an unfinished run. A failure is only logged, so that it does not hide why the run ended."""
    if completed_count := coordinator.progress.completed_rounds:
        try:
            coordinator.save_models(output_directory)
        except StorageError as error:
            _log.warning("the latest model is only in the checkpoint: %s", error)
        else:
            _log.warning("%s holds the model after round %d", output_directory / MODEL_FILE_NAME, completed_count)


async def _serve(coordinator: Coordinator, as_json: bool, hub_options: HubOptions) -> Summary:
    from secagg.fl.cli.progress import ProgressReporter
    from secagg.fl.rounds.results import RoundRecord
    from secagg.fl.server.metrics import MetricsCollector

    network = coordinator.config.network
    round_count = coordinator.config.aggregation.num_rounds
    completed_count = coordinator.progress.completed_rounds
    event_printer = EventPrinter(as_json)
    metrics = MetricsCollector(round_count, completed_count, lambda: coordinator.epsilon)
    hub_options["pages"] = metrics.pages
    with ProgressReporter(as_json, round_count, completed_count) as reporter:
        coordinator.listeners += [
            metrics,
            event_printer,
            lambda event: reporter(event) if isinstance(event, RoundRecord) else None,
        ]
        async with coordinator.create_hub(network.ip, network.port, **hub_options) as hub:
            event_printer.print_event(
                "listening",
                f"listening on {hub.url}, with {completed_count} of {round_count} rounds done",
                url=hub.url,
                rounds=round_count,
                completed=completed_count,
                epsilon=coordinator.epsilon,
            )
            with explain_coordinator_errors():
                return await coordinator.run(hub)
