"""A model's numbers, and what server and clients know of the model without any data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.domain import EVERYWHERE, Domain
from fedkeel.core.layout import Layout
from fedkeel.core.state import State

if TYPE_CHECKING:
    from fedkeel.core.messages import FitRequest
    from fedkeel.problems.access import ModelAccess

Weights = dict[str, Tensor]
"""The tensors of a model file, by name."""


@dataclass(frozen=True)
class Model:
    """One model's numbers: the trainable vector, and buffers such as BatchNorm's statistics."""

    x: Tensor
    buffers: State

    def stacked_buffers(self, clients: int) -> dict[str, Tensor]:
        """New copies of the buffers for a block of clients, `[clients, ...]`."""
        return {name: torch.stack([buffer] * clients) for name, buffer in self.buffers.items()}


@dataclass(frozen=True)
class Models:
    """The model that each client uses: the `shared` one or, if there is none, its `own`.

    Attributes:
        beside: A global model that there is beside the clients' own.
        request: For clients that make their own when they are scored, what each makes it from.
    """

    shared: Model | None
    own: Callable[[int], Model] | None = None
    beside: Model | None = None
    request: "Callable[[int], FitRequest] | None" = None

    def of(self, client: int) -> Model:
        if self.own is not None:
            return self.own(client)
        assert self.shared is not None
        return self.shared

    def map(self, convert: Callable[[Model], Model]) -> "Models":
        if self.shared is not None:
            return Models(convert(self.shared))
        return Models(None, lambda client: convert(self.of(client)))


@dataclass(frozen=True, kw_only=True)
class TrialStep:
    """What one step of training on a few rows showed of the user's module.

    Attributes:
        loss: The size of the initial model's loss, against which divergence is measured.
        signature: A few numbers that change if the model or the loss computes something else.
        learns_buffers: Whether training may change any floating-point buffer.
        integer_buffer: An integer or Boolean buffer that training changes, if there is one.
        assigned: A trained parameter that the forward pass itself changes, if there is one.
        shared_state: Something outside the module that one client's training leaves to the next, if there is any.
        changes_when_run: Whether the module's tensors change even in evaluation mode.
        changes_outside: Whether a step changes anything outside the module, if only a log.
        runs_alone: Whether threads have to take turns at its steps.
        operations: How many of PyTorch's operations a step runs.
    """

    loss: float = 1.0
    signature: Sequence[float] = ()
    learns_buffers: bool = False
    integer_buffer: str | None = None
    assigned: str | None = None
    shared_state: str | None = None
    changes_when_run: bool = False
    changes_outside: bool = False
    runs_alone: bool = False
    operations: int = 0


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The description of what is trained. The defaults are those of a plain vector called `x`.

    Attributes:
        local_buffers: The names of the buffers that never leave a client. Personal parameters are among them.
        personal: The names of those parameters.
        access: Runs the module, for an algorithm that uses it.
        has_loss: Whether there is a training loss to report. An operator need not be a gradient.
        weights: Gives the tensors of a model's file, and `adversary` those of a game's other player.
        assemble: Gives the user's module or tensor from such a file. It must not keep the data alive.
        reinitialise: Gives newly initialised weights `[d]` for a random key, if normal noise will not do.
    """

    layout: Layout
    initial: Model
    domain: Domain = EVERYWHERE
    local_buffers: frozenset[str] = frozenset()
    personal: tuple[str, ...] = ()
    access: "ModelAccess | None" = None
    has_loss: bool = True
    trial: TrialStep = field(default_factory=TrialStep)
    weights: Callable[[Model], Weights] = lambda model: {"x": model.x.cpu().clone()}
    adversary: Callable[[Model], Weights] = lambda model: {}
    assemble: Callable[[Weights], Any] = itemgetter("x")
    reinitialise: Callable[[int], Tensor] | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.initial.x.dtype

    @property
    def device(self) -> torch.device:
        return self.initial.x.device

    def random_weights(self, key: int) -> Tensor:
        if self.reinitialise is not None:
            return self.reinitialise(key)
        noise = streams.generator(key, "fresh").standard_normal(self.layout.size)
        return torch.from_numpy(noise).to(self.initial.x)
