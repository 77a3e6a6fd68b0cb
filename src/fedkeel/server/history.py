"""The server's record of its clients, from which it samples, weights and instructs them."""

from functools import cached_property

import numpy as np

from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Floats, Ints
from fedkeel.core.ids import named
from fedkeel.core.options import OptionError
from fedkeel.core.problem import Problem, Work
from fedkeel.core.sparse import positions_of, sparse_state
from fedkeel.core.state import State
from fedkeel.sampling import weighted
from fedkeel.server.settings import Basis, Group, RoundSettings

LEAST_DECAY = 1e-9
"""Some rules divide by the rate, so it must not underflow."""

AGREEMENT_MEMORY = 0.7
LEAST_QUALITY = 0.05
"""No client is shut out, so one that improves can show it. When all disagree, all count alike."""


class Roster:
    """Every array has an entry for each client of the population.

    Attributes:
        present: The clients that are not excluded, in an order that depends only on their ids.
        shares: Each client's part of the global objective. They sum to 1.
        agreement: A running mean of the cosine between a client's update and the others' mean.
        spoilt: How many of its replies were not finite, and `first_spoilt` the round of the first.
    """

    _SAVED = ("asked", "accepted", "last_round", "spoilt", "first_spoilt", "agreement")

    def __init__(self, problem: Problem, settings: RoundSettings) -> None:
        self._problem, self._settings = problem, settings
        n = len(problem.ids)
        mass = np.ones(n) if settings.clients.weighting == "uniform" else problem.mass
        self.included = ~named(problem.ids, settings.clients.exclude, "clients.exclude")
        if not self.included.any():
            raise OptionError("clients.exclude", "leaves no client.")
        self.shares: Floats = mass * self.included / mass[self.included].sum()
        self.asked, self.accepted, self.last_round, self.spoilt, self.first_spoilt = np.zeros((5, n), np.int64)
        self.agreement = np.full(n, np.nan)
        by_key = np.argsort(problem.keys)
        self.present: Ints = by_key[self.included[by_key]]
        self._groups = [(group, self._members(group, i)) for i, group in enumerate(settings.clients.groups, 1)]

    def _members(self, group: Group, number: int) -> Bools:
        members = self._problem.rows < (group.fewer_rows_than or np.inf)
        if group.ids is not None:
            members &= named(self._problem.ids, group.ids, f"clients.groups[{number}].ids")
        if not members.any():
            raise OptionError(f"clients.groups[{number}]", "would be ignored: no client meets its conditions.")
        return members

    def _merit(self, basis: Basis | None, clients: Ints) -> Floats:
        if basis == "reliability":
            return (self.accepted[clients] + 1) / (self.asked[clients] + 1)
        if basis == "quality":
            # A client that has never been asked gets the benefit of the doubt.
            unknown = np.where(self.spoilt[clients] > 0, 0.0, 1.0)
            return np.maximum(np.where(np.isnan(known := self.agreement[clients]), unknown, known), LEAST_QUALITY)
        return np.ones(len(clients))

    def sample(self, round: int) -> Ints:
        """Distinct clients, in the population's order."""
        settings, present = self._settings.clients, self.present
        if settings.per_round is None or settings.per_round == len(present):
            return np.flatnonzero(self.included)
        if settings.sampling == "uniform":
            rng = streams.generator(self._settings.seed, "cohort", round)
            return np.sort(present[rng.choice(len(present), settings.per_round, replace=False)])
        return np.sort(present[self._weighted(settings.per_round, round)])

    @cached_property
    def _running_mass(self) -> Floats:
        return self._problem.mass[self.present].cumsum()

    def _weighted(self, count: int, round: int) -> Ints:
        """Positions in `present`."""
        basis, seed, present = self._settings.clients.sampling, self._settings.seed, self.present
        rng, drawn = streams.generator(seed, "cohort", round), np.zeros(0, np.int64)

        def propose(draws: int) -> Ints:
            if basis == "size":
                marks: Floats = rng.random(draws) * self._running_mass[-1]
                return np.searchsorted(self._running_mass, marks)
            # No merit is above 1.
            tried = rng.integers(len(present), size=draws)
            return tried[rng.random(draws) < self._merit(basis, present[tried])]

        if len(present) > weighted.MOST_SCANNED and len(drawn := weighted.first_distinct(propose, count)) == count:
            return drawn
        rest = np.delete(np.arange(len(present)), drawn)
        odds = self._problem.mass[present[rest]] if basis == "size" else self._merit(basis, present[rest])
        keys = streams.derive(seed, "cohort", round, self._problem.keys[present[rest]])
        return np.concatenate([drawn, rest[weighted.race(odds, keys, count - len(drawn))]])

    def weights(self, clients: Ints) -> Floats:
        """Their weights in the mean of the updates, up to a common factor."""
        return self.shares[clients] * self._merit(self._settings.clients.weighting, clients)

    def plan(self, clients: Ints, round: int) -> tuple[Work, Bools]:
        """What each is to do, and whether its reply will be lost."""
        local, per_epoch = self._settings.local, self._problem.steps_per_epoch(clients)
        lr = np.full(len(clients), local.lr)
        steps = per_epoch * local.epochs if local.epochs else np.full(len(clients), local.steps)
        failure_rate = np.full(len(clients), self._settings.clients.failure_rate)
        devices: dict[str, Floats] = {}
        for group, members in self._groups:
            chosen = members[clients]
            if group.agreement_below is not None:
                chosen = chosen & (self.agreement[clients] < group.agreement_below)
            if group.lr is not None:
                lr[chosen] = group.lr
            if length := group.epochs or group.steps:
                steps[chosen] = per_epoch[chosen] * length if group.epochs else length
            if group.failure_rate is not None:
                failure_rate[chosen] = group.failure_rate
            for key, value in group.device.items():
                devices.setdefault(key, np.full(len(clients), np.nan))[chosen] = value
        keys = streams.derive(self._settings.seed, "visit", round, self._problem.keys[clients])
        lost = streams.uniform(streams.derive(keys, "lost")) < failure_rate
        return Work(clients, lr * max(local.lr_decay ** (round - 1), LEAST_DECAY), steps, keys, devices), lost

    def record(self, clients: Ints, round: int, accepted: Bools, spoilt: Bools, agreement: Floats) -> None:
        self.asked[clients] += 1
        self.accepted[clients] += accepted
        self.last_round[clients] = round
        self.first_spoilt[clients[spoilt & (self.spoilt[clients] == 0)]] = round
        self.spoilt[clients] += spoilt
        old = self.agreement[clients]
        blended = AGREEMENT_MEMORY * old + (1 - AGREEMENT_MEMORY) * agreement
        self.agreement[clients] = np.where(np.isnan(old), agreement, np.where(np.isnan(agreement), old, blended))

    def snapshot(self) -> State:
        return sparse_state(self.asked > 0, **{name: getattr(self, name) for name in self._SAVED})

    def restore(self, saved: State) -> None:
        for name in self._SAVED:
            getattr(self, name)[positions_of(saved)] = saved[name].numpy()
