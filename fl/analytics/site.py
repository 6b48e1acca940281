"""A site's side of a query."""

import asyncio
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Unpack

from pydantic import ValidationError

from secagg.dp import Clock, FixedTimeStep, PrivatePolicy
from secagg.dp.budget.timing import estimate_upload_seconds
from secagg.dp.mechanisms.statistic import BoundedSums, GroupStatistic, Statistic
from secagg.encoding.base import Update
from secagg.errors import InputError, PolicyViolation
from secagg.fl.analytics.encodings import ExactStatistic, QueryEncoding, create_layout
from secagg.fl.analytics.history import QueryHistory
from secagg.fl.analytics.query import Query
from secagg.fl.analytics.reader import TableSource
from secagg.fl.analytics.sums import CHUNK_ROWS, compute_bounded_sums, compute_exact_sums
from secagg.fl.analytics.table import Table
from secagg.fl.client.unbudgeted import record_unbudgeted_upload
from secagg.fl.config.loader import format_validation_error
from secagg.fl.config.site_policy import BudgetSettings, SitePolicy
from secagg.fl.config.table import TableSettings
from secagg.protocol.client import Client
from secagg.protocol.identity import Identity, Roster
from secagg.protocol.messages import read_announcement
from secagg.protocol.policy import Policy
from secagg.protocol.rounds import Round
from secagg.protocol.store import Store
from secagg.transport import ConnectionOptions, OnEvent
from secagg.transport.sums.blocking import make_blocking
from secagg.transport.sums.contribution import upload_once

_TYPES_BY_GENERALITY = ("event", "number", "category")
# Public constants: several times the durations on a current processor.
_MIN_STEP_SECONDS = 0.5
_SECONDS_PER_ROW_AND_TERM = 4e-8
_SECONDS_PER_CHUNK_AND_TERM = 5e-4
_CATEGORIES_PER_TERM = 4


async def contribute_table_async(
    url: str,
    identity: Identity,
    roster: Roster,
    table: TableSource,
    store: Store,
    settings: TableSettings | Mapping[str, object],
    policy: SitePolicy,
    *,
    again: bool = False,
    on_event: OnEvent | None = None,
    client_type: Callable[[Identity, Roster, Store, Policy], Client] = Client,
    clock: Clock | None = None,
    **options: Unpack[ConnectionOptions],
) -> list[str]:
    """Answer one query. The whole table is read and validated before this site connects.

    Args:
        url: The coordinator's URL.
        identity: This site's name and key.
        roster: All sites, from a source other than the coordinator.
        table: A CSV or Parquet file, or a pandas, Polars or Arrow table.
        store: This site's durable store, which holds its ledger.
        settings: The columns that this site offers.
        policy: The rounds that this site accepts. It must state `privacy`.
        again: Without a budget, whether to answer although the sites or the rows differ from the last query's.
        on_event: Called with each event.
        client_type: Creates the client from `identity`, `roster`, `store` and the policy of the round.
        clock: Times the step under a budget; by default, the system clock.
        **options: The connection's keywords, as for `participate`.

    Returns:
        The sites that the coordinator reports as included.

    Raises:
        BudgetExhausted: The query costs more than the ledger has left.
        InputError: The table is ambiguous, a setting is missing, or the answer needs `again`.
        PolicyViolation: The query needs a column that is not offered, or the round violates `policy`.
        RoundAborted: The round produced no result.
        TransportError: The coordinator cannot be reached, or computed the result without this site.
    """
    settings = parse_table_settings(settings)
    policy.require_privacy_statement()
    budget = policy.budget
    _validate_budget(budget, settings)
    with await asyncio.to_thread(Table, table, settings, has_budget=bool(budget)) as loaded_table:
        _validate_capacity(budget, loaded_table)
        round_policy = _create_round_policy(policy, store)
        history = None
        if not budget:
            history = QueryHistory(store, identity.name, await asyncio.to_thread(loaded_table.compute_digests), again)

        def create_client(message: bytes) -> Client:
            """Refuses at the announcement, since an abort in the upload phase would charge the other sites."""
            secure_round = round_policy.admit(read_announcement(message), roster)
            parse_query(_get_encoding(secure_round), loaded_table)
            if history:
                history.validate_round(secure_round)
            return client_type(identity, roster, store, round_policy)

        def compute_update(secure_round: Round) -> Update | FixedTimeStep:
            encoding = _get_encoding(secure_round)
            query = parse_query(encoding, loaded_table)
            if not (budget and budget.capacity):
                return create_update(encoding, query, loaded_table)
            assert isinstance(round_policy, PrivatePolicy) and isinstance(encoding, Statistic)
            round_policy.set_study(secure_round, encoding.study)
            row_limit = budget.capacity * getattr(encoding, "max_group_size", 1)
            return FixedTimeStep(
                store,
                _get_step_seconds(query, row_limit, secure_round),
                lambda _: create_update(encoding, query, loaded_table, row_limit),
                data_dependent=False,
                clock=clock,
            )

        def record_upload(secure_round: Round) -> None:
            if history:
                history.record_upload(secure_round)
                record_unbudgeted_upload(store)

        return await upload_once(
            url, identity, roster, create_client, compute_update, record_upload, on_event, bool(budget), **options
        )


contribute_table = make_blocking(contribute_table_async)
"""The blocking form of `contribute_table_async`. It raises `InputError` inside a running event loop."""


def parse_table_settings(settings: TableSettings | Mapping[str, object]) -> TableSettings:
    try:
        return TableSettings.model_validate(settings)
    except ValidationError as error:
        raise InputError(format_validation_error(error, "table")) from None


def parse_query(encoding: QueryEncoding, table: Table) -> Query:
    """Return the announced query, or raise `PolicyViolation`. The outcome depends on the site's settings alone."""
    try:
        query = Query.model_validate_json(encoding.query)
    except ValidationError as error:
        raise PolicyViolation(f"the query is invalid: {format_validation_error(error, 'query')!r:.300}") from None
    if encoding.layout != create_layout(query):
        raise PolicyViolation("the announced layout is not that of the query")
    for name, column_type in query.column_types.items():
        offered_type = table.column_types.get(name)
        if not offered_type or _TYPES_BY_GENERALITY.index(offered_type) > _TYPES_BY_GENERALITY.index(column_type):
            raise PolicyViolation(f"the query needs `{name!r}: {column_type}`, which table.columns does not offer")
    if isinstance(encoding, GroupStatistic) and table.group_count is None:
        raise PolicyViolation("the query protects groups of rows, and table.group names no column")
    if isinstance(encoding, Statistic) and not encoding.covers_sensitivity(_get_squared_sensitivity(encoding, query)):
        raise PolicyViolation(f"the noise is scaled to {encoding.clip:g}, which is below the query's sensitivity")
    return query


def create_update(encoding: QueryEncoding, query: Query, table: Table, row_limit: int | None = None) -> Update:
    """Compute a site's sums. With noise, the work is that of `row_limit` rows, by default the table's own."""
    if not isinstance(encoding, Statistic):
        return Update(compute_exact_sums(query, table))
    steps = compute_bounded_sums(query, table, row_limit or table.row_count, getattr(encoding, "max_group_size", None))
    return Update(BoundedSums(steps, _get_squared_sensitivity(encoding, query)))


def _get_encoding(secure_round: Round) -> QueryEncoding:
    assert isinstance(secure_round.encoding, ExactStatistic | Statistic)
    return secure_round.encoding


def _get_squared_sensitivity(encoding: Statistic, query: Query) -> int:
    return query.squared_sensitivity * (encoding.max_group_size**2 if isinstance(encoding, GroupStatistic) else 1)


def _create_round_policy(policy: SitePolicy, store: Store) -> Policy:
    """A pinned bound or weight range does not apply: values are clamped, so no refusal can probe them."""
    budget = policy.budget
    encodings = [encoding for encoding in (Statistic, GroupStatistic) if not budget or encoding.unit == budget.unit]
    return replace(
        policy.create_round_policy(store),
        bound=None,
        weight_range=None,
        encodings=(*encodings,) if budget else (ExactStatistic, *encodings),
    )


def _validate_budget(budget: BudgetSettings | None, settings: TableSettings) -> None:
    if budget is None:
        return
    if budget.unit == "client":
        raise InputError("a query protects rows or groups of rows: it needs a budget with `unit: record` or `group`")
    if budget.unit == "group" and not settings.group:
        raise InputError("a budget with `unit: group` needs table.group, the column that identifies each row's group")
    if budget.capacity is None:
        raise InputError(
            f"add a public upper bound such as `max_{budget.unit}s: 10000` under `policy.privacy`, or the time of the "
            "reply would reveal the size of the table"
        )


def _validate_capacity(budget: BudgetSettings | None, table: Table) -> None:
    if budget and budget.capacity:
        count = (table.group_count or 0) if budget.unit == "group" else table.row_count
        if count > budget.capacity:
            raise InputError(
                f"the table has {count} {budget.unit}s, but policy.privacy.max_{budget.unit}s is {budget.capacity}"
            )


def _get_step_seconds(query: Query, row_limit: int, secure_round: Round) -> float:
    category_count = sum(len(column.categories) for column in query.columns.values())
    term_count = query.squared_sensitivity + category_count / _CATEGORIES_PER_TERM
    seconds_per_term = (
        row_limit * _SECONDS_PER_ROW_AND_TERM + math.ceil(row_limit / CHUNK_ROWS) * _SECONDS_PER_CHUNK_AND_TERM
    )
    upload_seconds = estimate_upload_seconds(secure_round.codec.length, secure_round.plan.neighbours)
    return _MIN_STEP_SECONDS + term_count * seconds_per_term + upload_seconds
