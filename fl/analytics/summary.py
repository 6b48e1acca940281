"""The figures as tables of text, for the terminal and the page."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from secagg.fl.analytics.estimates import Figures

_TIME_POINT_COUNT = 4


class TextTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def list_tables(figures: Figures) -> list[TextTable]:
    """Return the tables that have rows. Unprintable characters in labels are replaced."""
    tables = [*_iterate_column_tables(f"{_format_count(figures, 'rows')} rows", figures)]
    for label, group in figures.get("groups", {}).items():
        columns = {name: column for name, column in group["columns"].items() if name != figures["by"]}
        title = f"{figures['by']} = {label}: {_format_count(group, 'rows')} rows"
        tables += _iterate_column_tables(title, group | {"columns": columns})
    pair_rows = [
        [" and ".join(pair["columns"]), _format_count(pair, "count"), _format_number(pair, "correlation")]
        for pair in figures.get("correlations", ())
    ]
    tables.append(TextTable("Correlations", ["columns", "count", "Pearson's r"], pair_rows))
    if "survival" in figures:
        tables.append(_create_survival_table(figures["survival"]))
    return [
        TextTable(_escape_text(title), header, [[_escape_text(cell) for cell in row] for row in rows])
        for title, header, rows in tables
        if rows
    ]


def format_text_table(table: TextTable) -> str:
    """Each line starts with a bar, so that a label is no formula when the text is pasted into a spreadsheet."""
    rows = [table.header, *table.rows]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    alignments = ["<", *">" * (len(widths) - 1)]
    lines = ("| " + "  ".join(map("{:{}{}}".format, row, alignments, widths, strict=True)) for row in rows)
    return "\n".join([f"# {table.title}", *lines])


def _iterate_column_tables(title: str, figures: Figures) -> Iterator[TextTable]:
    numeric_rows, quantile_rows, category_rows = [], [], []
    probabilities = []
    for name, column in figures["columns"].items():
        if "categories" in column:
            for index, label in enumerate(column["categories"]):
                category_rows.append([f"{name}: {label}", _format_count(column, "histogram", index)])
            category_rows += [[f"{name} ({key})", _format_count(column, key)] for key in ("other", "missing")]
            continue
        counts = [_format_count(column, key) for key in ("count", "missing", "below", "above")]
        numeric_rows.append([name, *counts[:2], *(_format_number(column, key) for key in ("mean", "std")), *counts[2:]])
        if probabilities := column["probabilities"]:
            quantile_rows.append([name, *(_format_number(column, "quantiles", i) for i in range(len(probabilities)))])
    yield TextTable(title, ["column", "count", "missing", "mean", "std", "below min", "above max"], numeric_rows)
    yield TextTable("Quantiles", ["column", *(f"{100 * item:g}%" for item in probabilities)], quantile_rows)
    yield TextTable("Categories" if numeric_rows else title, ["category", "count"], category_rows)


def _create_survival_table(survival: Figures) -> TextTable:
    times = survival["times"]
    indices = sorted({math.ceil(len(times) * (step + 1) / _TIME_POINT_COUNT) - 1 for step in range(_TIME_POINT_COUNT)})
    curves = {"all rows": survival} | {
        f"{survival['by']} = {label}": curve for label, curve in survival.get("groups", {}).items()
    }
    rows = [
        [label, _format_count(curve, "at_risk", 0), _format_count(curve, "events")]
        + [_format_number(curve, "curve", index, ".3f") for index in indices]
        for label, curve in curves.items()
    ]
    title = f"Survival by {survival['time']}"
    test = survival.get("log_rank")
    if test and test["p_value"] is not None:
        title += f"; log-rank χ²({test['degrees_of_freedom']}) = {test['statistic']:.4g}, p = {test['p_value']:.3g}"
    return TextTable(title, ["group", "rows", "events", *(f"at {times[index]:g}" for index in indices)], rows)


def _format_count(figures: Figures, key: str, index: int | None = None) -> str:
    return _format_number(figures, key, index, "z.0f")


def _format_number(figures: Figures, key: str, index: int | None = None, specification: str = "") -> str:
    value, bounds = figures[key], figures.get("intervals", {}).get(key)
    if index is not None:
        value, bounds = value[index], bounds and bounds[index]
    if value is None:
        return "n/a"
    if not bounds:
        return format(value, specification or ".6g")
    # Enough digits to show two of the interval's width.
    width = bounds[1] - bounds[0]
    digit_count = 3 + int(math.log10(max(abs(value) / width, 1))) if width else 6
    return "{0:{3}} [{1:{3}}, {2:{3}}]".format(value, *bounds, specification or f".{max(digit_count, 4)}g")


def _escape_text(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
