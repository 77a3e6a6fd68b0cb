"""A comparison's table and figure, as files for a paper."""

from collections.abc import Sequence
from pathlib import Path

from fedkeel.core.atomic_files import write_whole
from fedkeel.errors import Error
from fedkeel.reports.chart import Axis, Chart, height_axis
from fedkeel.reports.curves import ROUND, overlaid
from fedkeel.reports.latex import latex_table
from fedkeel.reports.metrics import words
from fedkeel.reports.recorded import Recorded
from fedkeel.storage.marks import marked
from fedkeel.studies.columns import title_of
from fedkeel.studies.compare import Comparison

KINDS = "tex", "pdf", "svg", "png"


def file_of(folder: Path, kind: str) -> Path:
    return folder / ("table.tex" if kind == "tex" else f"figure.{kind}")


def _panels(found: Comparison) -> list[list[Chart]]:
    """For each column, a chart for each score. A variant has the same colour in all."""
    grid = found._grid()
    names = {}
    for label in grid.labels:
        marks = grid.marks(label)
        names[label] = marked(label, f"{next(filter(None, marks))} in some panels") if marks[1:] else grid.name(label)
    panels = []
    for number, comparison in enumerate(found.columns.values() or [found]):
        runs = comparison.runs
        groups = {names[label]: [Recorded(run.folder) for run in runs[label] if run.folder] for label in runs}
        charts = []
        for measure in grid.measures(number):
            for label, outcomes in runs.items():
                for recorded in groups[names[label]] if measure.key in outcomes[0].final else ():
                    # A run with only a global model has recorded its scores without that prefix.
                    if measure.key not in recorded.series and measure.of_one_model.key in recorded.series:
                        recorded.series[measure.key] = recorded.series[measure.of_one_model.key]
            lines, label = overlaid(groups, measure.key), words(measure.key)
            y = height_axis(label, lines, measure.sign > 0) if lines else Axis(label)
            charts.append(Chart(measure.key, title_of(grid.columns[number]), "", ROUND, y, lines))
        panels.append(charts)
    return panels


def write_for_paper(found: Comparison, kinds: Sequence[str]) -> list[str]:
    """Into its folder. Returns warnings."""
    assert found.folder is not None
    notices: list[str] = []
    for kind in kinds:
        if kind == "tex":
            content = latex_table(found._grid()).encode()
        else:
            from fedkeel.reports.on_paper import picture_of_panels

            content = picture_of_panels(_panels(found), kind, notices)
        try:
            write_whole(file_of(found.folder, kind), content)
        except OSError as failure:
            raise Error(f"Cannot write {file_of(found.folder, kind)}: {failure.strerror or failure}.") from None
    return notices
