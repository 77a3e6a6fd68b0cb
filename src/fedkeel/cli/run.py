"""`fedkeel run`."""

import itertools
import shlex
from pathlib import Path

from rich.filesize import decimal

from fedkeel.cli.output import print_aligned, print_notice
from fedkeel.cli.scores import print_scores
from fedkeel.config.tables import Tables
from fedkeel.core import file_names
from fedkeel.core.phrases import duration
from fedkeel.errors import RunFolderError
from fedkeel.metrics.final.wording import MAIN_SCORES, NAMES, on_threshold
from fedkeel.runner import run_and_report
from fedkeel.runs.result import Result
from fedkeel.storage.folder import RunFolder
from fedkeel.storage.summary import describe_plugins

_ENDINGS = {
    "finished": "Finished {rounds} rounds",
    "converged": "Converged after {rounds} rounds",
    "early_stopped": "Stopped early after {rounds} rounds",
    "budget_spent": "The {budget} was spent after {rounds} rounds",
    "diverged": "Diverged after {rounds} rounds",
    "interrupted": "Interrupted after {rounds} rounds",
}


def run_experiment(tables: Tables, out: Path | None, resume: bool, log_to: list[str]) -> str:
    """Returns the run's status."""
    out = out.expanduser() if out else default_folder(tables, resume)
    result = run_and_report(tables, out, resume, given=None, show=True, log_to=log_to)
    for notice in result.summary["warnings"]:
        print_notice("Warning", notice)
    _print_summary(result, out)
    return result.status


def default_folder(tables: Tables, resume: bool) -> Path:
    """`runs/TITLE`, then `runs/TITLE-2` and so on: the first that is free, or the last that is not."""
    if resume and tables.title == "experiment" and RunFolder(tables.folder).checkpoint.parent.is_dir():
        return tables.folder
    latest, title = None, file_names.usable(tables.title)
    # This system may have taken a name as it was, and that run is still to be found.
    if tables.title in (path.name for path in Path("runs").glob("*")):
        title = tables.title
    for number in itertools.count(1):
        folder = Path("runs") / (title if number == 1 else f"{title}-{number}")
        if RunFolder(folder).is_empty:
            break
        latest = folder
    if not resume:
        return folder
    if latest is None:
        raise RunFolderError(f"There is no run to resume in {folder}. Name its folder with --out.")
    return latest


def _named(key: str) -> str:
    split, _, measure = key.partition("_")
    return f"{split} {NAMES['f1']}" if measure == "f1" and split in ("test", "validation") else key.replace("_", " ")


def _print_summary(result: Result, out: Path) -> None:
    summary = result.summary
    plugins = describe_plugins({}, summary)
    ending = _ENDINGS[result.status].format(rounds=summary["rounds"], budget=plugins.budget)
    print(f"{ending}, with {summary['seconds']:.1f} s of training.")
    rows = {_named(key): f"{value:.4g}" if isinstance(value, float) else value for key, value in result.final.items()}
    if summary["model_round"] != summary["rounds"]:
        rows["model"] = f"from round {summary['model_round']}, the best on the validation rows"
    rows |= plugins.rows
    if "clock" in summary:
        rows["simulated time"] = duration(summary["clock"])
    rows["traffic"] = f"{decimal(summary['bytes_up'])} up, {decimal(summary['bytes_down'])} down"
    files = [
        name for name in ("models/", "model.safetensors", "metrics.jsonl", "summary.json") if (out / name).exists()
    ]
    rows["files"] = f"{out}  ({', '.join(files)})"
    if (page := out / "report.html").is_file():
        rows["report"] = page
    print_aligned({name: "not finite" if value is None else value for name, value in rows.items()})
    print_scores(result.scores, "test row", (*MAIN_SCORES, "precision", "auprc", "brier"))
    if remark := on_threshold(result.scores):
        print(remark)
    if result.status == "interrupted":
        print(f"Continue with: fedkeel run {shlex.quote(str(out))} --resume")
