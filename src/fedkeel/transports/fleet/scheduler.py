"""Rounds in real time, whose cohort is whoever came."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.messages import FitRequest
from fedkeel.core.state import State
from fedkeel.sampling.sampler import Sampler
from fedkeel.server.collector import Collector
from fedkeel.server.log import RoundLog
from fedkeel.server.scheduler import Scheduler
from fedkeel.server.server import Server
from fedkeel.server.time.buffered import damped
from fedkeel.transports.devices.exchange import Exchange
from fedkeel.transports.devices.format import Request
from fedkeel.transports.fleet.dispatcher import Dispatcher, Quotas
from fedkeel.transports.fleet.roster import Roster
from fedkeel.transports.fleet.visits import Visit


class WhoeverComes(Sampler):
    """Any device may be in any round, and a privacy accountant has to allow for that."""

    @property
    def takes_everyone(self) -> bool:
        return True

    def choose(self, round: int) -> Ints:
        return np.arange(len(self.history.present))


class RealTime(Scheduler):
    """A round begins with no cohort, and has one once the algorithm's message has been offered for long enough.

    Attributes:
        replied: By client, the visits of the latest round whose replies the transport has yet to take.
        capped: The clients that reported more than `most_rows`.
    """

    def __init__(
        self, server: Server, exchange: Exchange, roster: Roster, dispatcher: Dispatcher, quotas: Quotas, most_rows: int
    ) -> None:
        super().__init__(server)
        self._exchange = exchange
        self._roster = roster
        self._dispatcher = dispatcher
        self._quotas = quotas
        self._most_rows = most_rows
        self._staleness = np.zeros(0, np.int64)
        self._bytes_down = 0
        self.replied: dict[int, Visit] = {}
        self.capped: set[int] = set()

    def begin(self, round: int) -> RoundLog:
        return RoundLog(round, self.server.clients, *self.server.assigner.assign(np.zeros(0, np.int64), round))

    def assigned(self, collector: Collector, client: int) -> tuple[FitRequest, Request] | None:
        server = self.server
        if not server.history.included[client]:
            return None
        fit = collector.request_for(0, server.assigner.assign(np.array([client]), collector.log.round)[0])
        request = replace(self._exchange.request(fit), run=self._roster.run)
        # Only the device knows how many steps its epochs have.
        return fit, replace(request, steps=0, epochs=request.steps) if server.settings.local.epochs else request

    def collector(self, log: RoundLog, message: State, bytes_down: Floats) -> Collector:
        server = self.server
        collector = super().collector(log, message, bytes_down)
        visits, self._bytes_down = self._dispatcher.gather(log.round, partial(self.assigned, collector))
        # So that sums do not depend on the order of arrival.
        visits.sort(key=lambda visit: server.clients.keys[visit.client])
        rounds = np.array([visit.request.round for visit in visits])
        work, _ = server.assigner.assign(np.array([visit.client for visit in visits]), rounds)
        log.set_cohort(work, lost=np.array([visit.reply is None for visit in visits]))
        log.non_finite[:] = [visit.is_non_finite for visit in visits]
        log.late[:] = log.lost & ~log.non_finite
        self.replied = {visit.client: visit for visit in visits if visit.reply is not None}
        for position, visit in enumerate(visits):
            if log.late[position] and visit.fault not in (None, "late", "repeated"):
                log.late[position] = False
                log.faults[visit.client] = str(visit.fault)
        self._staleness = log.round - rounds
        self._enter_rows()
        self.count_only_known()
        if len(self.replied) < self._quotas.quorum:
            self._skip(log)
        return collector

    def _skip(self, log: RoundLog) -> None:
        """No reply of a round that closed short of its quorum reaches the aggregator."""
        log.too_few[:] = ~log.lost
        log.lost[:] = True
        log.bytes_up += sum(visit.reply.size for visit in self.replied.values() if visit.reply is not None)
        self.replied.clear()

    def _enter_rows(self) -> None:
        """A device that withholds its count is taken to be a typical one."""
        figures = {client: visit.reply and visit.reply.figures for client, visit in self.replied.items()}
        told = {client: min(each.rows, self._most_rows) for client, each in figures.items() if each}
        self.capped |= {client for client, each in figures.items() if each and each.rows > self._most_rows}
        typical = round(float(np.median(list(told.values())))) if told else 1
        for client in self.replied:
            self.server.clients.rows[client] = told.get(client, typical)

    def count_only_known(self) -> None:
        """The roster's empty places are no clients."""
        history = self.server.history
        if len(known := np.flatnonzero(history.included[: len(self._roster)])):
            history.present = known

    def weights(self, log: RoundLog) -> Floats:
        if self._quotas.is_buffered:
            return damped(self._staleness, self._quotas.enough)
        clients = log.work.clients
        weighting = self.server.settings.clients.weighting
        weights: Floats = self.server.history.merit(weighting, clients) * ~log.lost
        if weighting != "uniform":
            weights *= self.server.clients.rows[clients]
        return weights / (weights.sum() or 1)

    def metrics(self, log: RoundLog) -> dict[str, Any]:
        metrics: dict[str, Any] = {"bytes_down": self._bytes_down}
        if not len(log.work):
            return metrics
        metrics["late"] = int(log.late.sum())
        if (told := log.accepted & ~log.filtered & ~np.isnan(log.loss)).any():
            metrics["train_loss"] = float(np.average(log.loss[told], weights=log.clients.rows[log.work.clients[told]]))
        if self._quotas.is_buffered and log.accepted.any():
            metrics["staleness"] = float(self._staleness[log.accepted].mean())
        return metrics

    def snapshot(self) -> State:
        return self._roster.snapshot()

    def restore(self, saved: State) -> None:
        self._roster.restore(saved)
