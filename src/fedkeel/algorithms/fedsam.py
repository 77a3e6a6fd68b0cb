"""FedSAM."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from fedkeel.algorithms.fedavg import FedAvg
from fedkeel.core.algorithm import Local, Reply
from fedkeel.core.options import Positive
from fedkeel.core.state import State


@dataclass(frozen=True, kw_only=True)
class FedSAM(FedAvg):
    """FedAvg in which clients seek flat minima, by sharpness-aware minimisation.

    With g the gradient at y, the local optimiser is given the gradient at `y + rho g / |g|` on the same batch.

    Args:
        rho: How far uphill that gradient is taken.

    Reference: Qu et al. 2022, "Generalized Federated Learning via Sharpness Aware Minimization".
    """

    name = "fedsam"

    rho: Positive = 0.05

    def client(self, local: Local, mine: State, message: State) -> Reply:
        def uphill(points: Tensor, F: Callable[[Tensor], Tensor]) -> Tensor:
            return F(points + self.rho * functional.normalize(F(points), dim=1))

        return Reply(updates={"dx": local.descend(message.x, gradient=uphill)})
