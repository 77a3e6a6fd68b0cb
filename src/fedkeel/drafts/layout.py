"""What kind of data a path holds, and which part of it is for testing."""

import re
from pathlib import Path
from typing import Any

from fedkeel.data import hub, leaf
from fedkeel.data.files import entries, find_files, read_json, read_text, some, subfolders, walk
from fedkeel.data.images.folders import is_image
from fedkeel.data.tables.format import SUFFIXES
from fedkeel.errors import DataError


def recognise(path: Path) -> dict[str, Any]:
    """The keys of `[data]` that say what to read."""
    if not path.is_dir():
        return _files(path, find_files(path, ()))
    if hub.is_saved(path):
        return {"name": "huggingface", "path": path}
    folders = subfolders(path)
    if train := folders.get("train") or folders.get("training"):
        found = recognise(train)
        if found["name"] == "images" or (found["name"] == "leaf" and train.name.lower() == "train"):
            return {"name": found["name"], "path": path}
        tests = (folders.get(name) for name in ("test", "testing", "validation", "val", "valid"))
        if (test := next(filter(None, tests), None)) and "test_path" not in found:
            found["test_path"] = recognise(test)["path"]
        return found
    files = [file for file in entries(path) if file.is_file()]
    if any(file.name.startswith("train-images") and "idx3" in file.name for file in files):
        return {"name": "mnist", "path": path}
    below = walk(path)
    tables = [file for file in files if file.suffix.lower() in SUFFIXES]
    if sum(is_image(file) and file.parent != path for file in below) > len(tables):
        return {"name": "images", "path": path}
    if tables:
        return _tables(path, tables, [file for file in files if file.suffix.lower() == ".test"])
    for suffix in (".json", ".npz", ".txt"):
        if found_here := [file for file in files if file.suffix.lower() == suffix]:
            return _files(found_here[0] if len(found_here) == 1 else path / f"*{found_here[0].suffix}", found_here)
    if nested := [file for file in below if file.suffix.lower() in SUFFIXES and file.parent.parent == path]:
        return {"name": "table", "path": path / "*" / f"*{nested[0].suffix}"}
    raise DataError(
        f"{path} holds nothing that fedkeel reads: tables ({', '.join(SUFFIXES)}), folders of images, "
        "LEAF JSON, text by speaker, an .npz, or a saved Hugging Face data set."
    )


def _files(path: Path, files: list[Path]) -> dict[str, Any]:
    first, suffix = files[0], files[0].suffix.lower()
    if is_image(first):
        raise DataError(f"{first} is an image. Name the folder that holds a folder for each site or class.")
    if suffix == ".npz" and len(files) > 1:
        raise DataError(f"{path} matches several .npz files: {some(file.name for file in files)}. Name one.")
    if suffix == ".json":
        return {"name": "leaf" if leaf.is_leaf(read_json(first)) else "text", "path": path}
    if suffix == ".txt" and len(files) > 1 and "\t" not in read_text(first)[0].partition("\n")[0].strip():
        return {"name": "text", "path": path}
    return {"name": "arrays" if suffix == ".npz" else "table", "path": path}


def _tables(folder: Path, tables: list[Path], ending_in_test: list[Path]) -> dict[str, Any]:
    named = [file for file in tables if "test" in re.split(r"[^a-z]+", file.stem.lower())]
    tests, own = [*ending_in_test, *named], [file for file in tables if file not in named]
    if not tests or not own:
        return {"name": "table", "path": tables[0] if len(tables) == 1 else _pattern(folder, tables)}
    test_path = tests[0] if len(tests) == 1 else folder / "*[Tt][Ee][Ss][Tt]*"
    if len(tests) > 1 and set(find_files(test_path, ())) != set(tests):
        raise DataError(f"{folder} mixes test files with others. Put them in folders called train and test.")
    return {"name": "table", "path": own[0] if len(own) == 1 else folder, "test_path": test_path}


def _pattern(folder: Path, files: list[Path]) -> Path:
    suffixes = {file.suffix for file in files}
    return folder / f"*{suffixes.pop()}" if len(suffixes) == 1 else folder
