"""Local training, as the clients' side of a round asks for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from torch import Tensor

from fedkeel.core.arrays import Floats, Ints, Keys
from fedkeel.core.model import Model
from fedkeel.core.moves import Moves
from fedkeel.core.options import OptionError
from fedkeel.core.peers import EvaluationSettings, JudgingRows, PeerEvaluation
from fedkeel.core.subspace import Subspace


@dataclass(frozen=True)
class StepRule:
    """The local optimiser's settings that all clients share.

    Attributes:
        batch_size: The rows in a step. With `micro_batch`, they go through the model that many at a time.
        weight_decay: It is added to the gradient, while `decoupled_decay` shrinks the weights, as in AdamW.
        keeps_state: A client's optimiser goes on from where its last round left it.
    """

    batch_size: int = 10
    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip: float | None = None
    nesterov: bool = False
    betas: tuple[float, float] = (0.9, 0.999)
    decoupled_decay: float = 0.0
    keeps_state: bool = False
    micro_batch: int | None = None

    @property
    def plain(self) -> bool:
        """Whether a step is linear in the gradient, so that the two can be fused."""
        return self.optimizer == "sgd" and not self.momentum and self.clip is None

    def effective_steps(self, steps: Tensor) -> Tensor:
        """The sum of the weights that the gradients of this many steps have in the whole move."""
        if not (beta := self.momentum):
            return steps
        heavy_ball = (steps - beta * (1 - beta**steps) / (1 - beta)) / (1 - beta)
        return steps + beta * heavy_ball if self.nesterov else heavy_ball


@dataclass(frozen=True)
class Work:
    """What some clients are to do in one round. Every array has a row for each.

    Attributes:
        clients: Positions in the population.
        keys: Where each one's randomness in this round comes from.
        devices: The settings of their device classes, by key. NaN where a client's class has none.
    """

    clients: Ints
    lr: Floats
    steps: Ints
    keys: Keys
    devices: dict[str, Floats] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.clients)

    def __getitem__(self, rows: Any) -> "Work":
        devices = {key: values[rows] for key, values in self.devices.items()}
        return Work(self.clients[rows], self.lr[rows], self.steps[rows], self.keys[rows], devices)


StepLoss = Callable[[Any, Any, int, int], Tensor]
"""An algorithm's own loss, of a copy of the module, a batch, the client's position in its block and a random key."""


@dataclass(frozen=True)
class Objective:
    """The arguments of `Local.descend`.

    Attributes:
        unpulled: The positions of the parameters that `pull` leaves alone.
        moments: The optimiser's state, `[k, ...]` by name, if it is kept. The descent fills it in and changes it.
    """

    start: Tensor
    shift: Tensor | None = None
    pull: float = 0.0
    anchor: Tensor | None = None
    tolerance: float | None = None
    subspace: Subspace | None = None
    rates: list[float] | None = None
    unpulled: frozenset[int] = frozenset()
    moments: dict[str, Tensor] | None = None
    only: frozenset[str] | None = None
    loss: StepLoss | None = None


@dataclass(frozen=True)
class LocalResult:
    """What local training gave: moves `[k, d]`, mean batch losses `[k]` and the steps really taken."""

    moves: Moves
    loss: Tensor | None
    steps: Ints


PeerEvaluator = Callable[[int, Model, bool], PeerEvaluation]
"""What a model shows on one client's validation rows. The last argument asks for its features too."""


class Oracle(ABC):
    """The operators of one block of clients during one local update, on minibatches and without weight decay."""

    @abstractmethod
    def __call__(self, points: Tensor, batch: int) -> tuple[Tensor | None, Tensor]:
        """Losses `[m]`, if there are any, and new operator values `[m, d]`, for the block's first m clients.

        Args:
            points: `[m, d]`, not to be changed. A block is sorted by falling step count, so m never grows.
            batch: Counts from 0 within the local update. The same number gives the same rows and random draws.
        """

    def stepped(self, clients: int) -> None:  # noqa: B027
        """The block's first `clients` have finished a local step."""


class Trainer(ABC):
    """Computes on the clients' data. Its methods take one block, and change its `[k, ...]` buffers in place.

    Attributes:
        has_descent: Whether `descend` is implemented. If not, local steps are taken through the oracle.
    """

    has_descent: bool = False

    def permitted(self, permit: Any) -> "Trainer":
        """The trainer for one visit, if that depends on what the run's accountant allows."""
        return self

    @abstractmethod
    def blocks(self, work: Work, dense_rows: bool) -> list[Ints]:
        """Cut `work` into blocks that train well together, from shapes alone so that runs repeat.

        Args:
            dense_rows: Whether the clients' `[k, d]` rows will be needed in memory.
        """

    def descend(self, work: Work, objective: Objective, buffers: dict[str, Tensor]) -> LocalResult:
        """Run the local optimiser, without regard to the domain."""
        raise NotImplementedError

    @abstractmethod
    def oracle(self, work: Work, buffers: dict[str, Tensor]) -> Oracle: ...

    @abstractmethod
    def gradients(self, work: Work, points: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Losses `[k]` and gradients `[k, d]` over all of each client's rows."""

    def steps_per_epoch(self, work: Work) -> Ints:
        return np.ones(len(work), np.int64)

    def batches(self, work: Work, position: int) -> Iterator[tuple[Any, Any]]:
        """All of one client's training rows, without augmentation, as batches of inputs and targets."""
        raise NotImplementedError

    def labels(self, work: Work, position: int) -> Tensor:
        """Those of one client's training rows."""
        raise NotImplementedError

    def peer_evaluator(self, examination: EvaluationSettings) -> PeerEvaluator:
        """It checks now that the model can be examined in this way."""
        raise OptionError("algorithm", "judges models on each client's validation rows, and this problem has none.")

    def judging_rows(self) -> list[JudgingRows]:
        """For each client, if the problem has rows."""
        return []
