"""Exact projections on a box, and on balls and simplices that a box may cut."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedkeel.core.domain import Domain, shrunk

_HALVINGS = 100
_FAR = 1e12


@dataclass(frozen=True)
class CutBall:
    """The points of norm at most `radius` that lie between `lower` and `upper`."""

    at: slice | Tensor
    radius: float
    lower: Tensor
    upper: Tensor

    @cached_property
    def _in_a_cone(self) -> bool:
        return all(bool((side.isinf() | (side == 0)).all()) for side in (self.lower, self.upper))

    def project(self, points: Tensor) -> Tensor:
        """The answer is `clamp(t * point)` for the largest t up to 1 that keeps it in the ball."""
        lower, upper = self.lower.to(points), self.upper.to(points)
        boxed = points.clamp(lower, upper)
        norms: Tensor = boxed.norm(dim=-1, keepdim=True)
        if self._in_a_cone:
            return boxed / (norms / self.radius).clamp_(min=1)
        t: Tensor = (norms <= self.radius).to(points.dtype)
        for halving in range(1, _HALVINGS):
            if torch.equal(trial := (t + 0.5**halving).clamp_(max=1), t):
                break
            t = torch.where((trial * points).clamp_(lower, upper).norm(dim=-1, keepdim=True) <= self.radius, trial, t)
        return points.mul(t).clamp_(lower, upper)

    def lowest(self, slope: Tensor) -> Tensor:
        return self.project(slope * (-_FAR * self.radius / (float(slope.norm()) or 1.0)))


@dataclass(frozen=True)
class CutSimplex:
    """The points that sum to `total` and lie between `lower`, which is at least 0, and `upper`."""

    at: slice | Tensor
    total: float
    lower: Tensor
    upper: Tensor

    @cached_property
    def _whole(self) -> bool:
        return bool((self.lower == 0).all() and (self.upper >= self.total).all())

    def project(self, points: Tensor) -> Tensor:
        """The answer is `clamp(point - t)` for the t at which that sums to the total."""
        points = points - points.amax(-1, keepdim=True)
        if self._whole:
            sums = points.sort(-1, descending=True).values.cumsum(-1) - self.total
            t = (sums / torch.arange(1, points.shape[-1] + 1, device=points.device)).amax(-1, keepdim=True)
            return (points - t).clamp_(min=0)
        # As t falls the sum rises along straight lines, which bend where a number leaves one bound or meets the other.
        lower, upper = self.lower.to(points), self.upper.clamp(max=self.total).to(points)
        bends, order = torch.cat([points - lower, points - upper], -1).sort(dim=-1, descending=True, stable=True)
        slopes = torch.where(order < len(lower), 1, -1).cumsum(-1)[..., :-1]
        rises = slopes * -bends.diff()
        short = self.total - lower.sum() - (rises.cumsum(-1) - rises)
        line = ((short > 0).sum(-1, keepdim=True) - 1).clamp_(min=0)
        t = bends.gather(-1, line) - short.gather(-1, line) / slopes.gather(-1, line).clamp(min=1)
        return (points - t).clamp_(lower, upper)

    def lowest(self, slope: Tensor) -> Tensor:
        """The total goes to the smallest slopes first."""
        order, lower = slope.argsort(), self.lower.to(slope)
        room = (self.upper.to(slope).clamp(max=self.total) - lower)[order]
        left = (self.total - lower.sum() - (room.cumsum(0) - room)).clamp(min=0)
        return lower.index_add(0, order, left.minimum(room))


class Blocks(Domain):
    """A box, and balls and simplices that share no number with one another."""

    def __init__(
        self, lower: Tensor, upper: Tensor, parts: Sequence[CutBall | CutSimplex], rates: Tensor | None
    ) -> None:
        self._lower = lower
        self._upper = upper
        self._parts = parts
        self.rates = rates
        self.constrained = bool(parts or lower.isfinite().any() or upper.isfinite().any())

    def project(self, points: Tensor) -> Tensor:
        if not self.constrained:
            return points
        nearest = points.clamp(self._lower.to(points), self._upper.to(points))
        for part in self._parts:
            nearest[..., part.at] = part.project(points[..., part.at])
        # A bound would turn an overflow into a point that looks sound, and hide it from the server's checks.
        return nearest.add_(points, alpha=0)

    def prox(self, points: Tensor, l1: Tensor) -> Tensor:
        """Shrinking and then projecting is exact for a box and a ball. On a simplex `|y|` is y, which is linear."""
        moved = shrunk(points, l1)
        for part in self._parts:
            if isinstance(part, CutSimplex):
                moved[..., part.at] = (points - l1)[..., part.at]
        return self.project(moved)

    def lowest(self, slope: Tensor, near: Tensor) -> Tensor:
        side = torch.where(slope > 0, self._lower.to(slope), self._upper.to(slope))
        found = torch.where(side.isfinite(), side, super().lowest(slope, near))
        for part in self._parts:
            found[part.at] = part.lowest(slope[part.at])
        return found
