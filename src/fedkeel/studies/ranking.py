"""A comparison's runs, boiled down to a line for each variant."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context, Decimal
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from fedkeel.core.phrases import duration
from fedkeel.storage.marks import marked
from fedkeel.studies.measure import Measure

_TARGET_DIGITS = 2


@dataclass(frozen=True)
class Outcome:
    """One run of a comparison.

    Attributes:
        summary: As in `summary.json`.
        history: A dict for each round, as in `metrics.jsonl`.
        settings: Those that tuning chose.
        reached: The first evaluated round at the target, unless there was none or the run diverged.
    """

    seed: int
    summary: dict[str, Any] = field(repr=False)
    history: list[dict[str, Any]] = field(repr=False)
    folder: Path | None
    settings: dict[str, Any]
    reached: int | None = None

    @property
    def status(self) -> str:
        return str(self.summary["status"])

    @property
    def final(self) -> dict[str, Any]:
        return dict(self.summary["final"])


def usual_target(runs: Mapping[str, Sequence[Outcome]], measure: Measure) -> float | None:
    """A round figure that at least half of the variants that did not diverge reach with every seed."""
    sure = [
        max(min(measure.cost(line) for line in run.history) for run in seeds)
        for seeds in runs.values()
        if all(run.status != "diverged" for run in seeds)
    ]
    if not (sure := [cost for cost in sure if math.isfinite(cost)]):
        return None
    eased = Context(_TARGET_DIGITS, ROUND_CEILING).plus(Decimal(repr(statistics.median_high(sure))))
    return measure.sign * float(eased) + 0.0


def _mean(values: Sequence[float | None]) -> float | None:
    """None if any is missing, since leaving out the seeds that went wrong would flatter a variant."""
    known = [value for value in values if value is not None]
    return float(statistics.mean(known)) if known and len(known) == len(values) else None


def mean_and_std(scores: Sequence[Any]) -> tuple[float | None, float | None]:
    mean = _mean(scores)
    return mean, statistics.stdev(scores) if mean is not None and scores[1:] else None


def worst_client_key(runs: Mapping[str, Sequence[Outcome]]) -> str | None:
    keys = [key for seeds in runs.values() for run in seeds for key in run.final if key.endswith("_worst")]
    everyones = [key for key in keys if keys.count(key) == sum(map(len, runs.values()))]
    return min(everyones or keys, key=lambda key: not key.startswith("test_"), default=None)


def summarise_variant(seeds: Sequence[Outcome], measure: Measure, worst: str | None) -> dict[str, Any]:
    """The costs of reaching the target are means over the seeds that did."""
    mean, std = mean_and_std([run.final.get(measure.key) for run in seeds])
    paths = [run.history[: run.reached] for run in seeds if run.reached]
    costs = {key: [sum(line[key] for line in path) for path in paths] for key in ("bytes_up", "bytes_down")}
    has_clock = any("clock" in run.summary for run in seeds)
    return {
        "mean": mean,
        "std": std,
        "worst_client": _mean([run.final.get(worst or "") for run in seeds]),
        "diverged": sum(run.status == "diverged" for run in seeds),
        "reached": len(paths),
        "rounds_to_target": _mean([len(path) for path in paths]),
        **{f"{key}_to_target": _mean(sums) for key, sums in costs.items()},
        **({"clock_to_target": _mean([path[-1]["clock"] for path in paths])} if has_clock else {}),
    }


def _figure(value: float | None, digits: int = 4) -> str:
    return "-" if value is None else f"{value:#.{digits}g}".removesuffix(".")


def spread_of(mean: float | None, std: float | None) -> str:
    return _figure(mean) + ("" if std is None else f" ± {_figure(std, 2)}")


def _cells(label: str, line: Mapping[str, Any], summary: Mapping[str, Any]) -> dict[str, str]:
    seeds, target = len(summary["seeds"]), summary["target"]
    cells = {"variant": marked(label, line["mark"])}
    for key in summary.get("metrics", [summary["metric"]]):
        cells[key.replace("_", " ")] = spread_of(*mean_and_std([run["final"].get(key) for run in line["runs"]]))
    if worst := summary["worst_client_metric"]:
        alike = worst == f"{summary['metric']}_worst"
        title = "worst client" if alike else f"worst client's {worst.removesuffix('_worst').replace('_', ' ')}"
        cells[title] = _figure(line["worst_client"])
    if target is not None:
        some = f" ({line['reached']} of {seeds})" if line["reached"] < seeds else ""
        cells[f"rounds to {target:g}"] = f"{line['rounds_to_target']:,.0f}{some}" if line["reached"] else "never"
        if any("clock_to_target" in other for other in summary["variants"].values()):
            seconds = line.get("clock_to_target")
            cells[f"time to {target:g}"] = "-" if seconds is None else duration(seconds)
        for way in ("up", "down"):
            cells[f"bytes {way}"] = decimal(round(line[f"bytes_{way}_to_target"])) if line["reached"] else "-"
    if any(other["diverged"] for other in summary["variants"].values()):
        cells["diverged"] = f"{line['diverged']} of {seeds}" if line["diverged"] else "-"
    return cells


def table(summary: Mapping[str, Any]) -> str:
    rows = [_cells(label, line, summary) for label, line in summary["variants"].items()]
    return aligned([list(rows[0]), *(list(row.values()) for row in rows)])


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
