"""Rows from an `.npz` file."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedkeel.core.arrays import Ints
from fedkeel.core.options import File
from fedkeel.core.phrases import printable
from fedkeel.data.examples import check_alike, tensor_examples
from fedkeel.data.federation import RawData
from fedkeel.data.groups import Groups
from fedkeel.data.npz import read_npz
from fedkeel.data.source import Reading, RowSource
from fedkeel.data.words import positions_in
from fedkeel.errors import DataError


@dataclass(frozen=True, kw_only=True)
class Arrays(RowSource):
    """An .npz with x and y, and optionally client, group, x_test, y_test, client_test and group_test.

    Args:
        path: The file. Floats are used as they are, and an integer y means classes.
    """

    name = "arrays"
    path: File

    def read(self, reading: Reading) -> RawData:
        optional = "client", "group", "x_test", "y_test", "client_test", "group_test"
        arrays = read_npz(self.path, ("x", "y"), optional)
        for name, partner in (
            ("x_test", "y_test"),
            ("y_test", "x_test"),
            ("client_test", "x_test"),
            ("client_test", "client"),
            ("group_test", "x_test"),
            ("group_test", "group"),
            *([("x_test", "group_test")] if "group" in arrays else []),
        ):
            if name in arrays and partner not in arrays:
                raise DataError(f"{self.path} has {name} but no {partner}.")
        raw = RawData(tensor_examples(arrays["x"], arrays["y"], str(self.path)))
        if "x_test" in arrays:
            test = tensor_examples(arrays["x_test"], arrays["y_test"], str(self.path), ("x_test", "y_test"))
            check_alike([raw.examples, test], ["x and y", f"x_test and y_test in {self.path}"])
            raw = replace(raw, test=test)
        if "client" in arrays:
            ids, owner = self._ids(arrays, "client", len(raw.examples))
            raw = replace(raw, ids=ids, owner=owner)
        if "client_test" in arrays:
            test_ids, test_owner = self._ids(arrays, "client_test", len(arrays["x_test"]))
            if ((client := positions_in(raw.ids, test_ids)) < 0).any():
                stranger = test_ids[client.argmin()]
                raise DataError(f"{self.path}: client_test names {stranger}, which has no training rows.")
            raw = replace(raw, test_owner=client[test_owner])
        if "group" in arrays:
            own = self._ids(arrays, "group", len(raw.examples))
            tested = raw.test and self._ids(arrays, "group_test", len(raw.test))
            raw = replace(raw, groups=Groups.joined(own, tested or None))
        return raw

    def _ids(self, arrays: dict[str, Any], name: str, rows: int) -> tuple[list[str], Ints]:
        """The different ids in order, and which each row has."""
        column = arrays[name]
        if column.shape not in ((rows,), (rows, 1)):
            raise DataError(
                f"{self.path}: {name} should have one id for each of {rows} rows, not {list(column.shape)}."
            )
        if column.dtype.kind == "f":
            is_id = (np.abs(column.astype(np.float64)) < 2**53) & (column == np.round(column))
            if len(unusable := np.flatnonzero(~is_id)):
                raise DataError(f"{self.path}: row {unusable[0]} of {name} is {column[unusable[0]]}, which is no id.")
            column = column.astype(np.int64)
        ids, owner = np.unique(column.reshape(-1), return_inverse=True)
        return [
            printable(i.decode(errors="surrogateescape") if isinstance(i, bytes) else i) for i in ids.tolist()
        ], owner
