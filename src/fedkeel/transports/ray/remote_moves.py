"""Uploads that stay with the actor that made them. The server gets the sums and products that it asks for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedkeel.core.moves import Moves
from fedkeel.transports.ray.actor import Steps, UploadHandle

Ask = Callable[[Steps, Steps], Any]
"""The result of these steps on an upload. The second lot are the same for every block of the round."""


class RemoteMoves(Moves):
    """The actor does what the server would have done with the rows, so the results are the same."""

    def __init__(self, handle: UploadHandle, ask: Ask, steps: Steps = ()) -> None:
        self._handle = handle
        self._ask = ask
        self._steps = steps

    @property
    def width(self) -> int:
        return self._handle.width

    @property
    def nbytes(self) -> int:
        return self._handle.nbytes

    def norms(self) -> Tensor:
        return self._handle.norms

    def _asked(self, method: str, argument: Any) -> Tensor:
        found: Tensor = self._ask((*self._steps, (method, argument)), ())
        return found

    def combine(self, weights: Tensor) -> Tensor:
        return self._asked("combine", weights)

    def reduced(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        return self._asked("reduced", function)

    def dots(self, vector: Tensor) -> Tensor:
        found: Tensor = self._ask(self._steps, (("dots", vector),))
        return found

    def dense(self) -> Tensor:
        # They travel in the form in which the kernel left them, which is often the smaller.
        moves: Moves = self._ask(self._steps, ())
        return moves.dense()

    def reader(self, rows: Tensor) -> Callable[[int, int], Tensor]:
        moves: Moves = self._ask((*self._steps, ("select", rows)), ())
        return moves.reader(torch.arange(len(rows), device=rows.device))

    def scaled(self, factors: Tensor) -> Moves:
        return self._after("scaled", factors, self.norms() * factors.reshape(-1).abs())

    def select(self, rows: Tensor) -> Moves:
        return self._after("select", rows, self.norms()[rows])

    def _after(self, method: str, argument: Tensor, norms: Tensor) -> Moves:
        handle = UploadHandle(self.width, self.nbytes * len(norms) // max(1, len(self.norms())), norms)
        return RemoteMoves(handle, self._ask, (*self._steps, (method, torch.clone(argument))))
