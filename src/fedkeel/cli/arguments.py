"""The arguments and exit statuses that several commands share."""

from typing import Annotated

import typer

BAD_INPUT, DIVERGED, INTERRUPTED = 2, 3, 130

ExperimentArgument = Annotated[
    str, typer.Argument(metavar="EXPERIMENT", help="A TOML file, or a bundled example's name.")
]
SettingsOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in local.lr=0.1. KEY= removes it."),
]
