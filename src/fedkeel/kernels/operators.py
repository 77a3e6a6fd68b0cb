"""Between operators and local steps: a kernel as an oracle, and the local optimiser on top of any oracle."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.arrays import Ints
from fedkeel.core.domain import Domain
from fedkeel.core.layout import Layout
from fedkeel.core.moves import Moves
from fedkeel.core.training import LocalResult, Objective, Oracle, StepRule
from fedkeel.kernels import optimizer
from fedkeel.kernels.batches import Minibatches
from fedkeel.kernels.kernel import Block
from fedkeel.kernels.network import ClientReplicas


class KernelOracle(Oracle):
    """Gradients from a kernel, for solvers: one plain step at learning rate 1 is minus the gradient."""

    def __init__(
        self, train: Callable[[Block], LocalResult], layout: Layout, batches: Minibatches, buffers: dict[str, Tensor]
    ) -> None:
        self._train = train
        self._layout = layout
        self._batches = batches
        self._buffers = buffers
        self._replicas: ClientReplicas = {}

    def __call__(self, points: Tensor, batch: int) -> tuple[Tensor | None, Tensor]:
        work, batches = self._batches.at(batch, len(points))
        descent = optimizer.Descent(self._layout, StepRule(self._batches.batch_size), Objective(points), work.lr)
        buffers = {name: rows[: len(points)] for name, rows in self._buffers.items()}
        outcome = self._train(Block(work, batches, descent, buffers, self._replicas))
        return outcome.loss, outcome.moves.dense().neg_()


def descend(
    operator: Callable[[Tensor], Tensor],
    schedule: Iterable[int],
    descent: optimizer.Descent,
    layout: Layout,
    domain: Domain,
    steps: Ints,
) -> Moves:
    """The local optimiser, with a projection after each step.

    Args:
        schedule: For each step, how many of the first clients take it.
        steps: It is cut short, in place, for the clients that meet a tolerance.
    """
    parameters = {index: optimizer.Parameter(descent, index) for index in range(len(layout.names))}
    values = [parameter.value.view(descent.k, -1) for parameter in parameters.values()]
    for step, clients in enumerate(schedule):
        who = slice(0, clients)
        gradients = layout.split(operator(torch.cat([value[who] for value in values], 1)))
        if (stopped := optimizer.step(descent, parameters, who, gradients)) is not None:
            steps[who] = np.where(stopped, np.minimum(steps[who], step + 1), steps[who])
        if domain.constrained:
            feasible = domain.project(torch.cat([value[who] for value in values], 1))
            for value, part in zip(values, feasible.split(layout.sizes, 1), strict=True):
                value[who] = part
    return Moves([parameter.moved() for parameter in parameters.values()])
