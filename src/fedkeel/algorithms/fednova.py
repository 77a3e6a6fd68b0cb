"""FedNova."""

from dataclasses import dataclass

from fedkeel.core.algorithm import Algorithm, Cohort, Local, Reply
from fedkeel.core.options import Positive
from fedkeel.core.state import State
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class FedNova(Algorithm):
    """FedAvg in which a client that takes more steps does not count for more.

    With K_i the steps that client i took, `D = mean(K_i) mean((y_i - x) / K_i)` and `x += lr D`.
    Under local momentum, K_i is the sum of the weights of the client's gradients.

    Args:
        lr: The server's learning rate: the factor on its step.

    Reference: Wang et al. 2020, "Tackling the Objective Inconsistency Problem in Heterogeneous
    Federated Optimization".
    """

    name = "fednova"
    lr: Positive = 1.0

    def traits(self) -> Traits:
        return Traits(sgd=True, discloses="it weights clients by their step counts, which follow their rows")

    def client(self, local: Local, mine: State, message: State) -> Reply:
        # 1 / K goes in the weight, so that the upload is the move itself and clips like any other.
        scalars = {"steps": local.effective_steps, "per_step": 1 / local.effective_steps}
        return Reply(updates={"dx": local.descend(message.x)}, scalars=scalars, weight=scalars["per_step"])

    def round(self, server: State, cohort: Cohort) -> State:
        mean = cohort.aggregate(server)
        return State(x=server.x + cohort.scheduled(self.lr) * mean.steps * mean.per_step * mean.dx)
