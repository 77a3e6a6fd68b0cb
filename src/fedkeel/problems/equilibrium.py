"""How far a point is from an equilibrium."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.arrays import Floats, Ints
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
    """

    def __init__(self, problem: Problem, mass: Floats, with_gap: bool = False) -> None:
        self._problem, self._with_gap = problem, with_gap
        self._shares = torch.from_numpy(mass / mass.sum())
        everyone = np.arange(len(problem.ids))
        self._work = Work(everyone, np.ones(len(mass)), np.ones_like(everyone), streams.derive(problem.keys, "measure"))

    def __call__(self, model: Model | Callable[[int], Model], map_: Map) -> dict[str, Any]:
        if not isinstance(model, Model):
            return {}

        def measure(clients: Ints) -> tuple[Tensor, Tensor]:
            buffers = {name: torch.stack([buffer] * len(clients)) for name, buffer in model.buffers.items()}
            with torch.no_grad():
                _, values = self._problem.gradients(self._work[clients], model.x.expand(len(clients), -1), buffers)
            values = values.cpu().double()
            return self._shares[clients] @ values, values.norm(dim=1)

        x, domain, norms = model.x.cpu().double(), self._problem.domain, []
        value = torch.zeros_like(x)
        for part, block_norms in map_(measure, self._problem.blocks(self._work, formed=True)):
            value += part
            norms.append(block_norms)
        scores = {"residual": residual(x, value, domain), "stability": stability(torch.cat(norms))}
        return scores | {"gap": gap(x, value, domain)} if self._with_gap else scores
