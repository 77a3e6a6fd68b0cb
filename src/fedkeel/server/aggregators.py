"""Combining a round's valid replies: by a mean that streams, or by a robust rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.aggregation import mean
from fedkeel.aggregation.rule import Replies, Rule
from fedkeel.aggregation.sketch import Sketch
from fedkeel.core import streams
from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.model import Model
from fedkeel.core.own_code import Offers
from fedkeel.core.state import State
from fedkeel.server.collector import Collector, ValidReplies
from fedkeel.server.log import FirstUploads

KEPT_UPDATES_BYTES = 512 << 20
"""Cosines to the aggregate are exact while the cohort's updates fit in this, and sketched beyond it."""


class EmptyRound(Exception):
    """Raised through the algorithm's `round`, which then never has to handle a missing aggregate."""


@dataclass
class Aggregate:
    """Uploads by name: sums while blocks are still being added, and then the round's result.

    Attributes:
        share: The part of the objective that its clients have, where the log does not show who they are.
        memory: What the aggregator is to find in `server.aggregator_memory` in the next round.
        uncommitted: The commits of blocks that have no weight. If no other has any, the round is skipped without them.
    """

    updates: dict[str, Tensor] = field(default_factory=dict)
    increments: dict[str, Tensor] = field(default_factory=dict)
    scalars: dict[str, Tensor] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    first_uploads: FirstUploads = field(default_factory=list)
    share: float | None = None
    memory: State = field(default_factory=State)
    uncommitted: list[Callable[[], None]] = field(default_factory=list)

    def add(self, part: "Aggregate") -> None:
        for kind in ("updates", "increments", "scalars", "buffers"):
            mean.accumulate(getattr(self, kind), getattr(part, kind))
        self.first_uploads += part.first_uploads
        self.uncommitted += part.uncommitted


class Aggregator(ABC):
    @abstractmethod
    def aggregate(self, collector: Collector, weights: Floats) -> Aggregate:
        """Collect the replies, commit those that count, and combine them, or raise `EmptyRound`.

        Args:
            weights: The cohort's, in a mean of their updates.
        """

    def upload_bytes(self, collector: Collector) -> int:
        """What one reply takes on the wire."""
        return collector.schema().bytes_each


def _tensor(collector: Collector, values: Floats) -> Tensor:
    model = collector.server.plan.model
    return torch.from_numpy(values).to(model.device, model.dtype)


def _weigh(collector: Collector, weights: Floats, replies: ValidReplies, by_own_weights: bool = True) -> None:
    own = replies.result.weight
    factors = own.cpu().numpy() if own is not None and by_own_weights else 1
    collector.log.weight[replies.positions] = weights[replies.positions] * factors


def _increments_and_first_upload(collector: Collector, replies: ValidReplies) -> Aggregate:
    """What every aggregator does alike with a block."""
    log = collector.log
    result = replies.result
    part = Aggregate()
    if result.increments:
        shares = _tensor(collector, collector.server.history.shares[log.work.clients[replies.positions]])
        part.increments = {name: moves.combine(shares) for name, moves in result.increments.items()}
    if result.uploads and collector.server.plan.allowed.client_statistics:
        first = next(iter(result.uploads.values()))
        log.received_norm[replies.positions] = first.norms().cpu().numpy()
        fits = first.nbytes * len(log.work) <= KEPT_UPDATES_BYTES * len(replies.positions)
        part.first_uploads = [(replies.positions, first if fits else Sketch(first))]
    return part


def weighted_sum(collector: Collector, weights: Floats) -> Aggregate:
    """Each block is reduced to its partial sums as it arrives, so the cohort's updates are never all in memory."""

    def partial_sums(replies: ValidReplies) -> Aggregate:
        _weigh(collector, weights, replies)
        counts = collector.log.weight[replies.positions].any()
        if counts:
            replies.commit()
        result = replies.result
        own = _tensor(collector, weights[replies.positions])
        update_weights = own if result.weight is None else own * result.weight
        part = _increments_and_first_upload(collector, replies)
        part.updates = {name: moves.combine(update_weights) for name, moves in result.updates.items()}
        part.scalars = {name: own @ values.to(own.dtype) for name, values in result.scalars.items()}
        part.buffers = mean.sum_buffers(collector.server.buffers, result.buffers, own)
        part.uncommitted = [] if counts else [replies.commit]
        return part

    total = Aggregate()
    for part in collector.collect(partial_sums):
        total.add(part)
    return total


class MeanAggregator(Aggregator):
    def aggregate(self, collector: Collector, weights: Floats) -> Aggregate:
        total = weighted_sum(collector, weights)
        log = collector.log
        if not (weight := float(log.weight.sum())) > 0:
            raise EmptyRound
        for commit in total.uncommitted:
            commit()
        replied = float(weights[log.accepted].sum())
        log.weight /= weight
        for update in total.updates.values():
            update.div_(weight)
        for scalar in total.scalars.values():
            scalar.div_(replied)
        total.buffers = dict(mean.finish_buffers(collector.server.buffers, total.buffers, replied))
        return total


@dataclass(frozen=True)
class RobustAggregator(Aggregator):
    """All of a client's updates are one row for the rule. Its scalars and buffers are outvoted by a median.

    Attributes:
        by_own_weights: Whether the weights that clients give themselves count.
    """

    rule: Rule
    by_own_weights: bool

    def aggregate(self, collector: Collector, weights: Floats) -> Aggregate:
        server = collector.server
        log = collector.log
        blocks = collector.collect_all()
        if log.accepted.sum() < self.rule.fewest_replies():
            log.too_few, log.accepted = log.accepted, np.zeros_like(log.accepted)
            raise EmptyRound
        for replies in blocks:
            _weigh(collector, weights, replies, self.by_own_weights)
        if not log.weight.sum() > 0:
            raise EmptyRound

        valid = np.flatnonzero(log.accepted)
        order = valid[np.argsort(server.clients.keys[log.work.clients[valid]])]
        row_of = np.empty(len(weights), np.int64)
        row_of[order] = np.arange(len(order))
        x = collector.message.get("x", server.plan.model.initial.x)
        widths = {name: moves.width for name, moves in blocks[0].result.updates.items()}
        if is_stacked := server.transport.stacks_updates:
            rows = next(iter(blocks[0].result.updates.values())).dense()
        else:
            rows = x.new_empty(len(order), sum(widths.values()))

        def stack(replies: ValidReplies) -> Aggregate:
            replies.commit()
            if not is_stacked:
                at = torch.from_numpy(row_of[replies.positions]).to(rows.device)
                uploads = replies.result.updates.values()
                for columns, moves in zip(rows.split([*widths.values()], 1), uploads, strict=True):
                    columns[at] = moves.dense()
            return _increments_and_first_upload(collector, replies)

        total = Aggregate()
        for part in server.transport.map(stack, blocks):
            total.add(part)
        stacked = Replies(
            rows=rows,
            weights=_tensor(collector, log.weight[order] / log.weight.sum()),
            clients=log.work.clients[order],
            population=len(server.clients),
            base=torch.cat([x if width == len(x) else x.new_zeros(width) for width in widths.values()]),
            key=streams.key(server.plan.seed, "rule", log.round),
            map=server.transport.map,
            offers=_offers(collector, order, x),
        )
        combined = self.rule.combine(stacked, server.aggregator_memory)
        total.updates = dict(zip(widths, combined.update.split([*widths.values()]), strict=True))
        total.memory = combined.memory
        log.weight[order] = np.nan if combined.shares is None else combined.shares.cpu().numpy()
        if combined.trusted is not None:
            log.filtered[order] = ~combined.trusted
            log.has_filter = True

        kept = ~log.filtered[np.concatenate([replies.positions for replies in blocks])]
        median = partial(_medians, torch.from_numpy(kept if kept.any() else ~kept).to(rows.device))
        total.scalars = median([replies.result.scalars for replies in blocks])
        total.buffers = median([replies.result.buffers for replies in blocks])
        return total


def _offers(collector: Collector, order: Ints, x: Tensor) -> Offers:
    """For the replies at these positions of the cohort. What the run may not know is not offered."""
    server = collector.server
    log = collector.log
    model = server.plan.model
    clients = log.work.clients[order]

    def module() -> Any:
        built = model.assemble(model.weights(Model(x, model.initial.buffers.replace(**server.buffers))))
        return built.to(model.device)

    offers: dict[str, Callable[[], Any]] = {
        "ids": lambda: server.clients.names(clients),
        "round": lambda: log.round,
        "shapes": lambda: dict(zip(model.layout.names, model.layout.shapes, strict=True)),
    }
    if model.has_loss:
        offers["model"] = module
    if server.plan.allowed.data_statistics:
        offers["rows"] = lambda: _tensor(collector, server.clients.rows[clients].astype(np.float64))
    if server.plan.allowed.client_statistics:
        offers["losses"] = lambda: _tensor(collector, log.loss[order])
    return offers


def _medians(voters: Tensor, blocks: list[State]) -> dict[str, Tensor]:
    return {name: mean.middle(torch.cat([block[name] for block in blocks])[voters]) for name in blocks[0]}
