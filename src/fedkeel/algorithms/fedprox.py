"""FedProx, and FedACG, which is FedProx with look-ahead."""

from dataclasses import dataclass

from fedkeel.core.algorithm import Algorithm, Cohort, Local, Reply
from fedkeel.core.options import NonNegative, Positive
from fedkeel.core.state import State


@dataclass(frozen=True, kw_only=True)
class FedProx(Algorithm):
    """FedAvg in which each client is pulled towards the global model as it trains.

    The client's gradient gains `mu (y - x)`. That slows drift, but the limit is still biased.

    Args:
        mu: The strength of the pull towards the global model.
        lr: The server's learning rate: the factor on its step.

    Reference: Li et al. 2020, "Federated Optimization in Heterogeneous Networks".
    """

    name = "fedprox"
    mu: NonNegative = 0.01
    lr: Positive = 1.0

    def client(self, local: Local, mine: State, message: State) -> Reply:
        return Reply(updates={"dx": local.descend(message.x, pull=self.mu)})

    def round(self, server: State, cohort: Cohort) -> State:
        return State(x=server.x.add(cohort.aggregate(server).dx, alpha=cohort.scheduled(self.lr)))


@dataclass(frozen=True, kw_only=True)
class FedACG(FedProx):
    """FedProx in which clients start from where the server's momentum is taking the model.

    The server sends `x + 0.85 m`, towards which clients are pulled, and then sets `m = 0.85 m + lr D` and `x += m`.
    `server.momentum` replaces the 0.85.

    Reference: Kim, Kim and Han, arXiv 2201.03172, from summaries.
    """

    name = "fedacg"

    def server_defaults(self) -> dict[str, float | bool]:
        return {"momentum": 0.85, "lookahead": True}
