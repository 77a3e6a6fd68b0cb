"""Charts of metrics against rounds, time, traffic or work, for one run or several."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedkeel.reports.chart import COLOURS, Axis, Chart, Line, height_axis, sound
from fedkeel.reports.metrics import (
    CLOCK,
    PROGRESS,
    SETTINGS,
    TRAFFIC,
    Panel,
    capitalised,
    higher_is_better,
    main_score,
    panels_for,
    words,
)
from fedkeel.reports.recorded import Groups, Recorded

ROUND = Axis("round", whole=True)

Placed = tuple[str, Chart]
"""A chart, and the section that it stands in."""

_BYTE_UNITS = "bytes", "kB", "MB", "GB", "TB", "PB"
_TIME_UNITS = ("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1)
_ONLY_FOR_ONE_RUN = "update_norm", "first_moment_norm", "links", "_f1", "_auroc"


def styled(line: Line, position: int) -> Line:
    return replace(line, colour=COLOURS[position % len(COLOURS)], dashed=position // len(COLOURS) % 2 == 1)


def _line(name: str, runs: list[Recorded], key: str, cost: tuple[str, ...] = ()) -> Line | None:
    """The runs' mean in the rounds that all have, against the round or against the sum of the metrics in `cost`."""
    if not (runs := [run for run in runs if key in run.series and (cost != CLOCK or "clock" in run.series)]):
        return None
    rounds, counts = np.unique_counts(np.concatenate([run.series[key].rounds for run in runs]))
    if not len(rounds := rounds[counts == len(runs)]):
        return None
    values = np.stack([run.series[key].values[np.searchsorted(run.series[key].rounds, rounds)] for run in runs])
    x = np.mean([run.running_total(cost, rounds) for run in runs], 0) if cost else rounds
    band = (values.min(0), values.max(0)) if len(runs) > 1 else None
    return Line(name, x, (values / len(runs)).sum(0), band=band, diverged=any(run.status == "diverged" for run in runs))


def overlaid(groups: Groups, key: str, cost: tuple[str, ...] = ()) -> list[Line]:
    found = (_line(name, runs, key, cost) for name, runs in groups.items())
    return [styled(line, position) for position, line in enumerate(found) if line is not None]


def _explained(caption: str, y: Axis) -> str:
    return f"{caption} A run that diverged goes beyond the top.".strip() if y.limits else caption


def _by_cost(groups: Groups, key: str) -> Iterator[Placed]:
    costs: list[tuple[str, tuple[str, ...], str]]
    costs = [
        ("time", CLOCK, "On the simulated clock."),
        ("traffic", TRAFFIC, "Bytes sent and received, summed over the clients."),
    ]
    if any("residual" in run.series for runs in groups.values() for run in runs):
        costs += [("operator_calls", ("operator_calls",), "Evaluations of the operator, summed over the clients.")]
    for name, cost, caption in costs:
        lines = overlaid(groups, key, cost)
        if not (most := max((line.x[-1] for line in lines), default=0)) > 0:
            continue
        label = words(name)
        if cost == TRAFFIC:
            power = min(max(0, int(np.log10(most) - 0.3) // 3), len(_BYTE_UNITS) - 1)
            label, lines = f"traffic ({_BYTE_UNITS[power]})", [replace(one, x=one.x / 1000**power) for one in lines]
        if cost == CLOCK:
            unit, size = next(pair for pair in _TIME_UNITS if most >= 3 * pair[1] or pair[1] == 1)
            label, lines = f"simulated time ({unit})", [replace(one, x=one.x / size) for one in lines]
        ends = [line.x[-1] for line in sound(lines)]
        x = Axis(label, log=min(ends) > 0 and max(ends) > 20 * min(ends))
        y = height_axis(words(key), lines, not higher_is_better(key))
        title = f"{capitalised(words(key))} by {words(name)}"
        yield PROGRESS, Chart(f"by_{name}", title, _explained(caption, y), x, y, lines)


def _by_round(panel: Panel, lines: list[Line]) -> Iterator[Placed]:
    if not lines or (panel.name in SETTINGS and all(line.y.min() == line.y.max() for line in lines)):
        return
    y = height_axis(panel.label, lines, panel.may_be_log)
    yield panel.section, Chart(panel.name, panel.title, _explained(panel.caption, y), ROUND, y, lines)


def _coincide(one: Line, other: Line) -> bool:
    return len(one.y) == len(other.y) and np.allclose(one.y, other.y, 1e-3, 0)


def curves_of_one(run: Recorded) -> list[Placed]:
    charts: list[Placed] = []
    for panel in panels_for(run.series, run.settings):
        lines: list[Line] = []
        for key, name in panel.lines.items():
            if (line := _line(name, [run], key)) is None:
                continue
            # FedAvg's step is its aggregate, and one line would hide the other.
            if key == "update_norm" and any(_coincide(line, other) for other in lines):
                continue
            edges = [run.series[edge] for edge in (panel.bands or {}).get(key, ()) if edge in run.series]
            if len(edges) == 2:
                low, high = (np.interp(line.x, edge.rounds, edge.values) for edge in edges)
                line = replace(line, band=(low, high))
            lines.append(replace(styled(line, len(lines)), dashed="_worst" in key))
        if budget := run.plugins.limits.get(panel.name):
            lines.append(Line("budget", lines[0].x[[0, -1]], np.full(2, float(budget)), COLOURS[3], dashed=True))
        has_caption = panel.name != "loss" or "train_loss" in run.series
        charts += _by_round(panel if has_caption else replace(panel, caption=""), lines)
    score = main_score(run.series) or ""
    return [*charts[:2], *_by_cost({words(score): [run]}, score), *charts[2:]]


def _one_metric(key: str, section: str) -> Panel:
    label = re.sub(r" worst( client| group)?$", lambda found: f" of the worst{found[1] or ' client'}", words(key))
    return Panel(key, section, capitalised(label), label, {key: label}, may_be_log=not higher_is_better(key))


def curves_of_several(groups: Groups, score: str) -> list[Placed]:
    """A chart for each metric, with a line for each group. `score` comes first."""
    keys = list(dict.fromkeys(key for runs in groups.values() for run in runs for key in run.series))
    panels = {score: replace(_one_metric(score, PROGRESS), name="score")}
    for panel in panels_for(keys, [key for runs in groups.values() for run in runs for key in run.settings]):
        for key in (key for key in panel.lines if key != score and not key.endswith(_ONLY_FOR_ONE_RUN)):
            title = f"Median {panel.title.lower()}" if panel.bands else panel.title
            panels[key] = (
                _one_metric(key, panel.section) if len(panel.lines) > 1 else replace(panel, title=title, caption="")
            )
    charts = [chart for key, panel in panels.items() for chart in _by_round(panel, overlaid(groups, key))]
    return [*charts[:1], *_by_cost(groups, score), *charts[1:]]
