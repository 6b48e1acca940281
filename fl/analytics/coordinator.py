"""The coordinator's side of a query, over the network or among tables in this process."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Unpack

from secagg.encoding.base import Aggregate
from secagg.errors import InputError
from secagg.fl.analytics.encodings import QueryPrivacy, create_encoding
from secagg.fl.analytics.query import QuerySource, load_query
from secagg.fl.analytics.reader import TableSource, is_path
from secagg.fl.analytics.results import Statistics
from secagg.fl.analytics.site import create_update, parse_query, parse_table_settings
from secagg.fl.analytics.table import Table
from secagg.planning.plans import ThreatModel, plan
from secagg.protocol.client import Client
from secagg.protocol.identity import Identity, Roster
from secagg.protocol.policy import Policy
from secagg.protocol.server import Server
from secagg.protocol.store import MemoryStore
from secagg.simulation import run_in_memory
from secagg.transport import Deadlines, HubOptions, collect_sum_async
from secagg.transport.sums.blocking import make_blocking

_MAX_SITES_WITHOUT_DROPOUTS = 20


def compute_statistics(
    query: QuerySource,
    tables: Iterable[TableSource],
    privacy: QueryPrivacy | None = None,
    *,
    threat: ThreatModel | None = None,
    group: str | None = None,
    decimal_comma: bool | None = None,
    event_coding: str | None = None,
    encoding: str = "utf-8",
) -> Statistics:
    """Run a query's secure round in this process, with one site for each table. No ledger is charged.

    Args:
        query: A YAML file, or the mapping under its `query:` key.
        tables: Each a CSV or Parquet file, or a pandas, Polars or Arrow table.
        privacy: The query's differential privacy, if any.
        threat: The threat model. By default, up to 20 sites tolerate no dropouts.
        group: The column that identifies each row's group, if `privacy` protects groups.
        decimal_comma: Whether numbers are written as 1,5.
        event_coding: The numbers of a censored row and of an event: "0/1" or "1/2".
        encoding: The text encoding of CSV files.

    Returns:
        The figures of the pooled table.

    Raises:
        InputError: The query is invalid, or a table is unreadable or ambiguous.
        PlanError: There are too few tables for `threat`.
    """
    query = load_query(query)
    if is_path(tables) or hasattr(tables, "columns") or isinstance(tables, Mapping):
        raise InputError("tables must be a list with one table for each site")
    sources = list(tables)
    conventions = {"decimal_comma": decimal_comma, "event_coding": event_coding, "encoding": encoding}
    settings = parse_table_settings({"columns": query.column_types, "group": group, **conventions})
    if bool(settings.group) != bool(privacy and privacy.max_group_size):
        raise InputError("`group` (--group) and a privacy with `max_group_size` (--max-group-size) require each other")
    query_encoding = create_encoding(query, privacy)
    threat = _resolve_threat_model(threat, len(sources))
    round_plan = plan(len(sources), threat)
    identities = [Identity.generate(f"site-{index + 1:0{len(str(len(sources)))}}") for index in range(len(sources))]
    roster = Roster.of(identities)
    server = Server(roster, query_encoding, 1, threat=threat)
    policy = Policy.from_plan(round_plan, encodings=(type(query_encoding),))
    clients = {identity.name: Client(identity, roster, MemoryStore(), policy) for identity in identities}
    updates = {}
    for name, source in zip(clients, sources, strict=True):
        with Table(source, settings, f"the table of {name}") as table:
            updates[name] = create_update(query_encoding, parse_query(query_encoding, table), table)
    return Statistics._from_aggregate(query, query_encoding, round_plan, run_in_memory(server, clients, updates))


async def collect_statistics_async(
    query: QuerySource,
    roster: Roster,
    privacy: QueryPrivacy | None = None,
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    threat: ThreatModel | None = None,
    wait: float = 600.0,
    deadlines: Deadlines | None = None,
    on_listening: Callable[[str], object] | None = None,
    save: Callable[[Statistics], object] | None = None,
    **hub_options: Unpack[HubOptions],
) -> Statistics:
    """Listen, and run a query as one secure round among the sites of `roster`.

    Args:
        query: A YAML file, or the mapping under its `query:` key.
        roster: The sites.
        privacy: The query's differential privacy. A site with a budget refuses a query without it.
        host: The address to listen on. Without `tls` it must be a loopback address.
        port: The port, or 0 for a free one.
        threat: The threat model. By default, up to 20 sites tolerate no dropouts, which needs the least noise.
        wait: The maximum wait, in seconds, for the sites to connect.
        deadlines: The maximum duration of each phase.
        on_listening: Called with the hub's URL.
        save: Called with the result, in a thread, before the outcome is sent to the sites.
        **hub_options: The keyword arguments of `Hub`, such as `tls`.

    Returns:
        The figures of the pooled table.

    Raises:
        InputError: The query or another argument is invalid.
        RoundAborted: Too few sites replied.
        TransportError: The port cannot be bound.
    """
    parsed_query = load_query(query)
    encoding = create_encoding(parsed_query, privacy)
    threat = _resolve_threat_model(threat, len(roster))
    round_plan = plan(len(roster), threat)
    results = []

    def save_aggregate(aggregate: Aggregate) -> None:
        results.append(Statistics._from_aggregate(parsed_query, encoding, round_plan, aggregate))
        if save:
            save(results[0])

    await collect_sum_async(
        roster,
        encoding,
        host,
        port,
        threat=threat,
        wait=wait,
        deadlines=deadlines,
        on_listening=on_listening,
        save=save_aggregate,
        **hub_options,
    )
    return results[0]


collect_statistics = make_blocking(collect_statistics_async)
"""The blocking form of `collect_statistics_async`. It raises `InputError` inside a running event loop."""


def _resolve_threat_model(threat: ThreatModel | None, site_count: int) -> ThreatModel:
    threat = threat or ThreatModel()
    is_default = threat.dropouts is None and site_count <= _MAX_SITES_WITHOUT_DROPOUTS
    return replace(threat, dropouts=0) if is_default else threat
