"""Keeping what a site writes from the other accounts on its machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_GROUP_AND_OTHERS = 0o077


@contextmanager
def owner_only() -> Iterator[None]:
    """Whatever this process creates in the block is its owner's alone from the start, temporary files included."""
    before = os.umask(_GROUP_AND_OTHERS)
    try:
        yield
    finally:
        os.umask(before)


def restrict_to_owner(folder: Path) -> None:
    """For a folder that is there already, and may have been written or restored with wider permissions."""
    for path in (folder, *folder.rglob("*")) if folder.is_dir() else ():
        if not path.is_symlink() and (mode := path.stat().st_mode) & _GROUP_AND_OTHERS:
            path.chmod(mode & ~_GROUP_AND_OTHERS)
