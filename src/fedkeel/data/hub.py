"""Opening a data set with Hugging Face's `datasets`, which is an extra."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from fedkeel.core.phrases import install_command, quoted
from fedkeel.data.contents import read_bytes
from fedkeel.data.images.folders import Picture
from fedkeel.errors import DataError, blame

SAVED_MARKERS = ("dataset_dict.json", "state.json")


def is_saved(path: Path) -> bool:
    return any((path / marker).is_file() for marker in SAVED_MARKERS)


@contextmanager
def _library(offline: bool) -> Iterator[Any]:
    try:
        import datasets
    except ImportError:
        raise DataError(f"Hugging Face data sets need an extra: {install_command('datasets')}.") from None
    # Even for a local folder, the library would report each load to a download counter.
    config = datasets.config
    before = config.HF_UPDATE_DOWNLOAD_COUNTS, config.HF_HUB_OFFLINE
    config.HF_UPDATE_DOWNLOAD_COUNTS, config.HF_HUB_OFFLINE = False, offline or config.HF_HUB_OFFLINE
    try:
        yield datasets
    finally:
        config.HF_UPDATE_DOWNLOAD_COUNTS, config.HF_HUB_OFFLINE = before


def open_splits(path: Path | None, name: str | None, subset: str | None) -> dict[str, Any]:
    if path is not None and not path.is_dir():
        raise DataError(f"data.path is {path}, which is not a folder. A data set on the Hub goes in data.dataset.")
    with _library(offline=path is not None) as datasets, blame(DataError, f"Cannot load {path or name}"):
        if path is not None and is_saved(path):
            found = datasets.load_from_disk(str(path))
        else:
            found = datasets.load_dataset(str(path or name), subset)
    return dict(found) if isinstance(found, dict) else {"train": found}


def image_columns(split: Any) -> list[str]:
    return [name for name, feature in split.features.items() if type(feature).__name__ == "Image"]


def label_columns(split: Any) -> list[str]:
    return [name for name, feature in split.features.items() if type(feature).__name__ == "ClassLabel"]


def as_table(split: Any, names: list[str]) -> pa.Table:
    """These columns, with class numbers as the names that the data set gives them. Class -1 is a missing one."""
    import pyarrow.compute as pc

    table: pa.Table = split.select_columns(names).with_format("arrow")[:]
    for name in set(names) & set(label_columns(split)):
        numbers = pc.if_else(pc.less(table[name], 0), None, table[name])
        table = table.set_column(
            table.column_names.index(name), name, pa.array(split.features[name].names).take(numbers)
        )
    return table


def words(split: Any, name: str, where: str) -> list[str]:
    values = as_table(split, [name])[name].to_pylist()
    if None in values:
        raise DataError(f"{where}, row {values.index(None) + 1} has no value in the column {quoted(name)}.")
    return [str(value) for value in values]


def pictures(split: Any, where: str, image: str, target: str, client: str | None) -> list[Picture]:
    arrow = split.with_format("arrow")

    def content(name: str, row: int) -> BinaryIO:
        cell = arrow[row][name][0].as_py() or {}
        return io.BytesIO(cell.get("bytes") or (read_bytes(Path(cell["path"])) if cell.get("path") else b""))

    def picture(
        name: str, row: int, site: str | None = None, label: str | None = None, mask: Picture | None = None
    ) -> Picture:
        return Picture(f"{where}, row {row + 1}, column {quoted(name)}", site, label, mask, partial(content, name, row))

    sites = words(split, client, where) if client else [None] * len(split)
    if target in image_columns(split):
        return [picture(image, row, site, None, picture(target, row)) for row, site in enumerate(sites)]
    return [picture(image, row, *pair) for row, pair in enumerate(zip(sites, words(split, target, where), strict=True))]
