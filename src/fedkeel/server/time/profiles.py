"""Reading `clients.profiles`: a table of devices' speeds, bandwidths and hours."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkeel.core import streams
from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.options import nearest
from fedkeel.core.phrases import counted, quoted, some
from fedkeel.core.problem import Participants
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.tables import numbers
from fedkeel.data.tables.format import Format
from fedkeel.data.tables.readers import read_sheet
from fedkeel.data.tables.sheet import Sheet, as_texts
from fedkeel.errors import DataError

_ID = "client"
_HOURS = "from_hour", "to_hour"
_RATES = "upload_mbps", "download_mbps"
_COLUMNS = "seconds_per_step", *_RATES, *_HOURS
_OTHER_NAMES_FOR_HOURS = "hours", "from", "to"
_TIME_OF_DAY = r"^(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)(?::[0-5]\d)?$"
_LARGEST = 1e9


@dataclass(frozen=True)
class Profiles:
    """`columns` have a number for each client, or NaN."""

    columns: dict[str, Floats]

    @property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(k.encode() + v.tobytes() for k, v in sorted(self.columns.items()))).hexdigest()


def read_profiles(path: Path, clients: Participants, seed: int, remarks: Remarks) -> Profiles:
    """With a column `client`, each row is that client's. Otherwise each client draws a row."""
    sheet = read_sheet(path, Format(), [*_COLUMNS, _ID], remarks)
    found = {re.sub(r"[\s-]+", "_", key): key for key in sheet.names}
    others = sorted(found.keys() - {_ID, *_COLUMNS})
    for name in others:
        if suggestion := nearest(name, [column for column in (_ID, *_COLUMNS) if column not in found]):
            raise DataError(f"{sheet.where} has a column {quoted(sheet.names[found[name]])}.{suggestion}")
        if _ID not in found and _names_clients(sheet, found[name], clients.ids):
            raise DataError(f"{sheet.where}: the column {quoted(sheet.names[found[name]])} has ids. Call it {_ID}.")
        if name in _OTHER_NAMES_FOR_HOURS:
            advice = "Give the hours in two columns, from_hour and to_hour."
            raise DataError(f"{sheet.where} has a column {quoted(sheet.names[found[name]])}. {advice}")
    if not (used := [name for name in _COLUMNS if name in found]):
        raise DataError(f"{sheet.where} has none of the columns {', '.join(_COLUMNS)}, which clients.profiles is for.")
    cells = {name: _texts(sheet, found[name]) for name in used}
    mark = _decimal_mark(sheet, list(cells.values()))
    columns = {name: _numbers(sheet, name, texts, mark) for name, texts in cells.items()}
    _check_hours(sheet, columns)
    if _ID in found:
        rows = _rows_by_id(sheet, _texts(sheet, found[_ID]).to_pylist(), clients.ids)
    else:
        rows = (streams.derive(seed, "profile", clients.keys) % np.uint64(len(sheet.rows))).astype(np.int64)
        remarks.notes.append(f"{sheet.where} has no column {_ID}, so each client draws one of its rows.")
    if others:
        unused = some(sheet.names[found[name]] for name in others)
        remarks.warnings.append(f"{sheet.where} has columns that are not used: {unused}. It may have {some(_COLUMNS)}.")
    by_client = {name: np.where(rows < 0, np.nan, values[rows]) for name, values in columns.items()}
    if lacking := np.count_nonzero(rows < 0):
        remarks.warnings.append(f"{sheet.where} has no row for {counted(int(lacking), 'client')}.")
    return Profiles(by_client)


def _names_clients(sheet: Sheet, key: str, ids: Sequence[str]) -> bool:
    cells = _texts(sheet, key).to_pylist()
    return len(cells) <= len(ids) and len({*cells}) == len(cells) and {*cells} <= {*ids}


def _texts(sheet: Sheet, key: str) -> pa.ChunkedArray:
    if (texts := as_texts(sheet.cells[key])) is None:
        raise DataError(f"{sheet.where}: the column {quoted(sheet.names[key])} holds neither numbers nor text.")
    return pc.utf8_trim_whitespace(texts.fill_null(""))


def _decimal_mark(sheet: Sheet, columns: Sequence[pa.ChunkedArray]) -> str:
    """Where no cell shows it, as in 1,500, it goes by the separator."""
    shown = {mark for texts in columns for mark in numbers.marks_shown(numbers.both_ways(texts.unique()))}
    return shown.pop() if len(shown) == 1 else "," if sheet.separator == ";" else "."


def _numbers(sheet: Sheet, name: str, texts: pa.ChunkedArray, mark: str) -> Floats:
    values = numbers.both_ways(texts)[mark]
    expected = "a number from 0 to a billion"
    is_valid = (values >= 0) & (values <= _LARGEST)
    if name in _HOURS:
        parts = pc.extract_regex(texts, _TIME_OF_DAY)
        hours, minutes = (numbers.as_floats(pc.struct_field(parts, part)) for part in ("hour", "minute"))
        values = np.where(np.isnan(values), hours + minutes / 60, values)
        expected = "an hour from 0 to 24, such as 22 or 22:30"
        is_valid = (values >= 0) & (values <= 24)
    elif name in _RATES:
        expected = "a number above 0"
        is_valid = values >= 1 / _LARGEST
    is_empty = pc.equal(texts, "").to_numpy()
    if len(wrong := np.flatnonzero(~is_valid & ~is_empty)):
        found = quoted(texts[int(wrong[0])].as_py())
        raise DataError(f"{sheet.where}, row {sheet.rows[wrong[0]]}: {name} should be {expected}, not {found}.")
    return values


def _check_hours(sheet: Sheet, columns: dict[str, Floats]) -> None:
    start, end = (columns.get(name, np.full(len(sheet.rows), np.nan)) for name in _HOURS)
    if len(wrong := np.flatnonzero((np.isnan(start) != np.isnan(end)) | (start == end))):
        complaint = "from_hour and to_hour should both be given, and differ. For the whole day leave both empty"
        raise DataError(f"{sheet.where}, row {sheet.rows[wrong[0]]}: {complaint}.")


def _rows_by_id(sheet: Sheet, named: list[str], ids: Sequence[str]) -> Ints:
    """Each client's row, or -1."""
    position = {name: place for place, name in enumerate(ids)}
    rows = np.full(len(ids), -1)
    for row, name in enumerate(named):
        if name not in position:
            suggestion = nearest(name, ids[:1000])
            raise DataError(f"{sheet.where}, row {sheet.rows[row]}: there is no client {quoted(name)}.{suggestion}")
        if (earlier := rows[position[name]]) >= 0:
            raise DataError(f"{sheet.where} has {quoted(name)} in rows {sheet.rows[earlier]} and {sheet.rows[row]}.")
        rows[position[name]] = row
    return rows
