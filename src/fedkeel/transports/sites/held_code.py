"""The `.py` files that a site may execute: those whose hashes it holds, and its own loader."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fedkeel.core.sources import sources_of
from fedkeel.errors import Error
from fedkeel.transports.sites.envelope import digest

HASHES_FILE = "code.sha256"

_LOADER_KEY = "data.name"


class UnheldCode(Error):
    """A file is not one whose hash the site holds."""


def _file(reference: str) -> Path:
    return Path(reference.rpartition(":")[0])


def _shared_files(references: Mapping[str, str]) -> dict[str, dict[Path, bytes]]:
    """By key, the files that it leads to. The loader's is the site's own affair, even if it defines more."""
    loader = _file(references[_LOADER_KEY]) if _LOADER_KEY in references else None
    return {
        key: {path: source for path, source in sources_of([reference]).items() if path != loader}
        for key, reference in references.items()
        if key != _LOADER_KEY
    }


def hashes_of(references: Mapping[str, str]) -> dict[Path, str]:
    """Of the files as they are now. `references` has each `file.py:thing` of an experiment, by its key."""
    return {path: digest(source) for files in _shared_files(references).values() for path, source in files.items()}


def write_hashes(path: Path, hashes: Mapping[Path, str]) -> None:
    """As `sha256sum` writes them, so that it can check them too."""
    folder = path.parent.resolve()
    names = {file: file.relative_to(folder) if file.is_relative_to(folder) else file for file in hashes}
    path.write_text("".join(f"{hashes[file]}  {names[file].as_posix()}\n" for file in sorted(hashes)), "utf-8")


def read_hashes(path: Path) -> dict[Path, str]:
    hashes = {}
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if found := re.fullmatch(r"([0-9a-fA-F]{64}) [ *]?([^\0]+)", line.strip()):
            hashes[(path.parent / found[2]).resolve()] = found[1].lower()
        elif line.strip():
            raise Error(f"Line {number} of {path} should be a hash and a path, as sha256sum writes them.")
    return hashes


class HeldCode:
    """Every file that runs is read through `read`, and what runs are the bytes that were checked.

    Args:
        references: Each `file.py:thing` in the site's copy of the experiment, by its key.
        hashes: By default, those of the files as they are now.

    Attributes:
        by_name: Each file and its hash, under the name that a coordinator gives it.
    """

    def __init__(self, references: Mapping[str, str], hashes: Mapping[Path, str] | None) -> None:
        self._hashes = hashes_of(references) if hashes is None else hashes
        self._loader_files = set(sources_of([references[_LOADER_KEY]])) if _LOADER_KEY in references else set()
        self._is_loading = False
        self.by_name: dict[str, tuple[Path, str]] = {}
        for key, files in _shared_files(references).items():
            self._loader_files -= set(files)
            for path, source in files.items():
                self._check(path, source)
                name = f"{key} {path.relative_to(_file(references[key]).parent).as_posix()}"
                self.by_name[name] = path, digest(source)

    @property
    def hashes(self) -> dict[str, str]:
        return {name: held for name, (_, held) in self.by_name.items()}

    @contextmanager
    def loading(self) -> Iterator[None]:
        """While the site reads its rows, its loader may import what it likes."""
        self._is_loading = True
        try:
            yield
        finally:
            self._is_loading = False

    def read(self, path: Path) -> bytes:
        source = path.read_bytes()
        is_own_affair = path in self._loader_files or (self._is_loading and path.resolve() not in self._hashes)
        if not is_own_affair:
            self._check(path, source)
        return source

    def _check(self, path: Path, source: bytes) -> None:
        if (held := self._hashes.get(path.resolve())) != digest(source):
            found = "has no hash" if held is None else "does not match its hash"
            raise UnheldCode(
                f"{path} {found} in {HASHES_FILE}, so this site does not run it. If you have read it and agree, put "
                f"the line that sha256sum prints for it there, and restart the site."
            )
