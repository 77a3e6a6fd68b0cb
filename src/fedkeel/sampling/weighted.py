"""Drawing a cohort, at a cost that does not grow with a large population."""

from collections.abc import Callable

import numpy as np

from fedkeel.core import streams
from fedkeel.core.arrays import Floats, Ints, Keys

MOST_SCANNED = 10_000
"""Up to this many clients, a draw looks at each. That costs less than a round's other bookkeeping."""

_MOST_PROPOSALS_EACH = 64


def race(odds: Floats, keys: Keys, count: int) -> Ints:
    """The first to finish an exponential race are a weighted sample without replacement."""
    return np.argpartition(odds / np.log(streams.uniform(keys)), count)[:count]


def first_distinct(propose: Callable[[int], Ints], count: int) -> Ints:
    """The same distribution from draws with replacement. It gives fewer if repeats and refusals prevail."""
    drawn = np.zeros(0, np.int64)
    for _ in range(_MOST_PROPOSALS_EACH // 2):
        drawn = np.concatenate([drawn, propose(2 * count)])
        drawn = drawn[np.sort(np.unique(drawn, return_index=True)[1])]
        if len(drawn) >= count:
            break
    return drawn[:count]


def poisson(rng: np.random.Generator, population: int, rate: float) -> Ints:
    """Each position is taken with this probability, whatever becomes of the others."""
    if population <= MOST_SCANNED:
        return np.flatnonzero(rng.random(population) < rate)
    return rng.choice(population, rng.binomial(population, rate), replace=False)
