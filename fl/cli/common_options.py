"""The options of every command: `--json` and `--log-level`."""

import argparse
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
_VERBOSE_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


class _ProgressAwareHandler(logging.StreamHandler[TextIO]):
    """Clears any progress bar before a record, which would otherwise be appended to the bar's line."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        with tqdm.external_write_mode(self.stream):
            super().emit(record)


def _normalize_level(text: str) -> str:
    return "warning" if text.lower() == "warn" else text.lower()


def add_common_options(parser: argparse.ArgumentParser) -> None:
    """Add the options without defaults, so that a subcommand does not reset them. `main` sets the defaults."""
    parser.add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON lines; the last is the result"
    )
    parser.add_argument(
        "--log-level",
        type=_normalize_level,
        choices=LOG_LEVELS,
        default=argparse.SUPPRESS,
        help="the minimum level of log messages on standard error (warning)",
    )


@contextmanager
def log_to_stderr(level_name: str) -> Iterator[None]:
    """Print secagg's log records of at least `level_name` to standard error, until the context exits.

    The root logger is not configured: at the debug level, other libraries log payloads and credentials.
    """
    level = logging.getLevelNamesMapping()[level_name.upper()]
    handler = _ProgressAwareHandler()
    handler.setLevel(level)  # Records from a child logger with its own level bypass the level of `logger`.
    if level < logging.WARNING:
        handler.setFormatter(logging.Formatter(_VERBOSE_FORMAT))
    logger = logging.getLogger("secagg")
    previous_level = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
