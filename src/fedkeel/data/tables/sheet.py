"""A table's cells under their column names, found among the rows of a file."""

import itertools
import re
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkeel.core.arrays import Ints
from fedkeel.core.options import nearest
from fedkeel.data.files import counted, quoted, some
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.tables.format import Format
from fedkeel.data.words import fold_name
from fedkeel.errors import DataError

MOST_COLUMNS = 50_000
HEAD_ROWS = 100
"""The header is among this many rows that are not empty."""

_CELLS_IN_A_CHUNK = 1 << 13
_CHUNKS_IN_A_BLOCK = 64
_FIGURES = re.compile(r"[-+]?[.,]?\d[\d.,:/ -]*([eE][-+]?\d+)?")

Row = tuple[int, list[str]]
"""A row's number as a spreadsheet shows it, and its cells."""


@dataclass(frozen=True)
class Sheet:
    """`names` and `cells` are keyed by folded name.

    Attributes:
        rows: The number by which the user knows each row.
        has_header: False if the names were given or made up.
    """

    where: str
    names: dict[str, str]
    cells: dict[str, pa.ChunkedArray]
    rows: Ints
    separator: str = ""
    has_header: bool = True

    def require(self, name: str, why: str) -> None:
        if fold_name(name) not in self.names:
            advice = "" if self.has_header else " It seems to have no header: list the names in data.columns."
            raise DataError(
                f"{self.where} has no column {quoted(name)}, {why}.{nearest(fold_name(name), self.names)}"
                f"{advice} Its columns are: {some(self.names.values(), 30)}."
            )


def named(
    where: str, names: Sequence[str], columns: Sequence[pa.ChunkedArray], remarks: Remarks
) -> tuple[dict[str, str], dict[str, pa.ChunkedArray]]:
    spelt, cells = {}, {}
    for position, (name, column) in enumerate(zip(names, columns, strict=True), 1):
        if (key := fold_name(name)) in spelt:
            raise DataError(f"{where} has two columns called {quoted(name.strip())}. Rename one.")
        if key:
            spelt[key], cells[key] = name.strip(), column
        elif any(str(cell or "").strip() for cell in column.unique().to_pylist()):
            # Data-frame libraries write their row numbers as a first column without a name.
            (remarks.notes if position == 1 else remarks.warnings).append(
                f"{where}: column {position} has no name, and is left out."
            )
    return spelt, cells


def from_arrow(where: str, table: pa.Table, remarks: Remarks) -> Sheet:
    _check_width(where, table.num_columns)
    if not table.num_rows:
        raise DataError(f"{where} has no rows.")
    return Sheet(where, *named(where, table.column_names, table.columns, remarks), np.arange(1, table.num_rows + 1))


def filled(rows: Iterator[list[str]]) -> Iterator[Row]:
    return ((number, cells) for number, cells in enumerate(rows, 1) if any(map(str.strip, cells)))


def from_rows(
    where: str, rows: Iterator[Row], format: Format, expected: Collection[str], remarks: Remarks, separator: str = ""
) -> Sheet:
    """Without a `separator` the rows are a workbook's, which end at their last value.

    Args:
        expected: Folded names that the header should have. The first is the target's.
    """
    head = list(itertools.islice(rows, HEAD_ROWS))
    if not head:
        raise DataError(f"{where} is empty.")
    _check_width(where, max(len(cells) for _, cells in head))
    header, start = _find_header([cells for _, cells in head], format, expected)
    if above := head[: start if header is None else header]:
        numbers = some(number for number, _ in above)
        remarks.notes.append(f"{where}: passed over {counted(len(above), 'row')} above the table: {numbers}.")
    if not (body := head[start:]):
        raise DataError(f"{where} has a header but no rows.")
    lengths = [len(cells) for _, cells in body]
    if header is not None:
        names = head[header][1]
    else:
        usual = statistics.mode(lengths) if separator else max(lengths)
        used = max(_extent(cells) for _, cells in body if len(cells) == usual or not separator)
        names = _given_names(where, format.columns, expected, used, usual, remarks)
    width = len(names)
    if separator and width not in lengths:
        # A separator at the end of the header alone, or of every row but the header.
        usual = statistics.mode(lengths)
        if usual >= _extent(names) and all(_extent(cells) <= _extent(names) for _, cells in body):
            names, width = (names + [""] * usual)[:usual], usual
    numbers_found, columns = _gather(where, itertools.chain(body, rows), width, separator)
    if header is not None:
        _check_one_header(where, names, columns, numbers_found)
    return Sheet(where, *named(where, names, columns, remarks), numbers_found, separator, header is not None)


def _check_one_header(where: str, names: list[str], columns: list[pa.ChunkedArray], rows: Ints) -> None:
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


def _check_width(where: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise DataError(f"{where} has {columns:,} columns; the limit is {MOST_COLUMNS:,}.")


def _extent(cells: list[str]) -> int:
    return next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def _given_names(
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


def _find_header(head: list[list[str]], format: Format, expected: Collection[str]) -> tuple[int | None, int]:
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
    wide = [i for i, size in enumerate(sizes) if 2 * size > typical]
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


def _gather(where: str, rows: Iterator[Row], width: int, separator: str) -> tuple[Ints, list[pa.ChunkedArray]]:
    """Rows become columns a block at a time, so that few cells are Python objects at once."""
    numbers: list[int] = []
    blocks: list[list[pa.Array]] = []
    chunks: list[pa.Array] = []
    pending: list[str] = []

    def close_block() -> None:
        cells = pa.concat_arrays([*chunks, pa.array(pending, pa.string())])
        height = len(cells) // width
        by_column = cells.take(np.arange(len(cells)).reshape(height, width).T.ravel())
        blocks.append([by_column.slice(column * height, height) for column in range(width)])
        chunks.clear()
        pending.clear()

    for number, cells in rows:
        if len(cells) != width:
            if separator or _extent(cells) > width:
                hint = f" If a value holds {quoted(separator)}, it needs quotes." * (
                    len(cells) > width and bool(separator)
                )
                raise DataError(
                    f"{where}, row {number} has {counted(len(cells), 'cell')}, but the table has "
                    f"{counted(width, 'column')}. It starts with {quoted(cells[0])}.{hint}"
                )
            cells = (cells + [""] * width)[:width]
        numbers.append(number)
        pending += cells
        if len(pending) >= _CELLS_IN_A_CHUNK:
            chunks.append(pa.array(pending, pa.string()))
            pending.clear()
            if len(chunks) == _CHUNKS_IN_A_BLOCK:
                close_block()
    close_block()
    return np.array(numbers), [pa.chunked_array(parts) for parts in zip(*blocks, strict=True)]
