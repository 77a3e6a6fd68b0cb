"""What passes between the server and its clients. An engine moves these, and does nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import Tensor

from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.moves import Moves
from fedkeel.core.peers import Trust
from fedkeel.core.problem import Model, Work
from fedkeel.core.state import State

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True)
class Order:
    """The server's request to one block of clients. `block` numbers it within its round."""

    round: int
    block: int
    work: Work
    message: State
    buffers: State


@dataclass(frozen=True)
class Delivery:
    """A block's answer to an order, as the server decodes it.

    Attributes:
        buffers: Each client's buffers after training, `[k, ...]`, unless they stay with it.
        calls: How often each one's operator was evaluated.
        starts: For clients that send one another models, the ones that their moves begin from, `[k, d]`.
        sent_norms: The norm of each client's first upload before it was clipped or compressed.
        bytes_each: What one client's upload takes on the wire.
        pending: The clients' new state. It counts once the server has accepted the reply.
        unseen: For state that stays at a client's site, a number that is finite only if that state is, `[k]`.
    """

    round: int
    block: int
    updates: dict[str, Moves]
    increments: dict[str, Moves]
    scalars: State
    weight: Tensor | None
    buffers: State
    loss: Tensor | None
    steps: Ints
    calls: Ints
    starts: Tensor | None
    sent_norms: Tensor | None
    bytes_each: int
    pending: State
    unseen: Tensor | None = None

    @property
    def uploads(self) -> dict[str, Moves]:
        return self.updates | self.increments

    def select(self, rows: Tensor) -> "Delivery":
        """Only these clients' uploads and state."""

        def of(tensors: State) -> State:
            return State(**{name: values[rows] for name, values in tensors.items()})

        return replace(
            self,
            updates={name: moves.select(rows) for name, moves in self.updates.items()},
            increments={name: moves.select(rows) for name, moves in self.increments.items()},
            scalars=of(self.scalars),
            weight=None if self.weight is None else self.weight[rows],
            buffers=of(self.buffers),
            starts=None if self.starts is None else self.starts[rows],
            pending=of(self.pending),
        )


@dataclass(frozen=True)
class Parcel:
    """What one client has to mix in a peer-to-peer round.

    Attributes:
        models: Its neighbours' are the `rows` of these, and of each of the `buffers`.
        metropolis: The weight of each of those links in plain gossip.
        moved: How far its own training took it, and `held` all that it holds after that.
    """

    round: int
    client: int
    models: Tensor
    buffers: State
    rows: Tensor
    metropolis: Floats
    moved: float
    held: State


@dataclass(frozen=True)
class Judgement:
    """Which of a parcel's models were fit to be shown to the client's rule, and what that made of them."""

    shown: Ints
    trust: Trust | None


class Engine(ABC):
    @abstractmethod
    def map(self, function: Callable[[In], Out], items: Iterable[In]) -> Iterator[Out]:
        """Apply `function` to each item on this machine's cores, and yield the results in order."""

    def exchange(
        self, orders: list[Order], visit: Callable[[Order], Delivery], receive: Callable[[Delivery], Out]
    ) -> Iterator[Out]:
        """Have each order visited, and yield what `receive` makes of each delivery.

        Deliveries may be lost, repeated, late or out of order: `receive` and its caller allow for that.
        """
        return self.map(lambda order: receive(visit(order)), orders)

    def relay(self, parcels: Sequence[Parcel], mix: Callable[[Parcel], Judgement]) -> Iterator[Judgement | None]:
        """Have each client mix its parcel and keep the result. None stands for one that did not answer."""
        return self.map(mix, parcels)

    def set_aside(self) -> dict[int, str]:
        """The clients whose replies could not be used since this was last called, and why."""
        return {}

    def conclude(self, model: Model | Callable[[int], Model]) -> tuple[dict[int, Model] | None, list[str]]:
        """At the end of a run: if the clients' own models are elsewhere, those that could be fetched; and warnings."""
        return None, []
