"""The command line. A command imports its work only when it runs, so that `--help` loads no torch."""

import gc
import importlib
import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
import typer.core

import fedkeel
from fedkeel.cli import benefit, compare, deploy, doctor, evaluate, export, report, site_policy, tune
from fedkeel.cli.arguments import (
    BAD_INPUT,
    DIVERGED,
    INTERRUPTED,
    ExperimentArgument,
    JsonOption,
    SettingsOption,
    read_experiment,
)
from fedkeel.cli.output import print_notice
from fedkeel.core.loading import loading

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


class _NeedsTorch(typer.core.TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        if "torch" not in sys.modules:
            with loading():
                importlib.import_module("fedkeel.config.parse")
                # All this lives as long as the process, so no collection need search it, not even those at the exit.
                gc.freeze()
        return super().invoke(ctx)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fedkeel {fedkeel.__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Federated training on PyTorch. Try: fedkeel run digits"""


@app.command(cls=_NeedsTorch)
def run(
    experiment: ExperimentArgument,
    settings: SettingsOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. By default a new one in runs/.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in that folder, or extend it.")] = False,
    log_to: Annotated[
        list[str] | None, typer.Option(metavar="TRACKER", help="Send the metrics to tensorboard, mlflow or both.")
    ] = None,
) -> None:
    """Train, and write a run folder.

    EXPERIMENT is a TOML file, a run folder, or a bundled example's name.
    """
    from fedkeel.cli.run import run_experiment

    status = run_experiment(read_experiment(experiment, settings), out, resume, log_to or [])
    raise typer.Exit({"diverged": DIVERGED, "interrupted": INTERRUPTED}.get(status, 0))


@app.command(cls=_NeedsTorch)
def init(
    data: Annotated[Path, typer.Argument(metavar="DATA", hidden=True)],
    target: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="The column to predict, or its number. With a,b,c, several columns of yes or no."
        ),
    ] = None,
    client: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column that names each row's site.")] = None,
    columns: Annotated[str | None, typer.Option(metavar="A,B,C", help="Names for a table without a header.")] = None,
    settings: SettingsOption = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default the data's name, with .toml.")] = None,
) -> None:
    """Look at your files, and write an experiment for them.

    DATA is a file, a folder, or a pattern in quotes.
    """
    from fedkeel.cli.init import initialise

    initialise(data, out, target, client, columns, settings or [])


@app.command(cls=_NeedsTorch)
def data(
    experiment: ExperimentArgument,
    settings: SettingsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show who holds what, and what looks wrong.

    EXPERIMENT is a TOML file, a run folder, or a bundled example's name.
    """
    from fedkeel.cli.data import show_data

    show_data(read_experiment(experiment, settings), as_json)


@app.command(cls=_NeedsTorch)
def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN", hidden=True)],
    input: Annotated[Path, typer.Argument(metavar="INPUT", hidden=True)],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A .csv, .tsv, .parquet or .xlsx file; by default stdout. For masks a folder; by default predictions.",
        ),
    ] = None,
    client: Annotated[str | None, typer.Option(metavar="ID", help="Whose model, if each client has its own.")] = None,
) -> None:
    """Write a prediction for each row, or a mask for each image.

    RUN is a run folder. INPUT is a file, a folder, or a pattern in quotes.
    """
    from fedkeel.cli.predict import write_predictions

    write_predictions(run, input, out, client)


app.command(cls=_NeedsTorch)(evaluate.evaluate)
app.command(cls=_NeedsTorch)(export.export)
app.command(cls=_NeedsTorch)(compare.compare)
app.command(cls=_NeedsTorch)(benefit.benefit)
app.command(cls=_NeedsTorch)(tune.tune)
app.command(cls=_NeedsTorch)(doctor.doctor)
app.command(cls=_NeedsTorch)(report.report)
deploy.app.add_typer(site_policy.app)
app.add_typer(deploy.app, name="deploy")


@app.command("list", cls=_NeedsTorch)
def list_choices() -> None:
    """Show the examples, and all that an experiment can choose by name."""
    from fedkeel.cli.listing import print_choices

    print_choices()


def main() -> None:
    # With rich, typer doubles the time of --help, and puts a backslash before each [default].
    typer.core.HAS_RICH = False
    # Names from the user's files may have letters that this terminal's encoding does not.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="fedkeel")
    except fedkeel.Error as failure:
        print_notice("Error", failure)
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
