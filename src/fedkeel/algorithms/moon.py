"""MOON."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from fedkeel.algorithms.fedavg import FedAvg
from fedkeel.core.algorithm import Context, Local, Reply
from fedkeel.core.batch import Batch
from fedkeel.core.options import NonNegative, Positive
from fedkeel.core.state import State
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class Moon(FedAvg):
    """FedAvg in which a client's features are drawn towards the global model's, and away from its last model's.

    The loss gains `mu softplus((cos(h, h_last) - cos(h, h_global)) / temperature)`, where h is the input of the head.
    Both frozen models run with the buffers that the client has just received.

    Args:
        mu: The weight of the contrastive term.
        temperature: What the cosines are divided by.
        head: The layer whose input is the features. By default the last with parameters.

    Reference: Li, He and Song 2021, "Model-Contrastive Federated Learning".
    """

    name = "moon"

    mu: NonNegative = 1.0
    temperature: Positive = 0.5
    head: str | None = None

    def traits(self) -> Traits:
        return Traits(needs=("loss", "features"), head=self.head)

    def init_client(self, message: State, context: Context) -> State:
        return State(last=message.x)

    def client(self, local: Local, mine: State, message: State) -> Reply:
        def loss(batch: Batch) -> Tensor:
            own = batch.forward()
            to_last, to_global = (
                functional.cosine_similarity(own.features.flatten(1), batch.frozen(x).features.flatten(1))
                for x in (mine.last[batch.client], message.x)
            )
            contrast = functional.softplus((to_last - to_global) / self.temperature).mean()
            return batch.loss(own.outputs) + self.mu * contrast

        dx = local.descend(message.x, loss=loss).dense()
        return Reply(State(last=message.x + dx), updates={"dx": dx})
