"""A site's offered columns, validated and stored at a fixed width before the site connects."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import lru_cache
from hashlib import sha256
from tempfile import SpooledTemporaryFile
from threading import Lock
from typing import IO, Self

import numpy as np
import pyarrow as pa

from secagg.encoding.tensors import Array
from secagg.errors import InputError, StorageError
from secagg.fl.analytics.cells import EVENT_WORDS, MISSING_WORDS, get_category_key, get_censored_value
from secagg.fl.analytics.reader import TableSource, is_path, read_batches
from secagg.fl.config.table import ColumnType, TableSettings, normalize_text

MAX_DISTINCT_CATEGORIES = 1 << 16
_MAX_MEMORY_BYTES = 1 << 18  # for each column; the rest goes to an unnamed temporary file
_MIN_MAGNITUDE = 1e-200  # smaller values become 0, since subnormal numbers would slow down a timed step
_EVENT_VALUES = np.array([0, 1, np.nan])  # by the code under which an event is stored
_read_lock = Lock()
_get_cached_key = lru_cache(MAX_DISTINCT_CATEGORIES)(get_category_key)


class Table:
    """Reads and validates all offered columns, so that no query can fail on the data.

    Args:
        source: The file or the data frame.
        settings: The offered columns, and how their cells are written.
        description: The name of a data frame in errors.
        has_budget: Whether `settings` must state the decimal mark and the event coding. Otherwise the values confirm
            the defaults, and so one valid row could decide whether the site connects.

    Attributes:
        column_types: The type of each offered column, by its normalized name.
        row_count: The number of rows.
        group_count: The number of groups, or None without a group column.

    Raises:
        InputError: The table is unreadable or ambiguous.
        StorageError: The temporary files cannot be written.
    """

    def __init__(
        self, source: TableSource, settings: TableSettings, description: str = "the table", has_budget: bool = False
    ) -> None:
        if not settings.columns:
            raise InputError(
                "this site offers no columns. List them in its settings, under `site:`, for example\n"
                "    table:\n      columns: {age: number, grade: category, died: event}"
            )
        self._description = str(source) if is_path(source) else description
        self.column_types: dict[str, ColumnType] = {
            normalize_text(name): column_type for name, column_type in settings.columns.items()
        }
        self._settings = settings
        self._has_decimal_comma = bool(settings.decimal_comma)
        self.row_count = 0
        self.group_count = 0 if settings.group else None
        self._codes: dict[str, dict[str | float, int]] = {
            name: {0: 0, 1: 1, "": 2} if column_type == "event" else {}
            for name, column_type in self.column_types.items()
        }
        self._event_codes: dict[str, set[int]] = {  # which of 0 and 1 occur
            name: set() for name, column_type in self.column_types.items() if column_type == "event"
        }
        with ExitStack() as stack:
            self._rank_file = stack.enter_context(SpooledTemporaryFile(_MAX_MEMORY_BYTES))
            self._files = {
                name: stack.enter_context(SpooledTemporaryFile(_MAX_MEMORY_BYTES)) for name in self.column_types
            }
            try:
                with closing(read_batches(source, settings, has_budget)) as batches:
                    for batch in batches:
                        self._append_batch(batch)
                self._validate_event_coding(has_budget)
            except InputError as error:
                raise InputError(f"{self._description}: {error}") from None
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def read_numbers(self, name: str, start: int, count: int) -> Array:
        """Return `count` values of a number or event column, with zeros after its last row."""
        name = normalize_text(name)
        if self.column_types[name] == "event":
            return _EVENT_VALUES.take(_read_array(self._files[name], np.uint16, start, count))
        return _read_array(self._files[name], np.float64, start, count)

    def read_categories(self, name: str, categories: Sequence[str], start: int, count: int) -> Array:
        """Return each row's index in `categories`. The next two indices mean another value, and a missing one."""
        name = normalize_text(name)
        keys = [_get_cached_key(category, self._has_decimal_comma) for category in categories]
        if self.column_types[name] != "category":
            numbers = self.read_numbers(name, start, count)
            indices: Array = np.int16(len(keys)) + np.isnan(numbers)
            # In reverse, so that "1" takes the rows if "yes" follows it.
            for index, key in reversed(list(enumerate(keys))):
                number = key if isinstance(key, float) else EVENT_WORDS.get(key, np.nan)
                indices = np.where(numbers == number, index, indices)
            return indices
        index_by_code = np.full(MAX_DISTINCT_CATEGORIES + 1, len(keys), np.int16)
        index_by_key = dict.fromkeys(MISSING_WORDS, len(keys) + 1) | {key: index for index, key in enumerate(keys)}
        for key, index in index_by_key.items():
            index_by_code[self._codes[name].get(key, MAX_DISTINCT_CATEGORIES)] = index
        return index_by_code.take(_read_array(self._files[name], np.uint16, start, count))

    def select_rows(self, max_group_size: int | None, start: int, count: int) -> Array:
        """Return whether each row exists and, with `max_group_size`, is among that many of its group."""
        is_selected = np.arange(count, dtype=np.int32) < self.row_count - start
        if max_group_size is None:
            return is_selected
        return is_selected & (_read_array(self._rank_file, np.int64, start, count) <= max_group_size)

    def compute_digests(self) -> dict[str, str]:
        """Return a digest of each column's values, whatever their order."""
        digests = {}
        for name, file in self._files.items():
            total = 0
            keys = self._codes[name]
            key_hashes = np.frombuffer(b"".join(sha256(repr(key).encode()).digest()[:8] for key in keys), np.uint64)
            file.seek(0)
            while data := file.read(_MAX_MEMORY_BYTES):
                words = key_hashes.take(np.frombuffer(data, np.uint16)) if keys else np.frombuffer(data, np.uint64)
                total += int((words if keys else _mix_words(words)).sum())
            digests[name] = f"{self.row_count}:{total % 2**64:x}"
        return digests

    def _append_batch(self, batch: pa.RecordBatch) -> None:
        columns = zip(self.column_types.items(), batch.columns, strict=False)
        arrays: list[tuple[IO[bytes], Array]] = [
            (self._files[name], self._convert_column(name, column_type, column))
            for (name, column_type), column in columns
        ]
        if self.group_count is not None:
            ranks = np.from_dlpack(batch.column("rank"))
            self.group_count += int((ranks == 1).sum())
            arrays.append((self._rank_file, ranks))
        try:
            for file, array in arrays:
                file.write(array.data)
        except OSError as error:
            raise StorageError(f"cannot write a temporary copy of {self._description}: {error.strerror}") from None
        self.row_count += batch.num_rows

    def _convert_column(self, name: str, column_type: ColumnType, column: pa.Array) -> Array:
        if column_type == "category":
            return self._encode_categories(name, column)
        is_boolean = pa.types.is_boolean(column.type)
        if is_boolean or column.null_count:
            column = column.cast(pa.float64(), safe=False).fill_null(np.nan)
        values: Array = np.from_dlpack(column)
        if column_type == "event":
            return self._encode_events(name, values, 0 if is_boolean else get_censored_value(self._settings))
        if values.dtype != np.float64:  # no other type has a value that is subnormal in float64
            return values.astype(np.float64)
        is_tiny = (values < _MIN_MAGNITUDE) & (values > -_MIN_MAGNITUDE) & (values != 0)
        return np.where(is_tiny, 0.0, values) if is_tiny.any() else values

    def _encode_categories(self, name: str, column: pa.Array) -> Array:
        encoded = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
        texts = list(map(str, encoded.dictionary.to_pylist()))
        indices = encoded.indices
        if indices.null_count:
            indices = indices.cast(pa.int32()).fill_null(len(texts))
            texts.append("")
        codes = self._codes[name]
        batch_codes = [codes.setdefault(_get_cached_key(text, self._has_decimal_comma), len(codes)) for text in texts]
        if len(codes) > MAX_DISTINCT_CATEGORIES:
            raise InputError(f"the category column {name!r} has more than {MAX_DISTINCT_CATEGORIES} distinct values")
        return np.array(batch_codes, np.uint16).take(np.from_dlpack(indices))

    def _encode_events(self, name: str, values: Array, censored_value: int) -> Array:
        is_censored = values == censored_value
        codes: Array = np.isnan(values) * np.uint16(2) + (values == censored_value + 1)
        is_invalid = ~is_censored & (codes == 0)
        if is_invalid.any():
            value = values[is_invalid][0]
            advice = "For 1 and 2, set table.event_coding (--event-coding) to 1/2" if value == 2 else "Correct the row"
            raise InputError(
                f"column {name!r} has {value:g}; an event must be {censored_value + 1}, or {censored_value} if the row "
                f"is censored. {advice}"
            )
        self._event_codes[name].update(code for code in (0, 1) if (codes == code).any())
        return codes

    def _validate_event_coding(self, has_budget: bool) -> None:
        """Without `event_coding`, a column of ones is either all events or all censored rows."""
        for name, codes in self._event_codes.items():
            if not self._settings.event_coding and (has_budget or codes == {1}):
                cause = "a site with a budget must state its coding" if has_budget else "all its values are 1"
                setting = "table.event_coding" if has_budget else "table.event_coding (--event-coding)"
                raise InputError(
                    f"column {name!r} is an event, and {cause}: set {setting} to 0/1 if 1 is an event, or to 1/2 if 1 "
                    "is a censored row"
                )


def _mix_words(words: Array) -> Array:
    """Apply a non-linear bijection, so that changes to several values do not cancel in their sum."""
    mixed: Array = words >> 32
    mixed ^= words
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> 29
    return mixed


def _read_array(file: SpooledTemporaryFile[bytes], dtype: type[np.generic], start: int, count: int) -> Array:
    array = np.empty(count, dtype)
    with _read_lock:  # threads share the file's position
        file.seek(start * array.itemsize)
        byte_count = file.readinto(array.data)
    array[byte_count // array.itemsize :] = 0
    return array
