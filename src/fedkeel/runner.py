"""Running an experiment with its progress bar, trackers and report. None of them can fail a run that has begun."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from fedkeel.config.parse import Given
from fedkeel.config.tables import Tables, flatten
from fedkeel.errors import Error, blame, describe_failure
from fedkeel.reports.choices import chosen
from fedkeel.reports.trackers import TRACKERS, Tracker
from fedkeel.runs.opening import Connect, open_run
from fedkeel.runs.progress import run_with_progress
from fedkeel.runs.result import Result
from fedkeel.runs.run import Run

_SECONDS_BETWEEN_LOGS = 2.0


@contextmanager
def _optional(notices: list[str], what: str) -> Iterator[None]:
    try:
        yield
    except Exception as failure:
        notices.append(
            f"The run is whole, but {what}: {failure if isinstance(failure, Error) else describe_failure(failure)}"
        )


class _Logs:
    """A tracker that fails is dropped, and catches up when the run is resumed."""

    def __init__(self, names: list[str], run: Run, folder: Path, notices: list[str]) -> None:
        self._run = run
        self._notices = notices
        self._due = 0.0
        self._trackers: dict[str, Tracker] = {}
        for name in names:
            with blame(Error, f"No round was run. Put this right, then resume. Cannot log to {name}"):
                self._trackers[name] = TRACKERS[name](folder, flatten(run.experiment.table()))

    def _each(self, act: Callable[[Tracker], None]) -> None:
        for name in list(self._trackers):
            tracker = self._trackers.pop(name)
            with _optional(self._notices, f"its log in {name} stops early. Resume the run to complete it"):
                act(tracker)
                self._trackers[name] = tracker

    def after_round(self) -> None:
        if self._trackers and time.monotonic() >= self._due:
            self._each(lambda tracker: tracker.catch_up(self._run.history))
            self._due = time.monotonic() + _SECONDS_BETWEEN_LOGS

    def close(self, result: Result | None) -> None:
        self._each(lambda tracker: tracker.catch_up(self._run.history))
        self._each(lambda tracker: tracker.close(*((result.status, result.final) if result else ("failed", {}))))


def run_and_report(
    tables: Tables,
    out: Path | None,
    resume: bool,
    given: Given | None,
    show: bool,
    log_to: str | Iterable[str] = (),
    connect: Connect | None = None,
    on_open: Callable[[Run], None] = lambda run: None,
) -> Result:
    """What could not be written or logged is among the result's warnings."""
    names = chosen(log_to, TRACKERS, "log to")
    notices: list[str] = []
    result = None
    if names and out is None:
        raise Error(f"To log to {names[0]}, name a run folder in out.")
    with open_run(tables, out, resume, given, may_be_remote=True, connect=connect) as run:
        on_open(run)
        if run.writer is None:
            return run_with_progress(run, show, catch_signals=False)
        folder = run.writer.path
        logs = _Logs(names, run, folder, notices)
        # For a report made while it runs. A failure that lasts is told below.
        with suppress(Exception):
            run.write_clients(with_scores=False)
        try:
            result = run_with_progress(run, show, True, logs.after_round)
        finally:
            logs.close(result)
        with _optional(notices, "its table of clients was not written"):
            run.write_clients(with_scores=True)
        with _optional(notices, "its report was not written"):
            from fedkeel.reports.write import write_report

            write_report([folder])
    return replace(result, summary=result.summary | {"warnings": [*result.summary["warnings"], *notices]})
