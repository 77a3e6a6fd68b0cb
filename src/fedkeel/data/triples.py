"""Clients given in Python as `(x, y, group)`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedkeel.core.arrays import Ints
from fedkeel.data import python
from fedkeel.data.federation import Pool
from fedkeel.data.groups import Groups
from fedkeel.errors import DataError


def is_triple(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 3 and hasattr(value[0], "shape")


def _apart(given: Any, what: str) -> tuple[Any, tuple[list[str], Ints] | None]:
    """The same holdings as pairs, and their groups' names and positions if they have any."""
    if is_triple(given):
        pairs, groups = _apart({"": given}, what)
        return pairs[""], groups
    if not isinstance(given, Mapping | list | tuple):
        return given, None
    held = dict(given.items() if isinstance(given, Mapping) else enumerate(given))
    if not any(map(is_triple, held.values())):
        return given, None
    columns = []
    for name, holding in held.items():
        whose = f"{what} {name}".strip()
        if not is_triple(holding):
            raise DataError(f"{whose} should be (x, y, group), as others are.")
        column = np.asarray(holding[2])
        if column.shape != tuple(holding[0].shape[:1]):
            raise DataError(f"{whose} should have one group for each row, not shape {list(column.shape)}.")
        # So that one client's 1.0 is another's 1.
        columns.append((column.astype(np.float64) if column.dtype.kind in "biuf" else column).astype(str))
    names, positions = np.unique(np.concatenate(columns), return_inverse=True)
    pairs = {name: tuple(holding[:2]) for name, holding in held.items()}
    return pairs, ([name.removesuffix(".0") for name in names.tolist()], positions)


def pool_of(clients: Any, test: Any) -> Pool:
    """As `python.pool_of`, for pairs or triples."""
    (clients, groups), (test, test_groups) = _apart(clients, "Client"), _apart(test, "The test set")
    if test is not None and (groups is None) != (test_groups is None):
        raise DataError("The clients and the test set should both be (x, y, group), or neither.")
    pool = python.pool_of(clients, test)
    return pool if groups is None else replace(pool, groups=Groups.joined(groups, test_groups))
