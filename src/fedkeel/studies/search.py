"""A search for settings whose course depends on the seed alone.

Trials come in batches of fixed sizes, and each is proposed and pruned from the batches before its own. So
neither the number of workers, nor the order in which they finish, nor a kill changes any trial.
"""

import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import TypeAdapter

from fedkeel.config.tables import flatten
from fedkeel.core import streams
from fedkeel.core.atomic_files import write_whole
from fedkeel.errors import RunFolderError
from fedkeel.storage.identity import check_same, identity_of
from fedkeel.storage.schema import FORMAT
from fedkeel.studies.candidates import Candidate
from fedkeel.studies.measure import Measure
from fedkeel.studies.settings import as_words
from fedkeel.studies.spaces import Space
from fedkeel.studies.trials import Trial, frozen, rank, run_trial, study_of
from fedkeel.studies.workers import Workers

SMALLEST_BATCH = 4
_RANDOM_TRIALS = 8
_DIGITS = 3


def batch_of(number: int) -> range:
    """Batches grow with the search, so that a long one can use more cores."""
    start = 0
    while (end := start + max(SMALLEST_BATCH, start // 4)) <= number:
        start = end
    return range(start, end)


def _holds(values: Any, value: Any) -> bool:
    if isinstance(values, CategoricalDistribution):
        return value in values.choices
    return isinstance(value, int | float) and values.low <= value <= values.high


def _rounded(values: Any, value: Any) -> Any:
    """Short enough to print in full, so that what is printed repeats the run."""
    if not isinstance(values, FloatDistribution):
        return value
    return min(max(float(f"{value:.{_DIGITS}g}"), values.low), values.high)


def _described(values: Any) -> str:
    if isinstance(values, FloatDistribution | IntDistribution):
        return f"from {values.low:g} to {values.high:g}"
    return f"over {', '.join(map(str, values.choices))}"


class Search:
    """Of one candidate's settings on one seed. With a folder, it takes up the trials that it finds there."""

    def __init__(
        self, candidate: Candidate, seed: int, space: Space, measure: Measure, target: float | None, folder: Path | None
    ) -> None:
        self.candidate = candidate
        self.seed = seed
        self.space = space
        self.measure = measure
        self._target, self._folder = target, folder
        self._done: dict[int, Trial] = {}
        if folder is not None:
            self._move_in(folder)

    @property
    def ranges(self) -> dict[str, str]:
        return {key: _described(values) for key, values in self.space.items()}

    def trials(self, budget: int) -> list[Trial]:
        return [self._done[number] for number in sorted(self._done) if number < budget]

    def best(self, budget: int) -> Trial:
        """Trial 0, if none finished."""
        return min(self.trials(budget), key=lambda trial: rank(trial, self.measure))

    def next_jobs(self, budget: int) -> list[Callable[[], Trial]]:
        """The trials of the first batch that is not whole."""
        if (first := next((number for number in range(budget) if number not in self._done), None)) is None:
            return []
        batch = batch_of(first)
        earlier, jobs = self.trials(batch.start), []
        for number, settings in zip(batch, self._proposals(batch, earlier), strict=True):
            if number < budget and number not in self._done:
                tables = self.candidate.tables(self.seed, settings)
                course = self.measure, self._target, earlier
                jobs.append(partial(run_trial, tables, number, settings, *course, self.candidate.given))
        return list(jobs)

    def _proposals(self, batch: range, earlier: Sequence[Trial]) -> list[dict[str, Any]]:
        # The sampler goes by order alone, so a trial's place in the ranking serves as its value.
        told = []
        for place, trial in enumerate(sorted(earlier, key=lambda trial: rank(trial, self.measure))):
            params = {key: value for key, value in trial.settings.items() if _holds(self.space[key], value)}
            spans = {key: self.space[key] for key in params}
            told.append((trial.number, frozen(trial, self.measure, place, params=params, distributions=spans)))
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS,
                seed=int(streams.key(self.seed, "search", batch.start)) % 2**32,
                multivariate=True,
                constant_liar=True,
            )
        study = study_of((trial for _, trial in sorted(told, key=lambda pair: pair[0])), sampler=sampler)
        drawn = [study.ask(self.space).params for _ in batch]
        proposals = [{key: _rounded(values, params[key]) for key, values in self.space.items()} for params in drawn]
        if batch.start == 0:
            own = flatten(self.candidate.variant.experiment.table())
            # The fields of an algorithm object are set in [algorithm], and recorded in its args.
            own = {key.replace("algorithm.args.", "algorithm."): value for key, value in own.items()} | own
            proposals[0] = {key: own[key] for key in self.space if key in own}
        return proposals

    def record(self, trial: Trial) -> None:
        self._done[trial.number] = trial
        if self._folder is not None:
            lines = (json.dumps(asdict(self._done[number]), allow_nan=False) + "\n" for number in sorted(self._done))
            write_whole(self._folder / "trials.jsonl", "".join(lines).encode())

    def _move_in(self, folder: Path) -> None:
        experiment = self.candidate.variant.experiment
        # A run may be extended or evaluated at other rounds, but its trials would then have gone otherwise.
        course = {"rounds": experiment.general.rounds, "evaluate_every": experiment.general.evaluate_every}
        about = course | {"metric": self.measure.key, "target": self._target, "range of": self.ranges}
        identity = identity_of(experiment.table() | {"search": about}, self.candidate.hashes)
        path, journal = folder / "search.json", folder / "trials.jsonl"
        if not path.exists():
            write_whole(path, json.dumps({"format": FORMAT} | identity, indent=2).encode())
            return
        try:
            check_same(json.loads(path.read_bytes()), identity, folder, experiment.defaults())
            path = journal
            lines = path.read_bytes().splitlines() if path.exists() else []
            found = list(map(TypeAdapter(Trial).validate_json, lines))
            if any(trial.number < 0 or trial.settings.keys() - self.space.keys() for trial in found):
                raise ValueError
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise RunFolderError(f"{path} is corrupt, so this search cannot be resumed.") from None
        self._done = {trial.number: trial for trial in found}


def carry_out(searches: Sequence[Search], budget: int, workers: Workers, say: Callable[[str], None]) -> None:
    """Bring each search to `budget` trials. Their batches run side by side."""
    while waiting := [(search, job) for search in searches for job in search.next_jobs(budget)]:
        for position, trial in workers.run([job for _, job in waiting]):
            search = waiting[position][0]
            search.record(trial)
            outcome = {
                "finished": f"{search.measure} {trial.score or 0:.4g}",
                "failed": f"failed: {trial.error}",
            }.get(trial.status, f"{trial.status} in round {trial.rounds}")
            done = sum(len(each.trials(budget)) for each in searches)
            count, whose = f"[{done}/{budget * len(searches)}]", f"{search.candidate.label}, seed {search.seed}"
            say(f"{count} {whose}, trial {trial.number} ({as_words(trial.settings)}): {outcome}")
