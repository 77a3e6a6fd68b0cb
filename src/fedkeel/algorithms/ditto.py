"""Ditto."""

from dataclasses import dataclass

from fedkeel.core.algorithm import Algorithm, Cohort, Context, Local, Reply
from fedkeel.core.options import NonNegative, Positive
from fedkeel.core.state import State
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class Ditto(Algorithm):
    """FedAvg, and beside it a personal model for each client that is pulled towards the global one.

    At a visit the client also trains its own v on `f_i(v) + lam/2 |v - x|^2`. The personal models are the result.

    Args:
        lam: The strength of the pull on a personal model.
        lr: The server's learning rate: the factor on its step.

    Reference: Li et al. 2021, "Ditto: Fair and Robust Federated Learning Through Personalization".
    """

    name = "ditto"
    lam: NonNegative = 0.1
    lr: Positive = 1.0

    def traits(self) -> Traits:
        return Traits(own_models=True, also_global=True, ignores=("model.buffers",))

    def init_client(self, message: State, context: Context) -> State:
        return State(x=message.x)

    def client(self, local: Local, mine: State, message: State) -> Reply:
        # The client's buffers, such as BatchNorm's statistics, are those of its personal model.
        dx = local.descend(message.x, keep_buffers=False)
        own = local.descend(mine.x, pull=self.lam, anchor=message.x).dense().add_(mine.x)
        return Reply(State(x=own), updates={"dx": dx})

    def round(self, server: State, cohort: Cohort) -> State:
        return State(x=server.x.add(cohort.aggregate(server).dx, alpha=cohort.scheduled(self.lr)))
