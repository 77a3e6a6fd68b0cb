"""How a server reaches its clients. A transport carries requests and results, and knows no algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.arrays import Ints
from fedkeel.core.evaluation import Evaluation
from fedkeel.core.messages import ClientResult, FitRequest, MixRequest, MixResult
from fedkeel.core.model import Model, Models
from fedkeel.core.state import State
from fedkeel.core.training import Work
from fedkeel.core.workers import Map
from fedkeel.errors import Error

if TYPE_CHECKING:
    from fedkeel.metrics.final.scores import FinalScores
    from fedkeel.sampling.sampler import Sampler
    from fedkeel.server.scheduler import Scheduler
    from fedkeel.server.server import Server

Out = TypeVar("Out")


class TransportClosed(Error):
    """It was closed before the round had its replies. The run ends at the round before, as if interrupted."""


class StateStore:
    """The clients' state, as far as the server's process holds it. This base class holds none."""

    @property
    def unwritten_bytes(self) -> int:
        """What the next snapshot has to write."""
        return 0

    def load(self, clients: Ints, fresh: Mapping[str, Tensor], device: torch.device) -> State:
        """New `[k, ...]` tensors. A client without state gets `fresh`."""
        return State(**{name: torch.stack([tensor.to(device)] * len(clients)) for name, tensor in fresh.items()})

    def commit(self, clients: Ints, block: State, positions: Ints) -> None:
        """Keep the rows of `block` at `positions`, which index `clients` too."""

    def snapshot(self) -> State:
        return State()

    def snapshot_saved(self) -> None:
        """Called once the snapshot is safely on disk."""

    def restore(self, saved: State) -> None:
        """Go back to a snapshot."""


@dataclass(frozen=True)
class MemoryRoom:
    """What a run may use beyond its estimate, in bytes.

    Attributes:
        counted: How many workers the estimate has, and `each_worker` what it has for one.
        each_result: What one client's request and result take.
    """

    spare: int = 0
    counted: int = 0
    each_worker: int = 0
    each_result: int = 0

    def workers(self, wanted: int, more_each: int = 0) -> int:
        """How many fit, if each takes this much more than the estimate has for one."""
        return min(wanted, (self.spare + self.counted * self.each_worker) // max(1, self.each_worker + more_each))


class Transport(ABC):
    """Carries the server's requests to clients and their results back.

    Attributes:
        store: The clients' state, if this process holds it.
        map: Runs the server's own work on this machine's cores.
        local_workers: How many blocks train at once in this process, unless `allow` gives room for more.
        sampler: In place of the experiment's, if clients come of their own accord.
        stacks_updates: A round's results are one block with one update, in the order of the clients' keys. A robust
            rule takes that as it is, since a copy would take longer than some rules do.
    """

    store: StateStore = StateStore()
    map: Map = staticmethod(map)
    local_workers: int = 0
    sampler: "type[Sampler] | None" = None
    stacks_updates: bool = False

    def scheduler(self, server: "Server") -> "Scheduler | None":
        """In place of the experiment's, if its clients decide when a round ends."""
        return None

    def start(self, server: "Server") -> None:  # noqa: B027
        """Do whatever takes long, now that the server has found nothing to refuse."""

    def facts(self) -> dict[str, Any]:
        """Entries of `summary.json`, in addition to the usual ones or in their place. It has started by then."""
        return {}

    def allow(self, room: MemoryRoom) -> None:  # noqa: B027
        """It may use this to be faster than `local_workers` threads would be."""

    def blocks(self, work: Work, dense_rows: bool) -> list[Ints]:
        """Positions in `work` of the clients that share a request, as in `Trainer.blocks`. By default none do."""
        return list(np.arange(len(work))[:, None])

    @abstractmethod
    def fit(self, requests: list[FitRequest], receive: Callable[[ClientResult], Out]) -> Iterator[Out]:
        """Have each request carried out, and yield what `receive` makes of each result.

        Results may be lost, repeated, late or out of order. `receive` may be called on any thread.
        """

    @abstractmethod
    def evaluate(self, models: Models) -> Evaluation:
        """Score the models on the clients' rows."""

    def final_scores(self, models: Models) -> "FinalScores | None":
        """The scores with intervals, once at the end of a run."""
        return None

    def personalise(self, request: FitRequest, held: State, model: Model) -> Model:
        """What one client makes of its model before it is scored. Clients that are elsewhere do that by themselves."""
        return model

    def mix(self, requests: Sequence[MixRequest]) -> Iterator[MixResult | None]:
        """Have each client mix in its neighbours' models and keep the result. None stands for no answer."""
        raise NotImplementedError("this transport has no peer-to-peer rounds")

    def take_faults(self) -> dict[int, str]:
        """The clients whose replies could not be used since this was last called, and why."""
        return {}

    def finish(self, models: Models) -> tuple[dict[int, Model] | None, list[str]]:
        """At the end of a run: if the clients' own models are elsewhere, those that could be fetched; and warnings."""
        return None, []
