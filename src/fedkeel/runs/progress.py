"""Driving a run to its end while showing its progress on stderr, and stopping cleanly when asked to."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from fedkeel.core.terminal import harmless
from fedkeel.runs.result import Result
from fedkeel.runs.run import Run

_HEADLINE_SCORES = (
    "test_perplexity",
    "test_dice",
    "test_accuracy",
    "validation_accuracy",
    "distance",
    "test_rmse",
    "test_loss",
    "residual",
)
_SECONDS_BETWEEN_PLAIN_LINES = 5
_MOST_DROPS_ANNOUNCED = 5
_MOST_NOTES = 10


@contextmanager
def _stop_requests(console: Console, enabled: bool) -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM lets the round end, so that its checkpoint is whole. A second does not."""
    requested = threading.Event()

    def handle(number: int, frame: FrameType | None) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()
        console.print("Stopping after this round. Press Ctrl-C again to stop at once.")

    numbers = (
        (signal.SIGINT, signal.SIGTERM) if enabled and threading.current_thread() is threading.main_thread() else ()
    )
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _figures(latest: Mapping[str, Any]) -> str:
    score = next((key for key in _HEADLINE_SCORES if key in latest), "")
    shown = {"loss": latest.get("train_loss"), score.replace("_", " "): latest.get(score)}
    return "  ".join(f"{name} {value:.4g}" for name, value in shown.items() if value is not None)


def run_with_progress(
    run: Run, show: bool, catch_signals: bool, after_round: Callable[[], None] = lambda: None
) -> Result:
    """Run the rounds that are left, or those until a signal comes, and then finish the run."""
    console = Console(stderr=True, quiet=not show, markup=False, highlight=False, emoji=False, soft_wrap=True)
    total = run.experiment.general.rounds
    problem = run.setup.problem
    console.print(
        f"{run.experiment.algorithm_name} on {len(problem.clients):,} clients, "
        f"{problem.model.layout.size:,} parameters, {problem.model.device}. Kernel {problem.kernel}."
    )
    for note in run.setup.remarks.notes[:_MOST_NOTES]:
        console.print(f"Note: {note}")
    for fault in run.setup.faults:
        console.print(f"Warning: {harmless(fault.evidence)}")
    if run.history:
        console.print(f"Resuming after round {len(run.history)}.")
    columns = TextColumn("round {task.completed}/{task.total}"), BarColumn(24), TextColumn("{task.description}")
    bar = Progress(
        *columns,
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        refresh_per_second=4,
        disable=not (show and console.is_terminal),
    )
    task = bar.add_task("", total=total, completed=len(run.history))
    latest: dict[str, Any] = {}
    dropped: set[str] = set()
    first_round = len(run.history)
    began = time.monotonic()
    last_line = began
    with _stop_requests(console, catch_signals) as stop:
        with bar:
            for line in run.rounds():
                after_round()
                latest |= line
                for client in line.get("rejected", ()):
                    if client not in dropped and len(dropped) < _MOST_DROPS_ANNOUNCED:
                        dropped.add(client)
                        why = "not finite, or too large for a secure sum" if "unusable" in line else "not finite"
                        console.print(f"Round {line['round']}: dropped client {client}, whose update was {why}.")
                if not bar.disable:
                    bar.update(task, completed=line["round"], description=_figures(latest))
                elif (now := time.monotonic()) - last_line > _SECONDS_BETWEEN_PLAIN_LINES or line["round"] == total:
                    left = (now - began) / (line["round"] - first_round) * (total - line["round"])
                    last_line = now
                    console.print(f"round {line['round']}/{total}  {_figures(latest)}  {left:.0f} s left")
                if stop.is_set():
                    break
        return run.finish()
