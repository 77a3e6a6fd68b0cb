"""A table's cells under their column names, found among the rows of a file."""

import itertools
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fedkeel.core.arrays import Ints
from fedkeel.core.options import nearest
from fedkeel.core.phrases import counted, quoted, some
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.tables.format import Format
from fedkeel.data.tables.header import check_one_header, extent, find_header, given_names
from fedkeel.data.words import fold_name
from fedkeel.errors import DataError

MOST_COLUMNS = 50_000
HEAD_ROWS = 100
"""The header is among this many rows that are not empty."""
UNSAVED_FORMULA = "a formula without a saved value"
"""The text of such a cell, which is refused if its column is in use."""

_CELLS_IN_A_CHUNK = 1 << 13
_CHUNKS_IN_A_BLOCK = 64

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


def as_texts(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """None for a type that has no text, such as lists or the bytes of an image."""
    try:
        if pa.types.is_timestamp(cells.type):
            cells = cells.cast(pa.timestamp("s"), safe=False)
        return cells.cast(pa.string())
    except pa.ArrowException:
        return None


def named(
    where: str, names: Sequence[str], columns: Sequence[pa.ChunkedArray], remarks: Remarks
) -> tuple[dict[str, str], dict[str, pa.ChunkedArray]]:
    spelt, cells = {}, {}
    for position, (name, column) in enumerate(zip(names, columns, strict=True), 1):
        if (key := fold_name(name)) in spelt:
            raise DataError(f"{where} has two columns called {quoted(name.strip())}. Rename one.")
        if key:
            spelt[key], cells[key] = name.strip(), column
        elif (texts := as_texts(column)) is None or any((text or "").strip() for text in texts.unique().to_pylist()):
            # Data-frame libraries write their row numbers as a first column without a name.
            (remarks.notes if position == 1 else remarks.warnings).append(
                f"{where}: column {position} has no name, and is left out."
            )
    return spelt, cells


def from_arrow(where: str, table: pa.Table, remarks: Remarks) -> Sheet:
    check_width(where, table.num_columns)
    if not table.num_rows:
        raise DataError(f"{where} has no rows.")
    return Sheet(where, *named(where, table.column_names, table.columns, remarks), np.arange(1, table.num_rows + 1))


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
    check_width(where, max(len(cells) for _, cells in head))
    header, start = find_header([cells for _, cells in head], format, expected)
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
        used = max(extent(cells) for _, cells in body if len(cells) == usual or not separator)
        names = given_names(where, format.columns, expected, used, usual, remarks)
    width = len(names)
    if separator and width not in lengths:
        # A separator at the end of the header alone, or of every row but the header.
        usual = statistics.mode(lengths)
        if usual >= extent(names) and all(extent(cells) <= extent(names) for _, cells in body):
            names, width = (names + [""] * usual)[:usual], usual
    numbers_found, columns = _gather(where, itertools.chain(body, rows), width, separator)
    if header is not None:
        check_one_header(where, names, columns, numbers_found)
    return Sheet(where, *named(where, names, columns, remarks), numbers_found, separator, header is not None)


def check_width(where: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise DataError(f"{where} has {columns:,} columns; the limit is {MOST_COLUMNS:,}.")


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
            if separator or extent(cells) > width:
                too_many = separator and len(cells) > width
                hint = f" If a value holds {quoted(separator)}, it needs quotes." if too_many else ""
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
