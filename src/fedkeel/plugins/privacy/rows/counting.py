"""How many noisy gradients a visit takes, found before any is taken by running the algorithm on a stand-in."""

from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from fedkeel.client.runtime import ClientRuntime
from fedkeel.core.algorithm import Cohort
from fedkeel.core.arrays import Ints
from fedkeel.core.batch import BatchFunction
from fedkeel.core.ids import Numbered
from fedkeel.core.messages import FitRequest
from fedkeel.core.moves import Moves
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.state import State
from fedkeel.core.training import LocalResult, Objective, Oracle, Work
from fedkeel.core.transform import Pipeline
from fedkeel.core.transport import StateStore
from fedkeel.errors import ModelError, blame
from fedkeel.plugins.privacy.rows.trainer import OnlyNoisyGradients

_NEVER_SMALL = 1e3
"""The stand-in's gradient, at which no tolerance ends a descent early."""


class _Sent(Exception):
    def __init__(self, message: State) -> None:
        self.message = message


class _FirstRound(Cohort):
    """A cohort of one, whose round ends as soon as its message is known."""

    def __init__(self, plan: TrainingPlan, work: Work) -> None:
        like = plan.model.initial.x
        self.context = plan.context(1)
        self.lr = like.new_tensor(work.lr)
        self.steps = like.new_tensor(work.steps)
        self.effective_steps = plan.step_rule.effective_steps(self.steps)
        self.last_round = torch.zeros(1, dtype=torch.int64)
        self.has_momentum = False

    def aggregate(self, message: State, *, download: Tensor | None = None) -> NoReturn:
        raise _Sent(message)

    def gossip(self, message: State) -> NoReturn:
        raise _Sent(message)

    def accepted(self) -> NoReturn:
        raise RuntimeError("cohort.accepted has replies only after cohort.aggregate")

    def public_gradient(self, x: Tensor, loss: BatchFunction, batch_size: int) -> Tensor:
        return torch.zeros_like(x)

    def scheduled(self, lr: float) -> float:
        return lr

    def note(self, **metrics: float | Tensor) -> None:
        pass

    def converged(self) -> None:
        pass


@dataclass
class _Counter(OnlyNoisyGradients, Oracle):
    per_epoch: int
    count: int = 0

    def steps_per_epoch(self, work: Work) -> Ints:
        return np.array([self.per_epoch])

    def descend(self, work: Work, objective: Objective, buffers: dict[str, Tensor]) -> LocalResult:
        self.count += int(work.steps[0])
        width = objective.start.shape[-1] if objective.subspace is None else objective.subspace.size
        return LocalResult(Moves.of(objective.start.new_ones(1, width)), None, work.steps)

    def oracle(self, work: Work, buffers: dict[str, Tensor]) -> Oracle:
        return self

    def __call__(self, points: Tensor, batch: int) -> tuple[Tensor | None, Tensor]:
        self.count += 1
        return None, torch.full_like(points, _NEVER_SMALL)


def _first_message(plan: TrainingPlan, work: Work) -> State:
    algorithm = plan.algorithm
    with blame(ModelError, f"The server step of {type(algorithm).__name__} failed"):
        try:
            algorithm.round(algorithm.init(plan.model.initial.x.clone()), _FirstRound(plan, work))
        except _Sent as sent:
            return sent.message
        raise RuntimeError("its first round should call cohort.aggregate or cohort.gossip")


@torch.no_grad()
def gradients_in_a_visit(plan: TrainingPlan, work: Work, steps_per_epoch: int) -> int:
    """For the work of one client. It refuses an algorithm that reaches the rows in any other way."""
    work = replace(work, clients=np.zeros(1, np.int64))
    counter = _Counter(steps_per_epoch)
    runtime = ClientRuntime(plan, counter, Numbered(1))
    request = FitRequest(1, 0, work, work.keys, _first_message(plan, work), plan.server_buffers, Pipeline())
    runtime.fit(request, runtime.load(request, StateStore()))
    return counter.count
