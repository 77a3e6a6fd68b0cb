"""`fedkeel compare`."""

from pathlib import Path
from typing import Annotated

import typer

from fedkeel.cli.arguments import ExperimentArgument, SettingsOption, read_names
from fedkeel.cli.output import print_notice
from fedkeel.cli.studies import (
    OutOption,
    ResumeOption,
    SearchOption,
    WorkersOption,
    add_report,
    attended,
    read_ranges,
    read_sweep,
)


def compare(
    experiment: ExperimentArgument,
    algorithms: Annotated[
        str | None,
        typer.Option(metavar="A,B,C", help="Algorithms, or labels of [compare.NAME] tables. By default those tables."),
    ] = None,
    seeds: Annotated[int, typer.Option(metavar="N", help="How many seeds, counting up from the experiment's.")] = 3,
    sweep: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B,C", help="A column for each value, on top of [sweep]. KEY= ends a key's sweep."),
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="First tune each, with the same budget.")] = False,
    trials: Annotated[int | None, typer.Option(metavar="N", help="The budget of --tune. By default 20.")] = None,
    search: SearchOption = None,
    metric: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Such as accuracy, loss or auroc. Of several, the first counts for --tune."),
    ] = None,
    target: Annotated[
        float | None,
        typer.Option(
            metavar="SCORE",
            help="Count rounds, time and bytes to this. By default a round figure that half of the variants reach.",
        ),
    ] = None,
    settings: SettingsOption = None,
    out: OutOption = None,
    export: Annotated[
        list[str] | None,
        typer.Option(metavar="tex,pdf,svg,png", help="Also write the table as LaTeX, or a figure of the curves."),
    ] = None,
    resume: ResumeOption = False,
    workers: WorkersOption = None,
) -> None:
    """Run several algorithms over the same seeds, and tabulate them.

    EXPERIMENT is a TOML file, a run folder, or a bundled example's name.
    """
    from fedkeel.core import usercode
    from fedkeel.reports import paper
    from fedkeel.reports.choices import chosen
    from fedkeel.studies import compare as comparing

    names, kinds = read_names(algorithms), chosen(export or (), paper.KINDS, "export")
    # What is typed in a shell is relative to that shell's folder.
    names = names and [usercode.resolve(name, Path.cwd()) if usercode.is_reference(name) else name for name in names]
    with attended(experiment, settings, out, resume, "compare") as (tables, folder):
        comparison = comparing.compare(
            tables,
            names,
            seeds=seeds,
            sweep=read_sweep(sweep),
            tune=tune,
            trials=trials,
            search=read_ranges(search),
            metric=metric,
            target=target,
            out=folder,
            workers=workers,
            progress=True,
        )
        print(comparison._results())
        if comparison.columns:
            print(f"Files: {folder}  (sweep.json, and a comparison's folder for each column)")
        else:
            print(f"Files: {folder}  (comparison.json, and a run folder for each variant and seed)")
        for name in comparison.columns or [""]:
            add_report(folder / name)
        for notice in paper.write_for_paper(comparison, kinds):
            print_notice("Warning", notice)
        for kind in kinds:
            print(f"{'Table' if kind == 'tex' else 'Figure'}: {paper.file_of(folder, kind)}")
