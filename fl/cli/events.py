"""Prints transport events, as text or as JSON lines."""

import logging
import sys
import time

from tqdm import tqdm

from secagg.fl.cli.output import print_json, sanitize_text
from secagg.protocol.messages import Phase
from secagg.transport import Connected, Disconnected, PhaseBegan, PhaseEnded, Refused, Rejected, ResponsivenessChanged

MAX_REJECTIONS_PER_MINUTE = 100  # Limits the output, so that unauthenticated peers cannot fill a disk.

_log = logging.getLogger(__name__)


class EventPrinter:
    """An `on_event` callback that prints events.

    Args:
        as_json: Whether to print JSON lines to standard output instead of text to standard error.
        is_site: Whether this process is a site. A site also reports uploads, and omits repeated connection failures.

    Attributes:
        upload_count: The number of uploads that the site has sent.
    """

    def __init__(self, as_json: bool, is_site: bool = False) -> None:
        self.upload_count = 0
        self._as_json = as_json
        self._is_site = is_site
        self._last_disconnect_cause = ""
        self._current_minute = 0
        self._rejection_count = 0

    def __call__(self, event: object) -> None:
        match event:
            case Connected(name):
                self._last_disconnect_cause = ""
                self.print_event("connected", f"{name} is connected", site=name)
            case Disconnected(name, cause) if not self._is_site or cause != self._last_disconnect_cause:
                self._last_disconnect_cause = cause
                text = None if event.is_finished else f"{name} is not connected: {cause}"
                self.print_event("disconnected", text, site=name, cause=cause)
            case ResponsivenessChanged(name, True):
                self.print_event("responsive", f"{name} answers again", site=name)
            case ResponsivenessChanged(name, False):
                self.print_event(
                    "unresponsive", f"{name} missed a deadline, and is skipped until it answers", site=name
                )
            case Rejected(address, cause):
                if self._count_rejection() <= MAX_REJECTIONS_PER_MINUTE:
                    self.print_event("rejected", f"rejected {address}: {cause}", address=address, cause=cause)
            case Refused(_, name, reason, error):
                cause = str(error or reason)
                self.print_event(
                    "refused", f"{name} is out of this round: {cause}", site=name, reason=reason, cause=cause
                )
            case PhaseBegan(_, phase):
                _log.debug("phase %s began", phase)
                self.print_event("phase_began", None, phase=phase)
            case PhaseEnded(_, phase):
                log_phase_end(event)
                text = None
                if self._is_site and phase is Phase.UPLOAD:
                    self.upload_count += 1
                    text = f"sending update {self.upload_count}"
                self.print_event("phase", text, phase=phase, seconds=event.seconds, missing=event.missing)

    def print_event(self, event: str, text: str | None, **fields: object) -> None:
        """Print `event` and `fields` as a JSON line, or else `text` unless it is None."""
        if self._as_json:
            print_json({"event": event, **fields})
        elif text:
            tqdm.write(sanitize_text(text), sys.stderr)

    def _count_rejection(self) -> int:
        """Count one rejection, and return the count for the current minute."""
        minute = int(time.monotonic() // 60)
        if minute != self._current_minute:
            self._current_minute = minute
            self._rejection_count = 0
        self._rejection_count += 1
        return self._rejection_count


def log_phase_end(event: PhaseEnded) -> None:
    """Log only the name, duration and dropout count of the phase: `event.machine` holds secrets."""
    _log.info("phase %s ended after %.3f s with %d dropouts", event.phase, event.seconds, len(event.missing))
