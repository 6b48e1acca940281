"""`secagg ledger`: show what a site has spent of its privacy budget, and write its privacy statement."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from secagg.dp import Account, Ledger, SqliteStore
from secagg.dp.budget.costs import format_upper_bound
from secagg.dp.budget.reservations import Reservation
from secagg.errors import InputError
from secagg.fl.cli.exclusions import describe_exclusions
from secagg.fl.cli.output import print_result
from secagg.fl.cli.studies import StudySummary, list_studies
from secagg.fl.storage.output import AUDIT_LOG_FILE_NAME

_DEFAULT_LOG_PATH = Path("output", AUDIT_LOG_FILE_NAME)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("state", metavar="STATE", help="the site's SQLite file")
    parser.add_argument("--statement", metavar="FILE", type=Path, help="write a privacy statement, as an HTML page")
    parser.add_argument(
        "--log",
        metavar="FILE",
        type=Path,
        help=f"the site's audit log (default: {_DEFAULT_LOG_PATH} beside STATE)",
    )


def run_command(options: argparse.Namespace) -> None:
    if options.log and not options.statement:
        raise InputError("--log names the audit log of a statement, so it needs --statement")
    store = SqliteStore(options.state, read_only=True)
    account = Ledger.read(store)
    if account is None:
        raise InputError(f"{options.state} holds no ledger: this site has no privacy budget, or has not used it yet")
    spent = account.spent
    studies = list_studies(account)
    exclusion_fields, exclusion_rows = describe_exclusions(store)
    lines = [
        f"spent   {spent if account.rounds else 'nothing'}",
        *(f"{label} {text}" for label, text in exclusion_rows.items()),
        *_format_account(account, studies),
    ]
    fields = {
        **asdict(spent),
        "trust": spent.trust,
        "budget": asdict(account.budget),
        "rounds": account.rounds,
        "runs": list(map(_describe_reservation, account.reservations)),
        "studies": list(map(_describe_study, studies)),
        **exclusion_fields,
    }
    if options.statement:
        _write_statement(options, store)
        fields["statement"] = str(options.statement)
        lines.append(f"wrote   {options.statement}")
    print_result(options.json, fields, "\n".join(lines))


def _write_statement(options: argparse.Namespace, store: SqliteStore) -> None:
    from secagg.fl.cli.statement import write_statement  # it imports matplotlib, which is slow

    default_path = Path(options.state).parent / _DEFAULT_LOG_PATH
    log_path = options.log or (default_path if default_path.exists() else None)
    if options.statement.resolve() in (store.path, log_path and log_path.resolve()):
        raise InputError(f"--statement {options.statement} would replace the site's own records")
    write_statement(options.statement, store, log_path)


def _format_account(account: Account, studies: list[StudySummary]) -> Iterator[str]:
    yield f"budget  ε = {account.budget.epsilon:g}, δ = {account.budget.delta:g}"
    yield f"rounds  {account.rounds}"
    for study in studies:
        cost = f"cost ε = {format_upper_bound(study.cost.epsilon)}" if study.cost.epsilon else "no further cost"
        name = repr(study.name) if study.name else "(unnamed)"
        yield f"study   {name}: {study.format_dates()}, per {account.unit}, {cost}"
        yield from (f"        {line}" for line in study.format_runs())
    for reservation in account.reservations:
        if reservation.steps_left:
            run = reservation.run
            yield (
                f"unused  {reservation.steps_left} paid steps, for a run with noise_multiplier ≥ "
                f"{run.noise_multiplier} and sampling_rate ≤ {run.sampling_rate}"
            )


def _describe_reservation(reservation: Reservation) -> dict[str, Any]:
    run_fields = asdict(reservation.run)
    del run_fields["unit"]
    return {**run_fields, "epsilon": reservation.epsilon, "steps_used": reservation.steps_used}


def _describe_study(study: StudySummary) -> dict[str, Any]:
    run_keys = "run_id", "kind", "noise_multiplier", "sampling_rate", "planned_steps", "steps_used"
    return {
        "name": study.name,
        "first_date": study.first_date,
        "last_date": study.last_date,
        "unit": study.cost.unit,
        "steps_used": study.steps_used,
        "epsilon": study.cost.epsilon,
        "delta": study.cost.delta,
        "runs": [{key: getattr(run, key) for key in run_keys} for run in study.runs],
    }
