"""A client's training rows, grouped into the units that are sampled, clipped and hidden."""

from dataclasses import dataclass

import numpy as np

from fedkeel.core.arrays import Ints, offsets_of, positions_within


def sampling_rate(batch_size: int, units: int) -> float:
    return min(1.0, batch_size / units)


@dataclass(frozen=True)
class Units:
    """Unit i has `rows[offsets[i]:offsets[i + 1]]`."""

    rows: Ints
    offsets: Ints

    @classmethod
    def of(cls, rows: Ints, subjects: Ints | None) -> "Units":
        if subjects is None:
            return cls(rows, np.arange(len(rows) + 1))
        own = subjects[rows]
        return cls(rows[np.argsort(own, kind="stable")], offsets_of(np.unique(own, return_counts=True)[1]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Ints:
        return np.diff(self.offsets)

    def only(self, chosen: Ints) -> "Units":
        begins = self.offsets[chosen]
        sizes = self.offsets[chosen + 1] - begins
        return Units(self.rows[np.repeat(begins, sizes) + positions_within(sizes)], offsets_of(sizes))

    def sample(self, rate: float, rng: np.random.Generator) -> "Units":
        """Each with chance `rate`, whatever becomes of the others. Drawing their number first gives the same law."""
        return self.only(np.sort(rng.choice(len(self), rng.binomial(len(self), rate), replace=False)))
