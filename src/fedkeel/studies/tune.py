"""A search for one experiment's settings, and a run with the best."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedkeel.config.parse import parse
from fedkeel.config.tables import Tables, read_tables, with_values
from fedkeel.core.atomic_files import write_whole
from fedkeel.errors import RunWarning
from fedkeel.runs.result import Result
from fedkeel.storage.writer import experiment_text
from fedkeel.studies.candidates import check_candidates
from fedkeel.studies.measure import Measure
from fedkeel.studies.search import Search, batch_of, carry_out
from fedkeel.studies.spaces import Ranges, at_an_edge, search_spaces
from fedkeel.studies.study import DEFAULT_TRIALS, Place, open_study, run_to_end
from fedkeel.studies.trials import Trial


@dataclass(frozen=True)
class Tuning:
    """What `tune` found.

    Attributes:
        metric: The key of the score that it chose by, such as `validation_accuracy`.
        best: One of `trials`. Its `settings` are dotted keys.
        trials: All of them in order. The first is the experiment as it was given.
        experiment: The whole experiment with the best settings, as `run` takes it.
        result: Its run.
        notes: What a reader of the result has to know.
    """

    metric: str
    best: Trial = field(repr=False)
    trials: list[Trial] = field(repr=False)
    experiment: dict[str, Any] = field(repr=False)
    result: Result
    notes: list[str]
    folder: Path | None


def tune(
    experiment: Place | Mapping[str, Any] | Tables,
    *,
    trials: int = DEFAULT_TRIALS,
    search: Ranges | None = None,
    metric: str | None = None,
    target: float | None = None,
    out: Place | None = None,
    workers: int | None = None,
    progress: bool | None = None,
) -> Tuning:
    """Search the learning rates and the algorithm's own keys, choosing on validation rows, and run the best.

    Args:
        trials: How many to start. Those that fall behind are stopped early.
        search: Changes to the usual ranges, by dotted key: `(low, high)`, a list of choices, or None to hold it.
        target: Of the trials that end at this score or better, choose the one that got there first.

    The other arguments are those of `compare`.
    """
    tables = experiment if isinstance(experiment, Tables) else read_tables(experiment)
    plain = {"trials": trials, "workers": workers, "metric": metric, "target": target}
    with open_study(out, "search.json", progress, **plain) as study:
        label = parse(with_values(tables, {"compare": None})).algorithm_name.rpartition(":")[2]
        [candidate], measure = check_candidates(tables, {label: {}}, metric, tuning=True)
        measure.check_target(study.request.target)
        [space], seed = search_spaces([candidate], search or {}), candidate.variant.experiment.general.seed
        study.begin(tables, [candidate])
        found = Search(candidate, seed, space, measure.for_choosing, study.request.target, study.folder)
        study.say(f"Searching {', '.join(f'{key} {span}' for key, span in found.ranges.items())}.")
        budget = study.request.trials
        pool = study.workers([candidate], budget, min(budget, len(batch_of(budget - 1))))
        carry_out([found], budget, pool, study.say)
        for caveat in caveats(found, budget, measure):
            study.note(caveat)

        best = found.best(budget)
        folder = study.folder and study.folder / f"trial-{best.number}"
        result, filled_in = run_to_end(candidate.tables(seed, best.settings), folder)
        chosen = filled_in.table()
        if study.folder is not None:
            write_whole(study.folder / "best.toml", experiment_text(chosen).encode())
    for notice in result.summary["warnings"]:
        if notice not in candidate.remarks:
            warnings.warn(notice, RunWarning, stacklevel=2)
    return Tuning(found.measure.key, best, found.trials(budget), chosen, result, study.notes, study.folder)


def caveats(search: Search, budget: int, reported: Measure) -> list[str]:
    best, label = search.best(budget), search.candidate.label
    if best.status != "finished":
        return [f"No trial of {label} finished, so it keeps its own settings. Try lower rates with --search."]
    found = [
        f"The best {key} for {label} is at an end of its range, {search.ranges[key]}. --search can widen it."
        for key in at_an_edge(search.space, best.settings)
    ]
    if "game" in search.candidate.variant.tables.values and reported.key in ("test_accuracy", "test_rmse"):
        found.append(f"Tuning went by {search.measure}, which is not what [game] asks for. --metric can name that.")
    if reported.key.startswith("validation_"):
        found.append(f"There are no test rows, and the {reported} is flattered by having been chosen on.")
    return found
