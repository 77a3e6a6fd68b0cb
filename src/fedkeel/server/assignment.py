"""What each client of a cohort is to do: `[local]`, with the exceptions that `[[clients.groups]]` make."""

import numpy as np

from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Floats, Ints
from fedkeel.core.ids import named
from fedkeel.core.options import IgnoredOption
from fedkeel.core.training import Work
from fedkeel.server.history import ClientHistory
from fedkeel.server.settings import Group, RoundSettings

LEAST_DECAY = 1e-9
"""Some algorithms divide by the learning rate, so it must not underflow."""


class Assigner:
    def __init__(self, history: ClientHistory, settings: RoundSettings) -> None:
        self._history = history
        self._settings = settings
        self._groups = [(group, self._members(group, i)) for i, group in enumerate(settings.clients.groups, 1)]

    def _members(self, group: Group, number: int) -> Bools:
        clients = self._history.clients
        members = clients.rows < (group.fewer_rows_than or np.inf)
        if group.ids is not None:
            members &= named(clients.ids, group.ids, f"clients.groups[{number}].ids")
        if not members.any():
            raise IgnoredOption(f"clients.groups[{number}]", "would be ignored: no client meets its conditions.")
        return members

    def assign(self, clients: Ints, round: int) -> tuple[Work, Bools]:
        """What each is to do, and whether its reply will be lost."""
        settings = self._settings
        history = self._history
        local = self._settings.local
        per_epoch = history.clients.steps_per_epoch[clients]
        lr = np.full(len(clients), local.lr)
        steps = per_epoch * local.epochs if local.epochs else np.full(len(clients), local.steps)
        failure_rate = np.full(len(clients), settings.clients.failure_rate)
        devices: dict[str, Floats] = {}
        for group, members in self._groups:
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
        lost = streams.uniform(streams.derive(keys, "lost")) < failure_rate
        return Work(clients, lr * max(local.factor(round, settings.horizon), LEAST_DECAY), steps, keys, devices), lost
