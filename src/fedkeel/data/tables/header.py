"""Finding a table's header among the first rows of a file, or naming its columns without one."""

import itertools
import re
import statistics
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkeel.core.arrays import Ints
from fedkeel.core.phrases import counted, quoted, some
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.tables.format import Format
from fedkeel.data.words import fold_name
from fedkeel.errors import DataError

_FIGURES = re.compile(r"[-+]?[.,]?\d[\d.,:/ -]*([eE][-+]?\d+)?")


def extent(cells: list[str]) -> int:
    """How many cells there are up to the last that is filled."""
    return next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def given_names(
    where: str, columns: list[str] | None, expected: Collection[str], used: int, width: int, remarks: Remarks
) -> list[str]:
    if columns is None:
        return [f"column{i}" for i in range(1, used + 1)] + [""] * (width - used)
    if width < len(columns) and len(expected) > 1:
        # Rows to predict for need not have the target, nor the columns that the model does not use.
        target, unused = {next(iter(expected))}, {fold_name(name) for name in columns}.difference(expected)
        layouts = {tuple(n for n in columns if fold_name(n) not in gone) for gone in (target, unused, target | unused)}
        fitting = sorted(layout for layout in layouts if len(layout) == width)
        if len(fitting) > 1:
            raise DataError(
                f"{where} has no header, and its {counted(width, 'column')} may be "
                f"{' or '.join(f'({some(layout, 30)})' for layout in fitting)}. Add a row with their names."
            )
        if fitting:
            columns = list(fitting[0])
            remarks.notes.append(f"{where} has no header, and its columns are read as: {some(columns, 30)}.")
    if used > len(columns) or width < len(columns):
        raise DataError(f"{where} has {counted(used, 'column')}, but data.columns names {len(columns)}.")
    return columns + [""] * (width - len(columns))


def find_header(head: list[list[str]], format: Format, expected: Collection[str]) -> tuple[int | None, int]:
    """The position of the header, if there is one, and of the first row of data."""
    rows = [[fold_name(cell) for cell in cells] for cells in head]
    sizes = [sum(map(bool, cells)) for cells in rows]
    typical = statistics.median_high(sizes[len(sizes) // 2 :])
    gaps = {"", *(fold_name(word) for word in format.missing)}
    known = {*expected, *(fold_name(name) for name in format.columns or ())}

    def merit(i: int) -> tuple[int, int]:
        words = {cell for cell in rows[i] if cell not in gaps and not _FIGURES.fullmatch(cell)}
        return len(known.intersection(rows[i])), len(words)

    # Titles and export details fill only a cell or two.
    wide = [i for i, size in enumerate(sizes) if 2 * size > typical] or [0]
    best = max(wide, key=merit)
    if format.columns is not None:
        inputs = set(list(expected)[1:])
        if 2 * merit(best)[0] > len(format.columns) or (inputs and inputs.issubset(rows[best])):
            return best, best + 1
    elif merit(best)[0] or _heads(rows[best], rows[best + 1 :], gaps):
        return best, best + 1
    elif _heads(rows[wide[0]], rows[wide[0] + 1 :], gaps):
        return wide[0], wide[0] + 1
    # With no header to go by, a sparse row that has figures and all its separators is data.
    usual = statistics.mode(map(len, rows))
    sparse = (i for i in range(wide[0]) if len(rows[i]) == usual and any(map(_FIGURES.fullmatch, rows[i])))
    return None, next(sparse, wide[0])


def _heads(row: list[str], below: list[list[str]], gaps: Collection[str]) -> bool:
    """Whether this row is unlike those below it, as names are unlike values."""
    names = [cell for cell in row if cell]
    years_or_positions = [int(cell) for cell in names if cell.isdecimal() and len(cell) < 9]
    counts_up = len(years_or_positions) > 2 and set(np.diff(years_or_positions)) == {1}
    votes = []
    for name, *column in itertools.zip_longest(row, *below, fillvalue=""):
        values = [cell for cell in column if cell not in gaps]
        if name and values and 2 * sum(bool(_FIGURES.fullmatch(cell)) for cell in values) > len(values):
            votes.append(name not in gaps and not _FIGURES.fullmatch(name))
        elif name in values:
            votes.append(False)
    if not below:
        return not any(map(_FIGURES.fullmatch, names))
    return counts_up or 2 * sum(votes) >= len(votes)


def check_one_header(where: str, names: list[str], columns: list[pa.ChunkedArray], rows: Ints) -> None:
    """Files joined end to end repeat it, and among words it would pass for a row."""
    pairs = [(name.strip(), cells) for name, cells in zip(names, columns, strict=True) if name.strip()]
    alike = np.ones(len(rows), np.bool_)
    for name, cells in pairs:
        alike &= pc.equal(pc.utf8_lower(pc.utf8_trim(cells, " \t\ufeff")), name.lower()).to_numpy()
        if not alike.any():
            return
    # Names such as years or positions could be a row's values too.
    if len(pairs) > 1 and not all(_FIGURES.fullmatch(name) for name, _ in pairs):
        raise DataError(
            f"{where}, row {rows[alike.argmax()]}: column {quoted(pairs[0][0])} and the others hold their own "
            "names. Delete this repeat of the header."
        )
