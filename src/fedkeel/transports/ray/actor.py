"""What runs in an actor. It holds the data and the model, and nothing that could not be made again."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fedkeel.client.runtime import ClientRuntime
from fedkeel.core.messages import ClientResult, FitRequest
from fedkeel.core.moves import Moves
from fedkeel.core.state import State
from fedkeel.core.torch_settings import without_compiling
from fedkeel.errors import ModelError, blame
from fedkeel.transports.ray.payload import Payload
from fedkeel.transports.ray.session import require_cuda

ClientFactory = Callable[[torch.device], ClientRuntime]

Steps = tuple[tuple[str, Any], ...]
"""Methods of `Moves` to call one after another, each with its argument."""


@dataclass(frozen=True)
class UploadHandle:
    """Stands in a result for an upload that stayed with the actor."""

    width: int
    nbytes: int
    norms: Tensor


@contextmanager
def _as_a_worker() -> Iterator[None]:
    """Each call may come on a new thread, and these settings are a thread's own."""
    torch.set_num_threads(1)
    with torch.no_grad(), without_compiling():
        yield


class Actor:
    def __init__(self) -> None:
        self._device = torch.device("cpu")
        self._kept: dict[int, dict[str, Moves]] = {}

    def prepare(self, factory: Payload[ClientFactory], gpu: bool) -> None:
        node = f"The Ray node {platform.node()}"
        if gpu:
            require_cuda()
        with blame(ModelError, f"{node} cannot load the experiment, and needs every module that its code imports"):
            build = factory.opened(torch.device("cpu"), copy=False)
        self._device = torch.device("cuda" if gpu else "cpu")
        with _as_a_worker(), torch.enable_grad():
            self._runtime = build(self._device)

    def ping(self) -> None:
        """Fails if the actor is gone."""

    def train(
        self,
        ticket: int,
        broadcast: Payload[tuple[State, State]],
        task: Payload[tuple[FitRequest, State]],
        most_sent_bytes: int | None,
        released: list[int],
    ) -> Payload[ClientResult]:
        """An upload stays here, until its ticket is released, if that saves enough traffic.

        Args:
            broadcast: The message and buffers that the request lacks.
            most_sent_bytes: Up to this size, sending an upload costs less than being asked about it. None sends all.
        """
        for old in released:
            self._kept.pop(old, None)
        (message, buffers), (request, held) = broadcast.opened(self._device), task.opened(self._device)

        def sent(name: str, moves: Moves) -> Any:
            one_sum = moves.width * (norms := moves.norms()).itemsize
            if most_sent_bytes is None or moves.nbytes <= max(most_sent_bytes, 2 * one_sum):
                return moves
            self._kept.setdefault(ticket, {})[name] = moves
            return UploadHandle(moves.width, moves.nbytes, norms)

        with _as_a_worker():
            result = self._runtime.fit(replace(request, message=message, buffers=buffers), held)
            uploads = {name: sent(name, moves) for name, moves in result.uploads.items()}
            return Payload.of(result.with_uploads(uploads))

    def answer(self, ticket: int, name: str, steps: Payload[Steps], last: Payload[Steps]) -> Payload[Any]:
        """The steps come in two parts, because the last ones can be large and the same for every block."""
        with _as_a_worker():
            found: Any = self._kept[ticket][name]
            for method, argument in (*steps.opened(self._device), *last.opened(self._device)):
                found = getattr(found, method)(argument)
            return Payload.of(found)
