"""Text for a terminal, which would obey the control characters in a client's name or in a user's message."""

import sys
from collections.abc import Callable


def harmless(text: str) -> str:
    """With control characters written out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shows_progress(asked: bool | None) -> bool:
    """Unless the caller has said, only a terminal gets it."""
    return sys.stderr is not None and sys.stderr.isatty() if asked is None else asked


def progress_lines(asked: bool | None) -> Callable[[str], None]:
    """What to call with each line of progress."""
    if not shows_progress(asked):
        return lambda line: None
    return lambda line: print(harmless(line), file=sys.stderr, flush=True)
