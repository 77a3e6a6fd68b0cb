"""Several variants of one experiment, over the same seeds."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from fedkeel.config.tables import Tables, read_tables
from fedkeel.core.atomic_files import write_whole
from fedkeel.errors import ExperimentError, RunFolderError
from fedkeel.storage.marks import marked, write_mark
from fedkeel.storage.schema import FORMAT
from fedkeel.studies import ranking
from fedkeel.studies.candidates import Algorithms, Candidate, check_candidates, concerning, labelled_settings
from fedkeel.studies.measure import Measure
from fedkeel.studies.ranking import Outcome
from fedkeel.studies.search import SMALLEST_BATCH, Search, carry_out
from fedkeel.studies.settings import Settings, as_words
from fedkeel.studies.spaces import Ranges, Space, search_spaces
from fedkeel.studies.study import Place, Study, open_study, run_to_end
from fedkeel.studies.tune import caveats
from fedkeel.studies.workers import Workers

_SUMMARY = "comparison.json"


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. Printed, it is a table.

    Attributes:
        summary: As in `comparison.json`.
        runs: For each label, a run for each seed.
    """

    summary: dict[str, Any] = field(repr=False)
    runs: dict[str, list[Outcome]] = field(repr=False)
    folder: Path | None

    def __str__(self) -> str:
        return "\n".join([self._results(), *(f"Note: {note}" for note in self.summary["notes"])])

    def _results(self) -> str:
        lines = [ranking.table(self.summary)]
        for label, runs in self.runs.items():
            alike = all(run.settings == runs[0].settings for run in runs)
            name = marked(label, self.summary["variants"][label]["mark"])
            for run in runs[:1] if alike else runs:
                whose = name if alike else f"{name}, seed {run.seed}"
                lines += [f"Tuned {whose}: {as_words(run.settings)}"] if run.settings else []
        return "\n".join(lines)


def compare(
    experiment: Place | Mapping[str, Any] | Tables,
    algorithms: Algorithms = None,
    *,
    seeds: int = 3,
    tune: bool = False,
    trials: int | None = None,
    search: Ranges | None = None,
    metric: str | None = None,
    target: float | None = None,
    out: Place | None = None,
    workers: int | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Run variants of an experiment over seeds. With one seed, all get the same rows, initial model and cohorts.

    Args:
        experiment: As for `run`.
        algorithms: Algorithms' names and labels of `[compare.NAME]` tables, by default all those tables.
            Or a mapping from labels to settings, such as `{"fedadam": {"server.lr": 0.03}}`.
        seeds: How many, counting up from the experiment's.
        tune: First search each variant's settings as `fedkeel.tune` does, with the same `trials` for all.
        metric: Such as `accuracy`, `loss` or `residual`. By default the first that the runs have.
        target: The score to count rounds and bytes to. By default one that half of the variants reach.
        out: A folder for the runs. If it holds this comparison, that is continued. Without it nothing is written.
        workers: How many processes. By default one for each core, unless the runs are short.
        progress: Report each run on stderr. By default, if that is a terminal.
    """
    if not tune and (trials is not None or search):
        raise ExperimentError(f"{'search' if search else 'trials'} would be ignored without tuning. Add --tune.")
    tables = experiment if isinstance(experiment, Tables) else read_tables(experiment)
    plain = {"seeds": seeds, "trials": trials, "workers": workers, "metric": metric, "target": target}
    with open_study(out, _SUMMARY, progress, **plain) as study:
        request, variants = study.request, labelled_settings(tables, algorithms)
        candidates, measure = check_candidates(tables, variants, metric, tune)
        measure.check_target(request.target)
        spaces = search_spaces(candidates, search or {}) if tune else []
        first = candidates[0].variant.experiment.general.seed
        all_seeds = list(range(first, first + request.seeds))
        study.begin(tables, candidates)
        if unused := [label for label in tables.values.get("compare", {}) if label not in variants]:
            study.note(f"These tables of [compare] were not named, and are not used: {', '.join(map(repr, unused))}.")
        if study.folder is not None:
            _move_in(study.folder, request.trials if tune else None)
            # A variant that has runs keeps its mark until they have proved to be of this experiment.
            _write_marks(study.folder, [new for new in candidates if not (study.folder / new.label).exists()])

        runs_each = request.seeds * (request.trials + 1 if tune else 1)
        pool = study.workers(candidates, runs_each, len(candidates) * request.seeds * (SMALLEST_BATCH if tune else 1))
        tuned = _tuned(study, candidates, spaces, all_seeds, measure, pool) if tune else {}
        runs = _run_all(study, candidates, tuned, all_seeds, measure, pool)
        return _conclude(study, candidates, runs, measure, tune)


def _move_in(folder: Path, trials: int | None) -> None:
    """Runs and searches check their own settings. Another budget would show only after it had been spent."""
    if not (path := folder / _SUMMARY).exists():
        _write(folder, {"format": FORMAT, "status": "running", "trials": trials, "variants": {}})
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
                search = Search(candidate, seed, space, measure.for_choosing, study.request.target, folder)
                searches[candidate.label, seed] = search
            else:
                searches[candidate.label, seed] = searches[candidate.label, seeds[0]]
    distinct, budget = list(dict.fromkeys(searches.values())), study.request.trials
    carry_out(distinct, budget, pool, study.say)
    for search in distinct:
        for caveat in caveats(search, budget, measure):
            study.note(caveat)
    return {key: search.best(budget).settings for key, search in searches.items()}


def _run(tables: Tables, folder: Path | None, label: str, seed: int, settings: Settings) -> Outcome:
    with concerning(f"{label}, seed {seed}"):
        result, _ = run_to_end(tables, folder)
    return Outcome(seed, result.summary, result.history, folder, settings)


def _run_all(
    study: Study,
    candidates: Sequence[Candidate],
    tuned: Mapping[tuple[str, int], Settings],
    seeds: list[int],
    measure: Measure,
    pool: Workers,
) -> dict[str, list[Outcome]]:
    # Seed by seed, so that runs on the same rows follow one another.
    order, jobs = [], []
    for seed, candidate in itertools.product(seeds, candidates):
        label, settings = candidate.label, tuned.get((candidate.label, seed), {})
        order.append((label, seed))
        folder = study.folder and study.folder / label / f"seed-{seed}"
        jobs.append(partial(_run, candidate.tables(seed, settings), folder, label, seed, settings))
    names = {candidate.label: marked(candidate.label, candidate.variant.mark) for candidate in candidates}
    done: dict[tuple[str, int], Outcome] = {}
    for position, run in pool.run(jobs):
        done[order[position]] = run
        score = run.final.get(measure.key)
        ending = run.status if run.status == "diverged" or score is None else f"{measure} {score:.4g}"
        study.say(f"[{len(done)}/{len(jobs)}] {names[order[position][0]]}, seed {run.seed}: {ending}")
    return {candidate.label: [done[candidate.label, seed] for seed in seeds] for candidate in candidates}


def _conclude(
    study: Study, candidates: Sequence[Candidate], runs: dict[str, list[Outcome]], measure: Measure, tuned: bool
) -> Comparison:
    target = study.request.target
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
        "worst_client_metric": worst,
        "target": target,
        "seeds": [run.seed for run in runs[candidates[0].label]],
        "trials": study.request.trials if tuned else None,
        "notes": study.notes,
        "variants": variants,
    }
    if study.folder is not None:
        _write_marks(study.folder, candidates)
        _write(study.folder, summary)
    return Comparison(summary, runs, study.folder)


def _write(folder: Path, summary: Mapping[str, Any]) -> None:
    write_whole(folder / _SUMMARY, json.dumps(summary, indent=2, ensure_ascii=False, allow_nan=False).encode() + b"\n")
