"""Rows from a Hugging Face data set: a table, images or texts."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any

from fedkeel.core.options import File, IgnoredOption, OptionError, keys_of, nearest
from fedkeel.core.phrases import quoted, some
from fedkeel.data import hub
from fedkeel.data.images.keys import ImageKeys
from fedkeel.data.images.local import ImageData
from fedkeel.data.labelled import LabelledData
from fedkeel.data.leaf import Users, check_targets
from fedkeel.data.local import LocalData
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.source import Reading, RowSource
from fedkeel.data.tables.format import ColumnKeys
from fedkeel.data.tables.loading import TableFiles
from fedkeel.data.tables.local import TableData
from fedkeel.data.tables.sheet import from_arrow
from fedkeel.data.tables.simulation import open_tables
from fedkeel.data.words import fold_name
from fedkeel.errors import DataError

_TABLE_KEYS = (
    "group",
    "subject",
    "time",
    "task",
    "standardize_target",
    "drop",
    "categorical",
    "missing",
    "not_missing",
    "missing_in",
    "stated",
    "bounds",
    "categories",
)


@dataclass(frozen=True, kw_only=True)
class HuggingFace(RowSource, ImageKeys, ColumnKeys):
    """A Hugging Face data set of tables, images or texts, from a folder or by name. It needs the datasets extra.

    Args:
        path: A folder from `save_to_disk`, or of data files. It is read without any network call.
        dataset: Instead of `path`, a name on the Hub, which is downloaded.
        subset: The data set's configuration.
        split: The split to train on.
        test_split: The split to test on. By default it is `test`, if there is one and no `test_fraction`.
        input: The column of images or texts to learn from. By default it is the image column, and without one the
            data set is a table. A target that is an image is a mask.
    """

    name = "huggingface"
    path: File | None = None
    dataset: str | None = None
    subset: str | None = None
    split: str = "train"
    test_split: str | None = None
    input: str | None = None

    is_stated = ColumnKeys.is_stated

    def check(self) -> None:
        ColumnKeys.check(self)
        ImageKeys.check(self)
        if (self.path is None) == (self.dataset is None):
            raise OptionError("path", "or else dataset should say where the data is: in a folder, or on the Hub.")
        if self.subset is not None and self.path is not None and hub.is_saved(self.path):
            raise IgnoredOption("subset", "would be ignored: a folder from save_to_disk has only one.")

    def kind(self) -> type[LocalData[Any]]:
        """Across sites, images need their size in the keys, and texts their column."""
        if self.dataset is not None:
            advice = "each site reads a folder of its own. Use save_to_disk, and give that folder as data.path"
            raise OptionError("data.dataset", f"cannot be used across sites: {advice}.")
        if self.channels or self.size or self.tile or self.augment:
            return ImageData
        return TableData if self.input is None else LabelledData

    def open(self, reading: Reading) -> LocalData[Any]:
        splits = self._splits()
        first = next(iter(splits.values()))
        images = [name for name in hub.image_columns(first) if fold_name(name) not in map(fold_name, self.targets)]
        if self.input is None and len(images) > 1:
            raise OptionError("data.input", f"is required, to choose among the images {some(images)}.")
        if self.input is None and not images:
            return self._table(splits, reading)
        if not isinstance(self.target, str):
            raise OptionError(
                "data.target", "can list several columns only for a table, and these are images or texts."
            )
        named = {"input": self.input or images[0], "target": self.target, "client": self.client}
        for where, split in splits.items():
            source, target, client = (self._column(split, where, key, name) for key, name in named.items())
        assert source is not None and target is not None
        if source not in images:
            return self._texts(splits, source, target, client, reading)
        self._refuse(_TABLE_KEYS, "images")
        own, *test = (hub.pictures(split, where, source, target, client) for where, split in splits.items())
        return ImageData(self, reading, Remarks(), own, test[0] if test else [])

    def _splits(self) -> dict[str, Any]:
        """The training split and any test split, by the names that messages give them."""
        found = hub.open_splits(self.path, self.dataset, self.subset)
        usual = "test" if "test" in found and self.split != "test" and self.test_fraction is None else None
        chosen = {}
        for key, name in (("split", self.split), ("test_split", self.test_split or usual)):
            if name is not None and name not in found:
                raise OptionError(f"data.{key}", f"cannot be {quoted(name)}. The splits are: {', '.join(found)}.")
            if name is not None:
                chosen[where := f"{self.path or self.dataset} (split {name})"] = found[name]
                if not len(found[name]):
                    raise DataError(f"{where} has no rows.")
        return chosen

    def _column(self, split: Any, where: str, key: str, name: str | None) -> str | None:
        names: dict[str, str] = {fold_name(column): column for column in split.column_names}
        if name is not None and fold_name(name) not in names:
            known = f"{nearest(name, names)} Its columns are: {some(names.values(), 30)}."
            raise DataError(f"{where} has no column {quoted(name)}, which data.{key} names.{known}")
        return None if name is None else names[fold_name(name)]

    def _refuse(self, keys: Collection[str], what: str) -> None:
        for field in fields(self):
            default = field.default_factory() if callable(field.default_factory) else field.default
            if field.name in keys and getattr(self, field.name) != default:
                raise IgnoredOption(f"data.{field.name}", f"would be ignored: this data set is read as {what}.")

    def _table(self, splits: dict[str, Any], reading: Reading) -> TableData:
        self._refuse(keys_of(ImageKeys), "a table")
        remarks = Remarks()
        sheets = (
            from_arrow(where, hub.as_table(split, split.column_names), remarks) for where, split in splits.items()
        )
        return open_tables(self, reading, remarks, TableFiles(self.format(), sheets, None, list(splits)[1:]))

    def _texts(
        self, splits: dict[str, Any], source: str, target: str, client: str | None, reading: Reading
    ) -> LabelledData:
        self._refuse((*_TABLE_KEYS, "labels", *keys_of(ImageKeys)), "texts")
        held = []
        for where, split in splits.items():
            if getattr(split.features[source], "dtype", "") not in ("string", "large_string"):
                raise OptionError("data.input", f"names {quoted(source)}, which holds neither images nor texts.")
            y: list[Any] = hub.words(split, target, where)
            if str(getattr(split.features[target], "dtype", "")).startswith("float"):
                y = check_targets([float(value) for value in y], where)
            held.append(Users(hub.words(split, client, where) if client else [], hub.words(split, source, where), y))
        return LabelledData(self, reading, held[0], held[1] if held[1:] else None, None)
