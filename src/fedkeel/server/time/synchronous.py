"""Rounds that take as long as their slowest client, unless a deadline or over-selection ends them sooner."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fedkeel.core import streams
from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.options import incompatible
from fedkeel.core.state import State
from fedkeel.server.collector import Collector
from fedkeel.server.log import RoundLog
from fedkeel.server.scheduler import Scheduler
from fedkeel.server.time.fleet import Fleet

if TYPE_CHECKING:
    from fedkeel.server.server import Server


class Timed(Scheduler):
    """What all schedulers with a clock share. `clock` is in seconds from a midnight."""

    def __init__(self, server: "Server", usual_speed: float = 0.0) -> None:
        super().__init__(server)
        self.fleet = Fleet(server, self.remarks, usual_speed)
        self.clock = 0.0
        # A file's columns are known only now.
        if self.fleet.hours is not None and (obstacle := server.settings.obstacle_to_hours(server.plan.traits)):
            raise incompatible("clients.profiles with hours", *obstacle)
        if self.fleet.has_bandwidth and server.plan.traits.peer_to_peer:
            raise incompatible("clients.profiles with a bandwidth", "peers", "their traffic is not timed")

    def metrics(self, log: RoundLog) -> dict[str, Any]:
        settings = self.server.settings.clients
        may_be_late = settings.deadline or settings.over_selection or self.fleet.hours is not None
        return {"clock": self.clock} | ({"late": int(log.late.sum())} if may_be_late and len(log.work) else {})

    def hashes(self) -> dict[str, str]:
        return self.fleet.hashes

    def snapshot(self) -> State:
        return State(clock=torch.tensor(self.clock, dtype=torch.float64))

    def restore(self, saved: State) -> None:
        self.clock = float(saved.clock)


class Synchronous(Timed):
    def begin(self, round: int) -> RoundLog:
        if self.fleet.hours is None:
            return super().begin(round)
        return RoundLog(round, self.server.clients, *self.server.assigner.assign(self._available(round), round))

    def _available(self, round: int) -> Ints:
        """As many of the cohort as there are. If there is nobody, it waits for the first."""
        hours = self.fleet.hours
        assert hours is not None
        sampler = self.server.parts.sampler
        key = streams.key(sampler.seed, "cohort", round)
        while not len(chosen := sampler.among(sampler.size, lambda each: hours.are_open(each, self.clock), key)):
            self.clock = hours.next_opening(self.server.history.present, self.clock)
        return np.sort(chosen)

    def collector(self, log: RoundLog, message: State, bytes_down: Floats) -> Collector:
        server = self.server
        settings = server.settings.clients
        collector = super().collector(log, message, bytes_down)
        bytes_up = server.parts.aggregator.upload_bytes(collector) if self.fleet.has_bandwidth else 0
        ends, log.late = self.fleet.visits(log.work, self.clock, bytes_down, bytes_up)
        end = float(ends.max(initial=self.clock))
        arriving = np.flatnonzero(~log.late & ~log.lost)
        if settings.over_selection and settings.per_round and len(arriving) >= settings.per_round:
            # The keys are random, so ties favour no client.
            in_order = arriving[np.lexsort((log.work.keys[arriving], ends[arriving]))]
            log.late[in_order[settings.per_round :]] = True
            end = float(ends[in_order[settings.per_round - 1]])
        if not server.plan.allowed.cohort:
            # An earlier end would tell who was in the cohort.
            assert settings.deadline is not None
            end = self.clock + settings.deadline
        self.clock = end
        return collector
