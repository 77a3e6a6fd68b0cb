"""Reading a file of any kind into a `Sheet`, and delimited text in particular."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from fedkeel.core.phrases import printable
from fedkeel.data.contents import read_text, reading
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.tables.format import Format
from fedkeel.data.tables.parquet import read_parquet
from fedkeel.data.tables.parse_warnings import warn_of_swallowed_rows
from fedkeel.data.tables.sheet import Row, Sheet, from_arrow, from_rows
from fedkeel.data.tables.workbook import read_workbook
from fedkeel.errors import DataError, blame

_SNIFFED_CHARACTERS, _SNIFFED_LINES = 100_000, 30
_SEPARATORS = ",;\t|"
_BETWEEN_MARKS = re.compile(f'[^{_SEPARATORS}"\n]+')
_FIGURES = re.compile(r"[-0-9. ]+")
_KINDS = {".parquet": "parquet", ".pq": "parquet", ".xlsx": "workbook", ".xlsm": "workbook"}
_OTHER_FORMATS = ".xls .xlsb .ods .numbers .json .jsonl .ndjson .feather .npz .npy .gz .bz2 .xz .zip .png .jpg"


def kind_of(path: Path) -> str:
    return _KINDS.get(path.suffix.lower(), "text")


def read_sheet(path: Path, format: Format, expected: Collection[str], remarks: Remarks) -> Sheet:
    """`expected` is as for `from_rows`."""
    if path.suffix.lower() in _OTHER_FORMATS.split():
        raise DataError(f"{path} cannot be read as a table. Save it as CSV, TSV, Parquet or xlsx.")
    if kind_of(path) == "parquet":
        return from_arrow(printable(path), read_parquet(path), remarks)
    read = read_workbook if kind_of(path) == "workbook" else _read_delimited
    return read(path, format, expected, remarks)


def _read_delimited(path: Path, format: Format, expected: Collection[str], remarks: Remarks) -> Sheet:
    (text, encoding), where = read_text(path, format.encoding), printable(path)
    if format.encoding is None and not encoding.startswith("utf"):
        remarks.notes.append(f"{where} is read as windows-1252. If its letters look wrong, set data.encoding.")
    separator = format.separator or _separator_in(text[:_SNIFFED_CHARACTERS], where)
    # The rows are streamed, so that the whole text is not held beside the table.
    del text
    with reading(path), path.open(encoding=encoding, errors="replace", newline="") as file:
        rows = csv.reader(_lines(file, where), delimiter=separator, skipinitialspace=True, strict=True)
        sheet = from_rows(where, _numbered(rows, where), format, expected, remarks, separator)
    # Only a file with more lines than rows can have a line break in a cell.
    if rows.line_num > sheet.rows[-1]:
        warn_of_swallowed_rows(sheet, remarks)
    return sheet


def _separator_in(start: str, where: str) -> str:
    import clevercsv

    lines = [line for line in start.replace("\0", "").splitlines() if line.strip()][:_SNIFFED_LINES]
    # The detector's patterns take minutes over a long or odd cell, so it sees only short figures and the word "a".
    outline = _BETWEEN_MARKS.sub(lambda text: text[0][:12] if _FIGURES.fullmatch(text[0]) else "a", "\n".join(lines))
    dialect = clevercsv.Detector().detect(outline, delimiters=list(_SEPARATORS))
    if dialect is None:
        raise DataError(f"Cannot tell what separates the cells of {where}. Set data.separator.")
    return dialect.delimiter or ","


def _lines(file: Iterator[str], where: str) -> Iterator[str]:
    with blame(DataError, f"{where} cannot be read in the encoding that data.encoding names"):
        return itertools.chain([next(file, "").removeprefix("\ufeff")], file)


def _numbered(rows: Iterator[list[str]], where: str) -> Iterator[Row]:
    """Those that are not empty."""
    number = 0
    try:
        for number, cells in enumerate(rows, 1):
            if any(map(str.strip, cells)):
                yield number, cells
    except csv.Error as failure:
        raise DataError(f"{where}, row {number + 1}: a quote is out of place or a cell too long ({failure}).") from None
