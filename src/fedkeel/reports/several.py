"""Finding the runs under some folders, and setting them side by side."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from fedkeel.data.files import some
from fedkeel.data.words import in_order
from fedkeel.errors import Error, RunFolderError
from fedkeel.reports.content import Content, Table, placed, setting
from fedkeel.reports.curves import curves_of_several
from fedkeel.reports.holdings import scores_of_several
from fedkeel.reports.metrics import CLIENTS, PROGRESS, TRAFFIC, higher_is_better, main_score, words
from fedkeel.reports.recorded import Groups, Recorded, is_run
from fedkeel.reports.verdict import DOUBTFUL, OPEN, Verdict, counted, diagnose, shown

MOST_CURVES, MOST_RUNS = 20, 400

_ACROSS_SEEDS = "Each line is the mean over seeds, as far as all of them ran. The shading spans the seeds."
_SEED = re.compile(r"seed-[0-9]+")


def _runs_under(folder: Path, depth: int) -> Iterator[Path]:
    if is_run(folder):
        yield folder
    elif depth and folder.is_dir() and os.access(folder, os.R_OK):
        for name in in_order(path.name for path in folder.iterdir()):
            yield from _runs_under(folder / name, depth - 1)


def find_runs(folders: Sequence[Path]) -> Groups:
    """Each folder is a run, or has runs up to two levels down. Those called `seed-N` go by their parent's name."""
    homes: dict[Path, dict[Path, None]] = {}
    for folder in folders:
        if not folder.is_dir():
            raise RunFolderError(
                f"{folder} is not a folder." if folder.exists() else f"There is no run folder {folder}."
            )
        if not (found := [path.resolve() for path in _runs_under(folder, 2)]):
            raise RunFolderError(f"{folder} is not a run folder, and holds none.")
        for path in found:
            homes.setdefault(path.parent if _SEED.fullmatch(path.name) else path, {})[path] = None
    if len(homes) > MOST_CURVES or sum(map(len, homes.values())) > MOST_RUNS:
        raise Error(
            f"A page has room for {MOST_CURVES} curves from {MOST_RUNS} runs, and these would be {len(homes):,} from "
            f"{sum(map(len, homes.values())):,}. Name fewer folders."
        )
    top = os.path.commonpath([home.parent for home in homes])
    return {home.relative_to(top).as_posix(): list(map(Recorded, paths)) for home, paths in homes.items()}


def _scores(runs: list[Recorded], key: str) -> list[float]:
    return [value for run in runs if isinstance(value := run.final.get(key), int | float)]


def _mean_and_spread(values: list[float]) -> str:
    if len(values) < 2:
        return shown(values[0]) if values else ""
    with np.errstate(over="ignore"):
        mean, spread = np.mean(values), np.std(values, ddof=1)
    return f"{mean:.4f} ± {spread:.4f}" if 0.05 <= abs(mean) < 10 else f"{mean:.4g} ± {spread:.2g}"


def _distinct(texts: Iterator[str]) -> str:
    return some(dict.fromkeys(texts))


def _standings(groups: Groups, key: str | None) -> Table:
    columns = {key: words(key), f"{key}_worst": "worst client"} if key else {}
    columns = {k: name for k, name in columns.items() if any(_scores(runs, k) for runs in groups.values())}
    seeded, rows = any(len(runs) > 1 for runs in groups.values()), []
    for name, runs in groups.items():
        rounds, traffic = np.mean([(run.rounds, run.total(*TRAFFIC)) for run in runs], 0)
        statuses = [words(run.status) for run in runs]
        ending = _distinct(s if len(set(statuses)) == 1 else f"{statuses.count(s)} {s}" for s in statuses)
        faults = _distinct(one.title for run in runs if (found := diagnose(run)) for one in found.findings)
        scores = [_mean_and_spread(_scores(runs, column)) for column in columns]
        rows.append(
            [name, *[str(len(runs))] * seeded, *scores, f"{rounds:,.0f}", decimal(int(traffic)), ending, faults]
        )
    return Table(
        "Runs", rows, ["run", *["seeds"] * seeded, *columns.values(), "rounds", "traffic", "status", "findings"]
    )


def _headline(groups: Groups, key: str | None) -> tuple[str, str]:
    sound = {name: runs for name, runs in groups.items() if all(run.status != "diverged" for run in runs)}
    scores = {name: values for name, runs in sound.items() if key and (values := _scores(runs, key))}
    if key is None or not scores:
        return "No run can be ranked." if sound or len(groups) == 1 else "Each of these diverged.", ""
    sign = 1 if higher_is_better(key) else -1
    best, *rest = sorted(scores, key=lambda name: -sign * np.mean(scores[name]))
    result = f"{words(key)}, {_mean_and_spread(scores[best])}"
    if not rest:
        return f"{best} reached {result}.", ""
    if ties := [name for name in rest if np.mean(scores[name]) == np.mean(scores[best])]:
        return f"{some([best, *ties])} share the best {result}.", ""
    first, second = (sign * np.array(scores[name]) for name in (best, rest[0]))
    basis = "With one seed, a small lead may be chance."
    if min(len(first), len(second)) > 1:
        basis = f"Its seeds overlap with those of {rest[0]}, so the lead may be chance."
        basis = basis if first.min() <= second.max() else f"Each of its seeds beats all those of {rest[0]}, the next."
    return f"{best} has the best {result}.", basis


def _cautions(groups: Groups) -> Iterator[str]:
    for name, runs in groups.items():
        for status, fate in (
            ("diverged", "diverged, and is not ranked"),
            ("running", "has not ended"),
            ("interrupted", "was interrupted"),
        ):
            if count := sum(run.status == status for run in runs):
                yield f"{name} {fate}{f' ({count} of {len(runs)} seeds)' * (len(runs) > 1)}."
    data = {frozenset(run.summary.get("data_sha256") for run in runs) for runs in groups.values()}
    if len(data) > 1:
        yield "These runs differ in their data, or in how it was split, so their scores are not on the same rows."


def _settings(groups: Groups) -> list[Table]:
    keys = dict.fromkeys(key for runs in groups.values() for run in runs for key in run.settings)
    rows = [
        [key, *(_distinct(setting(run.settings.get(key, "")) for run in runs) for runs in groups.values())]
        for key in keys
    ]
    return [
        Table("Settings that differ", [row for row in rows if len(set(row[1:])) > 1], ["key", *groups]),
        Table("Settings in common", [row[:2] for row in rows if len(set(row[1:])) == 1]),
    ]


def of_several(groups: Groups, title: str) -> Content:
    every = [run for runs in groups.values() for run in runs]
    shared = set.intersection(*(set(run.final) for run in every if run.final), set().union(*(r.final for r in every)))
    key = main_score(shared) or main_score({key for run in every for key in run.final})
    cautions = list(_cautions(groups))
    verdict = Verdict(DOUBTFUL if cautions else OPEN, *_headline(groups, key), warnings=cautions)
    charts, standings = curves_of_several(groups) + placed(CLIENTS, scores_of_several(groups)), _standings(groups, key)
    damage = [note for run in every for note in run.damage]
    remarks = {PROGRESS: _ACROSS_SEEDS} if len(every) > len(groups) else {}
    return Content(title, counted(len(every), "run"), verdict, charts, _settings(groups), damage, standings, remarks)
