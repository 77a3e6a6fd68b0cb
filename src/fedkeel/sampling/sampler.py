"""Choosing each round's cohort."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fedkeel.core import streams
from fedkeel.core.arrays import Ints

if TYPE_CHECKING:
    from fedkeel.server.history import ClientHistory

MOST_SCANNED = 10_000
"""Up to this many clients, a draw looks at each. That costs less than a round's other bookkeeping."""


class Sampler(ABC):
    """A cohort depends only on the seed, the round and the history, so a sampler has nothing to checkpoint.

    Attributes:
        name: What `clients.sampling` calls it.
        size: The clients in a cohort, or their expected number.
    """

    name: ClassVar[str] = ""

    def __init__(self, history: "ClientHistory", per_round: int | None, seed: int) -> None:
        self.history = history
        self.size = per_round or len(history.present)
        self.seed = seed

    @property
    def takes_everyone(self) -> bool:
        return self.size == len(self.history.present)

    def sample(self, round: int) -> Ints:
        """Distinct clients, in the population's order."""
        if self.takes_everyone:
            return np.flatnonzero(self.history.included)
        return np.sort(self.history.present[self.choose(round)])

    def example(self) -> Ints:
        """A cohort by which to estimate a round's cost."""
        return self.sample(1)

    @abstractmethod
    def choose(self, round: int) -> Ints:
        """Positions in `history.present`."""


class Uniform(Sampler):
    name = "uniform"

    def choose(self, round: int) -> Ints:
        rng = streams.generator(self.seed, "cohort", round)
        return rng.choice(len(self.history.present), self.size, replace=False)
