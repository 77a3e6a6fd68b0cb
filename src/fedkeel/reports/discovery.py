"""Finding the runs under some folders, and what a comparison among them concluded."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fedkeel.data.words import in_order
from fedkeel.errors import Error, RunFolderError
from fedkeel.reports.recorded import Groups, Recorded
from fedkeel.storage.folder import RunFolder
from fedkeel.storage.marks import read_mark

MOST_CURVES, MOST_RUNS = 20, 400

_SEED = re.compile(r"seed-[0-9]+")


def _runs_under(path: Path, depth: int) -> Iterator[Path]:
    if not (path.is_dir() and os.access(path, os.R_OK | os.X_OK)):
        return
    folder = RunFolder(path)
    # An experiment alone does not make a run: users keep theirs under that name too.
    if folder.summary.exists() or folder.metrics.exists() or folder.checkpoint.exists():
        yield path.resolve()
    elif depth:
        for name in in_order(child.name for child in path.iterdir()):
            yield from _runs_under(path / name, depth - 1)


def read_comparison(folders: Sequence[Path]) -> dict[str, Any]:
    """Empty unless this is one finished comparison. Its runs can be shown without it."""
    try:
        summary = json.loads((folders[0] / "comparison.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return summary if len(folders) == 1 and isinstance(summary, dict) and summary.get("status") == "finished" else {}


def find_runs(folders: Sequence[Path], comparison: dict[str, Any]) -> Groups:
    """Each folder is a run, or has runs up to two levels down. Those called `seed-N` go by their parent's name."""
    found: dict[Path, None] = {}
    for folder in folders:
        if not folder.exists():
            raise RunFolderError(f"There is no run folder {folder}.")
        if (folder / "sweep.json").is_file():
            raise RunFolderError(f"{folder} holds a sweep. Name the folder of one of its columns, which lie within it.")
        if not (inside := dict.fromkeys(_runs_under(folder, 2))):
            raise RunFolderError(f"{folder} is not a run folder, and holds none.")
        found |= inside
    # A comparison has an order of its own, and may have left out runs of an earlier attempt in its folder.
    listed = [run["folder"] for variant in comparison.get("variants", {}).values() for run in variant["runs"]]
    paths = [path for name in listed if (path := (folders[0] / name).resolve()) in found] or list(found)
    homes: dict[Path, list[Path]] = {}
    for path in paths:
        homes.setdefault(path.parent if _SEED.fullmatch(path.name) else path, []).append(path)
    if len(homes) > MOST_CURVES or len(paths) > MOST_RUNS:
        raise Error(
            f"A page has room for {MOST_CURVES} curves from {MOST_RUNS} runs, and these would be {len(homes):,} from "
            f"{len(paths):,}. Name fewer folders."
        )
    top = os.path.commonpath([home.parent for home in homes])
    return {
        home.relative_to(top).as_posix(): [Recorded(path, read_mark(home)) for path in own]
        for home, own in homes.items()
    }
