"""The command line. A command imports its work only when it runs, so that `--help` loads no torch."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import fedkeel

BAD_INPUT, DIVERGED, INTERRUPTED = 2, 3, 130

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

ExperimentArgument = Annotated[
    str, typer.Argument(metavar="EXPERIMENT", help="A TOML file, or a bundled example's name.")
]
SettingsOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in local.lr=0.1. KEY= removes it."),
]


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
) -> None:
    """Train, and write a run folder."""
    from fedkeel.cli.run import run_experiment

    status = run_experiment(experiment, settings or [], out, resume)
    raise typer.Exit({"diverged": DIVERGED, "interrupted": INTERRUPTED}.get(status, 0))


@app.command("list")
def list_choices() -> None:
    """Show the examples, data sets, models and algorithms."""
    from fedkeel.cli.listing import print_choices

    print_choices()


def main() -> None:
    try:
        app(prog_name="fedkeel")
    except fedkeel.Error as failure:
        print(f"Error: {failure}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
