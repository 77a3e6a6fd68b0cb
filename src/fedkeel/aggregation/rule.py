"""The `[aggregator]` table: what a rule for combining updates is given, and what it gives back."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from torch import Tensor

from fedkeel.core.arrays import Bools, Ints
from fedkeel.core.options import Options
from fedkeel.core.own_code import Offers
from fedkeel.core.state import State
from fedkeel.core.workers import Map


@dataclass(frozen=True)
class Replies:
    """The valid updates of one round. Nothing here tells which came from attackers.

    Attributes:
        rows: `[n, w]`, each of finite norm, in an order that depends only on the clients' ids. Not to be changed.
        weights: `[n]`, summing to 1. They are equal unless the algorithm itself chose this rule.
        clients: Their positions in a population of `population`.
        base: `[w]`, what the rows are moves from. It is zero for an upload that is not a move of the model.
        key: For this round's randomness.
        map: Runs a function over items on all cores, in order.
        offers: What else a user's own rule may ask for.
    """

    rows: Tensor
    weights: Tensor
    clients: Ints
    population: int
    base: Tensor
    key: int
    map: Map
    offers: Offers = field(default_factory=dict)


@dataclass(frozen=True)
class RuleResult:
    """`update` is `[w]`, and finite.

    Attributes:
        trusted: Which replies it kept, or None for a rule that does not choose among them.
        shares: Each reply's part in `update`, if that is a weighted sum of them.
        memory: What the rule is given back in the next round.
    """

    update: Tensor
    trusted: Bools | None = None
    shares: Tensor | None = None
    memory: State = field(default_factory=State)


@dataclass(frozen=True, kw_only=True)
class Rule(Options, ABC):
    """A rule that needs all of a round's updates at once, unlike the mean."""

    def fewest_replies(self) -> int:
        """With fewer, its tolerance does not hold."""
        return 1

    def most_replies(self) -> float:
        """With more, it would take too much memory."""
        return math.inf

    @abstractmethod
    def combine(self, replies: Replies, memory: State) -> RuleResult:
        """`memory` is empty in the first round, and is not to be changed."""
