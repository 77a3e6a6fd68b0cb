"""How far an operator is from being a gradient."""

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.problem import Problem
from fedkeel.core.training import Work


@torch.no_grad()
def skewness(problem: Problem, seed: int) -> float:
    """The skew-symmetric share of the mean operator's Jacobian: 0 for a gradient, and 1 for a bilinear game.

    It is measured at the start, in the plane of the operator's value and of the way that value turns.
    """
    n, x = len(problem.clients), problem.model.initial.x
    work = Work(np.arange(n), np.ones(n), np.ones(n, np.int64), streams.derive(seed, "rotation", problem.clients.keys))
    shares = torch.from_numpy(problem.clients.mass / problem.clients.mass.sum()).to(x)

    def operator(point: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for block in problem.trainer.blocks(work, True):
            oracle = problem.trainer.oracle(work[block], problem.model.initial.stacked_buffers(len(block)))
            total += shares[block] @ oracle(point.expand(len(block), -1), 0)[1]
        return total

    here, reach = operator(x), 0.01 * max(1.0, float(x.norm()))
    first = here / here.norm()
    turned = (operator(x + reach * first) - here) / reach
    second = torch.nn.functional.normalize(turned - turned.dot(first) * first, dim=0)
    jacobian = torch.stack([first, second]) @ torch.stack([turned, (operator(x + reach * second) - here) / reach], 1)
    return float(((jacobian - jacobian.T).norm() / 2 / jacobian.norm()).nan_to_num())
