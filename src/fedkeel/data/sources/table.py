"""Rows from the user's spreadsheets, and the published sets that come as such."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedkeel.core.options import File, IgnoredOption, OptionError
from fedkeel.core.phrases import some
from fedkeel.data.agreement import Agreement, Ask, Warn
from fedkeel.data.download import Published, fetch, find
from fedkeel.data.files import composed, site_names, spelt_as
from fedkeel.data.labels import Value
from fedkeel.data.local import LocalData
from fedkeel.data.partitions import Iid
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.source import Reading, RowSource, Source
from fedkeel.data.tables.finding import find_tables
from fedkeel.data.tables.format import ColumnKeys, FileKeys
from fedkeel.data.tables.loading import TableFiles
from fedkeel.data.tables.local import TableData
from fedkeel.data.tables.readers import kind_of, read_sheet
from fedkeel.data.tables.simulation import open_tables
from fedkeel.data.words import fold_name

_KINDS_OF_FILE = {"separator": {"text"}, "encoding": {"text"}, "sheet": {"workbook"}, "columns": {"text", "workbook"}}
_TEST = re.compile(r"(?<![^\W\d_])test(?![^\W\d_])", re.IGNORECASE)
_SPLIT = re.compile(r"[-_. ]*(?<![^\W\d_])(train|test)(ing)?(?![^\W\d_])[-_. ]*", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Table(RowSource, FileKeys, ColumnKeys):
    """Your own CSV, TSV, Parquet or xlsx files: one for each client, or with a client column.

    Args:
        path: A file, a pattern, or a folder of `.csv`, `.tsv`, `.tab`, `.data`, `.parquet`, `.pq`, `.xlsx` and
            `.xlsm` files. Other tables in the folder, such as `.xls`, are left out with a warning.
        test_path: Test files, likewise. One with the stem of a training file belongs to that client, and so does
            `a_test` to `a_train`.
    """

    name = "table"
    default_model = {"name": "mlp", "hidden": [64]}  # noqa: RUF012

    path: File
    test_path: File | None = None

    is_stated = ColumnKeys.is_stated

    def check(self) -> None:
        ColumnKeys.check(self)
        FileKeys.check(self)

    def files(self, remarks: Remarks) -> tuple[list[Path], list[Path]]:
        """Those to train on, and those to test on."""
        files, tests = find_tables(self.path, self.test_path, remarks)
        if not files:
            raise OptionError("data.test_path", "names every file of data.path, which leaves none to train on.")
        return files, tests

    def kind(self) -> type[TableData]:
        return TableData

    def open(self, reading: Reading) -> TableData:
        remarks = Remarks()
        files, tests = self.files(remarks)
        return self.open_files(files, site_names(files), tests, reading, remarks)

    def open_files(
        self, files: list[Path], sites: list[str], tests: list[Path], reading: Reading, remarks: Remarks
    ) -> TableData:
        # A site may have been sent the keys for another's kind of file, and names its files as it likes.
        if reading.site is None:
            self._check_files(files, tests, remarks)
        format = self.format()
        sheets = (read_sheet(file, format, [*map(fold_name, self.targets)], remarks) for file in (*files, *tests))
        return open_tables(self, reading, remarks, TableFiles(format, sheets, sites, paired(site_names(tests), sites)))

    def _check_files(self, files: list[Path], tests: list[Path], remarks: Remarks) -> None:
        kinds = {kind_of(file) for file in (*files, *tests)}
        for key, users in _KINDS_OF_FILE.items():
            if getattr(self, key) is not None and not kinds & users:
                raise IgnoredOption(f"data.{key}", f"would be ignored: it does not apply to {files[0].suffix} files.")
        if held_out := [file for file in files if _TEST.search(file.name)]:
            remarks.warnings.append(
                f'Files with "test" in their names are trained on: {some(held_out)}. '
                "If they are for testing, name them in data.test_path."
            )

    def site_files(self) -> dict[str, dict[str, Path]] | None:
        if self.client:
            return None
        files, tests = self.files(Remarks())
        if len(files) == 1:
            return None
        by_site = {site: {"path": file} for site, file in zip(site_names(files), files, strict=True)}
        own = dict(zip(paired(site_names(tests), list(by_site)), tests, strict=True))
        if own and own.keys() != by_site.keys():
            raise OptionError("data.test_path", "should have a file for each site: no site sees another's rows.")
        return {site: paths | ({"test_path": own[site]} if own else {}) for site, paths in by_site.items()}


def paired(tests: list[str], sites: list[str]) -> list[str]:
    """Each test file's name, or its site's where they differ as a_test and a_train do."""
    tests = spelt_as(tests, sites)
    bare = {_SPLIT.sub("", composed(site)): site for site in sites}
    if not 1 < len(bare) == len(sites):
        return tests
    return [name if name in sites else bare.get(_SPLIT.sub("", composed(name)), name) for name in tests]


_HOSPITALS = {
    "cleveland": "2d91a8ff69cfd9616aa47b59d6f843db",
    "hungarian": "22e96bee155b5973568101c93b3705f6",
    "switzerland": "9a87f7577310b3917730d06ba9349e20",
    "va": "4249d03ca7711e84f4444768c9426170",
}
_HEART = Published(
    "https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease/",
    {f"processed.{hospital}.data": checksum for hospital, checksum in _HOSPITALS.items()},
)
_HEART_COLUMNS = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"
_HEART_BOUNDS: dict[str, list[float | str]] = {
    "age": [30, 80],
    "trestbps": [90, 180],
    "chol": [100, 400],
    "thalach": [70, 200],
    "oldpeak": [-2, 4],
    "ca": [-3, 3],
}
"""Round figures for adults who are sent for an exercise test. No depression and no vessel lie at or near the middle."""
_HEART_CATEGORIES: dict[str, list[Value]] = {
    **{name: [0, 1] for name in ("sex", "fbs", "exang")},
    "cp": [1, 2, 3, 4],
    "restecg": [0, 1, 2],
    "slope": [1, 2, 3],
    "thal": [3, 6, 7],
}
"""The codes that the data set's description lists."""


@dataclass(frozen=True, kw_only=True)
class Heart(RowSource):
    """UCI Heart Disease: 920 patients of four hospitals, with disease or none.

    Args:
        path: A folder with the four `processed.*.data` files. Without it they are downloaded once.
        stated: Scale each column by a fixed, plausible range, and fit nothing to the rows. Row-level privacy sets it.
    """

    name = "heart"
    default_model = {"name": "linear"}  # noqa: RUF012

    path: File | None = None
    stated: bool | None = None

    @property
    def is_stated(self) -> bool:
        return bool(self.stated)

    def files(self) -> dict[str, Path]:
        folder = self.path or fetch(self.name, _HEART)
        return {hospital: find(folder, name) for hospital, name in zip(_HOSPITALS, _HEART.checksums, strict=True)}

    def site_files(self) -> dict[str, dict[str, Path]]:
        return {site: {"path": file} for site, file in self.files().items()}

    def kind(self) -> type[TableData]:
        return TableData

    def open(self, reading: Reading) -> TableData:
        if reading.site is not None:
            return self.table().open(reading)
        files = self.files()
        return self.table().open_files(list(files.values()), list(files), [], reading, Remarks())

    def agree(self, ask: Ask, warn: Warn) -> Agreement:
        return self.table().agree(ask, warn)

    def table(self) -> Table:
        return Table(
            path=self.path or Path(),
            columns=_HEART_COLUMNS.split(),
            target="num",
            labels={"none": [0], "disease": [1, 2, 3, 4]},
            categorical=["cp", "restecg", "slope", "thal"],
            # Nobody's cholesterol or blood pressure is 0: two hospitals write that for "not measured".
            missing_in={"chol": [0], "trestbps": [0]},
            bounds=_HEART_BOUNDS if self.stated else None,
            categories=_HEART_CATEGORIES if self.stated else None,
            test_fraction=self.test_fraction,
            validation_fraction=self.validation_fraction,
        )


_ADULT = Published(
    "https://archive.ics.uci.edu/ml/machine-learning-databases/adult/",
    {"adult.data": "5d7c39d7b8804f071cdd1f2a7c460872", "adult.test": "35238206dfdf7f1fe215bbb874adecdc"},
)
_ADULT_COLUMNS = (
    "age workclass fnlwgt education education-num marital-status occupation relationship race sex capital-gain "
    "capital-loss hours-per-week native-country income"
)


@dataclass(frozen=True, kw_only=True)
class Adult(RowSource):
    """UCI Adult: 48,842 people of a census, with an income over $50,000 or not.

    Args:
        path: A folder with `adult.data` and `adult.test`. Without it they are downloaded once.
        group: The column by whose values scores are also given.
    """

    name = "adult"
    default_model = {"name": "linear"}  # noqa: RUF012

    path: File | None = None
    group: str = "sex"

    def kind(self) -> type[LocalData[Any]]:
        """It is one file, which only a partition makes clients of."""
        return Source.kind(self)

    def open(self, reading: Reading) -> TableData:
        folder = self.path or fetch(self.name, _ADULT)
        own, test = (find(folder, name) for name in _ADULT.checksums)
        table = Table(
            path=folder,
            columns=_ADULT_COLUMNS.split(),
            target="income",
            group=self.group,
            # A sampling weight, which says nothing about the person.
            drop=["fnlwgt"],
            test_fraction=self.test_fraction,
            validation_fraction=self.validation_fraction,
        )
        if reading.partition is None:
            reading = replace(reading, partition=Iid())
        return table.open_files([own], ["adult"], [test], reading, Remarks())
