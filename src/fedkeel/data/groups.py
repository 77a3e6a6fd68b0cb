"""Groups of rows that cut across clients, such as the sexes or the tasks."""

from dataclasses import dataclass

import numpy as np

from fedkeel.core.arrays import Ints
from fedkeel.data.examples import fingerprint
from fedkeel.errors import DataError

MOST_GROUPS = 100_000
UNGROUPED = "(missing)"
HOW_TO_GIVE = "Name a table's column in data.group, put a group array in an .npz, or give clients as (x, y, group)."


@dataclass(frozen=True)
class Groups:
    """Each row's group as a position in `names`.

    Attributes:
        of: For the clients' own rows, held out or not.
        of_test: For a test set that came with the data.
    """

    names: list[str]
    of: Ints
    of_test: Ints | None = None

    def __post_init__(self) -> None:
        if len(self.names) > MOST_GROUPS:
            raise DataError(f"The rows fall into {len(self.names):,} groups; the limit is {MOST_GROUPS:,}.")

    @classmethod
    def joined(cls, own: tuple[list[str], Ints], test: tuple[list[str], Ints] | None) -> "Groups":
        """From names and positions that the two sets of rows have each of their own."""
        if test is None:
            return cls(*own)
        positions = {name: i for i, name in enumerate(dict.fromkeys(own[0] + test[0]))}
        return cls(list(positions), own[1], np.array([positions[name] for name in test[0]])[test[1]])

    def of_split(self, name: str) -> Ints:
        """For the table of examples behind the split of this name."""
        return self.of_test if name == "test" and self.of_test is not None else self.of

    def fingerprint(self) -> str:
        return fingerprint(self.of, *([] if self.of_test is None else [self.of_test])).hex()
