"""SVG charts. They contain no user-supplied text, and their size does not grow with the number of rounds."""

import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from secagg.encoding.tensors import Array
from secagg.protocol.messages import PHASES

MAX_POINTS = 100  # A run with more rounds is divided into bins of consecutive rounds.
_MAX_BARS = 30
_MAX_COLORS = 10
_PHASE_COLORS = {phase.value: f"C{index}" for index, phase in enumerate(PHASES)} | {"other": "silver"}


def plot_line(rounds: Sequence[int], values: Sequence[float], unit: str = "") -> bytes:
    """Plot `values` by round: the last value of each bin, in a band from the bin's minimum to its maximum."""
    axes = create_axes("round", unit)
    bin_starts = _compute_bin_starts(len(rounds))
    last_indices = np.append(bin_starts[1:], len(rounds)) - 1
    x = np.take(rounds, last_indices)
    y = np.take(values, last_indices)
    minima = np.minimum.reduceat(values, bin_starts)
    maxima = np.maximum.reduceat(values, bin_starts)
    axes.fill_between(x, minima, maxima, alpha=0.25, lw=0)
    axes.plot(x, y, marker="o" if len(x) <= _MAX_BARS else "", markersize=3)
    if not unit:
        axes.update_datalim([(x[0], 0)])
    return render_svg(axes)


def plot_stacked(rounds: Sequence[int], series: Mapping[str, Sequence[float]], unit: str = "") -> bytes:
    """Plot `series` by round as a stacked chart of the mean of each bin."""
    is_binned = len(rounds) > MAX_POINTS
    axes = create_axes("round (means of consecutive rounds)" if is_binned else "round", unit)
    bin_starts = _compute_bin_starts(len(rounds))
    bin_sizes = np.diff(bin_starts, append=len(rounds))
    edges = np.append(np.take(rounds, bin_starts), rounds[-1] + 1) - 0.5
    baseline = np.zeros(len(bin_starts))
    for index, (name, values) in enumerate(series.items()):
        top = baseline + np.add.reduceat(np.asarray(values, float), bin_starts) / bin_sizes
        color = _PHASE_COLORS.get(name, f"C{index}")
        axes.stairs(top, edges, baseline=baseline, fill=True, label=name, alpha=0.85, facecolor=color)
        baseline = top
    if not unit and not is_binned:
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.figure.legend(loc="outside upper left", ncols=3, frameon=False, handlelength=1)
    return render_svg(axes)


def plot_partition(counts: Array) -> bytes:
    """Plot example counts by site (rows) and class (columns): as bars if there are few, otherwise as a heat map."""
    site_count, class_count = counts.shape
    axes = create_axes("site", width=10)
    if site_count <= _MAX_BARS and class_count <= _MAX_COLORS:
        baselines = counts.cumsum(1) - counts
        for label in range(class_count):
            axes.bar(range(site_count), counts[:, label], bottom=baselines[:, label], label=str(label), alpha=0.85)
        axes.set_ylabel("examples")
        if class_count > 1:
            axes.figure.legend(loc="outside right upper", title="class", ncols=2, frameon=False, handlelength=1)
    else:
        axes.figure.colorbar(axes.imshow(counts.T, cmap="Blues", aspect="auto"), label="examples")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set_ylabel("class")
        axes.grid(False)
    return render_svg(axes)


def _compute_bin_starts(round_count: int) -> Array:
    return np.arange(0, round_count, math.ceil(round_count / MAX_POINTS))


def create_axes(x_label: str, unit: str = "", width: float = 5) -> Axes:
    axes = Figure((width, 2.8), layout="constrained").add_subplot(xlabel=x_label, axisbelow=True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.grid(axis="y", color="#e3e6ea")
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    if unit:
        axes.yaxis.set_major_formatter(PercentFormatter(1) if unit == "%" else EngFormatter(unit))
    return axes


def render_svg(axes: Axes) -> bytes:
    figure = axes.figure
    assert isinstance(figure, Figure)
    buffer = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}):  # Text instead of glyph paths makes the file a third of the size.
        figure.savefig(buffer, format="svg", dpi=56, metadata={"Creator": None, "Date": None})
    return buffer.getvalue()
