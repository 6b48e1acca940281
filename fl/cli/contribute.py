"""`secagg contribute`: add a site's arrays to a sum, or its table to a query."""

import argparse
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from secagg.dp.budget.overruns import read_overruns
from secagg.errors import InputError
from secagg.fl.audit.recorder import ClientRecorder
from secagg.fl.audit.schema import EntryKind
from secagg.fl.cli.events import EventPrinter
from secagg.fl.cli.output import format_table, print_result
from secagg.fl.cli.settings import add_site_settings
from secagg.fl.cli.signals import run_with_audit_log
from secagg.fl.cli.sum_summary import NO_PRIVACY_SUM_SUMMARY
from secagg.fl.storage.arrays import SUFFIXES, read_arrays
from secagg.protocol.client import Client
from secagg.transport import contribute_async
from secagg.transport.sum_input import Clipping


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_site_settings(parser, {})
    parser.add_argument("file", type=Path, metavar="FILE", help="arrays for a sum, or a CSV or Parquet table")
    parser.add_argument("--weight", type=int, default=1, help="the weight of these values in the sum (1)")
    parser.add_argument("--again", action="store_true", help="upload although an earlier result could be subtracted")


def run_command(options: argparse.Namespace) -> None:
    from secagg.fl.cli.site_resources import SiteResources
    from secagg.fl.config.site import load_site_settings

    settings = load_site_settings(options.settings, options.overrides)
    is_table = options.file.suffix.lower() not in SUFFIXES
    if is_table and options.weight != 1:
        raise InputError("--weight applies to arrays: a query counts each row once")
    values = None if is_table else read_arrays(options.file)
    clippings: list[Clipping] = []
    with SiteResources.open(settings) as resources:
        resources.log.start()
        shared_options: dict[str, Any] = resources.connection_options | {
            "again": options.again,
            "client_type": partial(Client, on_reply=ClientRecorder(resources.log)),
            "on_event": EventPrinter(options.json, is_site=True),
        }
        party = (options.url, resources.identity, resources.roster)
        if is_table:
            from secagg.fl.analytics import contribute_table_async

            contribution = contribute_table_async(
                *party, options.file, resources.store, settings.table, settings.policy, **shared_options
            )
        else:
            contribution = contribute_async(
                *party,
                values,
                resources.store,
                weight=options.weight,
                policy=settings.policy.create_round_policy(resources.store),
                on_clipping=clippings.append,
                **shared_options,
            )
        included = run_with_audit_log(contribution, resources.log)
        resources.log.append(EntryKind.END, outcome="finished")
    spent = resources.spent
    head = resources.log.head
    overruns = read_overruns(resources.store)
    clipping = clippings[0] if clippings else None
    fields = {
        "included": included,
        "epsilon": spent and spent.epsilon,
        "clipping": clipping and asdict(clipping) | {"factor": clipping.factor},
        "overruns": asdict(overruns),
        "audit_head": head,
    }
    rows = {
        "included": ", ".join(included),
        "clipping": clipping,
        "privacy": spent or NO_PRIVACY_SUM_SUMMARY,
        "overruns": str(overruns),
        "audit": f"head {head}",
    }
    print_result(options.json, fields, format_table(rows))
