"""Clients whose operators are affine, so that every method's answer is known in closed form."""

import math
from collections.abc import Callable
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.arrays import Bools, Ints
from fedkeel.core.layout import Layout
from fedkeel.core.moves import Moves
from fedkeel.core.problem import Map, Model, Objective, Oracle, Outcome, Problem, StepRule, Work
from fedkeel.core.state import State
from fedkeel.data.examples import fingerprint
from fedkeel.data.sources.affine import Operators
from fedkeel.kernels import optimizer
from fedkeel.metrics import equilibrium
from fedkeel.metrics.solutions import affine_solution, distance

_NUMBERS_IN_A_BLOCK = 1 << 21


class _Exact(Oracle):
    def __init__(self, matrices: Tensor, offsets: Tensor) -> None:
        self._matrices, self._offsets = matrices, offsets

    def __call__(self, points: Tensor, batch: int) -> tuple[None, Tensor]:
        return None, _apply(self._matrices[: len(points)], self._offsets[: len(points)], points)


class AffineProblem(Problem):
    """Client i's gradient is `A[i] x + b[i]`.

    Args:
        block_size: How many clients step together, if not as many as fit the cache.
        measured: Whether to report the residual and the distance, which a regulariser would make misleading.
    """

    has_loss = False
    measures_training_rows = equilibrium.MEASURES

    def __init__(
        self, operators: Operators, rule: StepRule, like: Tensor, block_size: int | None = None, measured: bool = True
    ) -> None:
        n, d = operators.offsets.shape
        self.ids, self.rows = [str(i) for i in range(n)], np.ones(n, np.int64)
        self.mass = operators.weights.numpy()
        self.layout, self.initial = Layout(("x",), ((d,),)), Model(operators.start.to(like), State())
        self._operators, self._rule, self._measured = operators, rule, measured
        self._matrices, self._offsets = operators.matrices.to(like), operators.offsets.to(like)
        self._block_size = block_size or max(1, _NUMBERS_IN_A_BLOCK // d**2)
        self.kernel = "loop: as asked" if block_size == 1 else "batched: the operators are affine"
        self.score_only(np.ones(n, np.bool_))

    def score_only(self, clients: Bools) -> None:
        self._counted = np.flatnonzero(clients)
        self.score_on(self._operators, clients)

    def score_on(self, whole: Operators, clients: Bools) -> None:
        """These need not be the operators that train, which may have been pooled."""
        kept = slice(None) if clients.all() else torch.from_numpy(clients)
        self._scored = Operators(whole.matrices[kept], whole.offsets[kept], whole.start, whole.weights[kept])
        self._mean = mean_operator(self._scored)
        self._mean.matrices[0].diagonal().add_(self._rule.weight_decay)
        self._is_game = not torch.allclose(self._mean.matrices, self._mean.matrices.mT, equal_nan=True)

    @cached_property
    def _solution(self) -> Tensor | None:
        return affine_solution(self._mean.matrices[0], self._mean.offsets[0], self.domain)

    def steps_per_epoch(self, clients: Ints) -> Ints:
        return np.ones_like(clients)

    def blocks(self, work: Work, formed: bool) -> list[Ints]:
        return np.array_split(np.lexsort((work.keys, -work.steps)), math.ceil(len(work) / self._block_size))

    def descend(self, work: Work, objective: Objective, buffers: dict[str, Tensor]) -> Outcome:
        descent = optimizer.Descent(self.layout, self._rule, objective, work.lr)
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
        return Outcome(Moves([point.moved()]), None, steps)

    def oracle(self, work: Work, buffers: dict[str, Tensor]) -> Oracle:
        return _Exact(*self._of(work))

    def gradients(self, work: Work, points: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        matrices, offsets = self._of(work)
        gradients = _apply(matrices, offsets, points).add_(points, alpha=self._rule.weight_decay)
        return ((gradients + offsets) * points).sum(1) / 2, gradients

    def _of(self, work: Work) -> tuple[Tensor, Tensor]:
        clients = torch.from_numpy(work.clients).to(self.device)
        return self._matrices[clients], self._offsets[clients]

    def score(self, model: Model | Callable[[int], Model], map_: Map) -> dict[str, Any]:
        if not self._measured:
            return {}
        if isinstance(model, Model):
            x, own = model.x.cpu().double(), self._scored
            norms = (own.matrices @ x + own.offsets + self._rule.weight_decay * x).norm(dim=1)
            return self._score(model) | {"stability": equilibrium.stability(norms)}
        each = [self._score(model(client)) for client in self._counted.tolist()]
        mass = self.mass[self._counted]
        return {key: float(mass @ [scores[key] for scores in each] / mass.sum()) for key in each[0]}

    def _score(self, model: Model) -> dict[str, float]:
        x = model.x.cpu().double()
        value = _apply(self._mean.matrices, self._mean.offsets, x[None])[0]
        scores = {"residual": equilibrium.residual(x, value, self.domain)}
        if self._is_game:
            scores["gap"] = equilibrium.gap(x, value, self.domain)
        return scores if self._solution is None else scores | {"distance": distance(x, self._solution)}

    def weights(self, model: Model) -> dict[str, Tensor]:
        return {"x": model.x.cpu().clone()}

    def assembler(self) -> Callable[[dict[str, Tensor]], Tensor]:
        return itemgetter("x")

    def fingerprint(self) -> dict[str, str]:
        operators = self._operators
        data = fingerprint(operators.matrices, operators.offsets, operators.weights)
        return {"data": data.hex(), "initial model": fingerprint(operators.start).hex()}


def _apply(matrices: Tensor, offsets: Tensor, points: Tensor) -> Tensor:
    return torch.baddbmm(offsets.unsqueeze(2), matrices, points.unsqueeze(2)).squeeze(2)


def mean_operator(operators: Operators) -> Operators:
    """The whole population as a single client."""
    shares = operators.weights / operators.weights.sum()
    matrix, offset = torch.tensordot(shares, operators.matrices, 1), shares @ operators.offsets
    return Operators(matrix[None], offset[None], operators.start, shares.new_ones(1))
