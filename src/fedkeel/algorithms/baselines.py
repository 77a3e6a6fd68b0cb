"""The two ends between which federated training lies."""

from dataclasses import dataclass

import torch

from fedkeel.core.algorithm import Algorithm, Cohort, Context, Local, Reply
from fedkeel.core.state import State
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class Alone(Algorithm):
    """Each client trains its own model on its own rows, and nothing is sent."""

    name = "local"

    def traits(self) -> Traits:
        unused = "updates", "aggregator", "clients.weighting", "clients.failure_rate", "model.buffers", "model.personal"
        return Traits(own_models=True, ignores=unused)

    def init_client(self, message: State, context: Context) -> State:
        return State(x=message.x)

    def client(self, local: Local, mine: State, message: State) -> Reply:
        return Reply(State(x=local.descend(mine.x).dense().add_(mine.x)))

    def round(self, server: State, cohort: Cohort) -> State:
        cohort.aggregate(server, download=torch.zeros_like(cohort.last_round))
        return server


@dataclass(frozen=True, kw_only=True)
class Centralized(Algorithm):
    """All training rows pooled in one place. A round is its local epochs or steps over them."""

    name = "centralized"

    def traits(self) -> Traits:
        return Traits(pooled=True, ignores=("updates", "aggregator", "clients", "model.buffers", "model.personal"))

    def client(self, local: Local, mine: State, message: State) -> Reply:
        return Reply(updates={"dx": local.descend(message.x)})

    def round(self, server: State, cohort: Cohort) -> State:
        return State(x=server.x + cohort.aggregate(server).dx)
