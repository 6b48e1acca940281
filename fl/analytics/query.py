"""The schema of a query. All of it is public."""

import math
from collections.abc import Mapping
from functools import cached_property
from itertools import combinations
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from secagg.encoding.tensors import Array
from secagg.errors import InputError
from secagg.fl.analytics.cells import get_category_key
from secagg.fl.config.loader import Section, format_validation_error, load_settings
from secagg.fl.config.table import MAX_COLUMNS, ColumnType, Label, normalize_text, validate_distinct
from secagg.fl.storage.files import FilePath

MAX_VALUES = 1 << 15  # the sums index a block, and one more stratum, with 16 bits
_MAX_BINS = 2000
_MAX_CATEGORIES = 1000
_MAX_CORRELATED_COLUMNS = 32
_MAX_SURVIVAL_GROUPS = 32
_MIN_RELATIVE_BIN_WIDTH = 2.0**-45  # float64 must tell the edges apart
_MIN_RANGE = 1e-100

type BlockKey = tuple[str, ...]
type QuerySource = Query | Mapping[str, Any] | FilePath


def _validate_bound(bound: float) -> float:
    """A smaller bound would cause subnormal arithmetic, and so slow down a timed step, for some values only."""
    if 0 < abs(bound) < _MIN_RANGE:
        raise ValueError(f"a bound must be 0, or at least {_MIN_RANGE:g} in magnitude")
    return bound


_Bound = Annotated[float, Field(ge=-1e100, le=1e100), AfterValidator(_validate_bound)]
_BinCount = Annotated[int, Field(ge=1, le=_MAX_BINS)]
_Category = Annotated[Label, BeforeValidator(lambda label: str(label) if isinstance(label, int | float) else label)]


class Column(Section):
    """A numeric column with `min`, `max` and `bins`, or a categorical one with `categories`."""

    min: _Bound = 0
    max: _Bound = 0
    bins: _BinCount = 20
    categories: tuple[_Category, ...] = Field((), max_length=_MAX_CATEGORIES)

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.categories:
            if self.model_fields_set != {"categories"}:
                raise ValueError("a column with `categories` takes no min, max or bins")
            validate_distinct(map(get_category_key, self.categories), "the category")
        elif not {"min", "max"} <= self.model_fields_set:
            raise ValueError("give a public range as `min` and `max`, or give `categories`")
        elif self.max - self.min < max(_MIN_RANGE, self.bins * _MIN_RELATIVE_BIN_WIDTH * abs(self.min)):
            raise ValueError(f"max={self.max!r} must exceed min={self.min!r} by enough for {self.bins} bins")
        return self

    @property
    def edges(self) -> Array:
        return np.linspace(self.min, self.max, self.bins + 1)

    @property
    def cell_count(self) -> int:
        """The cells are the categories and "other", or "below", the bins and "above"; and then "missing"."""
        return len(self.categories) + 2 if self.categories else self.bins + 3


class Survival(Section):
    """Kaplan-Meier curves from 0 to `max`, and with `by` a log-rank test."""

    time: Label
    event: Label
    max: Annotated[float, Field(ge=_MIN_RANGE, le=1e100)]
    bins: _BinCount = 100
    by: Label | None = None

    @property
    def edges(self) -> Array:
        return np.linspace(0, self.max, self.bins + 1)


class Query(Section):
    """The settings under `query:`. The statistics guide explains each key.

    Attributes:
        columns: The range or the categories of each column.
        by: A categorical column of `columns`. Each of its categories gets its own figures.
        quantiles: The probabilities of the reported quantiles.
        correlations: Numeric columns of `columns`. Each pair gets a Pearson correlation.
        survival: The Kaplan-Meier curves.
    """

    columns: dict[Label, Column] = Field(default_factory=dict, max_length=MAX_COLUMNS)
    by: Label | None = None
    quantiles: tuple[Annotated[float, Field(ge=0, le=1)], ...] = Field((0.25, 0.5, 0.75), max_length=101)
    correlations: tuple[Label, ...] = Field((), max_length=_MAX_CORRELATED_COLUMNS)
    survival: Survival | None = None

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if not self.columns and not self.survival:
            raise ValueError("a query needs `columns` or `survival`")
        validate_distinct(map(normalize_text, self.columns), "the column")
        validate_distinct(self.correlations, "in `correlations`, the column")
        for name in filter(None, (self.by, self.survival.by if self.survival else None)):
            if not self.get_categories(name):
                raise ValueError(f"`by` is {name!r:.80}, which is not listed under `columns` with `categories`")
        if self.survival and len(self.get_categories(self.survival.by)) > _MAX_SURVIVAL_GROUPS:
            raise ValueError(f"survival.by has more than {_MAX_SURVIVAL_GROUPS} categories")
        for name in self.correlations:
            if name not in self.columns or self.columns[name].categories:
                raise ValueError(f"`correlations` has {name!r:.80}, which is not listed under `columns` with a range")
        if len(self.correlations) == 1:
            raise ValueError("`correlations` needs at least two columns")
        if self.value_count > MAX_VALUES:
            raise ValueError(f"the query has {self.value_count} sums; the maximum is {MAX_VALUES}: use fewer bins")
        return self

    def get_categories(self, name: str | None) -> tuple[str, ...]:
        """List the categories of a column.

        Args:
            name: A column's name, or None.

        Returns:
            The categories, or none unless `name` is a categorical column.
        """
        return self.columns[name].categories if name in self.columns else ()

    @cached_property
    def block_shapes(self) -> dict[BlockKey, tuple[int, ...]]:
        """The shape of each block of sums, in their order in an upload (specs/statistics.md §2)."""
        stratum_count = len(self.get_categories(self.by)) + 1
        shapes: dict[BlockKey, tuple[int, ...]] = {("rows",): (stratum_count, 1)}
        for name, column in self.columns.items():
            shapes["cells", name] = (stratum_count, column.cell_count)
            if not column.categories:
                shapes["moments", name] = (stratum_count, 2)
        for pair in combinations(self.correlations, 2):
            shapes["pair", *pair] = (1, 6)
        if self.survival:
            shapes["survival",] = (len(self.get_categories(self.survival.by)) + 1, 2 * self.survival.bins + 4)
        return shapes

    @property
    def value_count(self) -> int:
        """The number of sums in an upload."""
        return sum(map(math.prod, self.block_shapes.values()))

    @property
    def squared_sensitivity(self) -> int:
        """The maximum squared L2 norm of one row's terms: 1 for a block of counts, and 1 for each other term."""
        return sum(shape[1] if key[0] in ("moments", "pair") else 1 for key, shape in self.block_shapes.items())

    @property
    def column_types(self) -> dict[str, ColumnType]:
        """The most general type that each column may have at a site, by its normalized name."""
        types: dict[str, ColumnType] = {
            normalize_text(name): "category" if column.categories else "number" for name, column in self.columns.items()
        }
        if self.survival:
            types |= {normalize_text(self.survival.time): "number", normalize_text(self.survival.event): "event"}
        return types


def load_query(source: QuerySource) -> Query:
    """Load a query.

    Args:
        source: A YAML file, or the mapping under its `query:` key.

    Returns:
        The validated query.

    Raises:
        InputError: The file cannot be read, or a key is unknown or invalid.
    """
    if isinstance(source, Query):
        return source
    if not isinstance(source, Mapping):
        return load_settings(Query, "query", source)
    try:
        return Query.model_validate(dict(source))
    except ValidationError as error:
        raise InputError(format_validation_error(error, "query")) from None
