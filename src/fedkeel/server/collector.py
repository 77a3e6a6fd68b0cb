"""One round's traffic: orders go out, and each delivery is attacked, bounded and validated once."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fedkeel.aggregation import mean
from fedkeel.attacks.attackers import Adversary, Honest
from fedkeel.client.runtime import Site
from fedkeel.core.algorithm import Algorithm
from fedkeel.core.arrays import Bools, Ints
from fedkeel.core.state import State, unnest
from fedkeel.core.transport import Delivery, Engine, Order
from fedkeel.privacy.settings import clip_together
from fedkeel.server.log import Ledger

Digest = TypeVar("Digest")


@dataclass(frozen=True)
class Arrival:
    """A block's valid replies.

    Attributes:
        positions: Theirs in the cohort.
        commit: Makes their clients' new state count.
    """

    positions: Ints
    delivery: Delivery
    commit: Callable[[], None]


class Inbox:
    """A reply counts at most once, and only in its own round."""

    def __init__(self, site: Site, engine: Engine, adversary: Adversary | None, ledger: Ledger, round: int) -> None:
        self._site, self._engine, self._adversary, self._ledger, self._round = site, engine, adversary, ledger, round
        self._awaited: dict[int, Ints] = {}
        self._lock = threading.Lock()

    def collect(
        self, message: State, buffers: State, lost: Bools, digest: Callable[[Arrival], Digest]
    ) -> Iterator[Digest]:
        """In the order of the blocks, however they arrive, so that sums round the same way every time.

        `digest` runs on the worker that made the delivery, while that is still in the cache.
        """
        orders, adversary = self._orders(message, buffers, lost), self._adversary
        attackers = 0 if adversary is None else int(adversary.members[self._ledger.work.clients[~lost]].sum())
        honest: Honest = {}

        def admit(claimed: list[tuple[Ints, Delivery]]) -> dict[int, list[Digest]]:
            digests = {}
            for positions, delivery in claimed:
                if adversary is not None:
                    delivery = adversary.tamper(self._ledger.work[positions], delivery, message, honest, attackers)
                arrival = self._validate(positions, delivery)
                digests[delivery.block] = [] if arrival is None else [digest(arrival)]
            return digests

        if adversary is not None and adversary.colludes and attackers:
            # They wait to hear all the others.
            claims = [claim for claim in self._engine.exchange(orders, self._site.visit, self._claim) if claim]
            if claims:
                honest |= adversary.overhear([(self._ledger.work[at], delivery) for ((at, delivery),) in claims])
            arrivals = self._engine.map(admit, claims)
        else:
            arrivals = self._engine.exchange(orders, self._site.visit, lambda delivery: admit(self._claim(delivery)))
        early: dict[int, list[Digest]] = {}
        turn = 0
        for received in arrivals:
            early.update(received)
            while turn in early:
                yield from early.pop(turn)
                turn += 1
        self._ledger.set_aside |= self._engine.set_aside()
        for block in sorted(early):
            yield from early[block]

    def _orders(self, message: State, buffers: State, lost: Bools) -> list[Order]:
        # A lost reply changes nothing, the client's own state included, so that client need not train.
        site, work, replying = self._site, self._ledger.work, np.flatnonzero(~lost)
        if not len(replying):
            return []
        has_state = type(site.algorithm).init_client is not Algorithm.init_client
        formed = has_state or site.settings.uplink.lossy or site.budget is not None
        self._awaited = dict(enumerate(replying[block] for block in site.problem.blocks(work[replying], formed)))
        return [Order(self._round, block, work[at], message, buffers) for block, at in self._awaited.items()]

    def _claim(self, delivery: Delivery) -> list[tuple[Ints, Delivery]]:
        """Nothing, for one that is late or repeated."""
        with self._lock:
            if delivery.round != self._round or delivery.block not in self._awaited:
                return []
            positions = self._awaited.pop(delivery.block)
            self._ledger.bytes_up += delivery.bytes_each * len(positions)
        return [(positions, delivery)]

    def _validate(self, positions: Ints, delivery: Delivery) -> Arrival | None:
        finite = self._finite(delivery, len(positions))
        self._ledger.enter(positions, delivery, finite)
        if not len(kept := np.flatnonzero(finite)):
            return None
        clients, pending = self._ledger.work.clients[positions], delivery.pending
        if len(kept) < len(positions):
            delivery = delivery.select(torch.from_numpy(kept).to(self._site.problem.device))
        return Arrival(
            positions[kept], self._bounded(delivery), lambda: self._site.store.commit(clients, pending, kept)
        )

    def _bounded(self, delivery: Delivery) -> Delivery:
        """The server does not take a client's word for having clipped."""
        uplink, budget = self._site.settings.uplink, self._site.budget
        delivery = replace(
            delivery,
            updates={name: uplink.enforce(moves, is_update=True) for name, moves in delivery.updates.items()},
            increments={name: uplink.enforce(moves, is_update=False) for name, moves in delivery.increments.items()},
        )
        if budget is not None and budget.central:
            return replace(delivery, updates=clip_together(delivery.updates, budget.privacy.clip))
        return delivery

    def _finite(self, delivery: Delivery, k: int) -> Bools:
        norms = [moves.norms() for moves in delivery.uploads.values()]
        checked = [*norms, *delivery.scalars.values()]
        checked += [torch.stack(norms).norm(dim=0)] if len(norms) > 1 else []
        checked += [] if delivery.weight is None else [delivery.weight.sqrt()]
        checked += [] if delivery.sent_norms is None else [delivery.sent_norms]
        checked += [] if delivery.unseen is None else [delivery.unseen]
        checked += state_sums(self._site, delivery, k)
        return torch.stack(checked).isfinite().all(0).cpu().numpy() if checked else np.ones(k, np.bool_)


def state_sums(site: Site, delivery: Delivery, k: int) -> list[Tensor]:
    """Numbers `[k]` that are finite only if the clients' buffers are, and the state that no upload vouches for."""
    if site.budget is not None:
        return []
    initial, sums = site.problem.initial.buffers, []
    for name, rows in {**delivery.buffers, **unnest(delivery.pending, "buffer")}.items():
        if rows.is_floating_point():
            sums.append(mean.buffer_change(initial[name], rows).mul_(0).reshape(k, -1).sum(1))
    if not delivery.uploads or site.algorithm.traits().own_models:
        sums += [rows.reshape(k, -1).square().sum(1) for rows in unnest(delivery.pending, "algorithm").values()]
    return sums
