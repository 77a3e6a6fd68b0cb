"""How far a point is from an equilibrium."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Floats, Ints
from fedkeel.core.domain import Domain
from fedkeel.core.evaluation import Evaluation, Metric, SiteSums
from fedkeel.core.model import Model, Models
from fedkeel.core.problem import Problem
from fedkeel.core.training import Trainer, Work
from fedkeel.core.workers import Map


def residual(x: Tensor, value: Tensor, domain: Domain) -> float:
    """The natural residual `|x - project(x - F(x))|`, which without constraints is `|F(x)|`."""
    return float((x - domain.project(x - value) if domain.constrained else value).norm())


def gap(x: Tensor, value: Tensor, domain: Domain) -> float:
    """The most that `<F(x), x - y>` can be. In a bilinear game, that is what both players could gain by deviating."""
    return float(value @ (x - domain.lowest(value, x)))


def stability(norms: Tensor) -> float:
    """The standard deviation of the clients' `|F_i(x)|`."""
    return float(norms.std(correction=0))


@dataclass(frozen=True)
class Equilibrium(Metric):
    """Those measures for clients that hold rows, from one pass over all of them.

    Attributes:
        work: For the clients that count, and `mass` their weights in the mean operator.
    """

    trainer: Trainer
    domain: Domain
    work: Work
    mass: Floats
    with_gap: bool

    @classmethod
    def of(cls, problem: Problem, mass: Floats, scored: Bools, with_gap: bool) -> "Equilibrium":
        clients = np.flatnonzero(scored)
        keys = streams.derive(problem.clients.keys[clients], "measure")
        work = Work(clients, np.ones(len(clients)), np.ones_like(clients), keys)
        return cls(problem.trainer, problem.model.domain, work, mass[clients], with_gap)

    def evaluate(self, models: Models, map_: Map) -> Evaluation:
        if (model := models.shared) is None:
            return Evaluation()
        shares = torch.from_numpy(self.mass / self.mass.sum())

        def measure(block: Ints) -> tuple[Tensor, Tensor]:
            points = model.x.expand(len(block), -1)
            buffers = model.stacked_buffers(len(block))
            with torch.no_grad():
                values = self.trainer.gradients(self.work[block], points, buffers)[1].cpu().double()
            return shares[block] @ values, values.norm(dim=1)

        value = torch.zeros(len(model.x), dtype=torch.float64)
        norms = []
        for part, block_norms in map_(measure, self.trainer.blocks(self.work, dense_rows=True)):
            value += part
            norms.append(block_norms)
        return self._from_operator(model, value, torch.cat(norms))

    def combine(self, models: Models, sites: SiteSums) -> Evaluation:
        values = {site: sums["operator/value"] for site, sums in sites.by_site.items() if "operator/value" in sums}
        # Without one site's operator, the mean is that of another problem.
        if models.shared is None or len(values) != np.count_nonzero(sites.mass):
            return Evaluation()
        operators = torch.stack([*values.values()])
        shares = torch.from_numpy(sites.mass[[*values]] / sites.mass.sum())
        return self._from_operator(models.shared, shares @ operators, operators.norm(dim=1))

    def _from_operator(self, model: Model, value: Tensor, norms: Tensor) -> Evaluation:
        x = model.x.cpu().double()
        scores = {"residual": residual(x, value, self.domain), "stability": stability(norms)}
        if self.with_gap:
            scores["gap"] = gap(x, value, self.domain)
        return Evaluation(scores, {"operator": {"value": value.numpy()}})
