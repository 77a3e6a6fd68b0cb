"""A transform: signSGD's compression, with a majority vote that one client cannot outweigh."""

from dataclasses import dataclass

from fedkeel.core.moves import Moves
from fedkeel.core.options import Positive
from fedkeel.core.plugin import Plugin
from fedkeel.core.transform import Transform


@dataclass(frozen=True)
class Sign(Transform):
    size: float

    def at_client(self, uploads, request):
        return {name: Moves.of(moves.dense().sign()) for name, moves in uploads.items()}

    def at_server(self, uploads, increments):
        return {name: Moves.of(moves.dense().sign() * self.size) for name, moves in uploads.items()}


@dataclass(frozen=True, kw_only=True)
class Signs(Plugin):
    name = "signs"
    size: Positive = 0.1

    def transforms(self):
        return (Sign(self.size),)
