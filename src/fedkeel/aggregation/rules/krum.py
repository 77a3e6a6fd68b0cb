"""Krum and Multi-Krum (Blanchard et al., 2017)."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from fedkeel.aggregation.rule import RuleResult
from fedkeel.aggregation.rules.robust import RobustRule
from fedkeel.aggregation.rules.stack import Stack
from fedkeel.core.options import Count
from fedkeel.core.state import State


@dataclass(frozen=True, kw_only=True)
class _Scored(RobustRule):
    """A row's score is the sum of its squared distances to the n - f - 2 nearest others. The lowest are kept."""

    compares_pairs = True

    @abstractmethod
    def kept(self, count: int) -> int: ...

    def tolerated(self, count: int) -> int:
        return (count - 3) // 2 if self.faulty is None else self.faulty

    def fewest_rows(self) -> int:
        return 2 * (self.faulty or 0) + 3

    def decide(self, stack: Stack, memory: State) -> RuleResult:
        n = len(stack)
        # The first of the sorted distances is a row's own, which is zero.
        scores = np.sort(stack.squared_gaps())[:, : n - self.tolerated(n) - 1].sum(1)
        trusted = np.zeros(n, bool)
        trusted[np.argsort(scores, kind="stable")[: self.kept(n)]] = True
        return stack.mean_of(trusted)


@dataclass(frozen=True, kw_only=True)
class Krum(_Scored):
    """The one update that is closest to its neighbours."""

    name = "krum"

    def kept(self, count: int) -> int:
        return 1


@dataclass(frozen=True, kw_only=True)
class MultiKrum(_Scored):
    """The mean of the updates that are closest to their neighbours.

    Args:
        keep: How many. By default, all but `faulty`.
    """

    name = "multi_krum"

    keep: Count | None = None

    def fewest_rows(self) -> int:
        return max(super().fewest_rows(), (self.keep or 0) + (self.faulty or 0))

    def kept(self, count: int) -> int:
        return self.keep or count - self.tolerated(count)
