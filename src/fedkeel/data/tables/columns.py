"""What each cell of one file is: missing, a number, a date or a word. What a column is, is agreed later."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkeel.core.arrays import Bools, Floats, Ints
from fedkeel.data.files import quoted
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.summary import Summary
from fedkeel.data.tables import dates, numbers
from fedkeel.data.tables.format import Format
from fedkeel.data.tables.sheet import Sheet
from fedkeel.data.words import fold, is_number, spell
from fedkeel.errors import DataError

_SAMPLED_CELLS = 500
_PADDING = " \t\r\n\0\u00a0\u2007\u202f\u3000\ufeff\u200b"
_TYPED = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)


@dataclass(frozen=True)
class Column:
    """Plain numbers are kept row by row. Anything else is kept as its distinct spellings.

    Attributes:
        values: The number, or the date in days, of each row or each spelling. NaN is neither.
        codes: Each row's spelling. The one past the last means missing.
        is_date: For each spelling.
        day_first: The order that the column's dates showed.
    """

    values: Floats
    codes: np.typing.NDArray[np.int32] | None = None
    spellings: pa.Array | None = None
    is_date: Bools | None = None
    day_first: bool | None = None

    @cached_property
    def spelt(self) -> "Column":
        """The same cells with codes and spellings."""
        if self.codes is not None:
            return self
        distinct, codes = np.unique(np.append(self.values, np.nan), return_inverse=True)
        spellings = pa.array([spell(value) for value in distinct[:-1].tolist()], pa.string())
        return Column(distinct, codes[:-1].astype(np.int32), spellings, np.zeros(len(distinct), np.bool_))

    @cached_property
    def texts(self) -> list[str]:
        assert self.spelt.spellings is not None
        return list(self.spelt.spellings.to_pylist())

    @cached_property
    def keys(self) -> list[str]:
        """What each spelling is as a category, so that 1, 1.0 and 1,0 are one."""
        is_date = self.spelt.is_date
        assert is_date is not None
        return [
            spell(value) if value == value and "," in text and not date else fold(text)
            for text, value, date in zip(self.texts, self.spelt.values.tolist(), is_date.tolist(), strict=False)
        ]

    @property
    def row_codes(self) -> np.typing.NDArray[np.int32]:
        assert self.spelt.codes is not None
        return self.spelt.codes

    def numbers(self, rows: Ints | slice = slice(None)) -> Floats:
        return self.values[rows] if self.codes is None else self.values[self.codes[rows]]

    def gaps(self) -> Bools:
        return np.isnan(self.values) if self.codes is None else np.asarray(self.codes == len(self.values) - 1)

    def text(self, row: int) -> str:
        return spell(float(self.values[row])) if self.codes is None else self.texts[self.codes[row]]

    def summary(self, rows: Ints) -> Summary:
        summary = Summary.of(self.numbers(rows))
        if self.codes is not None and self.is_date is not None:
            codes = self.codes[rows]
            summary.missing = int(np.count_nonzero(codes == len(self.values) - 1))
            summary.dates = int(np.count_nonzero(self.is_date[codes]))
            summary.numbers -= summary.dates
        return summary

    def levels(self, rows: Ints, as_written: bool = False) -> Counter[str]:
        names, found = self.texts if as_written else self.keys, Counter[str]()
        for code, count in zip(*(part.tolist() for part in np.unique_counts(self.row_codes[rows])), strict=True):
            if code < len(names):
                found[names[code]] += count
        return found


@dataclass(frozen=True)
class Part:
    """The columns of one file that are in use, by folded name.

    Attributes:
        marks: The decimal marks that its columns of numbers showed.
    """

    where: str
    names: dict[str, str]
    rows: Ints
    columns: dict[str, Column]
    separator: str
    marks: set[str]

    def fault(self, key: str, row: int, complaint: str) -> DataError:
        return DataError(f"{self.where}, row {self.rows[row]}: column {quoted(self.names[key])} {complaint}")


def parse(
    sheet: Sheet, keys: Collection[str], format: Format, words: Collection[str] = (), remarks: Remarks | None = None
) -> Part:
    """Take these columns out of the sheet, which frees its memory as they go.

    Args:
        words: Columns whose spellings matter, and whose numbers and dates need not make sense.
    """
    samples = {key: _sample(sheet.cells[key], format.missing) for key in keys}
    joined = pa.chunked_array([sample.cast(pa.string()) for sample in samples.values()], pa.string())
    in_question = sheet.separator == ";" or pc.any(pc.match_substring(joined, ",")).as_py()
    shown = {key: _marks_of_numbers(sample) if in_question else set() for key, sample in samples.items()}
    in_file: set[str] = set().union(*(shown[key] for key in keys if key not in words))
    if not in_file and sheet.separator in format.decimal_by_separator:
        in_file = {format.decimal_by_separator[sheet.separator]}
    part = Part(sheet.where, sheet.names, sheet.rows, {}, sheet.separator, in_file)
    # Between commas, "1,2" is as likely a list. A workbook's stored numbers say nothing of how its text was typed.
    lends = sheet.separator != "" and sheet.separator not in in_file
    proven = format.decimal or (_only(in_file) if lends else None)
    # Semicolons are the separator of countries in which 1.234 is a thousand and more.
    usual = proven or (None if sheet.separator == ";" or "," in in_file else ".")
    for key in keys:
        cells, gaps = sheet.cells.pop(key), [*format.missing, *format.missing_in.get(key, ())]
        mark = _only(shown[key]) or usual
        if any(test(cells.type) for test in _TYPED) and key not in words:
            column = Column(numbers.as_floats(cells))
        else:
            cells = _cleaned(cells, gaps, part, key)
            quick = numbers.plainly(cells, mark) if mark and key not in words else None
            if quick is not None:
                column = Column(quick)
            else:
                noted = None if format.decimal else remarks
                column = _by_spelling(cells, proven, mark == ".", format.day_first, part, key, key in words, noted)
        part.columns[key] = _without(column, [float(word) for word in map(fold, gaps) if is_number(word)])
    return part


def _only(choices: set[str]) -> str | None:
    return next(iter(choices)) if len(choices) == 1 else None


def _sample(cells: pa.ChunkedArray, gaps: list[str]) -> pa.Array:
    if not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)):
        return pa.array([], pa.string())
    sample = pc.utf8_trim(cells[:_SAMPLED_CELLS].combine_chunks().drop_null(), _PADDING)
    return sample.filter(pc.invert(_absent(sample, gaps)))


def _marks_of_numbers(sample: pa.Array) -> set[str]:
    """A stray 2,5 among words says nothing of how numbers are written."""
    readings = numbers.both_ways(sample)
    count = np.count_nonzero(~np.isnan(readings["."]) | ~np.isnan(readings[","]))
    return numbers.marks_shown(readings) if 2 * count > len(sample) else set()


def _absent(cells: numbers.Cells, gaps: list[str]) -> numbers.Cells:
    return pc.is_in(pc.ascii_lower(cells), pc.ascii_lower(pa.array(["", *(word.strip() for word in gaps)])))


def _cleaned(cells: pa.ChunkedArray, gaps: list[str], part: Part, key: str) -> pa.ChunkedArray:
    """Text without padding, and null where a value is missing."""
    try:
        if pa.types.is_timestamp(cells.type):
            cells = pc.cast(cells, pa.timestamp("s"), safe=False)
        cells = pc.utf8_trim(pc.cast(cells, pa.string()), _PADDING)
    except pa.ArrowException:
        raise DataError(
            f"{part.where}: column {quoted(part.names[key])} holds {cells.type}, not a number, word or date "
            "in each cell. List it in data.drop."
        ) from None
    absent = _absent(cells, gaps)
    return pc.if_else(absent, None, cells) if pc.any(absent).as_py() else cells


def _by_spelling(
    cells: pa.ChunkedArray,
    file_mark: str | None,
    points_are_decimal: bool,
    day_first: bool | None,
    part: Part,
    key: str,
    lenient: bool,
    remarks: Remarks | None,
) -> Column:
    encoded = pc.dictionary_encode(cells).combine_chunks()
    spellings = encoded.dictionary
    codes = encoded.indices.fill_null(len(spellings)).to_numpy()

    def in_doubt(position: int, complaint: str) -> DataError:
        return part.fault(
            key, int(np.argmax(codes == position)), f"has {quoted(str(spellings[position]))}, {complaint}"
        )

    readings = numbers.both_ways(spellings)
    point, comma = readings["."], readings[","]
    doubtful = ~np.isnan(point) & ~np.isnan(comma) & (point != comma)
    has_comma = pc.match_substring(spellings, ",").to_numpy(zero_copy_only=False)
    own = _only(numbers.marks_shown(readings))
    if own == "." and not part.separator and not (has_comma & ~np.isnan(point) & ~doubtful).any():
        # Those points may be of stored numbers, beside which 1,250 was typed with a decimal comma.
        own, points_are_decimal = None, True
    mark = own or file_mark
    if mark is None and points_are_decimal:
        doubtful &= has_comma
    if mark is None and doubtful.any() and not lenient:
        first = int(doubtful.argmax())
        small, large = sorted((point[first], comma[first]), key=abs)
        raise in_doubt(
            first,
            f'which may be {point[first]:g} or {comma[first]:g}. Set data.decimal to "." or "," before training, '
            f"or write it as {large:.0f} or {small:.4f}.",
        )
    preferred, other = (comma, point) if mark == "," else (point, comma)
    values = np.append(np.where(np.isnan(preferred), other, preferred), np.nan)
    thousands = doubtful & (np.abs(preferred) > np.abs(other))
    if remarks is not None and own is None and not lenient and thousands.any():
        first = int(thousands.argmax())
        remarks.notes.append(
            f"{part.where}: in column {quoted(part.names[key])}, {quoted(str(spellings[first]))} is read as "
            f'{preferred[first]:g}, because other numbers have "{mark}" as their decimal mark.'
        )

    found = {} if lenient else dates.date_like(spellings)
    orders, unproven = dates.orders_shown(found)
    order = next(iter(orders)) if len(orders) == 1 else day_first
    if unproven is not None and (order is None or len(orders) == 2):
        advice = "The column has both orders." if orders else "Set data.day_first to true or false."
        raise in_doubt(unproven, f"in which either the day or the month may come first. {advice}")
    is_date, positions = np.zeros(len(values), np.bool_), np.array(list(found), np.int64)
    values[positions] = dates.as_days(list(found.values()), bool(order))
    is_date[positions] = ~np.isnan(values[positions])
    return Column(values, codes, spellings, is_date, order if orders else None)


def _without(column: Column, gaps: list[float]) -> Column:
    """A number that stands for a missing value does so however it is written."""
    if not gaps:
        return column
    absent = np.isin(column.values, gaps)
    if column.codes is None:
        return Column(np.where(absent, np.nan, column.values))
    return replace(column, codes=np.where(absent[column.codes], np.int32(len(column.values) - 1), column.codes))
