"""What an algorithm is, and the two views of a round that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from fedkeel.core import streams
from fedkeel.core.batch import BatchFunction
from fedkeel.core.domain import EVERYWHERE, Domain
from fedkeel.core.layout import Layout
from fedkeel.core.moves import Moves
from fedkeel.core.options import Options
from fedkeel.core.peers import EvaluationSettings, Peers, Trust
from fedkeel.core.state import State
from fedkeel.core.subspace import Projector, Subspace, shared_subspace
from fedkeel.errors import ModelError

Need = Literal["loss", "phases", "rows", "labels", "features", "linear head", "replies", "public rows"]
Gradient = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What an algorithm relies on. Settings that would break it are refused before training.

    Attributes:
        increments: It uploads increments, so the server tracks a sum over all clients.
        prompt_increments: Those move the model at once, and must not be held back by error feedback.
        plain_sgd: Its formulas hold only for local SGD without momentum.
        sgd: They hold only for local SGD, which may have momentum.
        stepped: The entry of its server's state that a round starts from and moves, for `server.momentum`.
        no_momentum: Why `server.momentum` and `server.lookahead` would make it wrong.
        exact_uploads: Why its uploads cannot be clipped or compressed, if error feedback is not enough.
        full_participation: Every client must take part in every round.
        needs_loss: It uses the values of the loss, which an operator that is no gradient does not have.
        regularised: It solves the problem plus a regulariser of its own.
        ignores: Experiment keys, or whole tables, that would have no effect on it.
        needs: What it uses besides descents and means: its own `"loss"`, `"phases"` of a descent, `"rows"` for
            `local.mean`, class `"labels"`, `"features"`, a `"linear head"` that gives the logits from those,
            the single `"replies"` at the server, or `"public rows"`.
        personal: The layers that stay with each client: `"head"`, and all of these classes.
        head: The name of the head, whose input is the features. By default the last layer with parameters to run.
        own_models: Each client's model is the `x` of its own state, and there is no global one.
        also_global: Despite `own_models`, the server's `x` is a model too, to be scored and saved.
        pooled: All rows are moved to one client.
        peer_to_peer: Its round is `cohort.gossip()`, and it has a `mix`. It needs `own_models` too.
        examines: What its `mix` reads off a model on the client's validation rows.
        aggregator: The rule that is part of the algorithm, which is then the default.
        unconstrained: Why it cannot honour a constraint, if projecting its steps is not enough.
        solves_games: It is made for operators, so its runs measure the residual even where there is a loss.
        discloses: What it uploads or relies on that differential privacy cannot cover.
        by_group: Its keys that a group of clients may set for itself, which it reads with `local.setting`.
        caution_if_short: A warning for runs in which no client takes more than two local steps.
    """

    increments: bool = False
    prompt_increments: bool = False
    plain_sgd: bool = False
    sgd: bool = False
    stepped: str = "x"
    no_momentum: str = ""
    exact_uploads: str = ""
    full_participation: bool = False
    needs_loss: bool = False
    regularised: bool = False
    ignores: tuple[str, ...] = ()
    needs: tuple[Need, ...] = ()
    personal: tuple[Literal["head"] | type[nn.Module], ...] = ()
    head: str | None = None
    own_models: bool = False
    also_global: bool = False
    pooled: bool = False
    peer_to_peer: bool = False
    examines: EvaluationSettings | None = None
    aggregator: str = "mean"
    unconstrained: str = ""
    solves_games: bool = False
    discloses: str = ""
    by_group: tuple[str, ...] = ()
    caution_if_short: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.needs, str) or not {*self.needs} <= {*get_args(Need)}:
            raise ModelError(f"Traits.needs should be a tuple of some of {get_args(Need)}, not {self.needs!r}.")
        is_layer = [
            kind == "head" or (isinstance(kind, type) and issubclass(kind, nn.Module)) for kind in self.personal
        ]
        if not all(is_layer):
            raise ModelError(
                f'Traits.personal should be a tuple of "head" or classes of layers, not {self.personal!r}.'
            )

    @property
    def uses_model(self) -> bool:
        """Whether it needs a module that is trained on rows, and not just a vector with a gradient."""
        return bool(self.personal or {*self.needs} - {"replies"})

    def require(self, need: Need, what: str) -> None:
        if need not in self.needs:
            raise ValueError(f'it uses {what}, so its traits() should have "{need}" in Traits(needs=...)')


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
        private: The run has differential privacy, so a reply may hold nothing but updates.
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
        return type(self).personalise is not Algorithm.personalise

    def mix(self, peers: Peers) -> Trust:
        """For a peer-to-peer algorithm: how far one client moves towards each model that it received."""
        raise NotImplementedError

    @abstractmethod
    def round(self, server: State, cohort: Cohort) -> State:
        """The server's next state. It calls `aggregate` or `gossip` once, and changes nothing in place."""
