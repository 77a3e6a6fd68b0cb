"""What an algorithm is, and the two views of a round that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.batch import BatchFunction
from fedkeel.core.domain import EVERYWHERE, Domain
from fedkeel.core.layout import Layout
from fedkeel.core.moves import Moves
from fedkeel.core.options import Options
from fedkeel.core.peers import Peers, Trust
from fedkeel.core.state import State
from fedkeel.core.subspace import Projector, Subspace, shared_subspace
from fedkeel.core.traits import Traits

Gradient = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]


@dataclass(frozen=True)
class Reply:
    """What a block of k clients returns.

    Attributes:
        state: Their new state, `[k, ...]`. A client keeps its row only if the server accepts its reply.
        updates: `[k, n]` uploads that are averaged over those who replied.
        increments: `[k, n]` changes to something that the server tracks over the whole population.
            They are summed, each times its client's share of the population.
        scalars: `[k]` numbers, averaged like updates but never clipped or compressed.
        weight: `[k]` factors on the clients' weights in the mean of the updates.
    """

    state: State = field(default_factory=State)
    updates: Mapping[str, Tensor | Moves] = field(default_factory=dict)
    increments: Mapping[str, Tensor | Moves] = field(default_factory=dict)
    scalars: Mapping[str, Tensor] = field(default_factory=dict)
    weight: Tensor | None = None


@dataclass(frozen=True)
class Accepted:
    """One client's reply, as the server has accepted it.

    Attributes:
        id: The client's.
        weight: Its share in the mean. The shares of a round add up to 1.
        uploads: Its updates, increments and scalars by name.
        buffers: Those of its model, unless they stay with it.
    """

    id: str
    weight: float
    uploads: State
    buffers: State


def _no_model(draw: int) -> Tensor:
    raise NotImplementedError


@dataclass(frozen=True)
class Context:
    """What server and clients both know without being told.

    Attributes:
        round: Counts from 1.
        horizon: The rounds that schedules span.
        domain: `domain.project(points)` gives the nearest points that meet the constraints.
        private: The run has differential privacy for whole clients, so a reply may hold nothing but updates.
        personal: The names of the parameters that stay with each client. They are not in `layout`.
        head: The name of the head, and `features` how many numbers it takes for a row. They need `"features"`.
        classes: How many the model scores, if the algorithm needs `"labels"`.
        initial: `initial(0)` gives the run's initial weights `[d]`, and other numbers newly initialised ones.
    """

    round: int
    seed: int
    layout: Layout
    dtype: torch.dtype
    device: torch.device
    horizon: int = 1
    domain: Domain = EVERYWHERE
    private: bool = False
    personal: tuple[str, ...] = ()
    head: str | None = None
    features: int = 0
    classes: int = 0
    initial: Callable[[int], Tensor] = _no_model

    def subspace(self, ratio: float, draw: int, projector: Projector = "orthogonal") -> Subspace:
        """Random subspace number `draw`, the same for everyone."""
        key = streams.key(self.seed, "subspace", draw)
        return shared_subspace(self.layout, ratio, projector, key, self.dtype, self.device)


class Operators(ABC):
    """The minibatch operators of k clients, for methods that are not descent."""

    @abstractmethod
    def __call__(self, points: Tensor, *, same_batch: bool = False) -> Tensor:
        """`F_i` at each client's point, `[k, d]`, on a fresh batch unless it is to be the last call's."""

    @abstractmethod
    def steps(self) -> Iterator[Tensor]:
        """For each local step, which clients take it, as Booleans `[k, 1]`. The others' operators are then zero."""

    @abstractmethod
    def normal(self) -> Tensor:
        """Fresh standard normal numbers, `[k, d]`."""


class Local(ABC):
    """A block of k clients, as their algorithm sees them.

    Attributes:
        ids: Their ids.
        min_rows: The fewest rows that a figure which they upload may rest on. It is 1 unless they are real sites.
        lr: Their learning rates in this round, `[k, 1]`.
        steps: The local steps that `descend` takes, `[k, 1]`.
        effective_steps: The plain steps that would go as far along a constant gradient, `[k, 1]`. With
            `local.momentum` they are more than `steps`.
        degraded: Which of them compute in reduced precision, as Booleans `[k, 1]`.
    """

    context: Context
    ids: Sequence[str]
    min_rows: int
    lr: Tensor
    steps: Tensor
    effective_steps: Tensor
    degraded: Tensor

    @abstractmethod
    def operators(self) -> Operators: ...

    @abstractmethod
    def setting(self, key: str, default: float) -> Tensor:
        """What each client's group says for `key`, or `default`, `[k, 1]`."""

    @abstractmethod
    def descend(
        self,
        start: Tensor,
        *,
        shift: Tensor | None = None,
        pull: float = 0.0,
        anchor: Tensor | None = None,
        tolerance: float | None = None,
        subspace: Subspace | None = None,
        rates: list[float] | None = None,
        keep_buffers: bool = True,
        loss: BatchFunction | None = None,
        gradient: Gradient | None = None,
        only: Collection[str] | None = None,
        epochs: int | None = None,
    ) -> Moves:
        """Run the local optimiser on `f_i(y) + <shift, y> + pull/2 |y - anchor|^2`; return `y - start`.

        Args:
            start: `[d]` for all clients, or `[k, d]`. So are `shift` and `anchor`.
            anchor: `start`, if not given.
            tolerance: A client stops after a step whose gradient had at most this norm.
            subspace: Move only within it. `shift` and the result are then in its r coordinates.
            rates: A factor on the learning rate for each parameter of `context.layout`.
            keep_buffers: If false, the clients' buffers and personal layers are afterwards as they were before.
            loss: Gives each step's loss from its `Batch`, in place of `f_i`. It needs `"loss"`.
            gradient: `gradient(points, F)` gives each step's gradient. `points` is `[m, d]`, for the block's first
                m clients, who still have steps to take, so their state is `mine.v[:m]`. `F` gives the loss's gradient
                at any such points, on the step's batch.
            only: The names of the parameters to train, personal ones included. It needs `"phases"`.
            epochs: In place of the round's own number of steps. It needs `"phases"`.
        """

    @abstractmethod
    def evaluate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each client's loss `[k]` and gradient `[k, d]` at its point, over all its rows."""

    @abstractmethod
    def mean(self, points: Tensor, function: BatchFunction) -> Tensor:
        """Each client's mean of `function` over all its rows, `[k, ...]`. It needs `"rows"`.

        Args:
            points: `[d]` or `[k, d]`: the weights that `batch.forward` runs, in evaluation mode.
            function: Gives a tensor of any shape that is a mean over its `Batch`.
        """

    @abstractmethod
    def label_counts(self) -> Tensor:
        """How many training rows each client has of each class, `[k, classes]`. It needs `"labels"`."""


class Cohort(ABC):
    """The clients of one round, as the server sees them.

    Attributes:
        lr: Their learning rates, `[n]`.
        steps: Their numbers of local steps, `[n]`, and `effective_steps` those as `Local` has them.
        last_round: The round in which each was last asked, or 0, as integers on the CPU, `[n]`.
        has_momentum: Whether `server.momentum` or `server.lookahead` adds earlier steps to the algorithm's.
    """

    context: Context
    lr: Tensor
    steps: Tensor
    effective_steps: Tensor
    last_round: Tensor
    has_momentum: bool

    @abstractmethod
    def aggregate(self, message: State, *, download: Tensor | None = None) -> State:
        """Send `message`, run the client step, and return the combined uploads by name.

        The result also has `share`, the part of the population's weight that replied. If no reply is
        accepted this does not return: the round is skipped and the server keeps its state.

        Args:
            download: How many numbers each client must fetch, `[n]`, if not simply the message.
        """

    @abstractmethod
    def accepted(self) -> list[Accepted]:
        """After `aggregate`, the replies that went into it. It needs `"replies"`."""

    @abstractmethod
    def public_gradient(self, x: Tensor, loss: BatchFunction, batch_size: int) -> Tensor:
        """The gradient of `loss` on a fresh batch of the server's public rows. It needs `"public rows"`.

        Args:
            x: The weights that `batch.forward` runs, in evaluation mode and with the global buffers.
        """

    @abstractmethod
    def gossip(self, message: State) -> None:
        """Run the client step, send each client's model to its neighbours, and then run each one's `mix`."""

    @abstractmethod
    def scheduled(self, lr: float) -> float:
        """The server's learning rate in this round, after warm-up and decay."""

    @abstractmethod
    def note(self, **metrics: float | Tensor) -> None:
        """Add numbers to this round's metrics."""

    @abstractmethod
    def converged(self) -> None:
        """End the run after this round."""


@dataclass(frozen=True, kw_only=True)
class Algorithm(Options, ABC):
    """A frozen dataclass whose fields are its settings and whose state is passed in and out.

    The server's state holds the global model as `x`, a vector of the d trainable numbers.
    """

    def traits(self) -> Traits:
        return Traits()

    def server_defaults(self) -> dict[str, float | bool]:
        """Its own defaults for the keys of `[server]` that all algorithms share."""
        return {}

    def local_defaults(self) -> dict[str, float | bool | str]:
        """Its own defaults for the keys of `[local]`."""
        return {}

    def init(self, x: Tensor) -> State:
        """The server's state before round 1."""
        return State(x=x)

    def init_client(self, message: State, context: Context) -> State:
        """One client's state when `message` is the first that it receives."""
        return State()

    @abstractmethod
    def client(self, local: Local, mine: State, message: State) -> Reply:
        """The local update of k clients. `mine` is a copy of their state, `[k, ...]`, free to change in place."""

    def personalise(self, local: Local, mine: State, server: State) -> Tensor:
        """If it has this method: the weights `[k, d]` with which clients are scored and saved. It changes no state."""
        raise NotImplementedError

    @property
    def has_personalise(self) -> bool:
        return callable(self.personalise) and type(self).personalise is not Algorithm.personalise

    def mix(self, peers: Peers) -> Trust:
        """For a peer-to-peer algorithm: how far one client moves towards each model that it received."""
        raise NotImplementedError

    @abstractmethod
    def round(self, server: State, cohort: Cohort) -> State:
        """The server's next state. It calls `aggregate` or `gossip` once, and changes nothing in place."""
