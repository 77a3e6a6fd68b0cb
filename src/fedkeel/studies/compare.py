"""Several variants of one experiment, over the same seeds."""

import itertools
import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from fedkeel.config.parse import Given
from fedkeel.config.tables import Tables, read_tables
from fedkeel.core.atomic_files import write_whole
from fedkeel.errors import ExperimentError, RunFolderError
from fedkeel.storage.marks import marked, write_mark
from fedkeel.storage.schema import FORMAT
from fedkeel.studies import ranking
from fedkeel.studies.candidates import (
    Algorithms,
    Candidate,
    check_candidates,
    concerning,
    labelled_settings,
    with_names,
)
from fedkeel.studies.columns import changes_of, check_open, columns_of, folder_of, title_of
from fedkeel.studies.grid import Grid
from fedkeel.studies.measure import Measure, find_measure, no_measure, with_global
from fedkeel.studies.ranking import Outcome
from fedkeel.studies.search import SMALLEST_BATCH, Search, carry_out
from fedkeel.studies.settings import Settings, as_words
from fedkeel.studies.spaces import Ranges, Space, search_spaces
from fedkeel.studies.study import Place, Study, open_study, run_to_end
from fedkeel.studies.tune import caveats
from fedkeel.studies.workers import Workers

_SUMMARY, _SWEEP = "comparison.json", "sweep.json"


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. Printed, it is a table.

    Attributes:
        summary: As in `comparison.json`, or for a sweep `sweep.json`.
        runs: For each label, a run for each seed. In a sweep a key is `COLUMN/LABEL`.
        columns: In a sweep, each column's own comparison, by a name such as `partition.alpha=0.1`.
    """

    summary: dict[str, Any] = field(repr=False)
    runs: dict[str, list[Outcome]] = field(repr=False)
    folder: Path | None
    columns: "dict[str, Comparison]" = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return "\n".join([self._results(), *(f"Note: {note}" for note in self.summary["notes"])])

    def _grid(self) -> Grid:
        return Grid([{}], [self.summary])

    def _results(self) -> str:
        return "\n".join([ranking.table(self.summary), *self._tuned()])

    def _tuned(self) -> list[str]:
        lines = []
        for label, runs in self.runs.items():
            alike = all(run.settings == runs[0].settings for run in runs)
            name = marked(label, self.summary["variants"][label]["mark"])
            for run in runs[:1] if alike else runs:
                whose = name if alike else f"{name}, seed {run.seed}"
                lines += [f"Tuned {whose}: {as_words(run.settings)}"] if run.settings else []
        return lines


class _Sweep(Comparison):
    """Its table has the scores of all columns, and leaves their costs to their own tables."""

    def __str__(self) -> str:
        notes = dict.fromkeys(note for column in self.columns.values() for note in column.summary["notes"])
        return "\n".join([self._results(), *(f"Note: {note}" for note in notes)])

    def _grid(self) -> Grid:
        settings = [column["settings"] for column in self.summary["columns"]]
        return Grid(settings, [column.summary for column in self.columns.values()])

    def _results(self) -> str:
        tuned = [f"{name}: {line}" for name, column in self.columns.items() for line in column._tuned()]
        return "\n".join([str(self._grid()), *tuned])


@dataclass(frozen=True)
class _Column:
    """One comparison, checked and ready to run. Its first measure is the one that it goes by."""

    study: Study
    title: str
    candidates: list[Candidate]
    measures: list[Measure]
    spaces: list[Space]


def compare(
    experiment: Place | Mapping[str, Any] | Tables,
    algorithms: Algorithms = None,
    *,
    seeds: int = 3,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    tune: bool = False,
    trials: int | None = None,
    search: Ranges | None = None,
    metric: str | Sequence[str] | None = None,
    target: float | None = None,
    out: Place | None = None,
    workers: int | None = None,
    progress: bool | None = None,
    given: Given | None = None,
) -> Comparison:
    """As `fedkeel.compare`, but for its exports. `given` has the objects of a comparison of a module."""
    if not tune and (trials is not None or search):
        raise ExperimentError(f"{'search' if search else 'trials'} would be ignored without tuning. Add --tune.")
    tables = experiment if isinstance(experiment, Tables) else read_tables(experiment)
    swept, metrics = columns_of(tables, sweep), _names_of(metric)
    algorithms, objects = with_names(tables, algorithms)
    if objects and given is None:
        raise ExperimentError(
            f"{next(iter(objects))} is of a class of your own, which an experiment names as file.py:Class. "
            "As an object it needs compare(model, clients, ...)."
        )
    plain = {"seeds": seeds, "trials": trials, "workers": workers, "metric": metrics[0], "target": target}
    with open_study(out, _SWEEP if swept[0] else _SUMMARY, progress, **plain) as study:
        request, variants = study.request, labelled_settings(tables, algorithms)

        def checked(settings: Settings) -> _Column:
            check_open(settings, variants)
            with concerning(title_of(settings)) if settings else nullcontext():
                changes = changes_of(settings)
                candidates, measure = check_candidates(tables, variants, metrics[0], tune, changes, given, objects)
                measure.check_target(request.target)
                measures = [measure, *(_shown_too(candidates, name) for name in metrics[1:])]
                spaces = search_spaces(candidates, search or {}) if tune else []
            own = study.part(folder_of(settings)) if settings else study
            return _Column(own, title_of(settings), candidates, list(dict.fromkeys(measures)), spaces)

        columns = [checked(settings) for settings in swept]
        listed = [{"folder": folder_of(settings), "settings": settings} for settings in swept if settings]
        if listed and study.folder is not None:
            study.lock()
            if not (study.folder / _SWEEP).exists():
                _write(study.folder / _SWEEP, {"format": FORMAT, "status": "running", "columns": listed})
        for column in columns:
            _begin(column, tables, tune)
        everyone = [candidate for column in columns for candidate in column.candidates]
        runs_each = request.seeds * (request.trials + 1 if tune else 1)
        pool = study.workers(everyone, runs_each, len(variants) * request.seeds * (SMALLEST_BATCH if tune else 1))
        found = [_carry_out(column, pool, tune) for column in columns]
        if not listed:
            return found[0]
        summary = {"format": FORMAT, "status": "finished", "columns": listed}
        if study.folder is not None:
            _write(study.folder / _SWEEP, summary)
        named = dict(zip(map(folder_of, swept), found, strict=True))
        runs = {f"{name}/{label}": own for name, column in named.items() for label, own in column.runs.items()}
        return _Sweep(summary, runs, study.folder, named)


def _names_of(metric: Any) -> list[Any]:
    """At least one, which is None for the default."""
    if isinstance(metric, str):
        return [name.strip() for name in metric.split(",")]
    return [*metric] or [None] if isinstance(metric, list | tuple) else [metric]


def _shown_too(candidates: Sequence[Candidate], metric: Any) -> Measure:
    keys = [key for candidate in candidates for key in candidate.scores]
    if (measure := find_measure(keys, str(metric))) is None:
        raise no_measure(keys, str(metric))
    return measure


def _begin(column: _Column, tables: Tables, tune: bool) -> None:
    study, candidates, measure = column.study, column.candidates, column.measures[0]
    study.begin(tables, candidates)
    labels = [candidate.label for candidate in candidates]
    if unused := [label for label in tables.values.get("compare", {}) if label not in labels]:
        study.note(f"These tables of [compare] were not named, and are not used: {', '.join(map(repr, unused))}.")
    if not measure.has_direction:
        study.note(f"A lower {measure} counts as better. To choose, put max: or min: before the metric's name.")
    if study.folder is not None:
        _move_in(study.folder, study.request.trials if tune else None)
        # A variant that has runs keeps its mark until they have proved to be of this experiment.
        _write_marks(study.folder, [new for new in candidates if not (study.folder / new.label).exists()])


def _carry_out(column: _Column, pool: Workers, tune: bool) -> Comparison:
    study, candidates, measure = column.study, column.candidates, column.measures[0]
    if column.title:
        study.say(f"With {column.title}:")
    first = candidates[0].variant.experiment.general.seed
    seeds = list(range(first, first + study.request.seeds))
    tuned = _tuned(study, candidates, column.spaces, seeds, measure, pool) if tune else {}
    runs = _run_all(study, candidates, tuned, seeds, column.measures, pool)
    return _conclude(study, candidates, runs, column.measures, tune)


def _move_in(folder: Path, trials: int | None) -> None:
    """Runs and searches check their own settings. Another budget would show only after it had been spent."""
    if not (path := folder / _SUMMARY).exists():
        _write(path, {"format": FORMAT, "status": "running", "trials": trials, "variants": {}})
    try:
        earlier = json.loads(path.read_bytes())["trials"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise RunFolderError(f"{path} is corrupt, so this comparison cannot be resumed.") from None
    if earlier != trials:
        begun = f"with --tune --trials {earlier}" if earlier else "without --tune"
        raise RunFolderError(f"{folder} was begun {begun}. Continue it that way, or choose another folder.")


def _write_marks(folder: Path, candidates: Sequence[Candidate]) -> None:
    for candidate in candidates:
        write_mark(folder / candidate.label, candidate.variant.mark)


def _tuned(
    study: Study,
    candidates: Sequence[Candidate],
    spaces: list[Space],
    seeds: list[int],
    measure: Measure,
    pool: Workers,
) -> dict[tuple[str, int], Settings]:
    """For each label and seed, the best settings."""
    searches: dict[tuple[str, int], Search] = {}
    for seed in seeds:
        for candidate, space in zip(candidates, spaces, strict=True):
            # Where the seed draws the test rows, one seed's validation rows are among another's test rows.
            redrawn = candidate.source is not None and candidate.source.test_fraction
            if not space:
                study.note(f"{candidate.label} is not tuned: its own settings fix every key that would be searched.")
            elif redrawn or seed == seeds[0]:
                folder = study.folder and study.folder / candidate.label / f"search-{seed}"
                own = measure.of_one_model if candidate.has_one_model else measure
                search = Search(candidate, seed, space, own.for_choosing, study.request.target, folder)
                searches[candidate.label, seed] = search
            else:
                searches[candidate.label, seed] = searches[candidate.label, seeds[0]]
    distinct, budget = list(dict.fromkeys(searches.values())), study.request.trials
    carry_out(distinct, budget, pool, study.say)
    for search in distinct:
        for caveat in caveats(search, budget, measure):
            study.note(caveat)
    return {key: search.best(budget).settings for key, search in searches.items()}


def _run(
    tables: Tables, given: Given | None, folder: Path | None, label: str, seed: int, settings: Settings
) -> Outcome:
    with concerning(f"{label}, seed {seed}"):
        result, _ = run_to_end(tables, folder, given)
    return Outcome(seed, result.summary, result.history, folder, settings)


def _run_all(
    study: Study,
    candidates: Sequence[Candidate],
    tuned: Mapping[tuple[str, int], Settings],
    seeds: list[int],
    measures: list[Measure],
    pool: Workers,
) -> dict[str, list[Outcome]]:
    # Seed by seed, so that runs on the same rows follow one another.
    order, jobs = [], []
    for seed, candidate in itertools.product(seeds, candidates):
        label, settings = candidate.label, tuned.get((candidate.label, seed), {})
        order.append((label, seed))
        folder = study.folder and study.folder / label / f"seed-{seed}"
        jobs.append(partial(_run, candidate.tables(seed, settings), candidate.given, folder, label, seed, settings))
    names = {candidate.label: marked(candidate.label, candidate.variant.mark) for candidate in candidates}
    done: dict[tuple[str, int], Outcome] = {}
    with_one_model = {candidate.label for candidate in candidates if candidate.has_one_model}
    measure = measures[0]
    for position, run in pool.run(jobs):
        if order[position][0] in with_one_model:
            summary = run.summary | {"final": with_global(run.final, measures)}
            run = replace(run, summary=summary, history=[with_global(line, measures) for line in run.history])
        done[order[position]] = run
        score = run.final.get(measure.key)
        ending = run.status if run.status == "diverged" or score is None else f"{measure} {score:.4g}"
        study.say(f"[{len(done)}/{len(jobs)}] {names[order[position][0]]}, seed {run.seed}: {ending}")
    return {candidate.label: [done[candidate.label, seed] for seed in seeds] for candidate in candidates}


def _conclude(
    study: Study, candidates: Sequence[Candidate], runs: dict[str, list[Outcome]], measures: list[Measure], tuned: bool
) -> Comparison:
    target, measure = study.request.target, measures[0]
    worst = ranking.worst_client_key(runs)
    variants = {}
    target = ranking.usual_target(runs, measure) if target is None else target
    for candidate in candidates:
        seeds = runs[candidate.label] = [
            run if run.status == "diverged" else replace(run, reached=measure.first_round(run.history, target))
            for run in runs[candidate.label]
        ]
        # The table shows a divergence, and the data's own warnings were given at the start.
        notices = [(run.seed, n) for run in seeds if run.status != "diverged" for n in run.summary["warnings"]]
        for seed, notice in [pair for pair in notices if pair[1] not in candidate.remarks][:1]:
            study.note(f"{candidate.label}, seed {seed}: {notice}")
        each = [
            {"seed": run.seed, "folder": run.folder and f"{candidate.label}/{run.folder.name}", "status": run.status}
            | {"settings": run.settings, "reached": run.reached, "final": run.final}
            for run in seeds
        ]
        variant = candidate.variant
        about = {"algorithm": variant.experiment.algorithm_name, "dropped": variant.dropped, "mark": variant.mark}
        variants[candidate.label] = about | ranking.summarise_variant(seeds, measure, worst) | {"runs": each}
    summary = {
        "format": FORMAT,
        "status": "finished",
        "metric": measure.key,
        **({"metrics": {each.key: each.better for each in measures}} if measures[1:] or measure.better else {}),
        "worst_client_metric": worst,
        "target": target,
        "seeds": [run.seed for run in runs[candidates[0].label]],
        "trials": study.request.trials if tuned else None,
        "notes": study.notes,
        "variants": variants,
    }
    if study.folder is not None:
        _write_marks(study.folder, candidates)
        _write(study.folder / _SUMMARY, summary)
    return Comparison(summary, runs, study.folder)


def _write(path: Path, summary: Mapping[str, Any]) -> None:
    write_whole(path, json.dumps(summary, indent=2, ensure_ascii=False, allow_nan=False).encode() + b"\n")
