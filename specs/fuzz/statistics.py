"""Fuzz targets for federated statistics: tables, queries, their encodings, their sums and a site's last answer."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import duckdb

from secagg import Aggregate, MemoryStore, Phase, SecAggError
from secagg.fl.analytics import Query, QueryPrivacy, Statistics, TableSettings, load_query
from secagg.fl.analytics.encodings import QueryEncoding, create_encoding, create_layout
from secagg.fl.analytics.history import QueryHistory
from secagg.fl.analytics.site import create_update, parse_query
from secagg.fl.analytics.table import Table
from secagg.protocol.rounds import Round
from specs.fuzz import Target, create_file_target, create_store_target, create_temp_directory
from specs.fuzz.rounds import (
    CLIENT_NAME,
    ONE_MESSAGE_SCENARIO,
    SCENARIO,
    create_encoding_target,
    create_sum_target,
    encode_vector,
    get_snapshots,
)

_CSV = b'age,grade,died,id,dose\n61,"I",yes,7,0.5\n,II,0,7,2\n48.25,III,no,8,NA\n70,II,1,9,1e-3\n'
_SETTINGS = TableSettings(columns={"age": "number", "grade": "category", "died": "event", "dose": "number"}, group="id")
_QUERY = {
    "columns": {
        "age": {"min": 0.0, "max": 100.0, "bins": 2},
        "dose": {"min": -1.0, "max": 1.0, "bins": 1},
        "grade": {"categories": ["I", "II"]},
    },
    "by": "grade",
    "quantiles": [0.5],
    "correlations": ["age", "dose"],
    "survival": {"time": "age", "event": "died", "max": 80.0, "bins": 2, "by": "grade"},
}
_PRIVACY_SETTINGS = {"exact": None, "record": QueryPrivacy(1), "group": QueryPrivacy(1, max_group_size=2)}
_MAX_COMPUTED_VALUES = 1 << 10


def _write_parquet(path: Path) -> None:
    csv_path = path.with_suffix(".csv")
    csv_path.write_bytes(_CSV)
    duckdb.read_csv(str(csv_path)).write_parquet(str(path), compression="uncompressed")


@cache
def _get_table() -> Table:
    path = create_temp_directory() / "table.csv"
    path.write_bytes(_CSV)
    return Table(path, _SETTINGS)


@cache
def _get_encoding(unit: str) -> QueryEncoding:
    return create_encoding(load_query(_QUERY), _PRIVACY_SETTINGS[unit])


def _encode_answer(encoding: Any, table: Table) -> bytes:
    """Return the vector of one site that answers the query in `encoding`. A large query is only validated."""
    query = parse_query(encoding, table)
    if query.value_count > _MAX_COMPUTED_VALUES:
        return b""
    return encode_vector(encoding, create_update(encoding, query, table))


def _read_table(path: Path) -> object:
    with Table(path, _SETTINGS) as table:
        return table.compute_digests(), [_encode_answer(_get_encoding(unit), table) for unit in ("exact", "group")]


def create_query_target(unit: str) -> Target:
    """Announce the input as a query with a matching layout, which mutation would rarely produce."""

    def answer_query(data: bytes) -> object:
        encoding = replace(_get_encoding(unit), query=data.decode(errors="replace"))
        with suppress(ValueError, SecAggError):
            encoding = replace(encoding, layout=create_layout(Query.model_validate_json(data)))
        return _encode_answer(encoding, _get_table())

    return Target(answer_query, [json.dumps(_QUERY).encode()])


def _answer_round(secure_round: Round) -> object:
    return _encode_answer(secure_round.encoding, _get_table())


def create_result_target(unit: str) -> Target:
    encoding = _get_encoding(unit)
    query = load_query(_QUERY)

    def report_sums(aggregate: Aggregate) -> object:
        statistics = Statistics._from_aggregate(query, encoding, SCENARIO.plan, aggregate)
        return str(statistics), json.dumps(statistics.to_dict(), allow_nan=False)

    return create_sum_target(encoding, create_update(encoding, query, _get_table()), report_sums)


def create_history_target() -> Target:
    secure_round = get_snapshots(ONE_MESSAGE_SCENARIO)[Phase.ADVERTISE].server.round

    def record_answer(store: MemoryStore) -> None:
        QueryHistory(store, CLIENT_NAME, {"age": "4:0"}, again=False).record_upload(secure_round)

    store = MemoryStore()
    record_answer(store)
    return create_store_target(record_answer, [store.values])


TARGETS: dict[str, Callable[[], Target]] = {
    "csv": partial(create_file_target, "table.csv", _read_table, _CSV),
    "parquet": partial(create_file_target, "table.parquet", _read_table, _write_parquet),
    "query-file": partial(create_file_target, "query.yaml", load_query, json.dumps({"query": _QUERY}).encode()),
    "query-history": create_history_target,
    "exact-query": partial(create_query_target, "exact"),
    "noisy-query": partial(create_query_target, "record"),
    "exact-encoding": lambda: create_encoding_target(_get_encoding("exact"), _answer_round),
    "noisy-encoding": lambda: create_encoding_target(_get_encoding("group"), _answer_round),
    "exact-result": partial(create_result_target, "exact"),
    "noisy-result": partial(create_result_target, "record"),
}
