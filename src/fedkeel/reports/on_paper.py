"""A chart as an SVG or PDF figure, drawn by matplotlib without touching its global state."""

import io
import math
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedkeel.reports.chart import Chart, shortened

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e8edf2",
    "legend.frameon": False,
    # A client's name may hold dollar signs, and is never a formula.
    "text.usetex": False,
    # Text stays text that can be edited, and journals refuse the default Type 3 fonts.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "svg.hashsalt": "fedkeel",
}
_LEGEND_LETTERS = 72
_MISSING_LETTERS = (
    "The PDF figures lack letters that their font does not have. Export SVG, or set font.family in matplotlibrc."
)
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def _plain(text: str) -> str:
    return text.replace("$", r"\$")


def _marks(chart: Chart, axes: Axes) -> list[Any]:
    """Returns what the legend shows."""
    handles: list[Any] = []
    for number, line in enumerate(chart.lines):
        if line.band is not None:
            axes.fill_between(line.x, *line.band, color=line.colour, alpha=0.19, linewidth=0)
        style: dict[str, Any] = {
            "color": line.colour,
            "ls": "--" if line.dashed else "-",
            "marker": "." * line.is_sparse,
        }
        width = 0.9 if line.is_dense and not chart.x.names else 1.4
        handles += axes.plot(line.x, line.y, linewidth=width, zorder=2 + 1 / (3 + number), **style)
    positions, floor = np.arange(1, len(chart.x.names) + 1), np.zeros(len(chart.x.names))
    for bars in chart.bars:
        handles.append(axes.bar(positions, bars.heights, bottom=floor, color=bars.colour))
        floor = floor + bars.heights
    if (grid := chart.grid) is not None:
        colours, (rows, columns) = LinearSegmentedColormap.from_list("", list(grid.colours)), grid.values.shape
        extent = 0.5, columns + 0.5, rows + 0.5, 0.5
        image = axes.imshow(grid.values, colours, aspect="auto", interpolation="none", extent=extent)
        image.set_clim(*grid.limits)
        axes.figure.colorbar(image, label=grid.label, aspect=30).outline.set_visible(False)
    else:
        axes.grid(axis="both" if chart.lines else "y")
    return handles


def draw(chart: Chart) -> Figure:
    """It has no title, because a paper gives each figure its own caption."""
    names = [_plain(shortened(marks.name)) for marks in chart.marks] if chart.has_legend else []
    rows = math.ceil(len(names) / max(1, _LEGEND_LETTERS // (6 + max(map(len, names), default=0))))
    turned = max(map(len, chart.x.ticks)) if chart.x.is_crowded else 0
    height = (4.3 if chart.grid else 3.0) + 0.2 * rows + 0.06 * turned
    figure = Figure((5.2, height), layout="constrained")
    axes = figure.add_subplot()
    handles = _marks(chart, axes)
    if chart.x.log:
        axes.set_xscale("log", nonpositive="mask")
    if chart.y.log:
        axes.set_yscale("log", nonpositive="mask")
    if chart.y.limits is not None:
        axes.set_ylim(chart.y.limits)
    for axis, drawn in ((chart.x, axes.xaxis), (chart.y, axes.yaxis)):
        drawn.set_label_text(_plain(shortened(axis.label)))
        if ticks := axis.ticks:
            angle = 90 * (drawn is axes.xaxis and axis.is_crowded)
            size = 6 if len(ticks) > 24 else 8
            drawn.set_ticks(range(1, len(ticks) + 1), list(map(_plain, ticks)), rotation=angle, fontsize=size)
        elif axis.whole:
            drawn.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    if names:
        across = math.ceil(len(names) / rows)
        figure.legend(
            handles,
            names,
            loc="outside upper center",
            ncols=across,
            columnspacing=1,
            handlelength=1.4,
            handletextpad=0.5,
        )
    return figure


def picture(chart: Chart, kind: str, notices: list[str]) -> bytes:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True, action="always") as caught:
        draw(chart.thinned()).savefig(content := io.BytesIO(), format=kind, metadata=_UNDATED[kind])
    # An SVG file holds the text itself, which its viewer finds a font for.
    if kind == "pdf" and _MISSING_LETTERS not in notices and any("Glyph" in str(one.message) for one in caught):
        notices.append(_MISSING_LETTERS)
    return content.getvalue()
