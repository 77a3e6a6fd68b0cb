"""The mark on a variant of a comparison that runs without some of the experiment's optimiser settings.

It lies beside the variant's runs, so that a report finds it in a comparison that is unfinished or shown in part.
"""

from pathlib import Path

from fedkeel.core.atomic_files import write_whole

_FILE = "mark.txt"


def marked(label: str, mark: str | None) -> str:
    """No label has a square bracket, so this is never another variant's."""
    return f"{label} [{mark}]" if mark else label


def write_mark(variant: Path, mark: str | None) -> None:
    if mark:
        write_whole(variant / _FILE, f"{mark}\n".encode())
    else:
        (variant / _FILE).unlink(missing_ok=True)


def read_mark(variant: Path) -> str | None:
    path = variant / _FILE
    return path.read_text("utf-8", "replace").strip() if path.is_file() else None
