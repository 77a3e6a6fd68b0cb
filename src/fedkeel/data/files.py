"""Finding the user's files."""

import glob
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from fedkeel.core.file_names import from_disk
from fedkeel.core.phrases import printable
from fedkeel.data.contents import reading
from fedkeel.errors import DataError

MOST_FILES = 5_000_000
DEEPEST_FOLDERS = 16
MOST_LINKS_TO_A_FOLDER = 100

_SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def natural(name: str) -> tuple[list[tuple[int, str]], str]:
    """A sort key that puts site2 before site10."""
    name = from_disk(name)
    parts = re.split(r"([0-9]+)", name.casefold())
    return [(len(part.lstrip("0")), part.lstrip("0")) if i % 2 else (0, part) for i, part in enumerate(parts)], name


def as_text(name: str) -> str:
    """A file's or folder's name as that of a client or a label, which must not depend on the locale."""
    return printable(from_disk(name))


def composed(name: str) -> str:
    """macOS often writes an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def spelt_as(names: Iterable[str], sites: Collection[str]) -> list[str]:
    """Each name, or the site's that differs from it only in how its accents are written."""
    spellings = {composed(site): site for site in sites} | {site: site for site in sites}
    return [spellings.get(name) or spellings.get(composed(name), name) for name in names]


def is_stray(path: Path) -> bool:
    """Hidden files, and those that operating systems and open spreadsheets leave behind."""
    return path.name.startswith((".", "~$")) or path.name.lower() in _SYSTEM_NAMES


def entries(folder: Path) -> list[Path]:
    with reading(folder):
        return sorted((path for path in folder.iterdir() if not is_stray(path)), key=lambda path: natural(path.name))


def subfolders(folder: Path) -> dict[str, Path]:
    """By their names in lower case."""
    with reading(folder):
        return {path.name.lower(): path for path in entries(folder) if path.is_dir()}


def walk(folder: Path) -> list[Path]:
    """Every file below `folder`. Links are followed, unless they lead back up."""
    found, visits = list[Path](), Counter[Path]()

    def visit(place: Path, above: tuple[Path, ...]) -> None:
        if len(above) > DEEPEST_FOLDERS:
            raise DataError(f"{place} is nested more than {DEEPEST_FOLDERS} folders deep, which is the limit.")
        # Links between a few folders can make billions of paths.
        visits[above[-1]] += 1
        if visits[above[-1]] > MOST_LINKS_TO_A_FOLDER:
            raise DataError(f"Links in {folder} lead to {above[-1]} in over {MOST_LINKS_TO_A_FOLDER} ways.")
        for path in entries(place):
            if not path.is_dir():
                found.append(path)
            elif (real := path.resolve()) not in above:
                visit(path, (*above, real))
        if len(found) > MOST_FILES:
            raise DataError(f"{folder} holds more than the limit of {MOST_FILES:,} files.")

    with reading(folder):
        visit(folder, (folder.resolve(),))
    return found


def root_of(path: Path) -> Path:
    """The folder itself, or the one that holds a file or all the matches of a pattern."""
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.is_dir())


def find_files(path: Path, suffixes: Collection[str]) -> list[Path]:
    """One file, the matches of a pattern, or the files in a folder that have one of these endings."""
    with reading(path):
        if path.is_file():
            return [path]
        if path.is_dir():
            if found := [file for file in entries(path) if file.is_file() and file.suffix.lower() in suffixes]:
                return found
            raise DataError(f"{path} holds no file that ends in {', '.join(suffixes)}.")
        # The folders that exist are taken as they are spelt, brackets and all.
        root = root_of(path)
        names = glob.glob(str(path.absolute().relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
        found = [file for name in sorted(names, key=natural) if (file := root / name).is_file() and not is_stray(file)]
    if not found:
        raise DataError(f"There is no file or folder {path}.")
    return found


def site_names(paths: list[Path]) -> list[str]:
    """Each file's stem, or as much more of its path as tells the files apart."""
    spellings = (
        [path.stem for path in paths],
        [path.parent.name for path in paths],
        [path.name for path in paths],
        [f"{path.parent.name}/{path.name}" for path in paths],
    )
    names = next((names for names in spellings if len(set(names)) == len(paths)), [str(path) for path in paths])
    return [as_text(name) for name in names]
