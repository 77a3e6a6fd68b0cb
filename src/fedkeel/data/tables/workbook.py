"""Workbooks: choosing the sheet, and reading its cells as text."""

import datetime
import itertools
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from fedkeel.core.phrases import printable, quoted, some
from fedkeel.data.contents import GIB, Unpacking, check_members, size_of
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.tables.format import Format
from fedkeel.data.tables.sheet import HEAD_ROWS, UNSAVED_FORMULA, Row, Sheet, from_rows
from fedkeel.data.words import fold_name
from fedkeel.errors import DataError, blame

XML_LIMITS = Unpacking(free=2 << 20, ratio=100, most=2 * GIB)
CELL_LIMITS = Unpacking(free=32 << 20, ratio=1000, most=8 * GIB)
"""The XML leaves out empty cells and has each text once, so the table may be far larger."""

_BYTES_IN_A_CELL = 8
_LIKE_THOUSANDS = re.compile(r"-?\d{1,3}\.\d{3}")


def read_workbook(path: Path, format: Format, expected: Collection[str], remarks: Remarks) -> Sheet:
    with blame(DataError, f"{path} is not a whole xlsx workbook"), warnings.catch_warnings(), ExitStack() as stack:
        # They concern styles and drawings.
        warnings.filterwarnings("ignore", module="openpyxl")
        book = _Book(path, stack)
        chosen = _choose_sheet(book, format.sheet, expected, remarks)
        where = printable(f"{path} (sheet {book.titles[chosen]})" if len(book.titles) > 1 else path)
        return from_rows(where, book.rows(chosen), format, expected, remarks)


def _check_parts(path: Path) -> None:
    from openpyxl.reader.excel import ExcelReader

    reader = ExcelReader(path, read_only=True, keep_links=False)
    with reader.archive:
        check_members(path, reader.archive.infolist(), XML_LIMITS)
        reader.read_manifest()
        reader.read_workbook()
        parts = [link.target for _, link in reader.parser.find_sheets()]
    # Opening the workbook would read such a part once for each sheet.
    if len(parts) > len(set(parts)):
        raise DataError(f"{path} is damaged: two of its sheets are stored as one.")


class _Book:
    """An open workbook, which counts the size of the cells that it gives out."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path, self._stack = path, stack
        self._packed, self._unpacked = size_of(path, XML_LIMITS.most), 0
        _check_parts(path)
        self._sheets = {True: self._open(values=True)}
        self.titles: list[str] = [sheet.title for sheet in self._sheets[True]]

    def _open(self, values: bool) -> list[Any]:
        import openpyxl

        book = openpyxl.load_workbook(self.path, read_only=True, data_only=values, keep_links=False)
        return list(self._stack.enter_context(closing(book)).worksheets)

    def _cells(self, sheet: int, values: bool) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """The library gives either the saved values or the formulas."""
        if values not in self._sheets:
            self._sheets[values] = self._open(values)
        # The size that a sheet declares is often wrong.
        self._sheets[values][sheet].reset_dimensions()
        yield from enumerate(self._sheets[values][sheet].iter_rows(), 1)

    def rows(self, sheet: int) -> Iterator[Row]:
        """Those that are not empty."""
        from openpyxl.cell.read_only import EMPTY_CELL

        formulas, width = self._cells(sheet, values=False), 1
        for number, cells in self._cells(sheet, values=True):
            texts = ["" if cell is EMPTY_CELL else as_text(cell.value) for cell in cells]
            # A cell that is stored without a value has only a style, or else a formula that was never computed.
            if blanks := [
                i for i, c in enumerate(cells) if not texts[i] and c is not EMPTY_CELL and c.data_type == "n"
            ]:
                written = next(row for found, row in formulas if found == number)
                for i in blanks:
                    texts[i] = UNSAVED_FORMULA if written[i].data_type == "f" else ""
            width = max(width, len(cells))
            self._unpacked += _BYTES_IN_A_CELL * (width if cells else 4) + sum(map(len, texts))
            CELL_LIMITS.check(self.path, self._packed, self._unpacked)
            if any(map(str.strip, texts)):
                yield number, texts


def _choose_sheet(book: _Book, wanted: str | None, expected: Collection[str], remarks: Remarks) -> int:
    path, titles = book.path, book.titles
    # Where a workbook has a single sheet there is nothing to choose, whatever it is called.
    if len(titles) == 1:
        return 0
    if wanted is not None:
        if fold_name(wanted) not in (folded := [fold_name(title) for title in titles]):
            raise DataError(f"{path} has no sheet {quoted(wanted)}. Its sheets are: {some(titles, 20)}.")
        return folded.index(fold_name(wanted))
    heads = {i: [cells for _, cells in itertools.islice(book.rows(i), HEAD_ROWS)] for i in range(len(titles))}
    tables = [i for i, head in heads.items() if sum(len(cells) > 1 for cells in head) > 1]
    matching = [i for i in tables if any(fold_name(cell) in expected for cells in heads[i] for cell in cells if cell)]
    chosen, *rivals = matching or tables or [0]
    if rivals:
        raise DataError(f"{path} has tables on several sheets: {some(titles, 20)}. Name one in data.sheet.")
    if unread := [quoted(titles[i]) for i in tables if i != chosen]:
        remarks.warnings.append(
            f"{printable(path)}: only the sheet {quoted(titles[chosen])} is read. There is also a table, without the "
            f"target, on {some(unread)}. Name the sheet in data.sheet if that is right."
        )
    return chosen


def as_text(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    text = "" if value is None else str(value)
    # A stored number is never in doubt, and a fourth decimal keeps it from looking like thousands.
    return f"{text}0" if isinstance(value, float) and _LIKE_THOUSANDS.fullmatch(text) else text
