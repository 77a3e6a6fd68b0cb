"""What the rounds need from the thing being trained, whether a network or an operator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Floats, Ints, Keys
from fedkeel.core.domain import EVERYWHERE, Domain
from fedkeel.core.layout import Layout
from fedkeel.core.moves import Moves
from fedkeel.core.options import OptionError
from fedkeel.core.peers import Exam, Examination
from fedkeel.core.state import State
from fedkeel.core.subspace import Subspace

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""Like the built-in `map`, but free to use every core."""


@dataclass(frozen=True)
class StepRule:
    """The local optimiser's settings that all clients share."""

    batch_size: int = 10
    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip: float | None = None

    @property
    def plain(self) -> bool:
        """Whether a step is linear in the gradient, so that the two can be fused."""
        return self.optimizer == "sgd" and not self.momentum and self.clip is None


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


@dataclass(frozen=True)
class Objective:
    """The arguments of `Local.descend`. `unpulled` are the positions of parameters that `pull` leaves alone."""

    start: Tensor
    shift: Tensor | None = None
    pull: float = 0.0
    anchor: Tensor | None = None
    tolerance: float | None = None
    subspace: Subspace | None = None
    rates: list[float] | None = None
    unpulled: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Outcome:
    """What local training gave: moves `[k, d]`, mean batch losses `[k]` and the steps really taken."""

    moves: Moves
    loss: Tensor | None
    steps: Ints


@dataclass(frozen=True)
class Model:
    """One model's numbers: the trainable vector, and buffers such as BatchNorm's statistics."""

    x: Tensor
    buffers: State


Examiner = Callable[[int, Model, bool], Exam]
"""What a model shows on one client's validation rows. The last argument asks for its features too."""

Measure = Callable[[Model | Callable[[int], Model], Map], dict[str, Any]]
"""Further scores, from the arguments of `Problem.score`."""


class Oracle(ABC):
    """The operators of one block of clients during one visit, on minibatches and without weight decay."""

    @abstractmethod
    def __call__(self, points: Tensor, batch: int) -> tuple[Tensor | None, Tensor]:
        """Losses `[m]`, if there are any, and new operator values `[m, d]`, for the block's first m clients.

        Args:
            points: `[m, d]`, not to be changed. A block is sorted by falling step count, so m never grows.
            batch: Counts from 0 within the visit. The same number gives the same rows and random draws.
        """

    def stepped(self, clients: int) -> None:  # noqa: B027
        """The block's first `clients` have finished a local step."""


class Problem(ABC):
    """A population of clients, each with its own objective over the same d numbers.

    Attributes:
        ids: The clients' names.
        rows: How many training rows each holds.
        mass: Their weights in the global objective, in any unit.
        kernel: Which way of training was chosen and why, in words.
        has_loss: Whether there is a training loss to report. An operator need not be a gradient.
        learns_buffers: Whether training may change any buffer.
        integer_buffer: An integer or Boolean buffer that training changes, if there is one.
        assigned: A trained parameter that the forward pass itself changes, if there is one.
        shared_state: Something outside the module that one client's training leaves to the next, if there is any.
        changes_when_run: Whether the module's tensors change even in evaluation mode.
        private: The names of the buffers that never leave a client, whatever becomes of the others.
        measures_training_rows: The keys of `score` that are computed from the clients' training data.
        has_descent: Whether `descend` is implemented. If not, local steps are taken through the oracle.
        initial_loss: The initial model's loss on a few rows, as a yardstick for divergence.
        signature: A few numbers from a trial step, which change if the model or the loss computes something else.
    """

    ids: Sequence[str]
    rows: Ints
    mass: Floats
    layout: Layout
    initial: Model
    kernel: str
    has_loss: bool = True
    has_descent: bool = True
    domain: Domain = EVERYWHERE
    learns_buffers: bool = True
    integer_buffer: str | None = None
    assigned: str | None = None
    shared_state: str | None = None
    changes_when_run: bool = False
    private: frozenset[str] = frozenset()
    measures_training_rows: frozenset[str] = frozenset()
    measures: Sequence[Measure] = ()
    initial_loss: float = 1.0
    signature: Sequence[float] = ()

    @property
    def dtype(self) -> torch.dtype:
        return self.initial.x.dtype

    @property
    def device(self) -> torch.device:
        return self.initial.x.device

    @cached_property
    def keys(self) -> Keys:
        """A hash of each id, so that a client's randomness does not depend on its position."""
        return np.array([streams.text_key(name) for name in self.ids], np.uint64)

    @abstractmethod
    def steps_per_epoch(self, clients: Ints) -> Ints: ...

    @abstractmethod
    def blocks(self, work: Work, formed: bool) -> list[Ints]:
        """Cut `work` into blocks that train well together, from shapes alone so that runs repeat.

        Args:
            formed: Whether the clients' `[k, d]` rows will be needed in memory.
        """

    def descend(self, work: Work, objective: Objective, buffers: dict[str, Tensor]) -> Outcome:
        """Train one block, without regard to the domain. `buffers` are `[k, ...]`, and are changed in place."""
        raise NotImplementedError

    @abstractmethod
    def oracle(self, work: Work, buffers: dict[str, Tensor]) -> Oracle:
        """For one block. Its calls change `buffers` in place."""

    def examiner(self, examination: Examination, clients: Ints) -> Examiner:
        """It checks now that these clients can examine a model."""
        raise OptionError("algorithm", "judges models on each client's validation rows, and this problem has none.")

    def score_only(self, clients: Bools) -> None:  # noqa: B027
        """From now on, leave the other clients out of `score`."""

    def scores_by_client(self) -> dict[str, tuple[Ints, Floats]]:
        """If its rows are elsewhere: under a key such as `test_accuracy`, who was last scored and what each scored."""
        return {}

    def fresh(self, key: int) -> Tensor:
        """Newly initialised weights, `[d]`."""
        noise = streams.generator(key, "fresh").standard_normal(self.layout.size)
        return torch.from_numpy(noise).to(self.initial.x)

    @abstractmethod
    def gradients(self, work: Work, points: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Losses `[k]` and gradients `[k, d]` over all of each client's rows."""

    @abstractmethod
    def score(self, model: Model | Callable[[int], Model], map_: Map) -> dict[str, Any]:
        """Metrics of one global model, or of the model that each client would use."""

    @abstractmethod
    def weights(self, model: Model) -> dict[str, Tensor]:
        """The tensors of a model file, by name."""

    def adversary(self, model: Model) -> dict[str, Tensor]:
        """The tensors of a game's other player, which `weights` leaves out."""
        return {}

    @abstractmethod
    def assembler(self) -> Callable[[dict[str, Tensor]], Any]:
        """A function from such a file to the user's module or tensor. It must not keep the data alive."""

    @abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """Hashes of the data and of the initial model."""
