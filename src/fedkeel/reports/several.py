"""Several runs side by side: which did best, a table of them, and where their settings differ."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

import numpy as np
from rich.filesize import decimal

from fedkeel.core.phrases import counted, duration, some
from fedkeel.reports.client_charts import scores_of_several
from fedkeel.reports.content import Content, PageTable, placed, shown_settings
from fedkeel.reports.curves import curves_of_several
from fedkeel.reports.metrics import CLIENTS, CLOCK, PROGRESS, TRAFFIC, main_score, words
from fedkeel.reports.recorded import Groups, Recorded, with_marks
from fedkeel.reports.verdict import DOUBTFUL, OPEN, Verdict, diagnose, shown
from fedkeel.storage.marks import marked
from fedkeel.studies.measure import Measure

_ACROSS_SEEDS = "Each line is the mean over seeds, as far as all of them ran. The shading spans the seeds."
_CHOOSE_THE_ROWS = "data", "partition", "seed"
_NOT_RANKED = "fedkeel compare runs variants on the same rows."
_BASELINES = {
    "local": "Under {}, each client trains alone, and there is no model for a new client. Where clients are scored on "
    "their own rows, a model gains from knowing only its client's mix of labels.",
    "centralized": "Under {}, all rows are pooled in one place.",
}
_OWN_MODELS = (
    "{} has a model for each client and {} has one for all. Scores on a client's own rows favour the former, which "
    "may serve a new client worse."
)
_MOST_COLUMNS = 5
_FATES = {"diverged": "diverged, and is not ranked", "running": "has not ended", "interrupted": "was interrupted"}


def _scores(runs: list[Recorded], key: str) -> list[float]:
    """Empty if any seed has none, since leaving out those that went wrong would flatter the group."""
    values = [value for run in runs if isinstance(value := run.final.get(key), int | float)]
    return values if len(values) == len(runs) else []


def _mean_and_spread(values: list[float]) -> str:
    if len(values) < 2:
        return shown(values[0]) if values else ""
    with np.errstate(over="ignore"):
        mean, spread = np.mean(values), np.std(values, ddof=1)
    return f"{mean:.4f} ± {spread:.4f}" if 0.05 <= abs(mean) < 10 else f"{mean:.4g} ± {spread:.2g}"


def _distinct(texts: Iterator[str]) -> str:
    return some(dict.fromkeys(texts))


def _costs(runs: list[Recorded], variant: Mapping[str, Any] | None, target: float | None) -> dict[str, str]:
    """To the target if a comparison set one, and otherwise in all."""
    if variant is None or target is None:
        length, traffic = np.mean([(run.rounds, run.total(*TRAFFIC)) for run in runs], 0)
        clock = float(np.mean([run.total(*CLOCK) for run in runs]))
        time = duration(clock) if clock else ""
        return {"rounds": f"{length:,.0f}", "simulated time": time, "traffic": decimal(int(traffic))}
    cells = ["never", ""]
    if reached := variant["reached"]:
        share = f" ({reached} of {len(runs)})" * (reached < len(runs))
        traffic = sum(variant[f"{way}_to_target"] for way in TRAFFIC)
        rounds = [run["reached"] for run in variant["runs"] if run["reached"]]
        spread = f"{np.mean(rounds):,.1f} ± {np.std(rounds, ddof=1):,.1f}" if rounds[1:] else f"{rounds[0]:,}"
        cells = [spread + share, decimal(int(traffic))]
    time = "" if (seconds := variant.get("clock_to_target")) is None else duration(seconds)
    return {f"rounds to {target:g}": cells[0], f"time to {target:g}": time, f"traffic to {target:g}": cells[1]}


def _ranking(groups: Groups, key: str, comparison: Mapping[str, Any]) -> PageTable:
    seeded, rows = any(len(runs) > 1 for runs in groups.values()), []
    for name, runs in groups.items():
        statuses = [words(run.status) for run in runs]
        findings = [one for run in runs if (found := diagnose(run)) for one in found.findings]
        faults = (one.title + " (suspected)" * (not one.confirmed) for one in findings)
        row = {"run": marked(name, runs[0].mark), "seeds": str(len(runs)) * seeded}
        row[words(key)] = _mean_and_spread(_scores(runs, key))
        row["worst client"] = _mean_and_spread(_scores(runs, f"{key}_worst"))
        row |= _costs(runs, comparison.get("variants", {}).get(name), comparison.get("target"))
        row["status"] = _distinct(s if len(set(statuses)) == 1 else f"{statuses.count(s)} {s}" for s in statuses)
        rows.append(row | {"findings": _distinct(faults)})
    header = list(dict.fromkeys(title for row in rows for title in row if any(other.get(title) for other in rows)))
    return PageTable("Runs", [[row.get(title, "") for title in header] for row in rows], header)


def _on_the_same_rows(groups: Groups) -> bool:
    """Where a run keeps no hash of its rows, the settings that choose them have to do."""
    hashed = all(run.summary.get("data_sha256") for runs in groups.values() for run in runs)

    def rows(run: Recorded) -> str:
        choosing = [pair for pair in run.settings.items() if pair[0].partition(".")[0] in _CHOOSE_THE_ROWS]
        return str(run.summary["data_sha256"] if hashed else sorted(choosing))

    return len({frozenset(map(rows, runs)) for runs in groups.values()}) == 1


def _algorithm(runs: list[Recorded]) -> str:
    return str(runs[0].settings.get("algorithm.name"))


def _of_baselines(groups: Groups, ranked: list[str], scores: Mapping[str, list[float]]) -> str:
    """What to know of the baselines that rank above every federated run."""
    ahead = list(takewhile(lambda name: _algorithm(groups[name]) in _BASELINES, ranked))
    if not 0 < len(ahead) < len(ranked):
        return ""
    federated = ranked[len(ahead)]
    caveats = [_BASELINES[_algorithm(groups[name])].format(name) for name in ahead]
    return " ".join([f"The best federated run is {federated}, at {_mean_and_spread(scores[federated])}.", *caveats])


def _headline(groups: Groups, key: str, better: str | None) -> tuple[str, str]:
    sound = {name: runs for name, runs in groups.items() if all(run.status != "diverged" for run in runs)}
    scores = {name: values for name, runs in sound.items() if (values := _scores(runs, key))}
    if not scores:
        return "No run can be ranked." if sound or len(groups) == 1 else "Each of these diverged.", ""
    if not _on_the_same_rows({name: groups[name] for name in scores}):
        return "These runs differ in their data, or in how it was split, so they are not ranked.", _NOT_RANKED
    sign = -Measure(key, better).sign
    best, *rest = sorted(scores, key=lambda name: -sign * np.mean(scores[name]))
    result = f"{words(key)}, {_mean_and_spread(scores[best])}"
    if not rest:
        return f"{best} reached {result}.", ""
    caveat = _of_baselines(groups, [best, *rest], scores)
    if ties := [name for name in rest if np.mean(scores[name]) == np.mean(scores[best])]:
        return f"{some([best, *ties])} share the best {result}.", caveat
    if caveat:
        return f"{best} has the best {result}, but it is a baseline, and not federated.", caveat
    first, second = (sign * np.array(scores[name]) for name in (best, rest[0]))
    basis = "With one seed, a small lead may be chance."
    if min(len(first), len(second)) > 1:
        basis = f"The seeds of {best} and {rest[0]} overlap, so the lead may be chance."
        if first.min() > second.max():
            basis = f"Every seed of {best} beats every seed of {rest[0]}, the next."
    shared = [name for name in rest if not groups[name][0].folder.models.is_dir()]
    if shared and groups[best][0].folder.models.is_dir():
        basis += " " + _OWN_MODELS.format(best, shared[0])
    return f"{best} has the best {result}.", basis


def _cautions(groups: Groups) -> Iterator[str]:
    for name, runs in groups.items():
        for status, fate in _FATES.items():
            if count := sum(run.status == status for run in runs):
                yield f"{name} {fate}{f' ({count} of {len(runs)} seeds)' * (len(runs) > 1)}."


def _settings(groups: Groups, hides_seed: bool) -> list[PageTable]:
    columns = [[shown_settings(run, hides_seed) for run in runs] for runs in groups.values()]
    keys = dict.fromkeys(key for column in columns for settings in column for key in settings)
    rows = [[key, *(_distinct(settings.get(key, "") for settings in column) for column in columns)] for key in keys]
    differing = [["key", *groups], *(row for row in rows if len(set(row[1:])) > 1)]
    # Many runs go down the side, where a page has room for them.
    if len(groups) > max(_MOST_COLUMNS, len(differing)) and differing[1:]:
        differing = [list(column) for column in zip(["run", *groups], *differing[1:], strict=True)]
    return [
        PageTable("Settings that differ", differing[1:], differing[0]),
        PageTable("Settings in common", [row[:2] for row in rows if len(set(row[1:])) == 1]),
    ]


def of_several(groups: Groups, title: str, comparison: Mapping[str, Any]) -> Content:
    every = [run for runs in groups.values() for run in runs]
    held = Counter(key for run in every for key in run.final)
    commonest = [key for key, count in held.items() if count == max(held.values())]
    key = comparison.get("metric") or main_score(commonest) or main_score(held) or ""
    ranking = _ranking(groups, key, comparison)
    groups = with_marks(groups)
    cautions = list(_cautions(groups))
    better = comparison.get("metrics", {}).get(key)
    verdict = Verdict(
        DOUBTFUL if cautions else OPEN,
        *_headline(groups, key, better),
        warnings=cautions,
        notes=comparison.get("notes", []),
    )
    charts = curves_of_several(groups, key) + placed(CLIENTS, scores_of_several(groups))
    damage = [note for run in every for note in run.damage]
    remarks = {PROGRESS: _ACROSS_SEEDS} if len(every) > len(groups) else {}
    # The others have the same seeds.
    hides_seed = any(run.plugins.hides_seed for run in every)
    details = _settings(groups, hides_seed)
    return Content(title, counted(len(every), "run"), verdict, charts, details, damage, ranking, remarks, hides_seed)
