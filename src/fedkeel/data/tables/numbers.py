"""Numbers written with a decimal point or a decimal comma, with or without marks between thousands."""

import re
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkeel.core.arrays import Floats

MARKS = (".", ",")
Cells: TypeAlias = pa.Array | pa.ChunkedArray

_SWAP_MARKS = bytes.maketrans(b",.", b".,")
_WITH_UNIT = re.compile(r"[$€£¥] ?-?[\d.,]+|-?\d[\d., ]*(?!(st|nd|rd|th)$)[^\d\s.,+-][^\s\d]{0,6}\d?")


def has_unit(text: str) -> bool:
    return _WITH_UNIT.fullmatch(text) is not None


def as_floats(cells: Cells) -> Floats:
    """With NaN for null."""
    return np.asarray(pc.cast(cells, pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _with_points(cells: pa.StringArray) -> pa.StringArray:
    """Commas and points change places, in all the cells' bytes at once. A point then makes its cell no number."""
    valid, offsets, text = cells.buffers()
    swapped = pa.py_buffer((text.to_pybytes() if text else b"").translate(_SWAP_MARKS))
    return pa.StringArray.from_buffers(len(cells), offsets, swapped, valid, cells.null_count, cells.offset)


def plainly(cells: pa.ChunkedArray, mark: str) -> Floats | None:
    """The quick way, for a column in which every cell is a number without marks between thousands."""
    if mark == ",":
        cells = pa.chunked_array(map(_with_points, cells.chunks), pa.string())
    try:
        # A failed cast costs far more than one that works, so a few cells go first.
        as_floats(cells[:100])
        numbers = as_floats(cells)
    except pa.ArrowInvalid:
        return None
    return numbers if np.count_nonzero(np.isnan(numbers)) == cells.null_count else None


def both_ways(cells: Cells) -> dict[str, Floats]:
    """For each decimal mark, what the cells mean under it. NaN is a cell that is no number then."""
    cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\u2212", "-")
    readings = {}
    for mark, other in (MARKS, MARKS[::-1]):
        between = f"[{other} '\u2019]"
        pattern = rf"^[+-]?((\d+|[1-9]\d{{0,2}}({between}\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"
        valid = pc.if_else(pc.match_substring_regex(cells, pattern), cells, None)
        readings[mark] = as_floats(pc.replace_substring(pc.replace_substring_regex(valid, between, ""), ",", "."))
    return readings


def marks_shown(readings: dict[str, Floats]) -> set[str]:
    """The decimal marks that some cell can only be read with."""
    point, comma = (~np.isnan(readings[mark]) for mark in MARKS)
    return {mark for mark, proof in zip(MARKS, (point & ~comma, comma & ~point), strict=True) if proof.any()}
