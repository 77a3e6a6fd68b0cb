"""What a client discloses about one column. Summaries add up, so that nobody needs to see pooled rows."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from fedkeel.core.arrays import Floats


@dataclass
class Summary:
    """Counts of a column's cells, the moments of its numbers and dates, and how often each category occurs.

    Attributes:
        squares: The sum of squared distances from `mean`, which stays accurate where raw squares would not.
        levels: Filled in only for a column that is, or may be, a category.
    """

    rows: int = 0
    missing: int = 0
    numbers: int = 0
    dates: int = 0
    zeros: int = 0
    fractions: int = 0
    mean: float = 0.0
    squares: float = 0.0
    levels: Counter[str] = field(default_factory=Counter)

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")
    def of(cls, values: Floats) -> "Summary":
        """Of numbers, in which NaN stands for a missing one."""
        gaps = np.isnan(values)
        known = values[~gaps] if gaps.any() else values
        if not len(known):
            return cls(len(values), len(values))
        # Measured from the first value, a constant column has exactly that mean and no spread.
        mean = float(known[0] + (known - known[0]).mean())
        return cls(
            rows=len(values),
            missing=len(values) - len(known),
            numbers=len(known),
            zeros=len(known) - int(np.count_nonzero(known)),
            fractions=int(np.count_nonzero(known != np.rint(known))),
            mean=mean,
            squares=float(np.square(known - mean).sum()),
        )

    @property
    def measured(self) -> int:
        return self.numbers + self.dates

    @property
    def present(self) -> int:
        return self.rows - self.missing

    @property
    def words(self) -> int:
        return self.present - self.measured

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / self.measured) if self.measured else 0.0

    def add(self, other: "Summary") -> None:
        """The moments combine by the rule of Chan, Golub and LeVeque."""
        if other.measured:
            gap, share = other.mean - self.mean, other.measured / (self.measured + other.measured)
            self.squares += other.squares + gap * gap * self.measured * share
            self.mean += gap * share
        self.rows += other.rows
        self.missing += other.missing
        self.numbers += other.numbers
        self.dates += other.dates
        self.zeros += other.zeros
        self.fractions += other.fractions
        self.levels.update(other.levels)


def combine(summaries: Iterable[Summary]) -> Summary:
    total = Summary()
    for summary in summaries:
        total.add(summary)
    return total
