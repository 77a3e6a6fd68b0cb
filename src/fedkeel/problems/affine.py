"""Clients whose operators are affine, so that every method's answer is known in closed form."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.arrays import Bools, Ints
from fedkeel.core.domain import Domain
from fedkeel.core.evaluation import Evaluation, Evaluator, Metric
from fedkeel.core.layout import Layout
from fedkeel.core.model import Model, ModelInfo, Models
from fedkeel.core.moves import Moves
from fedkeel.core.problem import Participants, Problem
from fedkeel.core.state import State
from fedkeel.core.training import LocalResult, Objective, Oracle, StepRule, Trainer, Work
from fedkeel.core.workers import Map
from fedkeel.data.examples import fingerprint
from fedkeel.data.sources.affine import AffineOperators
from fedkeel.kernels import optimizer
from fedkeel.metrics import equilibrium
from fedkeel.metrics.solutions import affine_solution, distance

_NUMBERS_IN_A_BLOCK = 1 << 21


def affine_problem(
    operators: AffineOperators,
    rule: StepRule,
    like: Tensor,
    block_size: int | None = None,
    constrain: Callable[[ModelInfo], ModelInfo] = lambda model: model,
) -> Problem:
    """Client i's gradient is `A[i] x + b[i]`. It has no metrics: see `AffineScores`.

    Args:
        block_size: How many clients step together, if not as many as fit the cache.
    """
    n, d = operators.offsets.shape
    layout, ones = Layout(("x",), ((d,),)), np.ones(n, np.int64)

    def hashes() -> dict[str, str]:
        data = fingerprint(operators.matrices, operators.offsets, operators.weights)
        return {"data": data.hex(), "initial model": fingerprint(operators.start).hex()}

    return Problem(
        clients=Participants([str(i) for i in range(n)], ones, operators.weights.numpy(), ones),
        model=constrain(ModelInfo(layout=layout, initial=Model(operators.start.to(like), State()), has_loss=False)),
        kernel="loop: as asked" if block_size == 1 else "batched: the operators are affine",
        fingerprint=hashes,
        trainer=AffineTrainer(operators, layout, rule, like, block_size or max(1, _NUMBERS_IN_A_BLOCK // d**2)),
        evaluator=Evaluator([]),
    )


class _Exact(Oracle):
    def __init__(self, matrices: Tensor, offsets: Tensor) -> None:
        self._matrices, self._offsets = matrices, offsets

    def __call__(self, points: Tensor, batch: int) -> tuple[None, Tensor]:
        return None, _apply(self._matrices[: len(points)], self._offsets[: len(points)], points)


class AffineTrainer(Trainer):
    has_descent = True

    def __init__(
        self, operators: AffineOperators, layout: Layout, rule: StepRule, like: Tensor, block_size: int
    ) -> None:
        self._matrices = operators.matrices.to(like)
        self._offsets = operators.offsets.to(like)
        self._layout = layout
        self._rule = rule
        self._block_size = block_size

    def blocks(self, work: Work, dense_rows: bool) -> list[Ints]:
        return np.array_split(np.lexsort((work.keys, -work.steps)), math.ceil(len(work) / self._block_size))

    def descend(self, work: Work, objective: Objective, buffers: dict[str, Tensor]) -> LocalResult:
        descent = optimizer.Descent(self._layout, self._rule, objective, work.lr)
        point = optimizer.Parameter(descent, 0)
        matrices, offsets = self._of(work)
        steps = work.steps.copy()
        for step in range(steps.max()):
            if not len(active := np.flatnonzero(steps > step)):
                break
            who = slice(0, active[-1] + 1)
            gradient = _apply(matrices[who], offsets[who], point.value[who])
            if (stopped := optimizer.step(descent, {0: point}, who, [gradient])) is not None:
                steps[who] = np.where(stopped, np.minimum(steps[who], step + 1), steps[who])
        return LocalResult(Moves([point.moved()]), None, steps)

    def oracle(self, work: Work, buffers: dict[str, Tensor]) -> Oracle:
        return _Exact(*self._of(work))

    def gradients(self, work: Work, points: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        matrices, offsets = self._of(work)
        gradients = _apply(matrices, offsets, points).add_(points, alpha=self._rule.weight_decay)
        return ((gradients + offsets) * points).sum(1) / 2, gradients

    def _of(self, work: Work) -> tuple[Tensor, Tensor]:
        clients = torch.from_numpy(work.clients).to(self._offsets.device)
        return self._matrices[clients], self._offsets[clients]


class AffineScores(Metric):
    """How far a point is from the equilibrium of the `scored` clients' mean operator."""

    def __init__(self, operators: AffineOperators, scored: Bools, weight_decay: float, domain: Domain) -> None:
        kept = slice(None) if scored.all() else torch.from_numpy(scored)
        matrices, offsets = operators.matrices[kept], operators.offsets[kept]
        self._own = AffineOperators(matrices, offsets, operators.start, operators.weights[kept])
        self._clients = np.flatnonzero(scored).tolist()
        self._weight_decay = weight_decay
        self._domain = domain
        self._mean = mean_operator(self._own)
        self._mean.matrices[0].diagonal().add_(weight_decay)
        self._is_game = not torch.allclose(self._mean.matrices, self._mean.matrices.mT, equal_nan=True)

    @cached_property
    def _solution(self) -> Tensor | None:
        return affine_solution(self._mean.matrices[0], self._mean.offsets[0], self._domain)

    def evaluate(self, models: Models, map_: Map) -> Evaluation:
        own = self._own
        if models.shared is not None:
            x = models.shared.x.cpu().double()
            norms = (own.matrices @ x + own.offsets + self._weight_decay * x).norm(dim=1)
            return Evaluation(self._score(models.shared) | {"stability": equilibrium.stability(norms)})
        each, mass = [self._score(models.of(client)) for client in self._clients], own.weights.numpy()
        return Evaluation({key: float(mass @ [scores[key] for scores in each] / mass.sum()) for key in each[0]})

    def _score(self, model: Model) -> dict[str, float]:
        x = model.x.cpu().double()
        value = _apply(self._mean.matrices, self._mean.offsets, x[None])[0]
        scores = {"residual": equilibrium.residual(x, value, self._domain)}
        if self._is_game:
            scores["gap"] = equilibrium.gap(x, value, self._domain)
        return scores if self._solution is None else scores | {"distance": distance(x, self._solution)}


def _apply(matrices: Tensor, offsets: Tensor, points: Tensor) -> Tensor:
    return torch.baddbmm(offsets.unsqueeze(2), matrices, points.unsqueeze(2)).squeeze(2)


def mean_operator(operators: AffineOperators) -> AffineOperators:
    """The whole population as a single client."""
    shares = operators.weights / operators.weights.sum()
    matrix, offset = torch.tensordot(shares, operators.matrices, 1), shares @ operators.offsets
    return AffineOperators(matrix[None], offset[None], operators.start, shares.new_ones(1))
