"""A sampler from the user's own code."""

from collections.abc import Set
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fedkeel.core.arrays import Ints
from fedkeel.core.own_code import PlugIn, Role
from fedkeel.sampling.sampler import Sampler, Uniform

if TYPE_CHECKING:
    from fedkeel.server.history import ClientHistory

_OF_THE_HISTORY = {"last_loss": "loss", "last_norm": "update_norm", "last_round": "last_round", "asked": "asked"}

SAMPLER = Role("sampler", offered=("count", "ids", "rows", *_OF_THE_HISTORY, "round", "rng"))


class OwnSampler(Sampler):
    """It is asked even if `clients.per_round` is not set, and may then choose any number."""

    def __init__(self, history: "ClientHistory", per_round: int | None, seed: int, plug_in: PlugIn) -> None:
        super().__init__(history, per_round, seed)
        self._plug_in = plug_in
        self._clients = np.flatnonzero(history.included)

    @property
    def takes_everyone(self) -> bool:
        return False

    def sample(self, round: int) -> Ints:
        return np.sort(self._clients[self.choose(round)])

    def example(self) -> Ints:
        """Asking the user's sampler could change its state."""
        return Uniform(self.history, self.size, self.seed).example()

    def choose(self, round: int) -> Ints:
        """Positions among the clients that are not excluded."""
        history = self.history
        clients = self._clients
        offers: dict[str, Any] = {
            "count": lambda: self.size,
            "ids": lambda: history.clients.names(clients),
            "rows": lambda: history.clients.rows[clients],
            "round": lambda: round,
            **{name: lambda own=own: getattr(history, own)[clients] for name, own in _OF_THE_HISTORY.items()},
        }
        return self._checked(self._plug_in(offers=offers, occasion=(round,)), round)

    def _checked(self, returned: Any, round: int) -> Ints:
        plug_in = self._plug_in
        if isinstance(returned, Set | range) or (isinstance(returned, np.ndarray) and returned.dtype.kind in "UO"):
            returned = list(returned)
        if isinstance(returned, list | tuple) and returned and all(isinstance(each, str) for each in returned):
            position = {name: place for place, name in enumerate(self.history.clients.names(self._clients))}
            if strangers := [str(name) for name in returned if name not in position]:
                raise plug_in.wrong(f"chose {strangers[0]!r} in round {round}, which is not among the ids.")
            returned = [position[name] for name in returned]
        expected = "a list of the chosen clients' positions or ids"
        found = plug_in.tensor(returned, expected)
        if not found.numel():
            raise plug_in.wrong(f"chose no client in round {round}.")
        if found.dim() != 1 or found.is_floating_point() or found.dtype == torch.bool:
            raise plug_in.wrong(f"should return {expected}, not {found.dtype} of shape {list(found.shape)}.")
        chosen: Ints = found.long().cpu().numpy()
        if len(strays := chosen[(chosen < 0) | (chosen >= len(self._clients))]):
            raise plug_in.wrong(f"chose {strays[0]} in round {round}. Positions go from 0 to {len(self._clients) - 1}.")
        distinct, counts = np.unique(chosen, return_counts=True)
        if len(distinct) < len(chosen):
            raise plug_in.wrong(f"chose {distinct[counts.argmax()]} more than once in round {round}.")
        if len(chosen) > self.size:
            raise plug_in.wrong(f"chose {len(chosen)} clients in round {round}, and clients.per_round is {self.size}.")
        return chosen
