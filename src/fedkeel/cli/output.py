"""Printing text that came from the user's files."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fedkeel.core.terminal import harmless
from fedkeel.errors import RunWarning

if TYPE_CHECKING:
    from fedkeel.data.preprocessing import Remarks

_MOST_REMARKS = 20


def print_notice(title: str, text: object) -> None:
    """A message may have several lines, as when it lists a table's columns."""
    print("\n".join(map(harmless, f"{title}: {text}".split("\n"))), file=sys.stderr)


def print_aligned(rows: Mapping[str, object]) -> None:
    width = max(map(len, rows))
    for name, value in rows.items():
        print(harmless(f"  {name:<{width}}  {value}"))


def print_remarks(remarks: "Remarks") -> None:
    for title, lines in (("Note", remarks.notes), ("Warning", remarks.warnings)):
        for line in lines[:_MOST_REMARKS]:
            print(f"{title}: {harmless(line)}", file=sys.stderr)
        if len(lines) > _MOST_REMARKS:
            print(f"And {len(lines) - _MOST_REMARKS:,} more {title.lower()}s.", file=sys.stderr)


@contextmanager
def printing_warnings() -> Iterator[None]:
    """As the command's own, without Python's file and line."""
    with warnings.catch_warnings(action="always", category=RunWarning):
        warnings.showwarning = lambda message, *_, **__: print_notice("Warning", message)
        yield
