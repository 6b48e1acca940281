"""The `table` section of a site's settings: the columns that it offers to queries."""

import unicodedata
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from secagg.fl.config.loader import Section, make_case_insensitive_validator

MAX_COLUMNS = 256
ColumnType = Literal["number", "category", "event"]
EventCoding = Literal["0/1", "1/2"]
TextEncoding = Literal["utf-8", "utf-16", "latin-1"]
Label = Annotated[str, Field(min_length=1, max_length=200)]


def normalize_text(text: str) -> str:
    """Return the form in which column names and categories are compared: without case or repeated white space."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def validate_distinct(keys: Iterable[object], description: str) -> None:
    """Raise `ValueError` if one of `keys` is repeated."""
    seen_keys = set()
    for key in keys:
        if key in seen_keys:
            raise ValueError(f"{description} {key!r:.80} appears twice; letter case is ignored")
        seen_keys.add(key)


class TableSettings(Section):
    """The keys under `site.table`.

    Attributes:
        columns: The type of each offered column: "number", "category" or "event".
        group: The column that identifies a group of rows, such as a patient's. Required with `unit: group`.
        decimal_comma: Whether numbers are written as 1,5. If it is not set, a column of numbers like 1.234 is
            ambiguous.
        event_coding: The numbers of a censored row and of an event. If it is not set, they are 0 and 1, and a column
            with only 1 is ambiguous.
        encoding: The text encoding of a CSV file.
    """

    columns: dict[Label, Annotated[ColumnType, make_case_insensitive_validator(ColumnType)]] = Field(
        default_factory=dict, max_length=MAX_COLUMNS
    )
    group: Label | None = None
    decimal_comma: bool | None = None
    event_coding: EventCoding | None = None
    encoding: Annotated[TextEncoding, make_case_insensitive_validator(TextEncoding)] = "utf-8"

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        validate_distinct(map(normalize_text, self.columns), "the column")
        return self
