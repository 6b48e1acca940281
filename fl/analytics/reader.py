"""Reads the offered columns of a table in batches. No name or path becomes SQL, and DuckDB loads no extension."""

import glob
import os
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from secagg.errors import InputError
from secagg.fl.analytics.conversion import Rows, convert_rows, describe_invalid_cell, needs_conversion
from secagg.fl.config.table import TableSettings, normalize_text
from secagg.fl.storage.arrays import SUFFIXES

type TableSource = Any  # a path, or a pandas, Polars or Arrow table

CSV_SUFFIXES = (".csv", ".tsv", ".txt", ".gz")
PARQUET_SUFFIXES = (".parquet", ".pq")
BATCH_ROWS = 1 << 16
_BUFFER_BYTES = 1 << 21  # each of DuckDB's threads holds several buffers, whose default size is 32 MB
_MAX_TITLE_ROWS = 100
_DUCKDB_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "enable_external_file_cache": False,
    "memory_limit": "1GB",
}
# A detected comment character would drop rows silently, and quotes may first occur after DuckDB's sample.
_CSV_SOURCE = f"""read_csv(getvariable('path'), header=false, all_varchar=true, comment='', quote='"', escape='"',
    allow_quoted_nulls=false, buffer_size={_BUFFER_BYTES}, hive_partitioning=false, encoding=getvariable('encoding'))"""
_ROW_SHAPE_ADVICE = (
    "All rows must have the same separator, number of cells and line ending (LF or CRLF): look for a line of spaces, "
    "a footer, or a title with more separators than the header"
)


def is_path(source: TableSource) -> bool:
    return isinstance(source, str | os.PathLike)


def read_batches(source: TableSource, settings: TableSettings, has_budget: bool = False) -> Generator[pa.RecordBatch]:
    """Yield the batches that `convert_rows` describes.

    Raises:
        InputError: The table is unreadable or ambiguous.
    """
    names = [*settings.columns, *filter(None, [settings.group])]
    path = _validate_path(source) if is_path(source) else None
    try:
        with ExitStack() as stack:
            if path and path.suffix.lower() in PARQUET_SUFFIXES:
                batches = _read_parquet(stack.enter_context(pa.OSFile(str(path))), names, settings)
                if not needs_conversion(batches.schema, settings):
                    yield from batches
                    return
                rows = _register_rows(stack.enter_context(_open_connection()), batches, range(len(names)))
            elif path:
                rows = _read_csv(stack.enter_context(_open_connection()), path, names, settings.encoding)
            else:
                rows = _read_frame(stack.enter_context(_open_connection()), source, names)
            yield from convert_rows(rows, settings, BATCH_ROWS, has_budget)
    # Arrow raises the errors of a stream as OSError, and decodes the names in a Parquet schema in Python.
    except (duckdb.Error, pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(describe_invalid_cell(str(error), settings) or _describe_read_error(str(error))) from None


def _validate_path(source: TableSource) -> Path:
    path = Path(source).absolute()  # so that it is never a URL
    if path.suffix.lower() not in CSV_SUFFIXES + PARQUET_SUFFIXES:
        suffixes = f"{', '.join(CSV_SUFFIXES + PARQUET_SUFFIXES)}; that of arrays for a sum in {', '.join(SUFFIXES)}"
        raise InputError(f"the name of a table must end in one of {suffixes}")
    if not path.is_file():
        raise InputError("no such file")
    return path


@contextmanager
def _open_connection() -> Iterator[duckdb.DuckDBPyConnection]:
    with (
        TemporaryDirectory(prefix="secagg-") as directory,  # readable only by this user
        duckdb.connect(config=_DUCKDB_SETTINGS | {"temp_directory": directory}) as connection,
    ):
        connection.execute("SET enable_progress_bar = false")
        yield connection


def _read_parquet(file: pa.NativeFile, names: list[str], settings: TableSettings) -> pa.RecordBatchReader:
    """Arrow keeps the file's dictionaries, which DuckDB would expand to one string for each row."""
    metadata = pq.read_metadata(file)
    stored_names = metadata.schema.to_arrow_schema().names
    selected_names = [stored_names[index] for index in _find_columns(names, stored_names)]
    categories = [
        name
        for name, column_type in zip(selected_names, settings.columns.values(), strict=False)
        if column_type == "category" and name in metadata.schema.names  # a nested column has no dictionary
    ]
    parquet = pq.ParquetFile(
        file, metadata=metadata, read_dictionary=categories, buffer_size=_BUFFER_BYTES, pre_buffer=False
    )
    schema = pa.schema(parquet.schema_arrow.field(name).with_name(f"c{i}") for i, name in enumerate(selected_names))

    def iterate_batches() -> Iterator[pa.RecordBatch]:
        for batch in parquet.iter_batches(BATCH_ROWS, columns=selected_names, use_threads=False):
            batch.validate(full=True)  # the reader does not check that text is UTF-8
            yield batch.select(selected_names).rename_columns(schema.names)

    return pa.RecordBatchReader.from_batches(schema, iterate_batches())


def _read_csv(connection: duckdb.DuckDBPyConnection, path: Path, names: list[str], encoding: str) -> Rows:
    connection.execute("SET VARIABLE path = ?", [glob.escape(str(path))])
    connection.execute("SET VARIABLE encoding = ?", [encoding])
    # A spreadsheet pads a title with separators, so the header is the first row with the most offered names.
    cursor = connection.execute(f"FROM {_CSV_SOURCE} LIMIT {_MAX_TITLE_ROWS}")
    first_rows = [[cell or "" for cell in row] for row in cursor.fetchall()]
    if not first_rows:
        raise InputError("the file is empty; a table without rows still needs its header")
    keys = set(map(normalize_text, names))
    header = max(first_rows, key=lambda row: len(keys.intersection(map(normalize_text, row))))
    if len(header) == 1 and normalize_text(header[0]) not in keys:  # DuckDB's result if no separator fits all rows
        raise InputError(
            f"there is no column {names[0]!r}: each line is read as one cell, such as {header[0]!r:.80}. "
            f"{_ROW_SHAPE_ADVICE}"
        )
    cells = [f"#{index + 1}" for index in range(len(header))]
    # In a file with one column, a quoted empty cell is a missing value, as pandas writes it, and not a blank row.
    starts_with_text = "#1 >= '!'" if len(cells) > 1 else "#1 >= '!' OR #1 = ''"  # decides most rows quickly
    is_not_blank = f"CASE WHEN {starts_with_text} THEN true ELSE regexp_matches(concat({', '.join(cells)}), '\\S') END"
    source = f"(FROM {_CSV_SOURCE} OFFSET {first_rows.index(header) + 1}) WHERE {is_not_blank}"
    return Rows(connection, _build_select(_find_columns(names, header), source), ["VARCHAR"] * len(names))


def _read_frame(connection: duckdb.DuckDBPyConnection, frame: TableSource, names: list[str]) -> Rows:
    if not hasattr(frame, "columns"):
        raise InputError(f"expected a path or a data frame, not {type(frame).__name__}")
    stored_names = frame.column_names if hasattr(type(frame), "column_names") else frame.columns
    indices = _find_columns(names, list(map(str, stored_names)))
    if hasattr(type(frame), "iloc"):  # DuckDB rejects some pandas types even in a column that it does not read
        return _register_rows(connection, frame.iloc[:, indices], range(len(indices)))
    return _register_rows(connection, frame, indices)


def _register_rows(connection: duckdb.DuckDBPyConnection, frame: TableSource, indices: Sequence[int]) -> Rows:
    connection.register("frame", frame)
    select = _build_select(indices, "frame")
    return Rows(connection, select, list(map(str, connection.sql(select).types)))


def _build_select(indices: Sequence[int], source: str) -> str:
    columns = (f"#{stored_index + 1} AS c{index}" for index, stored_index in enumerate(indices))
    return f"SELECT {', '.join(columns)} FROM {source}"


def _find_columns(names: list[str], stored_names: Sequence[str]) -> list[int]:
    stored_keys = [normalize_text(name) for name in stored_names]
    for name in names:
        match_count = stored_keys.count(normalize_text(name))
        if match_count > 1:
            raise InputError(f"{match_count} columns are named {name!r}, apart from letter case: rename all but one")
        if not match_count:
            raise InputError(f"there is no column {name!r}; the header has {list(stored_names)!r:.300}")
    return [stored_keys.index(normalize_text(name)) for name in names]


def _describe_read_error(message: str) -> str:
    cause = re.split("Possible|The search space|LINE 1:", message)[0]
    advice = " Save it as UTF-8, or set table.encoding (--encoding)" if re.search("unicode|encoded", cause) else ""
    if re.search("sniffing|state machine|Number of Columns", cause):
        advice = f" {_ROW_SHAPE_ADVICE}"
    return f"cannot be read: {' '.join(cause.split())!r:.400}.{advice}"
