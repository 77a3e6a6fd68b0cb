"""The server's record of its clients, by which it samples and weights them."""

import numpy as np

from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.problem import Participants
from fedkeel.core.sparse import positions_of, sparse_state
from fedkeel.core.state import State
from fedkeel.server.client_settings import Clients
from fedkeel.server.log import RoundLog

AGREEMENT_MEMORY = 0.7
LEAST_QUALITY = 0.05
"""No client is shut out, so one that improves can show it. When all disagree, all count alike."""


class ClientHistory:
    """Every array but `present` has an entry for each client of the population.

    Attributes:
        present: The clients that are `included`, in an order that depends only on their ids.
        shares: Each client's part of the global objective. They sum to 1.
        agreement: A running mean of the cosine between a client's update and the others' mean.
        non_finite: How many of its replies were not finite, and `first_non_finite` the round of the first.
        loss: Its training loss when it last replied, and `update_norm` the length of that update. NaN until then.
    """

    _SAVED = ("asked", "accepted", "last_round", "non_finite", "first_non_finite", "agreement", "loss", "update_norm")

    def __init__(self, clients: Participants, settings: Clients) -> None:
        self.clients = clients
        self._weighting = settings.weighting
        self.included = settings.included(clients.ids)
        by_key = np.argsort(clients.keys)
        self.present: Ints = by_key[self.included[by_key]]
        mass = np.ones(len(clients)) if settings.weighting == "uniform" else clients.mass
        self.shares: Floats = mass * self.included / (mass[self.included].sum() or 1)
        counts = np.zeros((5, len(clients)), np.int64)
        self.asked, self.accepted, self.last_round, self.non_finite, self.first_non_finite = counts
        self.agreement, self.loss, self.update_norm = np.full((3, len(clients)), np.nan)

    def merit(self, basis: str | None, clients: Ints) -> Floats:
        """A number up to 1 for each client: its `reliability` or its `quality`, and otherwise 1."""
        if basis == "reliability":
            return (self.accepted[clients] + 1) / (self.asked[clients] + 1)
        if basis == "quality":
            # A client that has never been asked gets the benefit of the doubt.
            unknown = np.where(self.non_finite[clients] > 0, 0.0, 1.0)
            known = self.agreement[clients]
            return np.maximum(np.where(np.isnan(known), unknown, known), LEAST_QUALITY)
        return np.ones(len(clients))

    def weights(self, clients: Ints) -> Floats:
        """Their weights in the mean of the updates. They sum to 1, so that a sum of finite updates is finite."""
        weights: Floats = self.shares[clients] * self.merit(self._weighting, clients)
        return weights / (weights.sum() or 1)

    def record(self, log: RoundLog) -> None:
        clients = log.work.clients
        # A client can be in an asynchronous round twice.
        np.add.at(self.asked, clients, 1)
        np.add.at(self.accepted, clients[log.accepted], 1)
        self.last_round[clients] = log.round
        self.first_non_finite[clients[log.non_finite & (self.non_finite[clients] == 0)]] = log.round
        np.add.at(self.non_finite, clients[log.non_finite], 1)
        self.loss[clients[log.accepted]] = log.loss[log.accepted]
        self.update_norm[clients[log.accepted]] = log.update_norm[log.accepted]
        old = self.agreement[clients]
        new = log.agreement
        blended = AGREEMENT_MEMORY * old + (1 - AGREEMENT_MEMORY) * new
        self.agreement[clients] = np.where(np.isnan(old), new, np.where(np.isnan(new), old, blended))

    def snapshot(self) -> State:
        return sparse_state(self.asked > 0, **{name: getattr(self, name) for name in self._SAVED})

    def restore(self, saved: State) -> None:
        # The first release kept no losses or norms.
        for name in saved.keys() & self._SAVED:
            # A fleet may have been given room for more devices since.
            at = positions_of(saved) if "positions" in saved else slice(len(saved[name]))
            getattr(self, name)[at] = saved[name].numpy()
