"""Finding the user's files, and reading those that are text."""

import glob
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedkeel.errors import DataError

LARGEST_TEXT = 4 << 30
LARGEST_JSON = 2 << 30
MOST_FILES = 5_000_000
DEEPEST_FOLDERS = 16

_SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_LIKE_A_TABLE = re.compile(
    r"(?!readme|licen[cs]e|notes|citation).*"
    r"\.(csv|tsv|tab|txt|dat|data|test|xls[xmb]?|ods|numbers|parquet|pq|feather|sav|dta|sas7bdat)(\.(gz|bz2|xz|zip))?",
    re.IGNORECASE,
)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise DataError(f"Cannot read {path}: {failure.strerror or failure}.") from None


def natural(name: str) -> tuple[list[tuple[int, str]], str]:
    """A sort key that puts site2 before site10."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [(len(part.lstrip("0")), part.lstrip("0")) if i % 2 else (0, part) for i, part in enumerate(parts)], name


def is_stray(path: Path) -> bool:
    """Hidden files, and those that operating systems and open spreadsheets leave behind."""
    return path.name.startswith((".", "~$")) or path.name.lower() in _SYSTEM_NAMES


def entries(folder: Path) -> list[Path]:
    with reading(folder):
        return sorted((path for path in folder.iterdir() if not is_stray(path)), key=lambda path: natural(path.name))


def subfolders(folder: Path) -> dict[str, Path]:
    """By their names in lower case."""
    return {path.name.lower(): path for path in entries(folder) if path.is_dir()}


def walk(folder: Path) -> list[Path]:
    """Every file below `folder`. Links are followed, unless they lead back up."""
    found: list[Path] = []

    def visit(place: Path, above: tuple[Path, ...]) -> None:
        if len(above) > DEEPEST_FOLDERS:
            raise DataError(f"{place} is nested more than {DEEPEST_FOLDERS} folders deep, which is the limit.")
        for path in entries(place):
            if not path.is_dir():
                found.append(path)
            elif (real := path.resolve()) not in above:
                visit(path, (*above, real))
        if len(found) > MOST_FILES:
            raise DataError(f"{folder} holds more than the limit of {MOST_FILES:,} files.")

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


def unread_tables(folder: Path, unread: Iterable[Path]) -> list[str]:
    """A warning if any of these files looks like a table, since it may be a whole site."""
    names = [printable(str(f.relative_to(folder))) for f in unread if _LIKE_A_TABLE.fullmatch(f.name) and f.is_file()]
    advice = "To use one, save it as CSV, TSV, Parquet or xlsx beside the files that are read."
    return [f"{folder}: left out what may be {counted(len(names), 'table')}: {some(names, 20)}. {advice}"] * bool(names)


def unread_in(paths: Iterable[Path | None], suffixes: Collection[str]) -> list[str]:
    """Warnings of the tables that `find_files` passes over in those of `paths` that are folders."""
    given = [path for path in paths if path is not None]
    read = {file for path in given for file in find_files(path, suffixes)}
    folders = [path for path in given if path.is_dir()]
    return [text for path in folders for text in unread_tables(path, (f for f in entries(path) if f not in read))]


def site_names(paths: list[Path]) -> list[str]:
    """Each file's stem, or as much more of its path as tells the files apart."""
    spellings = (
        [path.stem for path in paths],
        [path.parent.name for path in paths],
        [path.name for path in paths],
        [f"{path.parent.name}/{path.name}" for path in paths],
    )
    names = next((names for names in spellings if len(set(names)) == len(paths)), [str(path) for path in paths])
    return [printable(name) for name in names]


def printable(name: str) -> str:
    """A file's name may hold bytes that are no letters, which could not be written down."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def check_size(path: Path, limit: int) -> None:
    if path.stat().st_size > limit:
        raise DataError(f"{path} is over the limit of {limit >> 30} GiB for a file of its kind. Split it.")


def read_text(path: Path, encoding: str | None = None, limit: int = LARGEST_TEXT) -> tuple[str, str]:
    """The text, and the encoding that it was in."""
    from bs4.dammit import UnicodeDammit

    with reading(path):
        check_size(path, limit)
        content = path.read_bytes()
    try:
        if encoding is not None or not content:
            return content.decode(encoding or "utf-8").removeprefix("\ufeff"), encoding or "utf-8"
    except UnicodeError as failure:
        raise DataError(f"{path} is not {encoding}, as data.encoding says: {failure}.") from None
    # Statistical guessers take a few Western accents in a table of numbers for Czech or Chinese.
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if not decoded.original_encoding or text.count("\0", 0, 4000) * 10 > min(len(text), 4000):
        raise DataError(f"{path} does not look like text. If it is, save it as UTF-8 or name its data.encoding.")
    return text, decoded.original_encoding


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, limit=LARGEST_JSON)[0])
    except RecursionError:
        raise DataError(f"{path} is nested too deeply to be data.") from None
    except ValueError as failure:
        raise DataError(f"{path} is not valid JSON: {failure}.") from None


def some(items: Iterable[object], most: int = 5) -> str:
    """The first few, for a message."""
    listed = list(items)
    shown = ", ".join(text if len(text := str(item)) <= 80 else f"{text[:77]}..." for item in listed[:most])
    return shown if len(listed) <= most else f"{shown} and {len(listed) - most:,} more"


def quoted(text: str) -> str:
    return json.dumps(text if len(text) <= 60 else f"{text[:57]}...", ensure_ascii=False)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
