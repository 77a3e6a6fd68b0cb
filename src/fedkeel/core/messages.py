"""What passes between the server and its clients."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from fedkeel.core.arrays import Bools, Floats, Ints, Keys
from fedkeel.core.moves import Moves
from fedkeel.core.peers import Trust
from fedkeel.core.state import State
from fedkeel.core.training import Work
from fedkeel.core.transform import Pipeline


@dataclass(frozen=True)
class FitRequest:
    """The server's request to one block of clients.

    Attributes:
        block: Numbers it within its round.
        client_keys: A hash of each client's id.
        message: What the algorithm sends, and `buffers` the global model's.
        transforms: What the clients are to do to their uploads.
        permit: What the accountant allows their training, for `Trainer.permitted`. A real site makes its own.
    """

    round: int
    block: int
    work: Work
    client_keys: Keys
    message: State
    buffers: State
    transforms: Pipeline
    permit: Any = None


@dataclass(frozen=True)
class ClientStatistics:
    """What a block of clients reports of its training, with an entry for each.

    Attributes:
        calls: How often its operator was evaluated.
        update_norms: The norm of its first upload, before any transform.
        state_is_finite: Whether all is finite that it would keep and that no upload vouches for.
    """

    loss: Tensor | None
    steps: Ints
    calls: Ints
    update_norms: Tensor | None
    state_is_finite: Bools


@dataclass(frozen=True, kw_only=True)
class ClientResult:
    """A block's reply to a `FitRequest`, with its uploads as the server decodes them.

    Attributes:
        buffers: Each client's buffers after training, `[k, ...]`, unless they stay with it.
        statistics: None where the allow-list withholds them.
        starts: For clients that send one another models, the ones that their updates begin from, `[k, d]`.
        bytes_each: What one client's upload takes on the wire.
        pending: The clients' new state, or what stands for it. It counts once the server has accepted the reply.
    """

    round: int
    block: int
    updates: dict[str, Moves]
    increments: dict[str, Moves] = field(default_factory=dict)
    scalars: State = field(default_factory=State)
    weight: Tensor | None = None
    buffers: State = field(default_factory=State)
    statistics: ClientStatistics | None = None
    starts: Tensor | None = None
    bytes_each: int = 0
    pending: State = field(default_factory=State)

    @property
    def uploads(self) -> dict[str, Moves]:
        return self.updates | self.increments

    def with_uploads(self, uploads: dict[str, Moves]) -> "ClientResult":
        """With other values for the same updates and increments."""
        updates = {name: uploads[name] for name in self.updates}
        return replace(self, updates=updates, increments={name: uploads[name] for name in self.increments})

    def select(self, rows: Tensor) -> "ClientResult":
        """Only these clients' uploads and state."""

        def of(tensors: State) -> State:
            return State(**{name: values[rows] for name, values in tensors.items()})

        return replace(
            self.with_uploads({name: moves.select(rows) for name, moves in self.uploads.items()}),
            scalars=of(self.scalars),
            weight=None if self.weight is None else self.weight[rows],
            buffers=of(self.buffers),
            statistics=None,
            starts=None if self.starts is None else self.starts[rows],
            pending=of(self.pending),
        )


@dataclass(frozen=True)
class MixRequest:
    """What one client has to mix in a peer-to-peer round.

    Attributes:
        models: Its neighbours' are the `rows` of these, and of each of the `buffers`.
        metropolis: The weight of each of those links in plain gossip.
        moved: How far its own training took it.
        pending: Its state after training, or what stands for that.
    """

    round: int
    client: int
    models: Tensor
    buffers: State
    rows: Tensor
    metropolis: Floats
    moved: float
    pending: State


@dataclass(frozen=True)
class MixResult:
    """Which of a request's models were fit to be shown to the client's rule, and the mixing weights that it gave."""

    shown: Ints
    trust: Trust | None
