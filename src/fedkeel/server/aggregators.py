"""Combining a round's valid replies: by a mean that streams, by a private sum, or by a robust rule."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedkeel.aggregation import mean
from fedkeel.aggregation.rule import Replies, Rule
from fedkeel.aggregation.sketch import Sketch
from fedkeel.core import streams
from fedkeel.core.algorithm import Context
from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.moves import Moves
from fedkeel.core.problem import Map, Problem
from fedkeel.core.state import State
from fedkeel.server.collector import Arrival
from fedkeel.server.log import Ledger, Uploads

KEPT_UPDATES_BYTES = 512 << 20
"""Cosines to the aggregate are exact while the cohort's updates fit in this, and sketched beyond it."""


class EmptyRound(Exception):
    """Raised through the algorithm's `round`, which then never has to handle a missing aggregate."""


@dataclass
class Pooled:
    """Uploads by name: sums while blocks are still being added, and then the round's result.

    Attributes:
        uncommitted: The commits of blocks that have no weight. If no other has any, the round is skipped without them.
    """

    updates: dict[str, Tensor] = field(default_factory=dict)
    increments: dict[str, Tensor] = field(default_factory=dict)
    scalars: dict[str, Tensor] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    firsts: Uploads = field(default_factory=list)
    uncommitted: list[Callable[[], None]] = field(default_factory=list)

    def add(self, part: "Pooled") -> None:
        for kind in ("updates", "increments", "scalars", "buffers"):
            mean.accumulate(getattr(self, kind), getattr(part, kind))
        self.firsts += part.firsts
        self.uncommitted += part.uncommitted


@dataclass(frozen=True)
class Pool:
    """`weights` are the cohort's in the mean of the updates, and `shares` theirs in the population."""

    context: Context
    ledger: Ledger
    weights: Floats
    shares: Floats
    buffers: State

    def _tensor(self, values: Floats) -> Tensor:
        return torch.from_numpy(values).to(self.context.device, self.context.dtype)

    def _first(self, arrival: Arrival) -> Uploads:
        if (moves := next(iter(arrival.delivery.uploads.values()), None)) is None:
            return []
        self.ledger.received_norm[arrival.positions] = moves.norms().cpu().numpy()
        fits = moves.nbytes * len(self.weights) <= KEPT_UPDATES_BYTES * len(arrival.positions)
        return [(arrival.positions, moves if fits else Sketch(moves))]

    def _weigh(self, arrival: Arrival, trusting: bool = True) -> None:
        own = arrival.delivery.weight
        factors = own.cpu().numpy() if own is not None and trusting else 1
        self.ledger.weight[arrival.positions] = self.weights[arrival.positions] * factors

    def sums(self, arrival: Arrival) -> Pooled:
        self._weigh(arrival)
        delivery, at = arrival.delivery, arrival.positions
        if counts := self.ledger.weight[at].any():
            arrival.commit()
        weights, shares = self._tensor(np.stack([self.weights[at], self.shares[at]]))
        update_weights = weights if delivery.weight is None else weights * delivery.weight
        return Pooled(
            {name: moves.combine(update_weights) for name, moves in delivery.updates.items()},
            {name: moves.combine(shares) for name, moves in delivery.increments.items()},
            {name: weights @ values.to(weights.dtype) for name, values in delivery.scalars.items()},
            mean.sum_buffers(self.buffers, delivery.buffers, weights),
            self._first(arrival),
            [] if counts else [arrival.commit],
        )

    def mean(self, parts: Iterable[Pooled]) -> Pooled:
        total = Pooled()
        for part in parts:
            total.add(part)
        if not (weight := float(self.ledger.weight.sum())) > 0:
            raise EmptyRound
        for commit in total.uncommitted:
            commit()
        replied = float(self.weights[self.ledger.accepted].sum())
        self.ledger.weight /= weight
        for sums, divisor in ((total.updates, weight), (total.scalars, replied)):
            for value in sums.values():
                value.div_(divisor)
        total.buffers = dict(mean.finish_buffers(self.buffers, total.buffers, replied))
        return total

    def by_rule(
        self,
        arrivals: list[Arrival],
        rule: Rule,
        memory: State,
        base: Tensor,
        problem: Problem,
        trusting: bool,
        map_: Map,
    ) -> tuple[Pooled, State]:
        """All of a client's updates are one row. Its scalars and buffers are outvoted by a median.

        Args:
            trusting: Whether the weights that clients give themselves count.
        """
        ledger = self.ledger
        if (n := int(ledger.accepted.sum())) < rule.fewest_replies():
            ledger.too_few, ledger.accepted = ledger.accepted, np.zeros_like(ledger.accepted)
            raise EmptyRound
        for arrival in arrivals:
            self._weigh(arrival, trusting)
        if not ledger.weight.sum() > 0:
            raise EmptyRound
        valid = np.flatnonzero(ledger.accepted)
        order = valid[np.argsort(problem.keys[ledger.work.clients[valid]])]
        place = np.empty(len(self.weights), np.int64)
        place[order] = np.arange(n)
        widths = {name: moves.width for name, moves in arrivals[0].delivery.updates.items()}
        rows = base.new_empty(n, sum(widths.values()))

        def stack(arrival: Arrival) -> Pooled:
            arrival.commit()
            delivery, at = arrival.delivery, torch.from_numpy(place[arrival.positions]).to(rows.device)
            for columns, moves in zip(rows.split([*widths.values()], 1), delivery.updates.values(), strict=True):
                columns[at] = moves.dense()
            shares = self._tensor(self.shares[arrival.positions])
            increments = {name: moves.combine(shares) for name, moves in delivery.increments.items()}
            return Pooled(increments=increments, firsts=self._first(arrival))

        total = Pooled()
        for part in map_(stack, arrivals):
            total.add(part)
        weights = self._tensor(ledger.weight[order] / ledger.weight.sum())
        bases = torch.cat([base if width == len(base) else base.new_zeros(width) for width in widths.values()])
        key = streams.key(self.context.seed, "rule", self.context.round)
        verdict = rule.combine(
            Replies(rows, weights, ledger.work.clients[order], len(problem.ids), bases, key, map_), memory
        )
        total.updates = dict(zip(widths, verdict.update.split([*widths.values()]), strict=True))
        ledger.weight[order] = np.nan if verdict.shares is None else verdict.shares.cpu().numpy()
        if verdict.trusted is not None:
            ledger.distrusted[order], ledger.judged = ~verdict.trusted, True
        self._vote(arrivals, total)
        return total, verdict.memory

    def _vote(self, arrivals: list[Arrival], total: Pooled) -> None:
        positions: Ints = np.concatenate([arrival.positions for arrival in arrivals])
        trusted = ~self.ledger.distrusted[positions]
        voters = torch.from_numpy(trusted if trusted.any() else ~trusted).to(self.context.device)
        for kind, result in (("scalars", total.scalars), ("buffers", total.buffers)):
            for name in getattr(arrivals[0].delivery, kind):
                votes = torch.cat([getattr(arrival.delivery, kind)[name] for arrival in arrivals])[voters]
                result[name] = mean.middle(votes)


def cosines(firsts: Uploads, aggregate: Tensor, ledger: Ledger, weights: Floats, map_: Map) -> None:
    def dots_of(first: tuple[Ints, Moves | Sketch]) -> Floats:
        return first[1].dots(aggregate).cpu().numpy()

    dots = np.full(len(weights), np.nan)
    for (positions, _), values in zip(firsts, map_(dots_of, firsts), strict=True):
        dots[positions] = values
    ledger.compare(dots, float(aggregate.norm()), np.nan_to_num(weights))
