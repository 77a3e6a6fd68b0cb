"""Buffered asynchronous aggregation."""

from dataclasses import dataclass

from fedkeel.core.algorithm import Cohort, Local, Reply
from fedkeel.core.buffered_algorithm import BufferedAlgorithm
from fedkeel.core.options import Count, Positive
from fedkeel.core.state import State
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class FedBuff(BufferedAlgorithm):
    """Asynchronous FedAvg: the server never waits for a slow client, and counts its stale update for less.

    `clients.per_round` clients are always at work, in [simulated time](time.md#asynchronous-rounds). Each returns its
    move D_i from the model that it was sent, s_i server steps ago. After `buffer` arrivals the server sets
    `x += lr sum(D_i / sqrt(1 + s_i)) / buffer`, which is one round.

    Args:
        buffer: The arrivals for which the server waits before a step.
        lr: The server's learning rate: the factor on its step.

    Reference: Nguyen et al. 2022, "Federated Learning with Buffered Asynchronous Aggregation".
    """

    name = "fedbuff"
    buffer: Count = 10
    lr: Positive = 1.0

    def traits(self) -> Traits:
        return Traits(ignores=("clients.weighting", "clients.over_selection"))

    def client(self, local: Local, mine: State, message: State) -> Reply:
        return Reply(updates={"dx": local.descend(message.x)})

    def round(self, server: State, cohort: Cohort) -> State:
        return State(x=server.x.add(cohort.aggregate(server).dx, alpha=cohort.scheduled(self.lr)))
