"""`fedkeel tune`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedkeel.cli.arguments import DIVERGED, ExperimentArgument, SettingsOption
from fedkeel.cli.output import print_aligned
from fedkeel.cli.studies import (
    MetricOption,
    OutOption,
    ResumeOption,
    SearchOption,
    WorkersOption,
    add_report,
    attended,
    read_ranges,
)

if TYPE_CHECKING:
    from fedkeel.studies.trials import Trial
    from fedkeel.studies.tune import Tuning


def tune(
    experiment: ExperimentArgument,
    trials: Annotated[int, typer.Option(metavar="N", help="How many settings to try.")] = 20,
    search: SearchOption = None,
    metric: MetricOption = None,
    target: Annotated[
        float | None, typer.Option(metavar="SCORE", help="Prefer the trial that gets to this score first.")
    ] = None,
    settings: SettingsOption = None,
    out: OutOption = None,
    resume: ResumeOption = False,
    workers: WorkersOption = None,
) -> None:
    """Search for better settings, choosing on validation rows.

    EXPERIMENT is a TOML file, a run folder, or a bundled example's name.
    """
    from fedkeel.studies import tune as tuning

    with attended(experiment, settings, out, resume, "tune") as (tables, folder):
        found = tuning.tune(
            tables,
            trials=trials,
            search=read_ranges(search),
            metric=metric,
            target=target,
            out=folder,
            workers=workers,
            progress=True,
        )
        _print_findings(found, folder)
        add_report(folder / f"trial-{found.best.number}")
    raise typer.Exit(DIVERGED if found.result.status == "diverged" else 0)


def _print_findings(found: "Tuning", folder: Path) -> None:
    from fedkeel.studies.settings import as_words

    counts, best = Counter(trial.status for trial in found.trials), found.best
    print(f"Trials: {', '.join(f'{count} {status}' for status, count in counts.most_common())}.")
    rows = {"best": f"trial {best.number}: {as_words(best.settings)}"}
    rows[found.metric.replace("_", " ")] = f"{_score(best)}; as given, {_score(found.trials[0])}"
    tested = found.metric.replace("validation_", "test_", 1)
    if tested != found.metric and (score := found.result.final.get(tested)) is not None:
        rows[tested.replace("_", " ")] = f"{score:.4g}"
    rows["files"] = f"{folder}  (best.toml, its run in trial-{best.number}/, trials.jsonl)"
    print_aligned(rows)


def _score(trial: "Trial") -> str:
    if trial.score is None:
        return trial.status
    return f"{trial.score:.4g}" + (f" (at the target in round {trial.reached})" if trial.reached else "")
