"""Printing text that came from the user's files."""

import sys

from fedkeel.data.preprocessing import Remarks

_MOST_REMARKS = 20


def harmless(text: str) -> str:
    """Control characters, which a terminal would obey, written out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_remarks(remarks: Remarks) -> None:
    for title, lines in (("Note", remarks.notes), ("Warning", remarks.warnings)):
        for line in lines[:_MOST_REMARKS]:
            print(f"{title}: {harmless(line)}", file=sys.stderr)
        if len(lines) > _MOST_REMARKS:
            print(f"And {len(lines) - _MOST_REMARKS:,} more {title.lower()}s.", file=sys.stderr)
