"""`secagg stats`: describe the sites' tables together, in one secure round."""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from secagg.crypto.primitives import sha256
from secagg.dp.budget.costs import RunCost
from secagg.errors import InputError, StorageError
from secagg.fl.cli.coordinator_files import CoordinatorFiles
from secagg.fl.cli.hosting import host_round
from secagg.fl.cli.output import print_result
from secagg.fl.cli.settings import add_coordinator_settings
from secagg.fl.config.coordinator import Config, load_config
from secagg.fl.config.table import EventCoding, TextEncoding
from secagg.fl.storage.files import format_json_line, write_result

if TYPE_CHECKING:  # `--help` works without the `stats` extra
    from secagg.fl.analytics import QueryPrivacy, Statistics

_LOCAL_OPTIONS = ("group", "decimal_comma", "event_coding", "encoding")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query", type=Path, metavar="QUERY", help="a YAML file with the columns and their ranges")
    parser.add_argument("--config", type=Path, metavar="FILE", help="gives the roster, the network and the security")
    parser.add_argument("--local", type=Path, nargs="+", metavar="TABLE", help="run all sites in this process")
    parser.add_argument("--output", type=Path, metavar="DIRECTORY", help="for the JSON file and the page (statistics)")
    parser.add_argument("--epsilon", type=float, help="use differential privacy, and spend this ε on the query")
    parser.add_argument(
        "--max-group-size", type=int, metavar="ROWS", help="protect groups; count this many rows of each"
    )
    parser.add_argument("--group", metavar="COLUMN", help="with --local, the column that identifies a row's group")
    parser.add_argument(
        "--decimal-comma", action=argparse.BooleanOptionalAction, help="with --local, numbers are written as 1,5"
    )
    parser.add_argument(
        "--event-coding", choices=get_args(EventCoding), help="with --local, the numbers of a censored row and an event"
    )
    parser.add_argument(
        "--encoding", choices=get_args(TextEncoding), help="with --local, that of the CSV files (utf-8)"
    )
    add_coordinator_settings(parser, {})


def run_command(options: argparse.Namespace) -> None:
    from secagg.fl.analytics import collect_statistics_async, compute_statistics, load_query

    if not options.config and not options.local:
        raise InputError("give --config FILE to query the sites, or --local TABLE... to run them in this process")
    table_settings = {name: value for name in _LOCAL_OPTIONS if (value := getattr(options, name)) is not None}
    if table_settings and not options.local:
        raise InputError(f"--{min(table_settings).replace('_', '-')} needs --local: a site sets it under `table:`")
    query = load_query(options.query)
    config = load_config(options.config, options.overrides)
    privacy = _select_privacy(config, options)
    output_directory = options.output or Path("statistics")
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cannot create {output_directory}: {error.strerror}") from None
    result_path = output_directory / f"{options.query.stem}.json"
    page_path = result_path.with_suffix(".html")
    if result_path.resolve() == options.query.resolve():
        raise InputError(f"the result would replace {options.query}: choose another --output")
    fields = {"result": str(result_path), "page": str(page_path)}
    if options.local:
        threat = config.security.secure_aggregation.threat
        statistics = compute_statistics(query, options.local, privacy, threat=threat, **table_settings)
        _save_result(result_path, statistics)
    else:
        coordinator_files = CoordinatorFiles(options.config, options.overrides)
        collect = partial(collect_statistics_async, query, coordinator_files.roster, privacy)
        save = partial(_save_result, result_path)
        log_path = result_path.with_suffix(".audit.jsonl")
        statistics, fields["audit_head"] = host_round(collect, save, coordinator_files, log_path, options)
    statistics.write_page(page_path)
    print_result(options.json, statistics.to_dict() | fields, f"{statistics}\nWrote {result_path} and {page_path}.")


def _select_privacy(config: Config, options: argparse.Namespace) -> QueryPrivacy | None:
    from secagg.fl.analytics import QueryPrivacy

    settings = config.security.differential_privacy
    if not config.is_secure or config.unit == "client":
        raise InputError("a query needs secure_aggregation, and differential_privacy off or for records or groups")
    epsilon = options.epsilon
    if epsilon is None and config.unit:
        if {"task", "aggregation", "local_training"} & config.model_fields_set:
            raise InputError(
                "these settings also describe training, and a query at their ε would spend as much as the whole run: "
                "give the query's own with --epsilon"
            )
        epsilon = settings.target_epsilon
        if settings.noise_multiplier:
            cost = RunCost("any query", settings.noise_multiplier, 1.0, 1, settings.target_delta).epsilon
            epsilon = min(cost, epsilon or cost)
    if epsilon is None:
        if options.max_group_size is not None:
            raise InputError("--max-group-size has no effect without differential privacy: add --epsilon")
        return None
    max_group_size = options.max_group_size
    if max_group_size is None and config.unit:
        max_group_size = settings.max_group_size
    study = f"{config.study}: statistics"[-128:] if config.study else ""
    return QueryPrivacy(epsilon, settings.target_delta, max_group_size, study)


def _save_result(path: Path, statistics: Statistics) -> str:
    data = f"{format_json_line(statistics.to_dict())}\n".encode()
    write_result(path, data)
    return sha256(data).hex()
