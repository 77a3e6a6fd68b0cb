"""FedDyn."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedkeel.core.algorithm import Algorithm, Cohort, Context, Local, Reply
from fedkeel.core.options import Positive
from fedkeel.core.state import State
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class FedDyn(Algorithm):
    """A regulariser for each client, adjusted until the clients' minima agree with the global one.

    From the global model z, a client steps along `F_i(y) + alpha (y - z + u_i)` and sets `u_i += y - z`.
    The server sets `z = mean(y) + sum p_i u_i`, where the sum is over all clients.

    Args:
        alpha: The regulariser's strength. By default `0.25 / (eta K)`, from the first round's mean learning rate
            and steps.

    Reference: Acar et al. 2021, "Federated Learning Based on Dynamic Regularization", following the
    authors' code.
    """

    name = "feddyn"
    alpha: Positive | None = None

    def traits(self) -> Traits:
        return Traits(increments=True, prompt_increments=True)

    def init(self, x: Tensor) -> State:
        return State(x=x, u=torch.zeros_like(x), alpha=x.new_tensor(self.alpha or 0))

    def init_client(self, message: State, context: Context) -> State:
        return State(u=torch.zeros_like(message.x))

    def client(self, local: Local, mine: State, message: State) -> Reply:
        du = local.descend(message.x, shift=message.alpha * mine.u, pull=float(message.alpha)).dense()
        return Reply(State(u=mine.u.add_(du)), increments={"du": du})

    def round(self, server: State, cohort: Cohort) -> State:
        alpha = server.alpha if server.alpha else 0.25 / (cohort.lr * cohort.steps).mean()
        # One upload serves twice: summed with population weights for u, and averaged for mean(y).
        got = cohort.aggregate(State(x=server.x, alpha=alpha))
        u = server.u + got.du
        return State(x=server.x + got.du / got.share + u, u=u, alpha=alpha)
