"""The page of a query's result. Labels stay in the escaped HTML, and never enter a chart."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_hex
from matplotlib.ticker import AutoLocator

from secagg.fl.report.charts import create_axes, render_svg
from secagg.fl.report.pages import write_page
from secagg.fl.storage.files import FilePath

_MAX_HISTOGRAMS = 60


class _Chart(NamedTuple):
    title: str
    svg: bytes
    legend: Sequence[tuple[str, str]] = ()  # each label and its color


def write_statistics_page(
    path: FilePath, figures: Mapping[str, Any], notes: Sequence[str], tables: Sequence[object]
) -> None:
    """Write `notes`, the charts of `figures`, and `tables`, each of which has a `title`, a `header` and `rows`."""
    write_page(
        path,
        "statistics.html",
        {},
        notes=notes,
        tables=tables,
        charts=list(_iterate_charts(figures)),
        categorical_columns={name: column for name, column in figures["columns"].items() if "categories" in column},
    )


def _iterate_charts(figures: Mapping[str, Any]) -> Iterator[_Chart]:
    if survival := figures.get("survival"):
        curves = survival.get("groups") or {"all rows": survival}
        legend = [(label, to_hex(f"C{index}")) for index, label in enumerate(curves)]
        title = f"Survival by {survival['time']}" + (f", for each {survival['by']}" if "by" in survival else "")
        yield _Chart(title, _plot_curves(survival["times"], list(curves.values())), legend)
    numeric_columns = [(name, column) for name, column in figures["columns"].items() if "edges" in column]
    for name, column in numeric_columns[:_MAX_HISTOGRAMS]:
        yield _Chart(name, _plot_histogram(column))


def _plot_histogram(column: Mapping[str, Any]) -> bytes:
    axes = create_axes("")
    axes.xaxis.set_major_locator(AutoLocator())
    edges = np.array(column["edges"])
    axes.stairs(np.maximum(column["histogram"], 0), edges, fill=True, alpha=0.8)
    if "intervals" in column:
        lows, highs = np.transpose(column["intervals"]["histogram"])
        axes.vlines((edges[1:] + edges[:-1]) / 2, lows, highs, "#1c2430", lw=0.7)
    axes.set_ylim(bottom=0)
    axes.set_ylabel("rows")
    return render_svg(axes)


def _plot_curves(times: Sequence[float], curves: Sequence[Mapping[str, Any]]) -> bytes:
    axes = create_axes("", "%")
    axes.xaxis.set_major_locator(AutoLocator())
    for index, curve in enumerate(curves):
        axes.step([0, *times], [1, *curve["curve"]], where="post", color=f"C{index}")
        if "intervals" in curve:
            lows, highs = np.transpose([[1, 1], *curve["intervals"]["curve"]])
            axes.fill_between([0, *times], lows, highs, step="post", color=f"C{index}", alpha=0.15, lw=0)
    axes.set_ylim(0, 1.02)
    return render_svg(axes)
