"""Converts the cells of a table to their offered types, and ranks the rows of each group, in SQL."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import duckdb
import pyarrow as pa

from secagg.errors import InputError
from secagg.fl.analytics.cells import EVENT_WORDS, MISSING_WORDS, get_censored_value
from secagg.fl.config.table import ColumnType, TableSettings

_NUMERIC_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|BOOLEAN|DECIMAL\(.*\)")
_THOUSANDS_PATTERN = r"\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*"
_INVALID_CELL = re.compile(r"invalid cell in column (\d+): (.*)", re.DOTALL)


class Rows(NamedTuple):
    """A query for the offered columns and then the group's, named c0, c1 and so on, and their SQL types."""

    connection: duckdb.DuckDBPyConnection
    select: str
    types: list[str]


def needs_conversion(schema: pa.Schema, settings: TableSettings) -> bool:
    """Return False if batches with `schema` already have the form that `convert_rows` yields."""

    def has_type(stored_type: pa.DataType, column_type: ColumnType) -> bool:
        if column_type != "category":
            return bool(pa.types.is_floating(stored_type) or pa.types.is_integer(stored_type) or stored_type == "bool")
        value_type = stored_type.value_type if pa.types.is_dictionary(stored_type) else stored_type
        return bool(pa.types.is_integer(value_type) or value_type in (pa.string(), pa.large_string()))

    return bool(settings.group) or not all(map(has_type, schema.types, settings.columns.values(), strict=True))


def convert_rows(rows: Rows, settings: TableSettings, batch_rows: int, has_budget: bool) -> Iterator[pa.RecordBatch]:
    """Yield batches that start with the offered columns: text or integers for a category, else numbers or booleans.

    Null and NaN are missing values. With `settings.group`, "rank" numbers each group's rows from 1 at random, and the
    rows are sorted by it.

    Args:
        rows: The stored cells.
        settings: The site's table settings.
        batch_rows: The maximum number of rows in a batch.
        has_budget: Whether `settings` must state the decimal mark, so that no error depends on a valid row.

    Raises:
        InputError: The decimal mark is ambiguous.
        OSError: A cell is invalid, which `describe_invalid_cell` explains. It may also be a `duckdb.Error`.
    """
    expressions = []
    unconfirmed_names = {}  # by index, the text columns whose decimal mark is not stated
    for index, (name, column_type) in enumerate(settings.columns.items()):
        stored_type = rows.types[index]
        expressions.append(_build_conversion(index, stored_type, column_type, settings))
        if column_type == "number" and settings.decimal_comma is None and not _NUMERIC_TYPE.fullmatch(stored_type):
            unconfirmed_names[index] = name
    if has_budget and unconfirmed_names:
        raise InputError(
            "a site with a budget must state how numbers are written: set table.decimal_comma to false for 1.5, or to "
            "true for 1,5"
        )
    expressions += [f"{_build_ambiguity_flag(index)} AS is_ambiguous_{index}" for index in unconfirmed_names]
    columns, source = ", ".join(expressions), f"({rows.select})"
    select = _build_ranked_select(columns, source, settings) if settings.group else f"SELECT {columns} FROM {source}"
    ambiguous_indices: set[int] = set()
    resolved_indices: set[int] = set()
    for batch in rows.connection.sql(select).to_arrow_reader(batch_rows):
        ambiguous_indices.update(index for index in unconfirmed_names if batch[f"is_ambiguous_{index}"].true_count)
        resolved_indices.update(index for index in unconfirmed_names if batch[f"is_ambiguous_{index}"].false_count)
        yield batch
    if indices := ambiguous_indices - resolved_indices:
        raise InputError(
            f"in column {unconfirmed_names[min(indices)]!r}, each number with a point is like 1.234, so the point may "
            "separate thousands. Remove such separators, or set table.decimal_comma to false (--no-decimal-comma)"
        )


def describe_invalid_cell(message: str, settings: TableSettings) -> str | None:
    """Return the cause and the remedy if `message` reports an invalid cell, and otherwise None."""
    match = _INVALID_CELL.search(message)
    if not match:
        return None
    index, text = int(match[1]), match[2]
    if index == len(settings.columns):
        return f"column {settings.group!r} has the missing value {text!r:.80}, so the group of that row is unknown"
    name, column_type = list(settings.columns.items())[index]
    if column_type == "event":
        return f"column {name!r} has {text!r:.80}; an event must be a number, true, false, yes or no"
    advice = "Correct the cell, or leave it empty"
    if "," in text and not settings.decimal_comma:
        advice = "For a decimal comma, set table.decimal_comma (--decimal-comma); remove thousands separators"
    elif "." in text and settings.decimal_comma:
        advice = "With table.decimal_comma (--decimal-comma), a number has no point; remove thousands separators"
    return f"column {name!r} has {text!r:.80}, which is not a number. {advice}"


def _build_conversion(index: int, stored_type: str, column_type: ColumnType, settings: TableSettings) -> str:
    cell, text = f"c{index}", f"c{index}::VARCHAR"
    if column_type == "category":
        return f"coalesce({text}, '')"
    if _NUMERIC_TYPE.fullmatch(stored_type):
        return cell if stored_type == "BOOLEAN" else f"{cell}::DOUBLE"
    number = f"translate({text}, ',.', '.,')" if settings.decimal_comma else text
    words: dict[str, object] = dict.fromkeys(MISSING_WORDS, "NaN")
    if column_type == "event":
        words |= {word: value + get_censored_value(settings) for word, value in EVENT_WORDS.items()}
    cases = " ".join(f"WHEN '{word}' THEN '{value}'::DOUBLE" for word, value in words.items())
    return (
        f"coalesce(try_cast({number} AS DOUBLE), CASE WHEN {cell} IS NULL THEN 'NaN'::DOUBLE END, "
        f"CASE lower(trim({text})) {cases} ELSE {_build_failure(index, text)} END)"
    )


def _build_ambiguity_flag(index: int) -> str:
    """True for a number like 1.814, false for another number with a point, and null for any other cell.

    The comparison and the LIKE only spare most cells the slower functions.
    """
    text = f"c{index}::VARCHAR"
    return (
        f"CASE WHEN NOT contains({text}, '.') THEN NULL WHEN {text} < '0' AND trim({text}) = '.' THEN NULL "
        f"WHEN {text} LIKE '%.___%' THEN regexp_full_match({text}, '{_THOUSANDS_PATTERN}') ELSE false END"
    )


def _build_ranked_select(columns: str, source: str, settings: TableSettings) -> str:
    index = len(settings.columns)
    group_id = f"coalesce(lower(trim(c{index}::VARCHAR)), '')"
    checked_id = (
        f"CASE WHEN {group_id} NOT IN {MISSING_WORDS} THEN {group_id} ELSE {_build_failure(index, group_id)} END"
    )
    select = f"SELECT {columns}, {checked_id} AS group_id, random() AS position FROM {source}"
    rank = "row_number() OVER (PARTITION BY group_id ORDER BY position)"
    return f"SELECT * EXCLUDE (group_id, position), {rank} AS rank FROM ({select}) ORDER BY rank"


def _build_failure(index: int, text: str) -> str:
    return f"error('invalid cell in column {index}: ' || {text})"
