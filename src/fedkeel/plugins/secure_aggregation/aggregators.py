"""The weighted mean from a sum of words: those that a simulation rounds, or those that real sites mask."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from fedkeel.aggregation import fixed_point
from fedkeel.client.schema import upload_schema
from fedkeel.core.arrays import Bools, Floats
from fedkeel.core.state import State, size_in_bytes
from fedkeel.server.aggregators import Aggregate, Aggregator, EmptyRound
from fedkeel.server.collector import Collector, ValidReplies
from fedkeel.server.secure_sum import FEWEST_CLIENTS, SummingTransport, Weights, aggregate_of, statistics_of, words_of
from fedkeel.transports.sites.secure.words import blank_words


@dataclass(frozen=True)
class _Sum:
    """`replied` are those of the cohort whose words are in it. Without `words`, there were too few to ask."""

    words: State | None
    replied: Bools
    commit: Callable[[], None]


class SecureMean(Aggregator):
    @abstractmethod
    def _sum(self, collector: Collector, weights: Weights) -> _Sum: ...

    def upload_bytes(self, collector: Collector) -> int:
        plan = collector.server.plan
        request = collector.example()
        return size_in_bytes(blank_words(plan, request, upload_schema(plan, request)))

    def aggregate(self, collector: Collector, weights: Floats) -> Aggregate:
        server = collector.server
        log = collector.log
        clients = log.work.clients
        rows = server.clients.rows[clients].astype(np.float64)
        total = self._sum(collector, Weights(weights, server.history.shares[clients], rows))
        replied = total.replied
        sums, unusable = (State(), 0) if total.words is None else fixed_point.decode(total.words)
        usable = int(replied.sum()) - unusable
        log.steps = np.where(replied, log.work.steps, 0)
        log.bytes_up = int(replied.sum()) * size_in_bytes(total.words or {})
        log.summed = statistics_of(sums) | ({"unusable": unusable} if unusable else {})
        if not usable:
            log.non_finite = replied.copy()
        if usable < FEWEST_CLIENTS or not sums["weight/of updates"] > 0:
            log.too_few = replied & ~log.non_finite
            log.accepted = np.zeros_like(replied)
            raise EmptyRound
        total.commit()
        log.accepted = replied & ~log.non_finite
        log.summed["accepted"] = usable
        log.weight = np.where(log.accepted, weights / float(sums["weight/in cohort"]), 0)
        return aggregate_of(sums, server.buffers, log.work.steps[replied], usable, server.plan.model.dtype)


class RoundedMean(SecureMean):
    """A simulation needs no masks, since they cancel. It can also name the clients whose replies were unusable."""

    def _sum(self, collector: Collector, weights: Weights) -> _Sum:
        server = collector.server
        log = collector.log

        def rounded(replies: ValidReplies) -> tuple[State, int, Callable[[], None]]:
            words = words_of(replies.result, weights[replies.positions], server.buffers, server.plan.model.device)
            is_unusable = words[fixed_point.UNUSABLE].bool().cpu().numpy()
            log.non_finite[replies.positions] = is_unusable
            kept = np.flatnonzero(~is_unusable)
            clients = log.work.clients[replies.positions]
            pending = replies.result.pending
            sums = State(**{name: rows.sum(0) for name, rows in words.items()})
            return sums, len(kept), lambda: server.transport.store.commit(clients, pending, kept)

        waiting: list[Callable[[], None]] = []

        def commit_waiting() -> None:
            while waiting:
                waiting.pop()()

        total: dict[str, torch.Tensor] = {}
        usable = 0
        for sums, count, commit in collector.collect(rounded):
            total = {name: total.get(name, 0) + words for name, words in sums.items()}
            waiting.append(commit)
            usable += count
            # From here on the round is sure to count, so the cohort's new state need not pile up.
            if usable >= FEWEST_CLIENTS and total["weight/of updates"].any():
                commit_waiting()
        # What only a single reply would tell is no part of the records.
        log.loss[:] = log.update_norm[:] = np.nan
        log.calls[:] = 0
        total[fixed_point.UNUSABLE] = torch.tensor(int(log.non_finite.sum()))
        return _Sum(State(**total), log.accepted | log.non_finite, commit_waiting)


@dataclass(frozen=True)
class MaskedMean(SecureMean):
    transport: SummingTransport

    def _sum(self, collector: Collector, weights: Weights) -> _Sum:
        log = collector.log
        requests = collector.requests()
        asked = np.isin(log.work.clients, [request.work.clients[0] for request in requests])
        if len(requests) < FEWEST_CLIENTS:
            return _Sum(None, asked, lambda: None)
        words, sites, commit = self.transport.fit_and_sum(requests, weights[np.flatnonzero(asked)])
        log.faults |= collector.server.transport.take_faults()
        return _Sum(words, np.isin(log.work.clients, sites), commit)
