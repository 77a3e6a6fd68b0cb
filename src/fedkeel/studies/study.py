"""What comparing and tuning share: their limits, their folder, their notes, and how many processes they use."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field

from fedkeel.config.experiment import Experiment
from fedkeel.config.parse import Given
from fedkeel.config.tables import Tables, flatten
from fedkeel.core.options import OptionError, Options
from fedkeel.core.terminal import harmless, progress_lines
from fedkeel.errors import RunFolderError, RunWarning
from fedkeel.factory.reuse import KeptRows
from fedkeel.runs.opening import open_run
from fedkeel.runs.result import Result
from fedkeel.storage.folder import RunFolder
from fedkeel.studies.candidates import Candidate
from fedkeel.studies.cluster import cluster_for, names_ray
from fedkeel.studies.workers import Workers
from fedkeel.transports.ray.settings import in_this_process

Place = str | PathLike[str]

DEFAULT_TRIALS = 20
_SECONDS_WORTH_PROCESSES = 15
"""A new process takes seconds over its imports, so a study that would save less than this starts none."""


@dataclass(frozen=True, kw_only=True)
class StudyRequest(Options):
    """The arguments of `compare` and `tune` that are plain values."""

    seeds: Annotated[int, Field(ge=1, le=1000)] = 1
    trials: Annotated[int, Field(ge=1, le=1000)] = DEFAULT_TRIALS
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    metric: str | None = None
    target: float | None = None

    def check(self) -> None:
        if (metric := self.metric or "").startswith(("test_", "validation_")):
            reason = "results are given on test rows and choices are made on validation rows"
            raise OptionError("metric", f"should be {metric.partition('_')[2]}: {reason}.")


@dataclass
class Study:
    """`notes` are what a reader of the results has to know. They are also shown as they arise."""

    request: StudyRequest
    folder: Path | None
    say: Callable[[str], None]
    notes: list[str] = field(default_factory=list)
    _said: set[str] = field(default_factory=set)
    _stack: ExitStack = field(default_factory=ExitStack)

    def note(self, line: str) -> None:
        if (line := harmless(line)) not in self.notes:
            self.notes.append(line)
        if line not in self._said:
            self._said.add(line)
            self.say(f"Note: {line}")

    def lock(self) -> None:
        if self.folder is not None:
            self._stack.enter_context(RunFolder(self.folder).locked())

    def part(self, name: str) -> "Study":
        """One in a folder within this one's, with notes of its own. What another part has said is not said again."""
        return replace(self, folder=self.folder and self.folder / name, notes=[])

    def begin(self, tables: Tables, candidates: Sequence[Candidate]) -> None:
        """Everything has been checked. Take the folder, and say how the runs will differ from what was written."""
        self.lock()
        written = flatten(tables.values)
        for candidate in candidates:
            for key, reason in candidate.variant.dropped.items():
                self.note(f"For {candidate.label}, dropped {key}, which {reason}.")
            held = candidate.source.validation_fraction if candidate.source else 0
            if held and held != (written | candidate.settings).get("data.validation_fraction"):
                self.note(f"Every run holds out {held:.0%} of its clients' rows for validation.")
        notices = [remark for candidate in candidates for remark in candidate.remarks]
        plugins = [plugin for candidate in candidates for plugin in candidate.variant.experiment.plugins.values()]
        for caveat in {plugin.caveat_for_studies for plugin in plugins} - {""}:
            notices.append(caveat)
            self.notes.append(caveat)
        for notice in dict.fromkeys(notices):
            if notice not in self._said:
                self._said.add(notice)
                warnings.warn(notice, RunWarning, stacklevel=_level_of_the_caller())

    def workers(self, candidates: Sequence[Candidate], runs_each: int, at_once: int) -> Workers:
        """The guess at the study's length decides only where its runs take place, which changes no result."""
        if names_ray(experiments := [candidate.variant.experiment for candidate in candidates]):
            return self._stack.enter_context(cluster_for(experiments, self.request.workers, self.folder))
        count = min(self.request.workers or torch.get_num_threads(), at_once)
        on_these_cores = all(e.device == "cpu" and e.variant.experiment.engine.name == "local" for e in candidates)
        # The user's objects would be copied to each process, where a callback could not tell the caller anything.
        on_these_cores &= not any(candidate.given for candidate in candidates)
        saving = runs_each * sum(candidate.seconds for candidate in candidates) * (1 - 1 / count)
        return Workers(count if self.request.workers or (on_these_cores and saving > _SECONDS_WORTH_PROCESSES) else 1)


def _level_of_the_caller() -> int:
    """The `stacklevel` of the first call from outside this package."""
    frame, level = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").startswith("fedkeel."):
        frame, level = frame.f_back, level + 1
    return level


def run_to_end(tables: Tables, folder: Path | None, given: Given | None = None) -> tuple[Result, Experiment]:
    """From wherever an earlier attempt in the folder stopped. The study has one report, so the run writes none."""
    with open_run(tables, folder, folder is not None, given) as run:
        for _ in run.rounds():
            pass
        result = run.finish()
        run.write_clients(with_scores=True)
        return result, run.experiment


@contextmanager
def open_study(out: Place | None, marker: str, progress: bool | None, **arguments: Any) -> Iterator[Study]:
    """`marker` is the file by which a folder is known to hold an earlier study of this kind."""
    request = StudyRequest(**{key: value for key, value in arguments.items() if value is not None})
    if not isinstance(out, str | PathLike | None):
        raise OptionError("out", f"should be the path of a folder, not a {type(out).__name__}.")
    folder = None if out is None else Path(out).expanduser().absolute()
    study = Study(request, folder, progress_lines(progress))
    try:
        if folder is not None and not (RunFolder(folder).is_empty or (folder / marker).is_file()):
            raise RunFolderError(f"{folder} has other files, and no {marker} to resume. Choose a new or empty folder.")
        with study._stack, KeptRows().in_use(), in_this_process():
            yield study
    except OSError as failure:
        raise RunFolderError(f"Cannot use {failure.filename or folder}: {failure.strerror or failure}.") from failure
