"""The `[attack]` table: what attackers know, and which clients they are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from torch import Tensor

from fedkeel.core.arrays import Bools, Keys
from fedkeel.core.ids import named
from fedkeel.core.options import OptionError, Options, Whole
from fedkeel.core.own_code import Offers
from fedkeel.data.poisoning import Rows


@dataclass(frozen=True)
class Scene:
    """What some attackers know when they are about to send.

    Attributes:
        moves: `[a, w]`, what they would send if they were honest. Not to be changed.
        base: `[w]` or `[a, w]`. Their weights are `base + moves`.
        keys: Where each one's randomness in this round comes from.
        fresh: Newly initialised weights `[w]` for a key.
        honest: For an attack that colludes: the honest clients' finite moves in this round, `[h, w]`, in an
            order that depends only on their ids. There may be none.
        attackers: How many attackers reply in this round, in all.
        offers: What else a user's own attack may ask for.
    """

    moves: Tensor
    base: Tensor
    keys: Keys
    fresh: Callable[[int], Tensor]
    honest: Tensor | None
    attackers: int
    offers: Offers = field(default_factory=dict)


@dataclass(frozen=True)
class Victim:
    """The attacker whose training rows are to be poisoned.

    Attributes:
        key: For its random numbers.
        classes: How many there are, or 0 if the targets are no labels. `labels` are their names, if they have any.
    """

    id: str
    key: int
    classes: int
    labels: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Attack(Options, ABC):
    """What faulty clients do.

    Args:
        clients: A count, which takes the last clients of the data, or a list of ids. At least one client must stay
            honest.
    """

    colludes: ClassVar[bool] = False
    flips_labels: ClassVar[bool] = False
    poisons: ClassVar[bool] = False
    changes_updates: ClassVar[bool] = True
    all_at_once: ClassVar[bool] = False
    """Its scene has all of a round's attackers, and not those of one block."""

    clients: Whole | list[str | int] = 1

    @abstractmethod
    def corrupt(self, scene: Scene) -> Tensor:
        """The moves that are sent instead, `[a, w]`."""

    def poison(self, x: Tensor, y: Tensor, victim: Victim) -> Rows:
        """For an attack that `poisons`: one attacker's training rows as it trains on them. Neither is changed."""
        return x, y

    def among(self, ids: Sequence[str]) -> Bools:
        """Which of these clients attack."""
        if isinstance(self.clients, int):
            attackers = np.arange(len(ids)) >= len(ids) - self.clients
        else:
            attackers = named(ids, self.clients, "attack.clients")
        if attackers.all():
            raise OptionError("attack.clients", f"leaves no honest client: there are {len(ids)} in all.")
        return attackers
