"""Weighted sampling without replacement, at a cost that does not grow with a large population."""

from functools import cached_property

import numpy as np

from fedkeel.core import streams
from fedkeel.core.arrays import Floats, Ints
from fedkeel.sampling.sampler import MOST_SCANNED, Sampler

_MOST_BATCHES_OF_PROPOSALS = 32


class _WeightedSampler(Sampler):
    def odds(self, clients: Ints) -> Floats:
        """By default those of the history, which are at most 1."""
        return self.history.merit(self.name, clients)

    def propose(self, rng: np.random.Generator, draws: int) -> Ints:
        tried = rng.integers(len(self.history.present), size=draws)
        return tried[rng.random(draws) < self.odds(self.history.present[tried])]

    def choose(self, round: int) -> Ints:
        present = self.history.present
        drawn = self._distinct_proposals(round) if len(present) > MOST_SCANNED else np.zeros(0, np.int64)
        if not (missing := self.size - len(drawn)):
            return drawn
        rest = np.delete(np.arange(len(present)), drawn)
        keys = streams.derive(self.seed, "cohort", round, self.history.clients.keys[present[rest]])
        # The first to finish an exponential race are a weighted sample without replacement.
        first = np.argpartition(self.odds(present[rest]) / np.log(streams.uniform(keys)), missing)[:missing]
        return np.concatenate([drawn, rest[first]])

    def _distinct_proposals(self, round: int) -> Ints:
        """They have the same distribution. There are too few if repeats and refusals prevail."""
        rng = streams.generator(self.seed, "cohort", round)
        drawn = np.zeros(0, np.int64)
        for _ in range(_MOST_BATCHES_OF_PROPOSALS):
            drawn = np.concatenate([drawn, self.propose(rng, 2 * self.size)])
            drawn = drawn[np.sort(np.unique(drawn, return_index=True)[1])]
            if len(drawn) >= self.size:
                break
        return drawn[: self.size]


class BySize(_WeightedSampler):
    name = "size"

    def odds(self, clients: Ints) -> Floats:
        return self.history.clients.mass[clients]

    @cached_property
    def _running_mass(self) -> Floats:
        return self.odds(self.history.present).cumsum()

    def propose(self, rng: np.random.Generator, draws: int) -> Ints:
        marks: Floats = rng.random(draws) * self._running_mass[-1]
        return np.searchsorted(self._running_mass, marks)


class ByReliability(_WeightedSampler):
    name = "reliability"


class ByQuality(_WeightedSampler):
    name = "quality"
