"""The report of a run: one HTML page, with no scripts and no external resources. It does not import torch."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from typing import Any, NamedTuple

from tqdm import tqdm

from secagg.encoding.tensors import Array
from secagg.errors import InputError
from secagg.fl.config.coordinator import Config
from secagg.fl.gap import HeterogeneityGap
from secagg.fl.report import charts
from secagg.fl.report.pages import write_page
from secagg.fl.report.settings import list_applied_settings
from secagg.fl.rounds.results import RoundRecord, Summary
from secagg.fl.storage.files import FilePath

__all__ = ["write_report"]

MAX_ROWS = 50
_MAX_METRIC_CHARTS = 12
# The attribute of `RoundRecord`, the title and the unit of each learning curve.
_CURVES = (
    ("accuracy", "Test accuracy", "%"),
    ("epsilon", "ε spent, by the site that spent most", ""),
    ("loss", "Test loss", ""),
    ("training_loss", "Training loss", ""),
)


class _PhaseRow(NamedTuple):
    phase: str
    seconds: float
    dropout_count: int


class _SiteRow(NamedTuple):
    name: str
    selected_count: int
    included_count: int
    dropout_count: int
    epsilon: float | None


def write_report(
    path: FilePath,
    summary: Summary,
    config: Config,
    *,
    partition: Array | None = None,
    gap: HeterogeneityGap | None = None,
) -> None:
    """Write the report of a run.

    Args:
        path: The HTML file. A different existing file is kept, with its digest in the name.
        summary: The result of the run.
        config: The settings of the run.
        partition: For a simulation, the result of `class_counts`.
        gap: For a simulation, the result of `heterogeneity_gap`.

    Raises:
        InputError: `summary` or `config` has another type.
        StorageError: The file cannot be written.
    """
    if not (isinstance(summary, Summary) and isinstance(config, Config)):
        raise InputError(
            f"write_report takes a path, a Summary and a Config, not a {type(summary).__name__} and a "
            f"{type(config).__name__} after the path"
        )
    history = summary.history
    write_page(
        path,
        "report.html",
        {"duration": _format_duration},
        summary=summary,
        config=config,
        curves=dict(_plot_learning_curves(history)),
        costs=dict(_plot_costs(history)),
        phases=_build_phase_rows(history),
        sites=_build_site_rows(summary),
        aborted=[record for record in history if record.aborted is not None],
        dropouts=sum(len(record.missing) for record in history),
        partition=None if partition is None else charts.plot_partition(partition),
        gap=gap,
        settings=list_applied_settings(config),
        max_rows=MAX_ROWS,
    )


def _plot_learning_curves(history: list[RoundRecord]) -> Iterator[tuple[str, bytes]]:
    """Yield the title and the SVG of each curve that has a finite value."""
    for title, unit, values in _iterate_series(history):
        finite_values = {round_number: value for round_number, value in values.items() if math.isfinite(value)}
        if not finite_values:
            continue
        non_finite_count = len(values) - len(finite_values)
        caption = f"{title} (not finite in {non_finite_count:,} rounds)" if non_finite_count else title
        yield caption, charts.plot_line(list(finite_values), list(finite_values.values()), unit)


def _iterate_series(history: list[RoundRecord]) -> Iterator[tuple[str, str, dict[int, float]]]:
    """Yield the title, the unit and the values by round of each curve."""
    for attribute, title, unit in _CURVES:
        values = {record.round: value for record in history if (value := getattr(record, attribute)) is not None}
        yield title, unit, values
    series: dict[str, dict[int, float]] = {}
    for record in history:
        for metrics, data in (record.metrics, "the test set"), (record.site_metrics, "the sites' test sets"):
            is_in_curves = metrics is (record.metrics or record.site_metrics)  # its loss and accuracy are above
            for name, value in metrics.items():
                if not (is_in_curves and name in ("loss", "accuracy")):
                    series.setdefault(f"{name} on {data}", {})[record.round] = value
    yield from ((title, "", values) for title, values in islice(series.items(), _MAX_METRIC_CHARTS))


def _plot_costs(history: list[RoundRecord]) -> Iterator[tuple[str, bytes]]:
    """Yield the title and the SVG of each cost chart. The cost of a round includes its aborted attempts."""
    attempts = {number: list(records) for number, records in groupby(history, lambda record: record.round)}
    for title, unit, get_values in (
        ("Time per phase", "s", _get_phase_seconds),
        ("Bytes", "B", lambda record: {"from sites": record.bytes_in, "to sites": record.bytes_out}),
        ("Dropouts, by the phase that they missed", "", lambda record: Counter(record.missing.values())),
    ):
        totals = [
            sum((Counter(get_values(record)) for record in records), Counter[str]()) for records in attempts.values()
        ]
        names = dict.fromkeys(name for total in totals for name in total)
        if names:
            series = {name: [total[name] for total in totals] for name in names}
            yield title, charts.plot_stacked(list(attempts), series, unit)


def _get_phase_seconds(record: RoundRecord) -> Mapping[str, Any]:
    """Return the duration of each phase, and the remainder of the attempt as "other"."""
    return record.phase_seconds | {"other": max(0, record.seconds - sum(record.phase_seconds.values()))}


def _build_phase_rows(history: list[RoundRecord]) -> list[_PhaseRow]:
    seconds = Counter[str]()
    dropout_counts = Counter[str]()
    for record in history:
        seconds.update(_get_phase_seconds(record))
        dropout_counts.update(record.missing.values())
    phases = sorted(seconds, key=lambda phase: phase == "other")
    return [_PhaseRow(phase, seconds[phase], dropout_counts[phase]) for phase in phases]


def _build_site_rows(summary: Summary) -> list[_SiteRow]:
    """Return a row for each site, in descending order of dropout count."""
    selected_counts = Counter[str]()
    included_counts = Counter[str]()
    dropout_counts = Counter[str]()
    for record in summary.history:
        selected_counts.update(record.cohort)
        included_counts.update(record.included)
        dropout_counts.update(record.missing.keys())
    names = {*selected_counts, *dropout_counts, *summary.site_epsilons}
    return [
        _SiteRow(
            name, selected_counts[name], included_counts[name], dropout_counts[name], summary.site_epsilons.get(name)
        )
        for name in sorted(names, key=lambda name: (-dropout_counts[name], name))
    ]


def _format_duration(seconds: float) -> str:
    if seconds >= 100:
        return tqdm.format_interval(seconds) + (" min" if seconds < 3600 else " h")
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"
