"""Finding the `.py` files that an experiment needs, by reading them and without executing them."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedkeel.errors import ExperimentError

_IMPORTERS = "import_module", "__import__"


def sources_of(references: Iterable[str]) -> dict[Path, bytes]:
    """The bytes of each file that is named, and of the files beside it that it imports, directly or not."""
    sources: dict[Path, bytes] = {}
    for reference in references:
        named = Path(reference.rpartition(":")[0])
        waiting, seen = [named], {named}
        while waiting:
            file = waiting.pop()
            sources[file], tree = _read(file)
            imported = set(_imported_files(tree, file, named.parent)) - seen
            waiting += sorted(imported)
            seen |= imported
    return sources


def _read(file: Path) -> tuple[bytes, ast.Module]:
    try:
        source = file.read_bytes()
        return source, ast.parse(source)
    except OSError as failure:
        raise ExperimentError(f"Cannot read {file}: {failure.strerror}.") from None
    except (SyntaxError, ValueError, RecursionError) as failure:
        raise ExperimentError(f"{file} is not valid Python: {failure}.") from None


def _imported_files(tree: ast.Module, file: Path, root: Path) -> Iterator[Path]:
    """`root` is the folder that is on the import path when the file runs."""
    for level, name in _imports(tree):
        place = root if level == 0 else file.parents[min(level, len(file.parents)) - 1]
        if not place.is_relative_to(root):
            continue
        # Importing a.b.c also runs a and a.b.
        for part in filter(str.isidentifier, name.split(".")):
            place = place / part
            yield from (found for found in (place / "__init__.py", place.with_suffix(".py")) if found.is_file())


def _imports(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """The number of leading dots and the name of everything that may be a module."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from ((0, alias.name) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                yield from ((level, f"{module or ''}.{alias.name}") for alias in names)
            case ast.Call(
                func=ast.Name(id=function) | ast.Attribute(attr=function), args=[ast.Constant(value=str(name)), *_]
            ) if function in _IMPORTERS:
                yield 0, name
