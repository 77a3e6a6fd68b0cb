"""A chart as the JSON that Plotly.js draws. Plotly's Python classes would take longer to load than this takes."""

import html
from typing import Any

import numpy as np

from fedkeel.core.arrays import Floats
from fedkeel.reports.chart import Axis, Bars, Chart, Grid, heights_of, shortened

_INK, _RULE = "#334155", "#e8edf2"
_MOST_LINES_IN_ONE_TOOLTIP = 12


def _text(text: str) -> str:
    """Plotly obeys tags such as <a> in any text, and takes $x$ for a formula. Entities it shows as characters."""
    return html.escape(text, quote=False).replace("$", "&#36;")


def _numbers(values: Floats, digits: int = 6) -> list[float | None]:
    return [float(f"{value:.{digits}g}") if np.isfinite(value) else None for value in values.tolist()]


def _ticks(axis: Axis, values: Floats) -> dict[str, Any]:
    if ticks := axis.ticks:
        named = {"tickvals": list(range(1, len(ticks) + 1)), "ticktext": list(map(_text, ticks))}
        return named | {"tickfont": {"size": 9 if len(ticks) > 24 else 11}, "showgrid": False, "ticks": ""}
    if axis.whole:
        return {"tickformat": ",d"} | ({"dtick": 1} if values.max() < 8 else {})
    if not (axis.log and (values > 0).any()):
        return {"tickformat": "~g"}
    low, high = np.log10([values[values > 0].min(), values.max()])
    style: dict[str, Any] = {"tickformat": "~g"} if low > -4 and high < 6 else {"exponentformat": "power"}
    # Left alone, a short logarithmic axis labels every digit, and they overlap.
    return style | ({"dtick": "D2" if high - low < 2.2 else 1} if 0.7 < high - low < 7 else {})


def _axis(axis: Axis, values: Floats, gridded: bool) -> dict[str, Any]:
    """`values` are those that it has to reach."""
    shown: dict[str, Any] = {}
    if axis.limits is not None:
        values = np.array(axis.limits)
        shown["range"] = _numbers(np.log10(values) if axis.log else values, 15)
    return (
        shown
        | {
            "title": {"text": _text(shortened(axis.label)), "standoff": 8},
            "type": "log" if axis.log else "linear",
            "automargin": True,
            "zeroline": False,
            "showgrid": gridded,
            "gridcolor": _RULE,
            "minorloglabels": "complete",
            "ticklabelstandoff": 3,
            "hoverformat": ",d" if axis.whole else ".4~g",
        }
        | _ticks(axis, values)
    )


def _lines(chart: Chart) -> list[dict[str, Any]]:
    """The first line is drawn last, on top, and every band lies below every line."""
    bands, lines = [], []
    for number, line in enumerate(chart.lines):
        common = {"type": "scatter", "mode": "lines", "x": _numbers(line.x, 8), "legendgroup": str(number)}
        if line.band is not None:
            edge, (low, high) = common | {"line": {"width": 0}, "hoverinfo": "skip", "showlegend": False}, line.band
            # A logarithmic axis has no place for an edge at zero.
            bands.append(edge | {"y": _numbers(np.where(low > 0, low, line.y) if chart.y.log else low)})
            bands.append(edge | {"y": _numbers(high), "fill": "tonexty", "fillcolor": f"{line.colour}30"})
        width = 1.3 if line.is_dense and not chart.x.names else 2
        own = {"name": _text(shortened(line.name)), "y": _numbers(line.y), "legendrank": number}
        own["line"] = {"color": line.colour, "width": width, "dash": "dash" if line.dashed else "solid"}
        own |= {"mode": "lines+markers", "marker": {"size": 5}} if line.is_sparse else {}
        own |= {"hovertemplate": "%{text}: %{y}<extra></extra>"} if chart.x.names else {}
        lines.append(common | own)
    return bands + lines[::-1]


def _bars(bars: Bars, is_named: bool) -> dict[str, Any]:
    return {
        "type": "bar",
        "name": _text(shortened(bars.name)),
        "x0": 1,
        "y": _numbers(bars.heights),
        "marker": {"color": bars.colour},
        "textposition": "none",
        "hovertemplate": f"%{{text}}: %{{y}}<extra>{'%{fullData.name}' * is_named}</extra>",
    }


def _grid(grid: Grid) -> dict[str, Any]:
    stops = np.linspace(0, 1, len(grid.colours)).tolist()
    return {
        "type": "heatmap",
        "z": [_numbers(row, 3) for row in grid.values],
        "x0": 1,
        "y0": 1,
        "zmin": grid.limits[0],
        "zmax": grid.limits[1],
        **dict.fromkeys(("xgap", "ygap"), int(max(grid.values.shape) <= 24)),
        "colorscale": list(zip(stops, grid.colours, strict=True)),
        "colorbar": {"title": {"text": grid.label, "side": "right"}, "thickness": 10, "outlinewidth": 0},
        "hoverongaps": False,
        "hovertemplate": "%{text}: %{z}<extra></extra>",
    }


def figure(chart: Chart) -> dict[str, Any]:
    """`names` has those of the x and the y axis, from which the page makes each point's tooltip."""
    data = _lines(chart) + [_bars(bars, chart.has_legend) for bars in chart.bars]
    across, up = np.array([len(chart.x.names)], np.float64), np.array([len(chart.y.names)], np.float64)
    if chart.lines:
        across, up = np.concatenate([line.x for line in chart.lines]), heights_of(chart.lines)
    elif chart.bars:
        up = np.sum([bars.heights for bars in chart.bars], 0)
    x, y = _axis(chart.x, across, bool(chart.lines)), _axis(chart.y, up, chart.grid is None)
    unified = 0 < len(chart.lines) <= _MOST_LINES_IN_ONE_TOOLTIP and not chart.x.names
    x |= {"tickangle": -90 if chart.x.is_crowded else 0, "showline": chart.grid is None, "linecolor": "#b8c2cc"}
    if chart.grid is not None:
        data.append(_grid(chart.grid))
        y["autorange"] = "reversed"
    layout = {
        "xaxis": x,
        "yaxis": y,
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": _INK},
        "margin": {"l": 10, "r": 14, "t": 28, "b": 10},
        "showlegend": chart.has_legend,
        "legend": {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom", "traceorder": "normal"},
        "barmode": "stack",
        "bargap": 0.45 if len(chart.x.names) < 8 else 0.2,
        "hovermode": "x unified" if unified else "closest",
        "hoverlabel": {"namelength": -1},
    }
    names = [[_text(shortened(name)) for name in axis.names] for axis in (chart.x, chart.y)]
    return {"data": data, "layout": layout, "names": names}
