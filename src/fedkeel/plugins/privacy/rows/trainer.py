"""The trainer of DP-SGD. Noisy sums of clipped gradients are all that it ever gives of the rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.config.experiment import Experiment
from fedkeel.core.arrays import Floats, Ints, Keys
from fedkeel.core.moves import Moves
from fedkeel.core.options import OptionError
from fedkeel.core.problem import Participants, Problem
from fedkeel.core.training import LocalResult, Objective, Oracle, StepLoss, Trainer, Work
from fedkeel.data.examples import Examples
from fedkeel.errors import ModelError, blame
from fedkeel.kernels import optimizer
from fedkeel.plugins.privacy.mechanisms import HiddenRandomness
from fedkeel.plugins.privacy.rows.gradients import ClippedGradients
from fedkeel.plugins.privacy.rows.plain import Step
from fedkeel.plugins.privacy.rows.rules import SETTING
from fedkeel.plugins.privacy.rows.trial import check_rows_are_apart
from fedkeel.plugins.privacy.rows.units import Units, sampling_rate
from fedkeel.problems.row_trainer import RowTrainer
from fedkeel.problems.supervised import Supervised


def not_covered(what: str, remedy: str = "Choose an algorithm that only takes local steps.") -> OptionError:
    return OptionError(SETTING, f"covers only noisy gradients, and the algorithm {what}. {remedy}")


@dataclass(frozen=True)
class Permit:
    """What a block of clients may do in one visit. The arrays have an entry for each.

    Attributes:
        noise: Its standard deviation over the clip.
        steps: How many noisy gradients the client has been charged for.
        forgives: As in `Step`.
    """

    round: int
    noise: Floats
    steps: Ints
    randomness: HiddenRandomness
    forgives: bool = False


class OnlyNoisyGradients(Trainer):
    """Refuses every other way to the rows. Each client is a block of its own."""

    has_descent = True

    def blocks(self, work: Work, dense_rows: bool) -> list[Ints]:
        return list(np.lexsort((work.keys, -work.steps))[:, None])

    def gradients(self, work: Work, points: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        raise not_covered(
            "takes the loss and gradient over all of a client's rows", 'For admm, set algorithm.solver = "sgd".'
        )

    def batches(self, work: Work, position: int) -> Iterator[tuple[Any, Any]]:
        raise not_covered("takes a mean over a client's rows")

    def labels(self, work: Work, position: int) -> Tensor:
        raise not_covered("counts a client's labels")


class _Visit:
    """One client's noisy gradients in one round. Its batches, dropout and noise all come from one hidden stream."""

    def __init__(self, trainer: "PrivateTrainer", permit: Permit, work: Work) -> None:
        (client,) = work.clients.tolist()
        train, placed = trainer.rows.rows_for(work)
        self._trainer = trainer
        self._permit = permit
        self._id = trainer.clients.ids[client]
        self._examples: Examples = train.examples
        self._units = Units.of(train.of(int(placed.clients[0])), trainer.supervised.federation.subjects)
        self._rng = permit.randomness.generator("steps", permit.round, int(trainer.clients.keys[client]))
        self._left = int(permit.steps[0])

    def gradient(self, values: list[Tensor], buffers: dict[str, Tensor], loss: StepLoss | None = None) -> Tensor:
        """A new `[d]`, from a new batch. An empty batch gets its noise too."""
        trainer = self._trainer
        permit = self._permit
        if not self._left:
            raise not_covered(
                f"takes more of them in round {permit.round} than the {permit.steps[0]} of its first visit",
                "The noise is set in advance, so every visit must take at most as many.",
            )
        self._left -= 1
        batch_size = trainer.supervised.training.rule.batch_size
        like = values[0]
        precision = np.float64 if like.dtype == torch.float64 else np.float32
        normal = self._rng.standard_normal(trainer.supervised.network.layout.size, precision)
        total = torch.from_numpy(normal).to(like).mul_(float(permit.noise[0]) * trainer.clip)
        batch = self._units.sample(sampling_rate(batch_size, len(self._units)), self._rng)
        keys: Keys = self._rng.integers(1 << 64, size=len(batch), dtype=np.uint64)
        own = {name: rows[0] for name, rows in buffers.items()}
        step = Step(values, own, self._take, trainer.clip, loss, permit.forgives)
        with blame(ModelError, f"Training failed at client {self._id}"):
            trainer.clipped.add(total, step, batch, keys)
        return total.div_(min(batch_size, len(self._units)))

    def _take(self, rows: Ints, keys: Keys | None) -> tuple[Any, Any]:
        return self._examples.take(rows, keys if self._examples.random else None)


@dataclass(frozen=True)
class _NoisyOracle(Oracle):
    """Every call draws a new batch, even one that asks for the last call's: the accounting rests on that."""

    visit: _Visit
    supervised: Supervised
    buffers: dict[str, Tensor]

    def __call__(self, points: Tensor, batch: int) -> tuple[Tensor | None, Tensor]:
        return None, self.visit.gradient(self.supervised.network.layout.split(points[0]), self.buffers)[None]


@dataclass
class PrivateTrainer(OnlyNoisyGradients):
    """It computes nothing until it has a permit.

    Attributes:
        rows: Only finds the clients' rows.
        clients: Their `rows` count units.
    """

    supervised: Supervised
    rows: RowTrainer
    clients: Participants
    clipped: ClippedGradients
    clip: float
    permit: Permit | None = None
    _visit: _Visit | None = None

    def permitted(self, permit: Any) -> Trainer:
        return replace(self, permit=permit, _visit=None)

    def _visiting(self, work: Work) -> _Visit:
        if self.permit is None:
            raise not_covered("trains outside a round, where they are not counted")
        self._visit = self._visit or _Visit(self, self.permit, work)
        return self._visit

    def steps_per_epoch(self, work: Work) -> Ints:
        return self.clients.steps_per_epoch[work.clients]

    def descend(self, work: Work, objective: Objective, buffers: dict[str, Tensor]) -> LocalResult:
        visit = self._visiting(work)
        layout = self.supervised.network.layout
        descent = optimizer.Descent(layout, self.supervised.training.rule, objective, work.lr)
        parameters = {index: optimizer.Parameter(descent, index) for index in range(len(layout.names))}
        values = [parameter.value[0] for parameter in parameters.values()]
        taken = 0
        while taken < work.steps[0]:
            taken += 1
            gradients = layout.split(visit.gradient(values, buffers, objective.loss)[None])
            if (stopped := optimizer.step(descent, parameters, slice(0, 1), gradients)) is not None and stopped[0]:
                break
        return LocalResult(Moves([parameter.moved() for parameter in parameters.values()]), None, np.array([taken]))

    def oracle(self, work: Work, buffers: dict[str, Tensor]) -> Oracle:
        return _NoisyOracle(self._visiting(work), self.supervised, buffers)


def in_units(clients: Participants, units: Ints, batch_size: int) -> Participants:
    """An epoch has as many steps as take each unit once on average, rounded up."""
    return Participants.by_rows(clients.ids, units, -(-units // batch_size))


def with_private_trainer(experiment: Experiment, problem: Problem, clip: float) -> Problem:
    supervised = problem.supervised
    assert supervised is not None and isinstance(problem.trainer, RowTrainer)
    check_rows_are_apart(supervised)
    units = problem.clients.rows
    if (subjects := supervised.federation.subjects) is not None:
        units = np.array([len(np.unique(subjects[supervised.train.of(client)])) for client in range(len(units))])
    clients = in_units(problem.clients, units, supervised.training.rule.batch_size)
    clipped = ClippedGradients(supervised, experiment.engine.kernel)
    trainer = PrivateTrainer(supervised, problem.trainer, clients, clipped, clip)
    return replace(problem, clients=clients, trainer=trainer, kernel=clipped.choice)
