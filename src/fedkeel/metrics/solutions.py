"""Exact solutions of convex problems, for runs to measure their distance from."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.arrays import Floats
from fedkeel.core.domain import Domain
from fedkeel.core.evaluation import Evaluation, Metric, SiteSums
from fedkeel.core.model import Models
from fedkeel.core.workers import Map
from fedkeel.data.federation import Split

_NEWTON_STEPS = 50
_MOST_EXTRAGRADIENT_STEPS = 20_000
_MOST_PRODUCTS = 4 * 10**9


def distance(x: Tensor, solution: Tensor) -> float:
    """Relative to the solution's norm, unless that is zero."""
    return float((x.cpu().double() - solution).norm()) / (float(solution.norm()) or 1.0)


@dataclass(frozen=True)
class Distance(Metric):
    """That of the shared model from a solution, which either `is_given` or was computed from the rows here."""

    solution: Tensor
    is_given: bool

    def evaluate(self, models: Models, map_: Map) -> Evaluation:
        return Evaluation({"distance": distance(models.shared.x, self.solution)} if models.shared else {})

    def combine(self, models: Models, sites: SiteSums) -> Evaluation:
        return self.evaluate(models, map) if self.is_given else Evaluation()


def affine_solution(matrix: Tensor, offset: Tensor, domain: Domain) -> Tensor | None:
    """The equilibrium of `matrix @ x + offset`, if there is certainly just one and it is found to rounding error."""
    root, singular = torch.linalg.solve_ex(matrix, -offset)
    if not domain.constrained:
        return None if singular else root
    if singular or not root.isfinite().all():
        return None
    largest = float(torch.linalg.matrix_norm(matrix, 2))
    # Without strong monotonicity, constraints can leave many equilibria.
    if torch.linalg.eigvalsh(matrix + matrix.T)[0] <= 1e-9 * largest:
        return None
    x = domain.project(root)
    step = 0.7 / largest
    for _ in range(min(_MOST_EXTRAGRADIENT_STEPS, _MOST_PRODUCTS // matrix.numel())):
        ahead = domain.project(x - step * (matrix @ x + offset))
        if torch.dist(ahead, x) <= 1e-15 * (x.norm() + step * offset.norm()):
            return ahead
        x = domain.project(x - step * (matrix @ ahead + offset))
    return None


def linear_solution(split: Split, mass: Floats, loss: str, bias: bool, weight_decay: float) -> Tensor | None:
    """The minimiser for one Linear layer under the `mse` or `bce` loss, if there is exactly one."""
    x, y = (part.cpu().double().reshape(len(part), -1) for part in split.examples.take(split.rows))
    x = torch.cat([x, x.new_ones((len(x), 1))], 1) if bias else x
    # Both losses are means over a row's outputs, which makes each output a problem of its own.
    shares = torch.from_numpy(np.repeat(mass / mass.sum() / split.counts, split.counts)) / y.shape[1]
    ridge = weight_decay * torch.eye(x.shape[1], dtype=x.dtype)
    if torch.linalg.matrix_rank(x.T @ x + ridge, hermitian=True) < x.shape[1]:
        return None
    if loss == "mse":
        weighted = 2 * x.T * shares
        weights: Tensor | None = torch.linalg.solve(weighted @ x + ridge, weighted @ y).T
    else:
        weights = _logistic(x, y[:, 0], shares, ridge) if loss == "bce" and y.shape[1] == 1 else None
    if weights is None:
        return None
    return torch.cat([weights[:, :-1].flatten(), weights[:, -1]]) if bias else weights.flatten()


def _logistic(x: Tensor, y: Tensor, shares: Tensor, ridge: Tensor) -> Tensor | None:
    """Newton's method. It does not settle if the classes can be separated, and then no minimiser exists."""
    weights = x.new_zeros(x.shape[1])
    for _ in range(_NEWTON_STEPS):
        p = torch.sigmoid(x @ weights)
        gradient = x.T @ (shares * (p - y)) + ridge @ weights
        hessian = (x.T * (shares * p * (1 - p))) @ x + ridge
        step, singular = torch.linalg.solve_ex(hessian, gradient)
        if singular:
            return None
        weights -= step
        if step.norm() <= 1e-12 * weights.norm():
            return weights[None]
    return None
