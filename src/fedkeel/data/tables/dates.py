"""Dates in their usual spellings, as days since 1970."""

import re
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkeel.core.arrays import Floats

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_SPELLINGS = (
    r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}",
    r"\d{1,2}[-/.]\d{1,2}[-/.]\d{4}",
    r"\d{1,2}[-/]\d{1,2}[-/]\d\d",
    r"\d\d\.\d\d\.\d\d",
    rf"{_DAY}\.?[- /]{_MONTH},?[- /](?:\d{{4}}|\d\d)",
    rf"{_MONTH} {_DAY},? \d{{4}}",
)
_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?(?: ?(?:z|utc|[-+]\d\d(?::?\d\d)?))?"
_PATTERN = rf"(?i)^({'|'.join(_SPELLINGS)})(?:(?:t|,? +)({_CLOCK}))?$"
_DATE = re.compile(_PATTERN)
_IN_FIGURES = re.compile(r"(\d{1,2})([-/.])(\d{1,2})[-/.]\d")
_SHORT_YEAR = re.compile(r"\d{1,2}\D.*\D(\d\d)")
SECONDS_IN_A_DAY = 86_400


def date_like(spellings: pa.Array) -> dict[int, str]:
    """Those that have the shape of a date, by position."""
    positions = np.flatnonzero(pc.match_substring_regex(spellings, _PATTERN).to_numpy(zero_copy_only=False))
    return dict(zip(positions.tolist(), spellings.take(positions).to_pylist(), strict=True))


def orders_shown(dates: dict[int, str]) -> tuple[set[bool], int | None]:
    """Whether some date proves that days come first (True) or months (False), and the first that needs such proof."""
    shown = set()
    dotted = False
    in_doubt = None
    for position, text in dates.items():
        if found := _IN_FIGURES.match(text):
            first, second = int(found[1]), int(found[3])
            dotted |= found[2] == "."
            if max(first, second) > 12:
                shown.add(first > 12)
            elif first != second and in_doubt is None:
                in_doubt = position
    return shown or ({True} if dotted else set()), in_doubt


def as_days(texts: list[str], day_first: bool) -> Floats:
    """NaN for a date that the calendar does not have. A time without a zone is taken as UTC."""
    return np.array([_seconds(text, day_first) for text in texts], np.float64) / SECONDS_IN_A_DAY


def _seconds(text: str, day_first: bool) -> float:
    try:
        if text[4] == text[7] == "-" and text[-1].isdigit() and len(text) in (10, 19) and text[:4].isdigit():
            return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()
    except (ValueError, IndexError):
        pass
    found = _DATE.match(text)
    try:
        return _midnight(found[1], day_first) + (_time_of_day(found[2]) if found[2] else 0) if found else np.nan
    except (ValueError, OverflowError):
        return np.nan


@lru_cache(maxsize=1 << 16)
def _midnight(text: str, day_first: bool) -> float:
    from dateutil import parser

    # The parser would choose the century by today's date, and a run should be repeatable.
    if short := _SHORT_YEAR.fullmatch(text):
        text = f"{text[:-2]}{19 if int(short[1]) >= 69 else 20}{short[1]}"
    day: datetime = parser.parse(text, dayfirst=day_first and not text[:4].isdigit())
    return day.replace(tzinfo=UTC).timestamp()


@lru_cache(maxsize=1 << 17)
def _time_of_day(text: str) -> float:
    from dateutil import parser

    moment: datetime = parser.parse(text.upper(), default=datetime(1970, 1, 1))
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
