"""The arguments and exit statuses that several commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from fedkeel.config.tables import Tables

BAD_INPUT, DIVERGED, INTERRUPTED = 2, 3, 130

# Arguments are explained in each command's docstring, because typer 0.20 loses their help under click 8.5.
ExperimentArgument = Annotated[str, typer.Argument(metavar="EXPERIMENT", hidden=True)]
SettingsOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in local.lr=0.1. KEY= removes it."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print everything as one JSON object.")]


def read_experiment(experiment: str, settings: list[str] | None) -> "Tables":
    from fedkeel.config.tables import read_tables, with_settings

    return with_settings(read_tables(experiment), settings or [])


def read_names(text: str | None) -> list[str] | None:
    """An option of the form A,B,C."""
    return None if text is None else [name.strip() for name in text.split(",")]
