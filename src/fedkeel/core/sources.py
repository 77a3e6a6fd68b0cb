"""Finding the `.py` files that an experiment needs, by reading them and without executing them."""

import ast
from collections.abc import Iterable
from pathlib import Path

from fedkeel.core.imports import imported_files
from fedkeel.errors import ExperimentError


def sources_of(references: Iterable[str]) -> dict[Path, bytes]:
    """The bytes of each file that is named, and of the files beside it that it imports, directly or not."""
    sources: dict[Path, bytes] = {}
    for reference in references:
        named = Path(reference.rpartition(":")[0])
        waiting, seen = [named], {named}
        while waiting:
            file = waiting.pop()
            sources[file], tree = _read(file)
            imported = set(imported_files(tree, file, named.parent)) - seen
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
