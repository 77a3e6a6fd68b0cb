"""`fedkeel report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedkeel.cli.output import print_remarks


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", hidden=True)],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="By default report.html: in the folder if one is named, or else here."),
    ] = None,
    export: Annotated[
        list[str] | None,
        typer.Option(
            metavar="svg,pdf,csv", help="Also write each figure, or its numbers, in a folder beside the page."
        ),
    ] = None,
) -> None:
    """Write one page about runs, finished or not.

    Each RUN is a run folder, or a folder with runs up to two levels down, such as a comparison's.
    """
    from fedkeel.data.preprocessing import Remarks
    from fedkeel.reports.write import files_folder, write_report

    page, notices = write_report(runs, out, export or ())
    print_remarks(Remarks(warnings=notices))
    print(page)
    if export:
        print(files_folder(page))
