"""Asynchronous rounds: some clients are always at work, and the server steps whenever its buffer is full.

A visit is timed when it begins, and trained only when it has arrived, from the model that it was sent. So a checkpoint
needs no update, a visit that is lost costs nothing, and the arrivals of a round train together in blocks.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from fedkeel.algorithms.fedbuff import FedBuff
from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Floats, Ints, Keys
from fedkeel.core.messages import ClientResult, FitRequest
from fedkeel.core.options import OptionError
from fedkeel.core.state import State, nest, size_in_bytes, unnest
from fedkeel.core.training import Work
from fedkeel.core.transport import Out
from fedkeel.server.aggregators import Aggregate, MeanAggregator
from fedkeel.server.collector import Collector
from fedkeel.server.log import RoundLog
from fedkeel.server.time.synchronous import Timed

if TYPE_CHECKING:
    from fedkeel.server.server import Server

USUAL_SECONDS_PER_STEP = 1.0
MOST_VISITS_FOR_AN_ARRIVAL = 100
"""A round gives up on filling its buffer after this many for each place in it, or it might never end."""


class _Visit(NamedTuple):
    """Visits are ordered by their end, and then by their random key.

    Attributes:
        round: The one that was under way when it began, whose model it was sent.
        late: It ends at the deadline, or with its client's hours.
    """

    end: float
    key: int
    client: int
    round: int
    late: bool
    lost: bool


def damped(staleness: Ints, buffer: int) -> Floats:
    """The weights of updates that began so many rounds ago."""
    weights: Floats = (1.0 + staleness) ** -0.5 / buffer
    return weights


class BufferedMean(MeanAggregator):
    """It does not divide by the weights' sum, which would undo their damping."""

    def aggregate(self, collector: Collector, weights: Floats) -> Aggregate:
        total = super().aggregate(collector, weights)
        arrived = float(weights[collector.log.accepted].sum())
        collector.log.weight *= arrived
        for update in total.updates.values():
            update.mul_(arrived)
        return total


class _StaleCollector(Collector):
    """`sent` has the message and the buffers of each round, and `rounds` each visit's round."""

    def __init__(
        self, server: "Server", log: RoundLog, message: State, sent: dict[int, tuple[State, State]], rounds: Ints
    ) -> None:
        super().__init__(server, log, message)
        self._sent = sent
        self._rounds = rounds
        # A fast client can arrive twice, and its second visit has to find the state that the first left.
        seen: Counter[int] = Counter()
        self._turns = np.zeros(len(rounds), np.int64)
        for position, client in enumerate(log.work.clients.tolist()):
            self._turns[position] = seen[client]
            seen[client] += 1

    def _groups(self, replying: Ints) -> list[Ints]:
        """A kernel can start each client of a block from its own weights, but not from its own buffers."""
        algorithm = self.server.plan.algorithm
        only_descends = type(algorithm).client is FedBuff.client and not self.server.plan.has_client_state
        alike = self._turns[replying]
        if self.server.buffers or not only_descends:
            alike = alike * (self.log.round + 1) + self._rounds[replying]
        return [replying[alike == each] for each in np.unique(alike)]

    def _request(self, block: int, positions: Ints) -> FitRequest:
        rounds = self._rounds[positions].tolist()
        message, buffers = self._sent[rounds[0]]
        if len({*rounds}) > 1:
            message = State(x=torch.stack([self._sent[round][0].x for round in rounds]))
        return replace(super()._request(block, positions), message=message, buffers=buffers)

    def _fit(self, receive: Callable[[ClientResult], Out]) -> Iterator[Out]:
        by_turn: dict[int, list[FitRequest]] = {}
        for request in self.requests():
            by_turn.setdefault(int(self._turns[self._awaited[request.block][0]]), []).append(request)
        return chain.from_iterable(self.server.transport.fit(each, receive) for each in by_turn.values())


class Buffered(Timed):
    """A free place goes to a new client at once, but only after all that arrives at the same moment, or the step."""

    def __init__(self, server: "Server", buffer: int) -> None:
        super().__init__(server, USUAL_SECONDS_PER_STEP)
        self._buffer = buffer
        self._at_work: list[_Visit] = []
        self._is_busy = np.zeros(len(server.clients), np.bool_)
        self._sent: dict[int, tuple[State, State]] = {}
        self._ended: list[_Visit] = []
        self._staleness = np.zeros(0)
        self._bytes_up: int | None = None
        if len(instant := np.flatnonzero(self.fleet.takes_no_time() & server.history.included)):
            raise OptionError(
                "clients.groups",
                f"gives client {server.clients.ids[instant[0]]} no seconds_per_step, and one that takes no time would "
                "fill every buffer. Begin with a group that has no condition, which holds for all.",
            )

    def begin(self, round: int) -> RoundLog:
        ended: list[_Visit] = []
        arrived = 0
        earlier: Counter[int] = Counter()
        self._fill(round, earlier)
        while arrived < self._buffer and len(ended) < MOST_VISITS_FOR_AN_ARRIVAL * self._buffer + len(self._at_work):
            if not self._at_work or self._at_work[0].end > self.clock:
                self._advance(round, earlier)
            visit = heapq.heappop(self._at_work)
            self._is_busy[visit.client] = False
            ended.append(visit)
            arrived += not (visit.late or visit.lost)
        self._ended = ended
        log = RoundLog(
            round, self.server.clients, self._work_of(ended), np.array([visit.lost for visit in ended], bool)
        )
        log.late = np.array([visit.late for visit in ended], bool)
        return log

    def _advance(self, round: int, earlier: Counter[int]) -> None:
        """Fill the free places, also with clients whose hours begin meanwhile, and go on to the next arrival."""
        hours = self.fleet.hours
        present = self.server.history.present
        while True:
            self._fill(round, earlier)
            arrival = self._at_work[0].end if self._at_work else np.inf
            opening = np.inf
            if hours is not None and len(self._at_work) < self.server.parts.sampler.size:
                opening = hours.next_opening(present[~self._is_busy[present]], self.clock)
            self.clock = min(arrival, opening)
            if arrival <= opening:
                return

    def _fill(self, round: int, earlier: Counter[int]) -> None:
        """`earlier` counts each client's visits that have begun in this round."""
        server = self.server
        sampler = server.parts.sampler
        if not (free := sampler.size - len(self._at_work)):
            return
        if self._at_work or earlier or self.fleet.hours is not None:
            clients = sampler.among(free, self._is_free, streams.key(sampler.seed, "cohort", round, earlier.total()))
        else:
            # As a synchronous round would, so that with equal speeds the two agree.
            clients = sampler.sample(round)
        if not len(clients):
            return
        work, lost = server.assigner.assign(clients, round, np.array([earlier[each] for each in clients.tolist()]))
        bytes_down = server.state.x.nbytes + size_in_bytes(server.buffers)
        ends, late = self.fleet.visits(work, self.clock, bytes_down, self._upload_bytes(work))
        columns = ends, work.keys, clients, np.full(len(clients), round), late, lost
        for visit in zip(*(column.tolist() for column in columns), strict=True):
            heapq.heappush(self._at_work, _Visit(*visit))
        self._is_busy[clients] = True
        earlier.update(clients.tolist())

    def _is_free(self, clients: Ints) -> Bools:
        is_idle = ~self._is_busy[clients]
        return is_idle if self.fleet.hours is None else is_idle & self.fleet.hours.are_open(clients, self.clock)

    def _upload_bytes(self, work: Work) -> int:
        server = self.server
        if self._bytes_up is None:
            example = Collector(server, RoundLog(server.round + 1, server.clients, work), State(x=server.state.x))
            self._bytes_up = server.parts.aggregator.upload_bytes(example) if self.fleet.has_bandwidth else 0
        return self._bytes_up

    def _work_of(self, visits: Sequence[_Visit]) -> Work:
        assigner = self.server.assigner
        clients = np.array([visit.client for visit in visits])
        keys: Keys = np.array([visit.key for visit in visits], np.uint64)
        work, _ = assigner.assign(clients, np.array([visit.round for visit in visits]))
        return replace(work, keys=keys)

    def collector(self, log: RoundLog, message: State, bytes_down: Floats) -> Collector:
        sent = self._sent | {log.round: (message, self.server.buffers)}
        self._sent = {round: sent[round] for round in sorted({visit.round for visit in self._at_work})}
        rounds = np.array([visit.round for visit in self._ended])
        self._staleness = (log.round - rounds)[~log.lost & ~log.late]
        return _StaleCollector(self.server, log, message, sent, rounds)

    def weights(self, log: RoundLog) -> Floats:
        return damped(log.round - np.array([visit.round for visit in self._ended]), self._buffer)

    def metrics(self, log: RoundLog) -> dict[str, Any]:
        return super().metrics(log) | ({"staleness": float(self._staleness.mean())} if len(self._staleness) else {})

    def snapshot(self) -> State:
        ends = torch.tensor([visit.end for visit in self._at_work], dtype=torch.float64)
        rest = np.array([visit[1:] for visit in self._at_work], np.uint64).reshape(-1, len(_Visit._fields) - 1)
        sent = {f"sent/{round}": nest(message=each[0], buffer=each[1]) for round, each in self._sent.items()}
        return super().snapshot().replace(ends=ends, visits=torch.from_numpy(rest.view(np.int64)), **nest(**sent))

    def restore(self, saved: State) -> None:
        super().restore(saved)
        rest = saved.visits.numpy().view(np.uint64).tolist()
        self._at_work = [_Visit(end, *each) for end, each in zip(saved.ends.tolist(), rest, strict=True)]
        self._is_busy[:] = False
        self._is_busy[[visit.client for visit in self._at_work]] = True
        device = self.server.plan.model.device

        def placed(group: str) -> State:
            return State(**{name: tensor.to(device, copy=True) for name, tensor in unnest(saved, group).items()})

        rounds = sorted({visit.round for visit in self._at_work})
        self._sent = {round: (placed(f"sent/{round}/message"), placed(f"sent/{round}/buffer")) for round in rounds}
