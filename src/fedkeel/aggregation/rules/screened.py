"""A robust mean for non-IID clients.

Under label skew an honest update may point anywhere, so this rule never asks whether one agrees with the others.
"""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedkeel.aggregation.rule import Replies, RuleResult
from fedkeel.aggregation.rules.ascent import find_ascending
from fedkeel.aggregation.rules.robust import RobustRule
from fedkeel.aggregation.rules.stack import Stack
from fedkeel.core.arrays import Bools, Floats
from fedkeel.core.state import State

_RADIUS = 1.5
"""In median lengths. At 1, half of the honest updates would be shortened, and rare classes learnt more slowly."""

_NEAR = 0.5
"""The share of the typical squared distance within which two updates begin to count as copies."""

_RECENT_CLIENTS = 50
"""If a fifth attack, they are the majority in one sample of 10 in 160, and in one sample of 50 in two million."""

_ROUNDING = 1e-12
"""A squared distance between rows of length at most 1 that may be nothing but rounding."""


@dataclass(frozen=True, kw_only=True)
class ScreenedMean(RobustRule):
    """For non-IID clients: a clipped mean without far outliers and clients that ascend, in which copies share a vote.

    Args:
        cutoff: Updates over this many times the median length are rejected. The rest are clipped to 1.5 times it.
    """

    name = "screened_mean"
    compares_pairs = True

    cutoff: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 4.0

    def combine(self, replies: Replies, memory: State) -> RuleResult:
        ascending, memory = find_ascending(replies, memory)
        heard = ~ascending & self._within_recent_lengths(memory.updates, len(ascending))
        if heard.all():
            return replace(super().combine(replies, State()), memory=memory)

        trusted = np.zeros(len(heard), bool)
        shares = replies.rows.new_zeros(len(heard))
        if not heard.any():
            return RuleResult(torch.zeros_like(replies.base), trusted, shares, memory)

        index = torch.from_numpy(heard)
        weights = replies.weights[index]
        rest = replace(
            replies, rows=replies.rows[index], weights=weights / weights.sum(), clients=replies.clients[heard]
        )
        result = super().combine(rest, State())
        assert result.trusted is not None and result.shares is not None
        trusted[heard] = result.trusted
        shares[index] = result.shares
        return RuleResult(result.update, trusted, shares, memory)

    def _within_recent_lengths(self, sketches: Tensor, cohort: int) -> Bools:
        """A small sampled cohort may have a majority of attackers, so the cutoff also looks at the rounds before it.

        Args:
            sketches: Of each client's last update, beginning with the cohort's.
        """
        lengths = sketches[:_RECENT_CLIENTS].double().norm(dim=1).numpy()
        if len(lengths) <= cohort:
            return np.ones(cohort, bool)
        return np.asarray(lengths[:cohort] <= self.cutoff * _lower_median(lengths))

    def decide(self, stack: Stack, memory: State) -> RuleResult:
        products = stack.products(torch.zeros_like(stack.base)).numpy()
        lengths = np.sqrt(products.diagonal())
        median = float(_lower_median(lengths))
        # Clipping alone would leave a far outlier a full pull in every round, which server momentum adds up.
        trusted = lengths <= self.cutoff * median
        if not median:
            return stack.mean_of(trusted)

        radius = _RADIUS * median
        divisors = np.maximum(lengths[trusted], radius)
        clipped_products = products[np.ix_(trusted, trusted)] / divisors / divisors[:, None]
        votes = stack.weights[trusted] / _copies(clipped_products)
        shares = np.zeros(len(stack))
        shares[trusted] = votes / (votes.sum() or 1) * (radius / divisors)
        return RuleResult(stack.weighted_sum(shares), trusted, torch.from_numpy(shares))


def _lower_median(values: Floats) -> Floats:
    """Along the last axis."""
    return np.sort(values)[..., (values.shape[-1] - 1) // 2]


def _copies(products: Floats) -> Floats:
    """How many times each row occurs, itself included, given all inner products. A near copy counts in part."""
    count = len(products)
    if count == 1:
        return np.ones(1)
    squares = products.diagonal()
    gaps = np.maximum(squares[:, None] + squares - 2 * products, 0)
    to_others = np.sort(gaps)[:, 1:]
    # A median of medians, because the median over all pairs is set by the attackers once they are 30%.
    typical = float(_lower_median(_lower_median(to_others)))
    if typical <= _ROUNDING:
        # A majority that agrees is not the attackers, and must keep its votes.
        return np.ones(count)
    likeness = np.maximum(1 - gaps / (_NEAR * typical), 0)
    return np.asarray(likeness.sum(1))
