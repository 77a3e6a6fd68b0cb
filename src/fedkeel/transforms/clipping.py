"""Bounding the norm of each upload."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from fedkeel.core.messages import FitRequest
from fedkeel.core.transform import Transform, Uploads

_ROUNDING = 1.01


@dataclass(frozen=True)
class Clip(Transform):
    """Scales down each upload whose norm is over `bound`.

    Attributes:
        received_bound: Gives what the bound on an update of some width has become after the later transforms.
    """

    bound: float
    received_bound: Callable[[float, int], float]

    def _factors(self, norms: Tensor) -> Tensor:
        return (self.bound / norms).clamp_(max=1)

    def at_client(self, uploads: Uploads, request: FitRequest) -> Uploads:
        formed = {name: moves.formed() for name, moves in uploads.items()}
        return {name: moves.scaled(self._factors(moves.norms())) for name, moves in formed.items()}

    def at_server(self, uploads: Uploads, increments: Collection[str]) -> Uploads:
        """The server does not take a client's word for having clipped."""
        bounded = {}
        for name, moves in uploads.items():
            bound = self.bound if name in increments else self.received_bound(self.bound, moves.width)
            norms = moves.norms()
            bounded[name] = moves.scaled(torch.where(norms > bound * _ROUNDING, bound / norms, 1))
        return bounded


class Normalise(Clip):
    """Gives each upload the norm `bound`. A zero update stays zero."""

    def _factors(self, norms: Tensor) -> Tensor:
        return torch.where(norms > 0, self.bound / norms, 0)
