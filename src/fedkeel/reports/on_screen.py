"""A chart as the JSON that Plotly.js draws. Plotly's Python classes would take longer to load than this takes."""

import html
from typing import Any

import numpy as np

from fedkeel.core.arrays import Floats
from fedkeel.reports.chart import Axis, Chart, Grid, Line, shortened, spans_decades

_INK, _RULE = "#334155", "#e8edf2"
_MOST_LINES_IN_ONE_TOOLTIP = 12


def _text(text: str) -> str:
    """Plotly obeys tags such as <a> and <br> in any text, but shows these entities as the characters."""
    return html.escape(text, quote=False)


def _numbers(values: Floats, digits: int = 6) -> list[float | None]:
    return [float(f"{value:.{digits}g}") if np.isfinite(value) else None for value in values.tolist()]


def _axis(axis: Axis, span: float, gridded: bool, vast: bool = False) -> dict[str, Any]:
    """`span` is how far a whole axis goes. A `vast` one is labelled in powers of ten."""
    layout: dict[str, Any] = {
        "title": {"text": _text(shortened(axis.label)), "standoff": 8},
        "type": "log" if axis.log else "linear",
        "automargin": True,
        "zeroline": False,
        "showgrid": gridded and not axis.ticks,
        "gridcolor": _RULE,
        "minorloglabels": "complete",
        "ticklabelstandoff": 3,
        "hoverformat": ",d" if axis.whole else ".4~g",
    }
    if ticks := axis.ticks:
        layout |= {"tickvals": list(range(1, len(ticks) + 1)), "ticktext": list(map(_text, ticks))}
        layout |= {"tickfont": {"size": 9 if len(ticks) > 24 else 11}}
    elif axis.whole:
        layout |= {"tickformat": ",d"} | ({"dtick": 1} if span < 8 else {})
    else:
        layout |= {"exponentformat": "power"} if vast else {"tickformat": "~g"}
    return layout


def _line(line: Line, number: int, named: bool, log: bool) -> list[dict[str, Any]]:
    common = {"type": "scatter", "x": _numbers(line.x, 8), "legendgroup": str(number)}
    traces = []
    if line.band is not None:
        edge = common | {"mode": "lines", "line": {"width": 0}, "hoverinfo": "skip", "showlegend": False}
        low, high = line.band
        # A logarithmic axis has no place for an edge at zero.
        traces.append(edge | {"y": _numbers(np.where(low > 0, low, line.y) if log else low)})
        traces.append(edge | {"y": _numbers(high), "fill": "tonexty", "fillcolor": f"{line.colour}30"})
    style = {"color": line.colour, "width": 1.2 if len(line.x) > 150 else 2, "dash": "dash" if line.dashed else "solid"}
    own = {"name": _text(shortened(line.name)), "y": _numbers(line.y), "line": style, "marker": {"size": 5}}
    own["mode"] = "lines+markers" if line.is_sparse else "lines"
    return [*traces, common | own | ({"hovertemplate": "%{text}: %{y}<extra></extra>"} if named else {})]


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
    named = bool(chart.x.names)
    data = [trace for i, line in enumerate(chart.lines) for trace in _line(line, i, named, chart.y.log)]
    for bars in chart.bars:
        hover = f"%{{text}}: %{{y}}<extra>{'%{fullData.name}' * chart.has_legend}</extra>"
        style = {"marker": {"color": bars.colour}, "textposition": "none", "hovertemplate": hover}
        data.append({"type": "bar", "name": _text(shortened(bars.name)), "x0": 1, "y": _numbers(bars.heights)} | style)
    widest = max((float(line.x[-1]) for line in chart.lines), default=len(chart.x.names))
    tallest = float(np.sum([bars.heights for bars in chart.bars], 0).max()) if chart.bars else len(chart.y.names)
    vast = chart.y.log and spans_decades(chart.lines, 1e4)
    x, y = _axis(chart.x, widest, bool(chart.lines)), _axis(chart.y, tallest, chart.grid is None, vast)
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
        "hovermode": "x unified" if 0 < len(chart.lines) <= _MOST_LINES_IN_ONE_TOOLTIP and not named else "closest",
        "hoverlabel": {"namelength": -1},
    }
    names = [[_text(shortened(name)) for name in axis.names] for axis in (chart.x, chart.y)]
    return {"data": data, "layout": layout, "names": names}
