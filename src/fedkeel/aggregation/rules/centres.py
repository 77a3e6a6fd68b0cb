"""Rules that move a centre towards the updates, and bound how hard any one of them can pull."""

from dataclasses import dataclass

import numpy as np
import torch

from fedkeel.aggregation.rule import RuleResult
from fedkeel.aggregation.rules.robust import RobustRule
from fedkeel.aggregation.rules.stack import Stack
from fedkeel.core.arrays import Floats
from fedkeel.core.options import Count, Positive
from fedkeel.core.state import State

_SMOOTHING = 1e-6
"""Relative to the median distance, so that the rule does not depend on the scale of the updates."""

_FLAT_ENOUGH = 1e-6
"""For the gradient of the mean distance, whose norm is at most 1."""


def _lower_median(distances: Floats) -> float:
    return float(np.quantile(distances, 0.5, method="lower"))


def _shrinkage(distances: Floats, radius: float) -> Floats:
    """min(1, radius / distance), also where both are zero."""
    factors = np.ones_like(distances)
    np.divide(radius, distances, out=factors, where=distances > radius)
    return factors


@dataclass(frozen=True, kw_only=True)
class GeometricMedian(RobustRule):
    """The point with the least total distance to the updates, by smoothed Weiszfeld steps (Pillutla et al., 2022).

    Args:
        iterations: The most steps. It stops sooner once it has converged.
    """

    name = "geometric_median"

    iterations: Count = 100

    def decide(self, stack: Stack, memory: State) -> RuleResult:
        # From the mean, every factor of ten in an attacker's size would cost further steps.
        centre = stack.median()
        for _ in range(self.iterations):
            distances = stack.distances(centre)
            floor = _SMOOTHING * _lower_median(distances)
            pulls = stack.weights * _shrinkage(distances, floor)
            shares = pulls / pulls.sum()
            previous, centre = centre, stack.weighted_sum(shares)
            if not floor or float(torch.dist(centre, previous)) * pulls.sum() <= _FLAT_ENOUGH * floor:
                break
        return RuleResult(centre, shares=torch.from_numpy(shares))


@dataclass(frozen=True, kw_only=True)
class CenteredClip(RobustRule):
    """The last aggregate, plus the mean of the clipped differences from it (Karimireddy, He and Jaggi, 2021).

    Args:
        radius: The bound on each difference. By default, their median length.
        iterations: How often that is done in a round, each time around the result before.
    """

    name = "centered_clip"

    radius: Positive | None = None
    iterations: Count = 1

    def decide(self, stack: Stack, memory: State) -> RuleResult:
        centre = memory.get("centre", torch.zeros_like(stack.base)).cpu().double()
        for _ in range(self.iterations):
            distances = stack.distances(centre)
            pulls = stack.weights * _shrinkage(distances, self.radius or _lower_median(distances))
            centre = stack.weighted_sum(pulls).add_(centre, alpha=1 - pulls.sum())
        return RuleResult(centre, memory=State(centre=centre.to(stack.rows.dtype, copy=True)))
