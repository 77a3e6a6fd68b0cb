"""The server's side of one round: send orders, validate what comes back, and combine it."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.aggregation import mean
from fedkeel.aggregation.sketch import Sketch
from fedkeel.core.algorithm import Algorithm, Cohort
from fedkeel.core.arrays import Bools, Floats, Ints
from fedkeel.core.engine import Delivery, Engine, Order
from fedkeel.core.moves import Moves
from fedkeel.core.state import State, size_in_bytes, unnest
from fedkeel.rounds.ledger import Ledger, Uploads
from fedkeel.rounds.roster import Roster
from fedkeel.rounds.site import Site

KEPT_UPDATES_BYTES = 512 << 20
"""Cosines to the aggregate are exact while the cohort's updates fit in this, and sketched beyond it."""


class EmptyRound(Exception):
    """Raised through the algorithm's `round`, which then never has to handle a missing aggregate."""


@dataclass(frozen=True)
class _Digest:
    """A block's accepted replies, reduced to sums. `main` is what remains of their first upload."""

    positions: Ints
    sums: dict[str, Tensor]
    kinds: dict[str, str]
    buffers: dict[str, Tensor]
    main: Moves | Sketch | None


class Exchange(Cohort):
    """A reply counts at most once, and only in its own round.

    Attributes:
        buffers: The global buffers: as sent, and after `aggregate` as averaged.
    """

    def __init__(self, site: Site, roster: Roster, engine: Engine, round: int, buffers: State) -> None:
        self._site, self._engine = site, engine
        self.context, self.buffers = site.context(round), buffers
        clients = roster.sample(round)
        self._work, self._lost = roster.plan(clients, round)
        self._shares, weights = roster.shares[clients], roster.weights(clients)
        # Weights that sum to at most 1 cannot make a sum of finite updates overflow.
        self._weights = weights / (weights.sum() or 1)
        self.lr, self.steps = self._tensor(np.stack([self._work.lr, self._work.steps]))
        self.last_round = torch.from_numpy(roster.last_round[clients])
        self.ledger = Ledger(self._work)
        self.uploads: Uploads = []
        self.metrics: dict[str, Any] = {}
        self.has_converged = self.has_aggregated = False
        self._awaited: dict[int, Ints] = {}
        self._lock = threading.Lock()

    def _tensor(self, values: Floats) -> Tensor:
        return torch.tensor(values, dtype=self.context.dtype, device=self.context.device)

    def scheduled(self, lr: float) -> float:
        settings = self._site.settings
        self.metrics["server_lr"] = rate = lr * settings.schedule.factor(self.context.round, settings.horizon)
        return rate

    def note(self, **metrics: float | Tensor) -> None:
        self.metrics |= {name: float(value) for name, value in metrics.items()}

    def converged(self) -> None:
        self.has_converged = True

    def aggregate(self, message: State, *, download: Tensor | None = None) -> State:
        if self.has_aggregated:
            raise RuntimeError("a round may call cohort.aggregate only once")
        self.has_aggregated = True
        ledger, n = self.ledger, len(self._work)
        # Single numbers, such as a rate, travel with the framing, and that is not counted in either direction.
        sent = n * sum(tensor.nbytes for tensor in message.values() if tensor.dim())
        if download is not None:
            sent = int(download.sum()) * self.context.dtype.itemsize
        ledger.bytes_down = sent + n * size_in_bytes(self.buffers)

        sums: dict[str, Tensor] = {}
        buffers: dict[str, Tensor] = {}
        kinds: dict[str, str] = {}
        mains = self.uploads
        for digest in self._digests(self._orders(message)):
            mean.accumulate(sums, digest.sums)
            mean.accumulate(buffers, digest.buffers)
            kinds = digest.kinds or kinds
            mains += [] if digest.main is None else [(digest.positions, digest.main)]

        totals = {
            "update": float(ledger.weight.sum()),
            "scalar": float(self._weights[ledger.accepted].sum()),
            "increment": 1.0,
        }
        if not totals["update"] > 0:
            raise EmptyRound
        combined = {name: total.div_(totals[kinds[name]]) for name, total in sums.items()}
        self.buffers = mean.finish_buffers(self.buffers, buffers, totals["scalar"])
        ledger.weight /= totals["update"]
        if mains:
            name = next(iter(combined))
            self._compare(mains, combined[name], ledger.weight if kinds[name] == "update" else self._shares)
        return State(**combined, share=self._tensor(self._shares[ledger.accepted].sum()))

    def _orders(self, message: State) -> list[Order]:
        # A lost reply changes nothing, the client's own state included, so that client need not train.
        replying = np.flatnonzero(~self._lost)
        if not len(replying):
            return []
        algorithm, uplink = self._site.algorithm, self._site.settings.uplink
        formed = type(algorithm).init_client is not Algorithm.init_client or uplink.compress != "none"
        self._awaited = dict(enumerate(replying[b] for b in self._site.problem.blocks(self._work[replying], formed)))
        round = self.context.round
        return [Order(round, block, self._work[at], message, self.buffers) for block, at in self._awaited.items()]

    def _digests(self, orders: list[Order]) -> Iterator[_Digest]:
        """In the order of the blocks, however they arrive, so that sums round the same way every time."""
        early: dict[int, _Digest] = {}
        turn = 0
        for received in self._engine.exchange(orders, self._site.visit, self._receive):
            early.update(received)
            while turn in early:
                yield early.pop(turn)
                turn += 1
        yield from (early[block] for block in sorted(early))

    def _receive(self, delivery: Delivery) -> dict[int, _Digest]:
        """It runs on the worker that made the delivery, while that is still in the cache."""
        with self._lock:
            if delivery.round != self.context.round or delivery.block not in self._awaited:
                return {}
            positions = self._awaited.pop(delivery.block)
            self.ledger.bytes_up += delivery.bytes_each * len(positions)
        finite = self._finite(delivery, len(positions))
        self.ledger.enter(positions, delivery, finite)
        kept = np.flatnonzero(finite)
        self._site.store.commit(self._work.clients[positions], delivery.pending, kept)
        if not len(kept):
            return {delivery.block: _Digest(kept, {}, {}, {}, None)}
        if len(kept) < len(positions):
            delivery = _select(delivery, torch.from_numpy(kept).to(self.context.device))
        return {delivery.block: self._reduce(delivery, positions[kept])}

    def _finite(self, delivery: Delivery, k: int) -> Bools:
        uploads = [*delivery.updates.values(), *delivery.increments.values()]
        checked = [*(moves.norms() for moves in uploads), *delivery.scalars.values()]
        checked += [] if delivery.weight is None else [delivery.weight.sqrt()]
        checked += [] if delivery.sent_norms is None else [delivery.sent_norms]
        initial = self._site.problem.initial.buffers
        for name, rows in {**delivery.buffers, **unnest(delivery.pending, "buffer")}.items():
            if rows.is_floating_point():
                checked.append(mean.buffer_change(initial[name], rows).reshape(k, -1).sum(1))
        if not uploads:
            checked += [rows.reshape(k, -1).square().sum(1) for rows in unnest(delivery.pending, "algorithm").values()]
        return torch.stack(checked).isfinite().all(0).cpu().numpy() if checked else np.ones(k, np.bool_)

    def _reduce(self, delivery: Delivery, positions: Ints) -> _Digest:
        weights, shares = self._tensor(np.stack([self._weights[positions], self._shares[positions]]))
        update_weights = weights if delivery.weight is None else weights * delivery.weight
        self.ledger.weight[positions] = self._weights[positions] * (
            1 if delivery.weight is None else delivery.weight.cpu().numpy()
        )
        by_kind = {
            "update": {name: moves.combine(update_weights) for name, moves in delivery.updates.items()},
            "increment": {name: moves.combine(shares) for name, moves in delivery.increments.items()},
            "scalar": {name: weights @ values.to(weights.dtype) for name, values in delivery.scalars.items()},
        }
        main: Moves | Sketch | None = None
        if (moves := next(iter((delivery.updates | delivery.increments).values()), None)) is not None:
            self.ledger.received_norm[positions] = moves.norms().cpu().numpy()
            fits = moves.nbytes * len(self._work) <= KEPT_UPDATES_BYTES * len(positions)
            main = moves if fits else Sketch(moves)
        return _Digest(
            positions,
            {name: total for sums in by_kind.values() for name, total in sums.items()},
            {name: kind for kind, sums in by_kind.items() for name in sums},
            mean.sum_buffers(self.buffers, delivery.buffers, weights),
            main,
        )

    def _compare(self, mains: list[tuple[Ints, Moves | Sketch]], aggregate: Tensor, weights: Floats) -> None:
        dots = np.full(len(self._work), np.nan)
        found = self._engine.map(lambda main: main[1].dots(aggregate).cpu().numpy(), mains)
        for (positions, _), values in zip(mains, found, strict=True):
            dots[positions] = values
        self.metrics["update_norm"] = norm = float(aggregate.norm())
        self.ledger.compare(dots, norm, weights)


def _select(delivery: Delivery, rows: Tensor) -> Delivery:
    return replace(
        delivery,
        updates={name: moves.select(rows) for name, moves in delivery.updates.items()},
        increments={name: moves.select(rows) for name, moves in delivery.increments.items()},
        scalars=State(**{name: values[rows] for name, values in delivery.scalars.items()}),
        weight=None if delivery.weight is None else delivery.weight[rows],
        buffers=State(**{name: values[rows] for name, values in delivery.buffers.items()}),
    )
