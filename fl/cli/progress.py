"""Prints the progress of a training run, as a progress bar or as JSON lines."""

import sys
from dataclasses import asdict
from typing import Self

from tqdm import tqdm

from secagg.dp.budget.costs import format_upper_bound
from secagg.fl.cli.events import log_phase_end
from secagg.fl.cli.output import print_json, sanitize_text
from secagg.fl.rounds.results import RoundRecord
from secagg.transport import Event, PhaseEnded, Refused


class ProgressReporter:
    """An `on_event` callback, and a context manager that closes the progress bar."""

    def __init__(self, as_json: bool, round_count: int, completed_count: int = 0) -> None:
        self._as_json = as_json
        self._metrics: dict[str, str] = {}
        self._bar = tqdm(total=round_count, initial=completed_count, unit="round", disable=as_json)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def __call__(self, event: Event | RoundRecord) -> None:
        if isinstance(event, RoundRecord):
            self._report_round(event)
        elif isinstance(event, Refused) and event.error:
            self._print_message(f"{event.site} is out of this round: {event.error}")
        elif isinstance(event, PhaseEnded):
            log_phase_end(event)
            if self._as_json:
                print_json({"event": "phase", "phase": event.phase, "seconds": event.seconds, "missing": event.missing})

    def _report_round(self, record: RoundRecord) -> None:
        if self._as_json:
            print_json({"event": "round", **asdict(record)})
            return
        if record.aborted:
            self._print_message(f"round {record.round}: {record.aborted}")
        elif record.missing:
            dropouts = ", ".join(f"{name} (at {phase})" for name, phase in record.missing.items())
            self._print_message(f"round {record.round} finished without {dropouts:.300}")
        if record.accuracy is not None:
            self._metrics["accuracy"] = f"{record.accuracy:.1%}"
        for name, value in (record.site_metrics | record.metrics).items():
            if name != "accuracy":
                self._metrics[name] = f"{value:.4g}"
        if record.epsilon is not None:
            self._metrics["ε"] = format_upper_bound(record.epsilon)
        self._bar.set_postfix(self._metrics, refresh=False)
        self._bar.update(0 if record.aborted else 1)  # Redraw after an aborted round too, since it can increase ε.

    def _print_message(self, text: str) -> None:
        self._bar.write(sanitize_text(text), sys.stderr)
