"""Hosts the single round of `secagg sum` or `secagg stats`, with its events and its audit log."""

import argparse
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, Protocol

from secagg.fl.audit.log import AuditLog
from secagg.fl.audit.recorder import HubRecorder
from secagg.fl.audit.schema import EntryKind
from secagg.fl.cli.coordinator_files import CoordinatorFiles
from secagg.fl.cli.events import EventPrinter
from secagg.fl.cli.signals import run_with_audit_log
from secagg.transport import Event


class _HasIncluded(Protocol):
    @property
    def included(self) -> list[str]: ...


def host_round[Result: _HasIncluded](
    collect: Callable[..., Coroutine[Any, Any, Result]],
    save: Callable[[Result], str],
    coordinator_files: CoordinatorFiles,
    log_path: Path,
    options: argparse.Namespace,
) -> tuple[Result, str]:
    """Run one round, and return its result and the head of the audit log.

    Args:
        collect: `collect_sum_async` or `collect_statistics_async`, with its arguments before `host` bound.
        save: Writes the result before the sites learn the outcome, and returns the file's digest.
        coordinator_files: The roster, the network and the threat model.
        log_path: The audit log. Uploads are spooled in its directory.
        options: `--json` and `--front`.
    """
    config = coordinator_files.config
    hub_options = coordinator_files.build_hub_options(options.front, log_path.parent)
    event_printer = EventPrinter(options.json)
    with AuditLog(log_path, coordinator_files.roster) as log:
        log.start()
        recorder = HubRecorder(log)

        def handle_event(event: Event) -> None:
            recorder(event)
            event_printer(event)

        def save_and_log(result: Result) -> None:
            log.append(EntryKind.SUM, number=recorder.last_round_number, included=result.included, digest=save(result))

        hub_options["limits"] = config.network.limits
        hub_options["on_event"] = handle_event
        coroutine = collect(
            config.network.ip,
            config.network.port,
            threat=config.security.secure_aggregation.threat,
            wait=config.network.wait_seconds,
            deadlines=config.network.deadlines,
            on_listening=lambda url: event_printer.print_event("listening", f"listening on {url}", url=url),
            save=save_and_log,
            **hub_options,
        )
        result = run_with_audit_log(coroutine, log)
        log.append(EntryKind.END, outcome="finished")
    return result, log.head
