"""Choosing each round's cohort."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Floats, Ints

if TYPE_CHECKING:
    from fedkeel.server.history import ClientHistory

MOST_SCANNED = 10_000
"""Up to this many clients, a draw looks at each. That costs less than a round's other bookkeeping."""

_PROPOSALS_FOR_A_PLACE = 4, 32, 256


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

    def odds(self, clients: Ints) -> Floats:
        return np.ones(len(clients))

    def propose(self, rng: np.random.Generator, draws: int) -> Ints:
        """Up to this many positions in `history.present`, drawn by their odds and with replacement."""
        return rng.integers(len(self.history.present), size=draws)

    def among(self, count: int, is_eligible: Callable[[Ints], Bools], key: int) -> Ints:
        """This many distinct clients of the eligible ones, or all of those. It scans only where they are rare."""
        present = self.history.present
        rng = streams.generator(key)
        for draws in (each * count for each in _PROPOSALS_FOR_A_PLACE if each * count < len(present)):
            tried = present[self.propose(rng, draws)]
            if len(found := list(dict.fromkeys(tried[is_eligible(tried)].tolist()))) >= count:
                return np.array(found[:count])
        eligible = present[is_eligible(present)]
        if len(eligible) <= count:
            return eligible
        # The first to finish an exponential race are a weighted sample without replacement.
        finish = rng.exponential(size=len(eligible)) / self.odds(eligible)
        return eligible[np.sort(np.argpartition(finish, count)[:count])]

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
