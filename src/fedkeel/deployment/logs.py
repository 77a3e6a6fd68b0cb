"""A party's log files, which rotate and which only their owner can read."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import IO

FORMAT = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S")

_MOST_BYTES = 10_000_000
_OLDER_FILES = 5
_COLOUR = re.compile(r"\x1b\[\d*m")


@contextmanager
def logged_to(path: Path, logger: logging.Logger) -> Iterator[None]:
    # A site's log can quote its rows.
    path.parent.mkdir(0o700, exist_ok=True)
    file = RotatingFileHandler(path, maxBytes=_MOST_BYTES, backupCount=_OLDER_FILES, encoding="utf-8")
    file.setFormatter(FORMAT)
    # Python shows warnings on stderr only while a logger has no handler at all.
    handlers = [file] if logger.hasHandlers() or logging.lastResort is None else [file, logging.lastResort]
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
        file.close()


def pass_on(output: IO[bytes] | None, logger: logging.Logger) -> threading.Thread:
    """Log each line that another program writes, until it ends."""

    def copy() -> None:
        assert output is not None
        with output:
            for line in output:
                logger.warning("%s", _COLOUR.sub("", line.decode(errors="replace").rstrip()))

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    return thread
