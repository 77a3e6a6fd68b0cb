"""`fedkeel export`."""

from pathlib import Path
from typing import Annotated

import typer

from fedkeel.cli.output import print_notice, printing_warnings
from fedkeel.core.terminal import harmless


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", hidden=True)],
    out: Annotated[
        Path,
        typer.Option(
            metavar="PATH", help="Such as model.onnx, or a folder for device. The card is PATH with .md added."
        ),
    ],
    format: Annotated[str, typer.Option("--format", metavar="FORMAT", help="onnx, coreml or device.")] = "onnx",
    client: Annotated[str | None, typer.Option(metavar="ID", help="Whose model, if each client has its own.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the model and the card if they exist.")
    ] = False,
) -> None:
    """Write the model with its preprocessing, for use without fedkeel, and a model card.

    RUN is a run folder.
    """
    from fedkeel.core.file_names import from_disk
    from fedkeel.runs.result import exported, load_result

    with printing_warnings():
        done = exported(load_result(run.expanduser(), None), out, format, client and from_disk(client), overwrite)
    for warning in done.warnings:
        print_notice("Warning", warning)
    print(harmless(f"Wrote {done.model}, and its model card {done.card}."))
    print(done.checked)
