"""Loading `file.py:thing`, the way an experiment names the user's own code."""

import hashlib
import importlib.util
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fedkeel.core.imports import Importer
from fedkeel.core.options import nearest
from fedkeel.errors import ExperimentError, blame

GIVEN = "python"
"""The name of what was passed as a Python object, and so cannot be written down."""


class GivenObject(str):
    """An object in the place of a `file.py:thing`. It is written, shown and compared as `python:name`."""

    thing: Any

    @classmethod
    def of(cls, thing: Any, name: str = "") -> "GivenObject":
        named = thing.func if isinstance(thing, partial) else thing
        given = cls(f"{GIVEN}:{name or getattr(named, '__name__', type(named).__name__)}")
        given.thing = thing
        return given

    def __deepcopy__(self, memo: Any) -> "GivenObject":
        return self


def is_reference(name: str) -> bool:
    return ".py:" in name or name.endswith(".py")


def _split(reference: str) -> tuple[Path, str]:
    file, _, thing = reference.rpartition(":")
    if not file.endswith(".py") or not thing:
        raise ExperimentError(f'"{reference}" should name a file and something in it, as in "file.py:thing".')
    return Path(file), thing


def resolve(reference: str, folder: Path) -> str:
    """The reference with its path made absolute."""
    file, thing = _split(reference)
    return f"{(folder / file.expanduser()).resolve()}:{thing}"


def short_names(paths: Iterable[Path]) -> dict[Path, str]:
    """A name for each that survives moving them all: its own, or its path from the folder above all of that name."""
    by_name = defaultdict(set)
    for path in paths:
        by_name[path.name].add(path)
    return {
        path: path.relative_to(os.path.commonpath([each.parent for each in alike])).as_posix()
        for alike in by_name.values()
        for path in alike
    }


@dataclass
class UserCode:
    """Runs each of one experiment's files once, and remembers them so that the run can keep a copy.

    Attributes:
        sources: The bytes of each file that was run, and of the files beside it that it imports anywhere.
        already_imported: The modules among those that run as the calling program has them in memory.
        read: Gives each file's bytes before it runs, and may refuse to.
    """

    sources: dict[Path, bytes] = field(default_factory=dict)
    already_imported: set[str] = field(default_factory=set)
    read: Callable[[Path], bytes] = field(default_factory=lambda: Path.read_bytes)
    _namespaces: dict[Path, dict[str, Any]] = field(default_factory=dict)
    _importers: dict[Path, Importer] = field(default_factory=dict)
    _imported: dict[Path, set[Path]] = field(default_factory=dict)

    def hashes(self, reference: str | None = None) -> dict[Path, str]:
        """Of the files that have been run so far: all, or the one that `reference` names and those that it imports."""
        files = set(self.sources)
        if reference is not None:
            files &= self._imported.get(_split(reference)[0], set())
        return {path: hashlib.sha256(self.sources[path]).hexdigest() for path in sorted(files)}

    def load(self, reference: str) -> Any:
        if isinstance(reference, GivenObject):
            return reference.thing
        file, thing = _split(reference)
        if file not in self._namespaces:
            self._namespaces[file] = self._execute(file)
        namespace = self._namespaces[file]
        if not callable(namespace.get(thing)):
            defined = [name for name, value in namespace.items() if callable(value)]
            raise ExperimentError(f"{file} defines no function or class {thing}.{nearest(thing, defined)}")
        return namespace[thing]

    def namespace(self, reference: str) -> dict[str, Any]:
        """The global variables of the file that `reference` names, once it has been loaded."""
        return self._namespaces.get(_split(reference)[0], {})

    def _execute(self, file: Path) -> dict[str, Any]:
        try:
            source = self.sources[file] if file in self.sources else self.read(file)
        except OSError as failure:
            raise ExperimentError(f"Cannot read {file}: {failure.strerror}.") from None
        name = f"fedkeel_user_{hashlib.sha256(bytes(file) + source).hexdigest()[:16]}"
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        # Dataclasses look their module up by name to read annotations.
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        self.sources[file] = source
        if file.parent not in self._importers:
            self._importers[file.parent] = Importer(file.parent, self.sources, self.read)
        importer = self._importers[file.parent]
        with blame(ExperimentError, f"Running {file} failed"):
            module, self._imported[file] = importer.load(file, module)
        self.already_imported |= importer.already_imported
        return vars(module)
