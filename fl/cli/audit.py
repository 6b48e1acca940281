"""`secagg audit`: verify audit logs offline."""

import argparse
from pathlib import Path

from secagg.errors import InputError
from secagg.fl.audit.comparison import compare_logs
from secagg.fl.audit.verification import VerifiedLog
from secagg.fl.cli.output import format_table, print_result, sanitize_text
from secagg.fl.keyfiles import compute_fingerprint, load_roster, load_roster_history
from secagg.protocol.identity import Roster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="several are also compared with each other")
    parser.add_argument("--roster", action="append", type=Path, metavar="FILE", help="your own copy (roster.yaml)")
    parser.add_argument("--head", action="append", default=[], metavar="HASH", help="a hash that must be in LOG")


def run_command(options: argparse.Namespace) -> None:
    if options.head and len(options.logs) > 1:
        raise InputError(f"--head requires exactly one log, not {len(options.logs)}")
    roster_paths = options.roster or [Path("roster.yaml")]
    rosters = [roster for path in roster_paths for roster in load_roster_history(path)]
    current_rosters = list(map(load_roster, roster_paths))
    logs = [VerifiedLog(path, rosters, options.head) for path in options.logs]
    shared_round_count = compare_logs(logs)
    paragraphs = [_describe_log(log, current_rosters) for log in logs]
    if shared_round_count:
        paragraphs.append(f"the logs agree on the {shared_round_count} rounds that they share")
    elif len(logs) > 1:
        paragraphs.append("the logs share no secure round")
    fields = {"logs": [log.as_json() for log in logs], "shared_rounds": shared_round_count}
    print_result(options.json, fields, "\n\n".join(paragraphs))


def _describe_log(log: VerifiedLog, current_rosters: list[Roster]) -> str:
    from secagg.dp.budget.costs import format_upper_bound

    rounds = "{announced} announced, {certified} with certified survivors, {plaintext} in plaintext"
    if log.counts["one_message"]:
        rounds += ", {one_message} of one message, which have no certificate"
    rounds = rounds.format_map(log.counts)
    if log.rounds >= log.first_round:
        rounds += f"; rounds {log.first_round} to {log.rounds} completed"
    charges = ""
    if log.epsilon is not None:
        charges = f"{log.counts['charges']}, to ε = {format_upper_bound(log.epsilon)}"
    outcome = log.outcome or "none: the party is still running, or was killed, or the log was truncated"
    if log.truncated_bytes:
        outcome += f"; then an incomplete line of {log.truncated_bytes} bytes"
    party = f"{log.site}, which signed every entry" if log.site else "a coordinator, which signs nothing"
    if log.site and not any(log.last_signing_key in roster.public_keys for roster in current_rosters):
        party += "; the key of its last entry has since been replaced or removed"
    change_count = log.counts["model_changes"]
    rows = {
        "log": f"{log.path}: {log.entry_count} entries, and every check holds",
        "party": party,
        "rosters": ", then ".join(compute_fingerprint(roster.digest) for roster in log.rosters),
        "rounds": rounds,
        "charges": charges,
        "model": f"sha256 {log.model}" if log.model else "",
        "changes": f"{change_count} to the model's digest outside a round" if change_count else "",
        "ending": outcome,
        "head": log.head,
    }
    return format_table({label: sanitize_text(text) for label, text in rows.items()})
