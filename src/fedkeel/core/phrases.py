"""Putting the user's own names and values into messages."""

import json
import re
from collections.abc import Iterable

_NO_LETTER = re.compile("[\ud800-\udfff]")


def printable(name: object) -> str:
    """A file's name or a JSON text may hold codes that are no letters, which could not be written down."""
    return _NO_LETTER.sub(lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", str(name))


def _shortened(text: str, length: int) -> str:
    return printable(text if len(text) <= length else f"{text[: length - 3]}...")


def some(items: Iterable[object], most: int = 5) -> str:
    """The first few, and how many more there are."""
    listed = list(items)
    shown = ", ".join(_shortened(str(item), 80) for item in listed[:most])
    return shown if len(listed) <= most else f"{shown} and {len(listed) - most:,} more"


def quoted(text: str) -> str:
    return json.dumps(_shortened(text, 60), ensure_ascii=False)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def install_command(extra: str) -> str:
    return f"pip install 'PATH/TO/fedkeel[{extra}]'"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
