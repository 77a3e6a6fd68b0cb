"""What all robust rules share: a tolerance, and bucketing and nearest-neighbour mixing before the rule itself."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedkeel.aggregation.rule import Replies, Rule, RuleResult
from fedkeel.aggregation.rules.stack import MOST_PAIRED, Stack
from fedkeel.core import streams
from fedkeel.core.options import Count, Whole
from fedkeel.core.state import State


@dataclass(frozen=True, kw_only=True)
class RobustRule(Rule):
    """A subclass writes `decide`, and need not know what was done to its rows before.

    Args:
        faulty: How many faulty replies it should tolerate. By default, as many as the round's replies allow.
        bucket_size: Average random groups of this many replies first (Karimireddy, He and Jaggi, 2022).
        mix_nearest: Then replace each by the mean of the n - faulty nearest to it (Allouah et al., 2023).
    """

    compares_pairs: ClassVar[bool] = False

    faulty: Whole | None = None
    bucket_size: Count = 1
    mix_nearest: bool = False

    @abstractmethod
    def decide(self, stack: Stack, memory: State) -> RuleResult:
        """The rule itself, on the CPU."""

    def tolerated(self, count: int) -> int:
        """How many of `count` rows are taken to be faulty."""
        return (count - 1) // 2 if self.faulty is None else self.faulty

    def fewest_rows(self) -> int:
        return 2 * (self.faulty or 0) + 1

    def fewest_replies(self) -> int:
        # Each faulty reply may spoil a bucket of its own, and the last bucket needs only one member.
        # Of fewer than three buckets none can be outvoted, and the rule would quietly be the mean.
        return (max(self.fewest_rows(), 3 * (self.bucket_size > 1)) - 1) * self.bucket_size + 1

    def most_replies(self) -> float:
        return MOST_PAIRED * self.bucket_size if self.compares_pairs or self.mix_nearest else math.inf

    def combine(self, replies: Replies, memory: State) -> RuleResult:
        rows = replies.rows
        stack = Stack(rows.cpu(), replies.weights.cpu().double().numpy(), replies.base.cpu(), replies.map)
        verdict = self._in_buckets(stack, replies.key, State(**{name: kept.cpu() for name, kept in memory.items()}))
        shares = None if verdict.shares is None else verdict.shares.to(rows)
        return replace(verdict, update=verdict.update.to(rows), shares=shares)

    def _in_buckets(self, stack: Stack, key: int, memory: State) -> RuleResult:
        if self.bucket_size == 1:
            return self._mixed(stack, memory)
        bucket = streams.generator(key, "buckets").permutation(len(stack)) // self.bucket_size
        weights = np.bincount(bucket, stack.weights).astype(np.float64)
        portions = torch.from_numpy(stack.weights / np.where(weights > 0, weights, 1)[bucket])
        index = torch.from_numpy(bucket)

        def means(rows: Tensor) -> Tensor:
            return rows.new_zeros(len(weights), rows.shape[1]).index_add_(0, index, portions[:, None] * rows)

        verdict = self._mixed(replace(stack, rows=stack.transformed(means, len(weights)), weights=weights), memory)
        return replace(
            verdict,
            trusted=None if verdict.trusted is None else verdict.trusted[bucket],
            shares=None if verdict.shares is None else verdict.shares[index] * portions,
        )

    def _mixed(self, stack: Stack, memory: State) -> RuleResult:
        if not self.mix_nearest:
            return self.decide(stack, memory)
        count = len(stack)
        neighbours = max(1, count - self.tolerated(count))
        gaps, nearest = stack.squared_gaps(), np.zeros((count, count), bool)
        # A row comes first among its own neighbours, even if others equal it.
        np.fill_diagonal(gaps, -1)
        np.put_along_axis(nearest, gaps.argsort(kind="stable")[:, :neighbours], True, 1)
        mixing = torch.from_numpy(nearest / neighbours)
        verdict = self.decide(replace(stack, rows=stack.transformed(mixing.matmul, count)), memory)
        return replace(
            verdict,
            trusted=None if verdict.trusted is None else np.any(nearest[verdict.trusted], axis=0),
            shares=None if verdict.shares is None else verdict.shares @ mixing,
        )
