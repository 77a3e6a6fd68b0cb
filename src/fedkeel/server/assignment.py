"""What each client of a cohort is to do: `[local]`, with the exceptions that `[[clients.groups]]` make."""

import numpy as np

from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Floats, Ints
from fedkeel.core.ids import named
from fedkeel.core.options import IgnoredOption
from fedkeel.core.training import Work
from fedkeel.server.client_settings import Group
from fedkeel.server.history import ClientHistory
from fedkeel.server.settings import RoundSettings

LEAST_DECAY = 1e-9
"""Some algorithms divide by the learning rate, so it must not underflow."""


class Assigner:
    """`groups` are the experiment's, each with its members, as far as those never change."""

    def __init__(self, history: ClientHistory, settings: RoundSettings) -> None:
        self._history = history
        self._settings = settings
        self.groups = [(group, self._members(group, i)) for i, group in enumerate(settings.clients.groups, 1)]

    def _members(self, group: Group, number: int) -> Bools:
        clients = self._history.clients
        members = clients.rows < (group.fewer_rows_than or np.inf)
        if group.ids is not None:
            members &= named(clients.ids, group.ids, f"clients.groups[{number}].ids")
        if group.fraction is not None:
            # By their ids, so that their order does not matter, and by its number, so that two groups draw apart.
            candidates = np.flatnonzero(members)
            draws = streams.derive(self._settings.seed, "group", number, clients.keys[candidates])
            members[candidates[np.argsort(draws)[round(group.fraction * len(candidates)) :]]] = False
        if not members.any():
            raise IgnoredOption(f"clients.groups[{number}]", "would be ignored: no client meets its conditions.")
        return members

    def assign(self, clients: Ints, round: int | Ints, repeats: Ints | None = None) -> tuple[Work, Bools]:
        """What each is to do, and whether its reply will be lost.

        Args:
            round: That of all, or of each.
            repeats: How many visits each has had in that round already.
        """
        settings = self._settings
        history = self._history
        local = self._settings.local
        per_epoch = history.clients.steps_per_epoch[clients]
        lr = np.full(len(clients), local.lr)
        steps = per_epoch * local.epochs if local.epochs else np.full(len(clients), local.steps)
        failure_rate = np.full(len(clients), settings.clients.failure_rate)
        devices: dict[str, Floats] = {}
        for group, members in self.groups:
            chosen = members[clients]
            if group.agreement_below is not None:
                chosen = chosen & (history.agreement[clients] < group.agreement_below)
            if group.lr is not None:
                lr[chosen] = group.lr
            if length := group.epochs or group.steps:
                steps[chosen] = per_epoch[chosen] * length if group.epochs else length
            if group.failure_rate is not None:
                failure_rate[chosen] = group.failure_rate
            for key, value in group.device.items():
                devices.setdefault(key, np.full(len(clients), np.nan))[chosen] = value
        keys = streams.derive(settings.seed, "visit", round, history.clients.keys[clients])
        if repeats is not None and repeats.any():
            keys = np.where(repeats > 0, streams.derive(keys, "again", repeats), keys)
        lost = streams.uniform(streams.derive(keys, "lost")) < failure_rate
        factors = [max(local.factor(each, settings.horizon), LEAST_DECAY) for each in np.ravel(round).tolist()]
        return Work(clients, lr * factors, steps, keys, devices), lost
