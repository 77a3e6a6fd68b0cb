"""Clients' ids, and finding the clients that an experiment names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkeel.core.arrays import Bools
from fedkeel.core.options import OptionError, nearest

_MOST_IDS_SUGGESTED_FROM = 1000


@dataclass(frozen=True)
class Numbered(Sequence[str]):
    """The ids "0", "1" and so on, without a string in memory for each."""

    size: int

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[str]:
        return map(str, range(self.size))

    def __getitem__(self, position: Any) -> Any:
        numbers = range(self.size)[position]
        return [*map(str, numbers)] if isinstance(numbers, range) else str(numbers)


def named(ids: Sequence[str], names: Sequence[str | int], key: str) -> Bools:
    """Which of the clients the setting `key` names. It must name nobody else."""
    wanted = {str(name) for name in names}
    chosen = np.zeros(len(ids), np.bool_)
    found = {name: position for position, name in enumerate(ids) if name in wanted} if wanted else {}
    if strangers := sorted(wanted - found.keys()):
        suggestion = nearest(strangers[0], ids[:_MOST_IDS_SUGGESTED_FROM])
        raise OptionError(key, f"names {strangers[0]}, which is not a client.{suggestion}")
    chosen[list(found.values())] = True
    return chosen
