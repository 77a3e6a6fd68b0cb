"""Reading docstrings, and writing tables."""

import inspect
import re
from collections.abc import Iterable, Sequence

_SECTIONS = ("Args:", "Attributes:")


def _paragraphs(thing: object) -> list[str]:
    # A dataclass without a docstring is given its signature as one.
    text = thing.__doc__ or ""
    return [] if text.startswith(f"{getattr(thing, '__name__', '')}(") else inspect.cleandoc(text).split("\n\n")


def prose(thing: object) -> list[str]:
    """The docstring's paragraphs, each as one line, without its lists and examples."""
    return [
        " ".join(part.split())
        for part in _paragraphs(thing)
        if part and not part.startswith((*_SECTIONS, "Example:", ">>>"))
    ]


def meanings(thing: object, sections: tuple[str, ...] = _SECTIONS) -> dict[str, str]:
    """The entries under `Args:` and `Attributes:`, with those that a class inherits."""
    found = {}
    for owner in reversed(thing.__mro__) if isinstance(thing, type) else [thing]:
        for part in _paragraphs(owner):
            if part.startswith(sections):
                entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", part, re.MULTILINE)
                found |= {name: " ".join(text.split()) for name, text in entries}
    return found


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Nothing, if there are no rows."""
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + " --- |" * len(header), *lines[1:]]) if lines[1:] else ""


def joined(parts: Iterable[str]) -> str:
    return "\n\n".join(part.strip() for part in parts if part)
