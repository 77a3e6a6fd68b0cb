"""A comparison's scores as a LaTeX `tabular`, which needs only booktabs."""

import math
import re
from collections.abc import Sequence
from itertools import accumulate

from fedkeel.core.phrases import counted
from fedkeel.core.terminal import harmless
from fedkeel.reports.metrics import capitalised, words
from fedkeel.studies.grid import Cell, Grid
from fedkeel.studies.measure import Measure
from fedkeel.studies.settings import in_words

_SPECIAL = {letter: f"\\{letter}" for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # LaTeX's default font has no straight quotation mark.
    '"': r"\texttt{\char34}",
    # At the start of a row, these would be arguments of the line break before it.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_DIGITS = 4


def escaped(text: str) -> str:
    spelt = "".join(_SPECIAL.get(letter, letter) for letter in harmless(text))
    # Two of these in a row would be set as one dash or quotation mark.
    return re.sub(r"([-',])(?=\1)", r"\1{}", spelt)


def _in_percent(cells: Sequence[Cell], measure: Measure) -> bool:
    """A user's own accuracy may be a percentage already."""
    return (measure.is_share or measure.key.endswith("_rate")) and all(abs(cell.mean or 0) <= 1 for cell in cells)


def _size(number: float | None) -> int:
    return math.floor(math.log10(abs(number))) if number else 0


def _numbers(cell: Cell, percent: bool, largest: int) -> tuple[str, str, str]:
    """The mean, its spread to as many places, and any power of ten that both are in."""
    assert cell.mean is not None
    # Means of about the size of their column's largest get as many places as that.
    size = largest if _size(cell.mean) == largest - 1 else _size(cell.mean)
    if percent:
        unit, places, power = 0.01, 2, ""
    elif -3 <= size < 6:
        unit, places, power = 1.0, max(0, _DIGITS - 1 - max(size, -2)), ""
    else:
        size = max(size, -300)
        unit, places, power = 10.0**size, _DIGITS - 2, rf" \times 10^{{{size}}}"
    return f"{cell.mean / unit:.{places}f}", "" if cell.std is None else f"{cell.std / unit:.{places}f}", power


def _column(cells: Sequence[Cell], measure: Measure) -> list[str]:
    """The best mean is bold, with any that reads the same. A variant that diverged is not ranked."""
    ranked = [cell for cell in cells if cell.mean is not None and not cell.diverged]
    best = min(ranked, key=lambda cell: measure.cost({measure.key: cell.mean}), default=None)
    percent, largest = _in_percent(cells, measure), _size(max(abs(cell.mean or 0) for cell in cells))
    winning = _numbers(best, percent, largest)[::2] if best and cells[1:] and measure.has_direction else None
    written = []
    for cell in cells:
        text = "--"
        if cell.mean is not None:
            mean, std, power = _numbers(cell, percent, largest)
            mean = rf"\mathbf{{{mean}}}" if (mean, power) == winning and not cell.diverged else mean
            both = rf"{mean} \pm {std}" if std else mean
            text = f"$({both}){power}$" if std and power else f"${both}{power}$"
        text += r"\textsuperscript{\dag}" if cell.diverged else ""
        written.append(text + (escaped(f" [{cell.mark}]") if cell.mark else ""))
    return written


def _row(cells: Sequence[str]) -> str:
    return f"  {' & '.join(cells)} \\\\"


def _heading(grid: Grid, widths: Sequence[int]) -> list[str]:
    """A row for each swept key, with its value over all the scores of a column."""
    lines = []
    for key in grid.columns[0]:
        values = (escaped(in_words(column[key])) for column in grid.columns)
        spans = (rf"\multicolumn{{{width}}}{{c}}{{{value}}}" for width, value in zip(widths, values, strict=True))
        lines.append(_row([escaped(key), *spans]))
    ends = zip(accumulate(widths), widths, strict=True)
    rules = " ".join(rf"\cmidrule(lr){{{end - width + 2}-{end + 1}}}" for end, width in ends)
    return [*lines, f"  {rules}"] if lines else []


def latex_table(grid: Grid) -> str:
    measures = [grid.measures(column) for column in range(len(grid.columns))]
    places = [(column, measure) for column, own in enumerate(measures) for measure in own]
    cells = [[grid.cell(label, *place) for label in grid.labels] for place in places]
    columns = [_column(own, measure) for own, (_, measure) in zip(cells, places, strict=True)]
    titles = [
        escaped(capitalised(words(measure.key)) + " (%)" * _in_percent(own, measure))
        for own, (_, measure) in zip(cells, places, strict=True)
    ]
    diverged = any(cell.diverged for own in cells for cell in own)
    footnote = rf"\multicolumn{{{len(places) + 1}}}{{l}}{{\footnotesize\dag{{}} At least one seed diverged.}}"
    spread = "mean and sample standard deviation" if grid.seeds > 1 else "score"
    lines = [
        rf"% Needs \usepackage{{booktabs}}. The final model's {spread}, from {counted(grid.seeds, 'seed')}.",
        rf"\begin{{tabular}}{{l{'c' * len(places)}}}",
        r"  \toprule",
        *_heading(grid, [len(own) for own in measures]),
        _row(["Method", *titles]),
        r"  \midrule",
        *(_row([escaped(grid.name(label)), *row]) for label, *row in zip(grid.labels, *columns, strict=True)),
        r"  \bottomrule",
        *[_row([footnote])] * diverged,
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
