"""How far a point is from an equilibrium."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Floats, Ints
from fedkeel.core.domain import Domain
from fedkeel.core.problem import Map, Model, Problem, Work

MEASURES = frozenset({"residual", "stability", "gap", "distance"})
"""Each is computed from the clients' operators."""


def residual(x: Tensor, value: Tensor, domain: Domain) -> float:
    """The natural residual `|x - project(x - F(x))|`, which without constraints is `|F(x)|`."""
    return float((x - domain.project(x - value) if domain.constrained else value).norm())


def gap(x: Tensor, value: Tensor, domain: Domain) -> float:
    """The most that `<F(x), x - y>` can be. In a bilinear game, that is what both players could gain by deviating."""
    return float(value @ (x - domain.lowest(value, x)))


def stability(norms: Tensor) -> float:
    """The standard deviation of the clients' `|F_i(x)|`."""
    return float(norms.std(correction=0))


class Equilibrium:
    """Those measures for clients that hold rows, from one pass over all of them.

    Args:
        mass: The clients' weights in the mean operator.
        scored: Gives the clients that count, which are known only once the run has been set up.

    Attributes:
        value: The mean operator at the point that was last measured.
    """

    def __init__(self, problem: Problem, mass: Floats, scored: Callable[[], Bools], with_gap: bool = False) -> None:
        self._problem, self._mass, self._scored, self._with_gap = problem, mass, scored, with_gap
        everyone = np.arange(len(problem.ids))
        self._work = Work(everyone, np.ones(len(mass)), np.ones_like(everyone), streams.derive(problem.keys, "measure"))

    def __call__(self, model: Model | Callable[[int], Model], map_: Map) -> dict[str, Any]:
        if not isinstance(model, Model):
            return {}

        # Pooled rows are one client, whoever they came from.
        work = self._work[self._scored()] if len(self._mass) > 1 else self._work
        shares = torch.from_numpy(self._mass[work.clients] / self._mass[work.clients].sum())

        def measure(block: Ints) -> tuple[Tensor, Tensor]:
            buffers = {name: torch.stack([buffer] * len(block)) for name, buffer in model.buffers.items()}
            with torch.no_grad():
                _, values = self._problem.gradients(work[block], model.x.expand(len(block), -1), buffers)
            values = values.cpu().double()
            return shares[block] @ values, values.norm(dim=1)

        self.value, norms = torch.zeros(len(model.x), dtype=torch.float64), []
        for part, block_norms in map_(measure, self._problem.blocks(work, formed=True)):
            self.value += part
            norms.append(block_norms)
        return self.summary(model, self.value, torch.cat(norms))

    def summary(self, model: Model, value: Tensor, norms: Tensor) -> dict[str, float]:
        x, domain = model.x.cpu().double(), self._problem.domain
        scores = {"residual": residual(x, value, domain), "stability": stability(norms)}
        return scores | {"gap": gap(x, value, domain)} if self._with_gap else scores
