"""Delimited text, Parquet and workbooks, each read into a `Sheet`."""

import csv
import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from fedkeel.data.files import LARGEST_TEXT, check_size, quoted, read_text, reading, some
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.tables.doubts import warn_of_swallowed_rows
from fedkeel.data.tables.format import Format
from fedkeel.data.tables.sheet import HEAD_ROWS, Row, Sheet, filled, from_arrow, from_rows
from fedkeel.data.words import fold_name
from fedkeel.errors import DataError, blame

MOST_CELLS = 10**9
LARGEST_UNPACKED_WORKBOOK = 2 << 30

_SNIFFED_CHARACTERS, _SNIFFED_LINES = 100_000, 30
_OTHER_FORMATS = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".npz", ".npy", ".gz", ".zip", ".png", ".jpg")
_LIKE_THOUSANDS = re.compile(r"-?\d{1,3}\.\d{3}")


def kind_of(path: Path) -> str:
    kinds = {".parquet": "parquet", ".pq": "parquet", ".xlsx": "workbook", ".xlsm": "workbook"}
    return kinds.get(path.suffix.lower(), "text")


def read_sheet(path: Path, format: Format, expected: Collection[str], remarks: Remarks) -> Sheet:
    """`expected` is as for `from_rows`."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise DataError(f"{path} cannot be read as a table. Save it as CSV, TSV, Parquet or xlsx.")
    with reading(path):
        if kind_of(path) == "parquet":
            return _read_parquet(path, remarks)
        if kind_of(path) == "workbook":
            return _read_workbook(path, format, expected, remarks)
        return _read_delimited(path, format, expected, remarks)


def _read_delimited(path: Path, format: Format, expected: Collection[str], remarks: Remarks) -> Sheet:
    import clevercsv

    text, encoding = read_text(path, format.encoding)
    if format.encoding is None and not encoding.startswith("utf"):
        remarks.notes.append(f"{path} is read as {encoding}. If its letters look wrong, set data.encoding.")
    start, text = text[:_SNIFFED_CHARACTERS].replace("\0", ""), ""
    sample = "\n".join([line for line in start.splitlines() if line.strip()][:_SNIFFED_LINES])
    separator = format.separator
    if separator is None:
        dialect = clevercsv.Detector().detect(sample, delimiters=[",", ";", "\t", "|"])
        if dialect is None:
            raise DataError(f"Cannot tell what separates the cells of {path}. Set data.separator.")
        separator = dialect.delimiter or ","
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        lines = itertools.chain([file.readline().removeprefix("\ufeff")], file)
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        sheet = from_rows(str(path), filled(_naming_faults(path, rows)), format, expected, remarks, separator)
    # Only a file with more lines than rows can have a line break in a cell.
    if rows.line_num > sheet.rows[-1]:
        warn_of_swallowed_rows(sheet, remarks)
    return sheet


def _naming_faults(path: Path, rows: Iterator[list[str]]) -> Iterator[list[str]]:
    done = 0
    try:
        for done, cells in enumerate(rows, 1):  # noqa: B007
            yield cells
    except csv.Error as failure:
        raise DataError(f"{path}, row {done + 1}: a quote is out of place or a cell too long ({failure}).") from None


def _read_parquet(path: Path, remarks: Remarks) -> Sheet:
    from pyarrow import parquet

    check_size(path, LARGEST_TEXT)
    with blame(DataError, f"{path} is not a whole Parquet file"), parquet.ParquetFile(path) as file:
        if (cells := file.metadata.num_rows * file.metadata.num_columns) > MOST_CELLS:
            raise DataError(f"{path} has {cells:,} cells; the limit is {MOST_CELLS:,}.")
        # pandas stores its row numbers under such names.
        table = file.read([name for name in file.schema_arrow.names if not name.startswith("__index_level_")])
    return from_arrow(str(path), table, remarks)


def _read_workbook(path: Path, format: Format, expected: Collection[str], remarks: Remarks) -> Sheet:
    import openpyxl

    with blame(DataError, f"{path} is not a whole xlsx workbook"), warnings.catch_warnings():
        # They concern styles and drawings.
        warnings.filterwarnings("ignore", module="openpyxl")
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > LARGEST_UNPACKED_WORKBOOK:
                raise DataError(f"{path} unpacks to more than the limit of {LARGEST_UNPACKED_WORKBOOK >> 30} GiB.")
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            sheet = _choose_sheet(path, book.worksheets, format.sheet, expected, remarks)
            where = f"{path} (sheet {sheet.title})" if len(book.worksheets) > 1 else str(path)
            return from_rows(where, _rows_of(sheet), format, expected, remarks)


def _choose_sheet(
    path: Path, sheets: list[Any], wanted: str | None, expected: Collection[str], remarks: Remarks
) -> Any:
    titles = some((sheet.title for sheet in sheets), 20)
    if wanted is not None:
        if found := [sheet for sheet in sheets if fold_name(sheet.title) == fold_name(wanted)]:
            return found[0]
        # Where a workbook has a single sheet there is nothing to choose, whatever it is called.
        if len(sheets) > 1:
            raise DataError(f"{path} has no sheet {quoted(wanted)}. Its sheets are: {titles}.")
    heads = [(sheet, [cells for _, cells in itertools.islice(_rows_of(sheet), HEAD_ROWS)]) for sheet in sheets]
    tables = [(sheet, head) for sheet, head in heads if sum(len(cells) > 1 for cells in head) > 1]
    matching = [s for s, head in tables if any(fold_name(cell) in expected for cells in head for cell in cells)]
    if len(candidates := matching or [sheet for sheet, _ in tables] or sheets[:1]) > 1:
        raise DataError(f"{path} has tables on several sheets: {titles}. Name one in data.sheet.")
    if unread := [quoted(sheet.title) for sheet, _ in tables if sheet is not candidates[0]]:
        remarks.warnings.append(
            f"{path}: only the sheet {quoted(candidates[0].title)} is read. There is also a table, without the "
            f"target, on {some(unread)}. Name the sheet in data.sheet if that is right."
        )
    return candidates[0]


def _rows_of(sheet: Any) -> Iterator[Row]:
    # The size that a sheet declares is often wrong.
    sheet.reset_dimensions()
    return filled([as_text(value) for value in values] for values in sheet.iter_rows(values_only=True))


def as_text(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    text = "" if value is None else str(value)
    # A stored number is never in doubt, and a fourth decimal keeps it from looking like thousands.
    return f"{text}0" if isinstance(value, float) and _LIKE_THOUSANDS.fullmatch(text) else text
