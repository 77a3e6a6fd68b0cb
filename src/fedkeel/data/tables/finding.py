"""Which of the user's files are tables to read, and which look like tables but are left out."""

import re
from collections.abc import Iterable
from pathlib import Path

from fedkeel.core.phrases import counted, printable, some
from fedkeel.data.files import entries, find_files
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.tables.format import SUFFIXES

_LIKE_A_TABLE = re.compile(
    r"(?!readme|licen[cs]e|notes|citation).*"
    r"\.(csv|tsv|tab|txt|dat|data|test|xls[xmb]?|ods|numbers|parquet|pq|feather|sav|dta|sas7bdat|jsonl)"
    r"(\.(gz|bz2|xz|zip))?",
    re.IGNORECASE,
)


def find_tables(path: Path, test_path: Path | None, remarks: Remarks) -> tuple[list[Path], list[Path]]:
    """The files of `path` that are not for testing, and those that are."""
    tests = dict.fromkeys(find_files(test_path, SUFFIXES) if test_path else [])
    files = [file for file in find_files(path, SUFFIXES) if file not in tests]
    read = {*files, *tests}
    for folder in (given for given in (path, test_path) if given and given.is_dir()):
        warn_of_unread(folder, (file for file in entries(folder) if file not in read), remarks)
    return files, list(tests)


def warn_of_unread(folder: Path, unread: Iterable[Path], remarks: Remarks) -> None:
    """Any of these files that looks like a table may be a whole site."""
    if names := [file.relative_to(folder) for file in unread if _LIKE_A_TABLE.fullmatch(file.name) and file.is_file()]:
        remarks.warnings.append(
            f"{printable(folder)}: left out what may be {counted(len(names), 'table')}: {some(names, 20)}. "
            "To use one, save it as CSV, TSV, Parquet or xlsx beside the files that are read."
        )
