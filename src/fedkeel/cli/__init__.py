"""The command line. A command imports its work only when it runs, so that `--help` loads no torch."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

import fedkeel
from fedkeel.cli import compare, deploy, tune
from fedkeel.cli.arguments import BAD_INPUT, DIVERGED, INTERRUPTED, ExperimentArgument, SettingsOption
from fedkeel.cli.doctor import doctor as doctor_command
from fedkeel.cli.report import report as report_command

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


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


@app.command()
def run(
    experiment: ExperimentArgument,
    settings: SettingsOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. By default a new one in runs/.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in that folder, or extend it.")] = False,
    log_to: Annotated[
        list[str] | None, typer.Option(metavar="TRACKER", help="Send the metrics to tensorboard or mlflow.")
    ] = None,
) -> None:
    """Train, and write a run folder."""
    from fedkeel.cli.run import run_experiment

    status = run_experiment(experiment, settings or [], out, resume, log_to or [])
    raise typer.Exit({"diverged": DIVERGED, "interrupted": INTERRUPTED}.get(status, 0))


@app.command()
def init(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A file, a folder, or a pattern in quotes.")],
    target: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column to predict, or its number.")] = None,
    client: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column that names each row's site.")] = None,
    columns: Annotated[str | None, typer.Option(metavar="A,B,C", help="Names for a table without a header.")] = None,
    settings: SettingsOption = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default the data's name, with .toml.")] = None,
) -> None:
    """Look at your files, and write an experiment for them."""
    from fedkeel.cli.init import initialise

    initialise(data, out, target, client, columns, settings or [])


@app.command()
def data(
    experiment: ExperimentArgument,
    settings: SettingsOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as one JSON object.")] = False,
) -> None:
    """Show who holds what, and what looks wrong."""
    from fedkeel.cli.data import show_data

    show_data(experiment, settings or [], as_json)


@app.command()
def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    input: Annotated[Path, typer.Argument(metavar="INPUT", help="A file, a folder, or a pattern in quotes.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A .csv, .tsv, .parquet or .xlsx file; by default stdout. For masks a folder; by default predictions.",
        ),
    ] = None,
    client: Annotated[str | None, typer.Option(metavar="ID", help="Whose model, if each client has its own.")] = None,
) -> None:
    """Write a prediction for each row, or a mask for each image."""
    from fedkeel.cli.predict import write_predictions

    write_predictions(run, input, out, client)


app.command()(compare.compare)
app.command()(tune.tune)
app.command()(doctor_command)
app.command()(report_command)
app.add_typer(deploy.app, name="deploy")


@app.command("list")
def list_choices() -> None:
    """Show the examples, data sets, models and algorithms."""
    from fedkeel.cli.listing import print_choices

    print_choices()


def main() -> None:
    # Names from the user's files may have letters that this terminal's encoding does not.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="fedkeel")
    except fedkeel.Error as failure:
        print(f"Error: {failure}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
