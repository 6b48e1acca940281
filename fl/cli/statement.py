"""A site's privacy statement: one page for a privacy officer, from the site's own ledger and audit log."""

import math
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from secagg.dp import Ledger, read_overruns
from secagg.errors import InputError, StorageError
from secagg.fl.audit.log import AuditLogReader
from secagg.fl.audit.schema import EntryKind
from secagg.fl.cli.studies import list_studies
from secagg.fl.client.unbudgeted import has_unbudgeted_upload
from secagg.fl.report.pages import write_page
from secagg.protocol.store import Store


class LogSummary(NamedTuple):
    """What a statement cites of an audit log. `charged_rounds` is the ledger's count at the last logged charge."""

    site: str
    head: str
    entry_count: int
    charged_rounds: int


def write_statement(path: Path, store: Store, log_path: Path | None) -> None:
    """Write the statement of the ledger that `store` holds.

    Raises:
        AuditFailure: The hash chain of the log is broken.
        InputError: The log cannot be read, or is not a site's.
        StorageError: The log has charges that the ledger lacks, or `path` cannot be written.
    """
    log = _summarize_log(log_path) if log_path else None
    account = Ledger.read(store)  # after the log, since a running site charges the ledger first
    assert account
    if log and log.charged_rounds > account.rounds:
        raise StorageError(
            f"the ledger holds {account.rounds} charges, and {log_path} shows {log.charged_rounds}, so a statement "
            "would understate ε: use the newest state file"
        )
    # Only the budget holds however the studies were chosen. `spent` does not, so it cannot replace a lowered budget.
    epsilon = account.budget.epsilon
    write_page(
        path,
        "statement.html",
        {},
        account=account,
        spent=account.spent,
        epsilon=epsilon,
        delta=account.budget.delta,
        factor=math.exp(epsilon) if epsilon < 700 else None,
        studies=list_studies(account),
        overruns=read_overruns(store),
        has_unbudgeted_upload=has_unbudgeted_upload(store),
        log=log,
        now=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
    )


def _summarize_log(path: Path) -> LogSummary:
    reader = AuditLogReader(path)
    site = None
    charged_rounds = 0
    for entry in reader:
        if entry.get("kind") == EntryKind.START:
            site = entry.get("site")
        elif entry.get("kind") == EntryKind.CHARGE and isinstance(entry.get("rounds"), int):
            charged_rounds = max(charged_rounds, entry["rounds"])
    if not isinstance(site, str):
        raise InputError(f"{path} is not the audit log of a site: give the site's own log with --log")
    return LogSummary(site, reader.head, reader.line_count, charged_rounds)
