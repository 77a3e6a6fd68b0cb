"""Telling what each cell of one file is. What a column is, is agreed later among all the clients."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkeel.core.arrays import Floats
from fedkeel.core.phrases import quoted
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.tables import dates, numbers
from fedkeel.data.tables.columns import Column, ParsedFile
from fedkeel.data.tables.format import Format
from fedkeel.data.tables.sheet import UNSAVED_FORMULA, Sheet, as_texts
from fedkeel.data.words import fold, is_number
from fedkeel.errors import DataError

_SAMPLED_CELLS = 500
_PADDING = " \t\r\n\0\u00a0\u2007\u202f\u3000\ufeff\u200b"
_TYPED = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)


def parse(
    sheet: Sheet, keys: Collection[str], format: Format, words: Collection[str] = (), remarks: Remarks | None = None
) -> ParsedFile:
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
    part = ParsedFile(sheet.where, sheet.names, sheet.rows, {}, sheet.separator, in_file)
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
                spelt = _Spellings.of(cells, part, key, lenient=key in words)
                values = spelt.as_numbers(proven, mark == ".", None if format.decimal else remarks)
                column = spelt.with_dates(values, format.day_first)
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


def _cleaned(cells: pa.ChunkedArray, gaps: list[str], part: ParsedFile, key: str) -> pa.ChunkedArray:
    """Text without padding, and null where a value is missing."""
    if (texts := as_texts(cells)) is None:
        held = "lists or records" if pa.types.is_nested(cells.type) else cells.type
        raise DataError(
            f"{part.where}: column {quoted(part.names[key])} holds {held}, not a number, word or date in each cell. "
            "List it in data.drop."
        )
    cells = pc.utf8_trim(texts, _PADDING)
    absent = _absent(cells, gaps)
    return pc.if_else(absent, None, cells) if pc.any(absent).as_py() else cells


@dataclass(frozen=True)
class _Spellings:
    """A column's distinct texts, and which of them each row has.

    Attributes:
        lenient: They are names, so no number is in doubt and none is a date.
    """

    texts: pa.Array
    codes: np.typing.NDArray[np.int32]
    part: ParsedFile
    key: str
    lenient: bool

    @classmethod
    def of(cls, cells: pa.ChunkedArray, part: ParsedFile, key: str, lenient: bool) -> "_Spellings":
        encoded = pc.dictionary_encode(cells).combine_chunks()
        texts = encoded.dictionary
        spelt = cls(texts, encoded.indices.fill_null(len(texts)).to_numpy(), part, key, lenient)
        if (position := texts.index(UNSAVED_FORMULA).as_py()) >= 0:
            raise spelt.fault(position, "so open the workbook in a spreadsheet program and save it.")
        return spelt

    def fault(self, position: int, complaint: str) -> DataError:
        row = int(np.argmax(self.codes == position))
        return self.part.fault(self.key, row, f"has {quoted(str(self.texts[position]))}, {complaint}")

    def as_numbers(self, file_mark: str | None, points_are_decimal: bool, remarks: Remarks | None) -> Floats:
        """NaN for what is no number. `file_mark` is the decimal mark where the column shows none."""
        readings = numbers.both_ways(self.texts)
        point, comma = readings["."], readings[","]
        doubtful = ~np.isnan(point) & ~np.isnan(comma) & (point != comma)
        has_comma = pc.match_substring(self.texts, ",").to_numpy(zero_copy_only=False)
        own = _only(numbers.marks_shown(readings))
        if own == "." and not self.part.separator and not (has_comma & ~np.isnan(point) & ~doubtful).any():
            # Those points may be of stored numbers, beside which 1,250 was typed with a decimal comma.
            own, points_are_decimal = None, True
        mark = own or file_mark
        if mark is None and points_are_decimal:
            doubtful &= has_comma
        if mark is None and doubtful.any() and not self.lenient:
            first = int(doubtful.argmax())
            small, large = sorted((point[first], comma[first]), key=abs)
            raise self.fault(
                first,
                f'which may be {point[first]:g} or {comma[first]:g}. Set data.decimal to "." or "," before training, '
                f"or write it as {large:.0f} or {small:.4f}.",
            )
        preferred, other = (comma, point) if mark == "," else (point, comma)
        thousands = doubtful & (np.abs(preferred) > np.abs(other))
        if remarks is not None and own is None and not self.lenient and thousands.any():
            first = int(thousands.argmax())
            remarks.notes.append(
                f"{self.part.where}: in column {quoted(self.part.names[self.key])}, {quoted(str(self.texts[first]))} "
                f'is read as {preferred[first]:g}, because other numbers have "{mark}" as their decimal mark.'
            )
        return np.where(np.isnan(preferred), other, preferred)

    def with_dates(self, quantities: Floats, day_first: bool | None) -> Column:
        """`day_first` is the order where the column shows none."""
        found = {} if self.lenient else dates.date_like(self.texts)
        orders, unproven = dates.orders_shown(found)
        order = next(iter(orders)) if len(orders) == 1 else day_first
        if unproven is not None and (order is None or len(orders) == 2):
            advice = "The column has both orders." if orders else "Set data.day_first to true or false."
            raise self.fault(unproven, f"in which either the day or the month may come first. {advice}")
        values, positions = np.append(quantities, np.nan), np.array(list(found), np.int64)
        values[positions] = dates.as_days(list(found.values()), bool(order))
        is_date = np.zeros(len(values), np.bool_)
        is_date[positions] = ~np.isnan(values[positions])
        return Column(values, self.codes, self.texts, is_date, order if orders else None)


def _without(column: Column, gaps: list[float]) -> Column:
    """A number that stands for a missing value does so however it is written."""
    if not gaps:
        return column
    absent = np.isin(column.values, gaps)
    if column.codes is None:
        return Column(np.where(absent, np.nan, column.values))
    return replace(column, codes=np.where(absent[column.codes], np.int32(len(column.values) - 1), column.codes))
