"""Rows from an `.npz` file."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedkeel.core.arrays import Ints
from fedkeel.core.options import File
from fedkeel.core.phrases import printable
from fedkeel.data.examples import check_alike, tensor_examples
from fedkeel.data.federation import Pool
from fedkeel.data.groups import Groups
from fedkeel.data.npz import read_npz
from fedkeel.data.source import Reading, RowSource
from fedkeel.errors import DataError


@dataclass(frozen=True, kw_only=True)
class Arrays(RowSource):
    """An .npz with x and y, and optionally client, group, x_test, y_test, client_test and group_test.

    Args:
        path: The file. Floats are used as they are, and an integer y means classes.
    """

    name = "arrays"
    path: File

    def read(self, reading: Reading) -> Pool:
        optional = "client", "group", "x_test", "y_test", "client_test", "group_test"
        arrays = read_npz(self.path, ("x", "y"), optional)
        for name, partner in (
            ("x_test", "y_test"),
            ("y_test", "x_test"),
            ("client_test", "x_test"),
            ("client_test", "client"),
            ("group_test", "x_test"),
            ("group_test", "group"),
            *[("x_test", "group_test")] * ("group" in arrays),
        ):
            if name in arrays and partner not in arrays:
                raise DataError(f"{self.path} has {name} but no {partner}.")
        pool = Pool(tensor_examples(arrays["x"], arrays["y"], str(self.path)))
        if "x_test" in arrays:
            test = tensor_examples(arrays["x_test"], arrays["y_test"], str(self.path), ("x_test", "y_test"))
            check_alike([pool.examples, test], ["x and y", f"x_test and y_test in {self.path}"])
            pool = replace(pool, test=test)
        if "client" in arrays:
            ids, owner = self._ids(arrays, "client", len(pool.examples))
            pool = replace(pool, ids=ids, owner=owner)
        if "client_test" in arrays:
            test_ids, test_owner = self._ids(arrays, "client_test", len(arrays["x_test"]))
            positions = {name: i for i, name in enumerate(pool.ids)}
            if strangers := [name for name in test_ids if name not in positions]:
                raise DataError(f"{self.path}: client_test names {strangers[0]}, which has no training rows.")
            pool = replace(pool, test_owner=np.array([positions[name] for name in test_ids])[test_owner])
        if "group" in arrays:
            own = self._ids(arrays, "group", len(pool.examples))
            tested = pool.test and self._ids(arrays, "group_test", len(pool.test))
            pool = replace(pool, groups=Groups.joined(own, tested or None))
        return pool

    def _ids(self, arrays: dict[str, Any], name: str, rows: int) -> tuple[list[str], Ints]:
        """The different ids in order, and which each row has."""
        column = arrays[name]
        if column.shape not in ((rows,), (rows, 1)):
            raise DataError(
                f"{self.path}: {name} should have one id for each of {rows} rows, not {list(column.shape)}."
            )
        if column.dtype.kind == "f":
            if len(
                unusable := np.flatnonzero(~(np.abs(column.astype(np.float64)) < 2**53) | (column != np.round(column)))
            ):
                raise DataError(f"{self.path}: row {unusable[0]} of {name} is {column[unusable[0]]}, which is no id.")
            column = column.astype(np.int64)
        ids, owner = np.unique(column.reshape(-1), return_inverse=True)
        return [
            printable(i.decode(errors="surrogateescape") if isinstance(i, bytes) else i) for i in ids.tolist()
        ], owner
