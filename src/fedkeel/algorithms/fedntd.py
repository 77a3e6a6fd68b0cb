"""FedNTD."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedkeel.algorithms.fedavg import FedAvg
from fedkeel.core.algorithm import Local, Reply
from fedkeel.core.batch import Batch
from fedkeel.core.options import NonNegative, Positive
from fedkeel.core.state import State
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class FedNTD(FedAvg):
    """FedAvg in which a client keeps what the global model knows of the classes that are not a row's own.

    The loss gains `beta T^2 KL(global || local)`, between the softmaxes at temperature T over the wrong classes.

    Args:
        beta: The weight of the distillation.
        temperature: What the logits are divided by.

    Reference: Lee et al. 2022, "Preservation of the Global Knowledge by Not-True Distillation in Federated Learning".
    """

    name = "fedntd"

    beta: NonNegative = 1.0
    temperature: Positive = 1.0

    def traits(self) -> Traits:
        return Traits(needs=("loss", "labels"))

    def client(self, local: Local, mine: State, message: State) -> Reply:
        ranks = torch.arange(local.context.classes - 1, device=message.x.device)

        def loss(batch: Batch) -> Tensor:
            own = batch.forward()
            wrong = ranks + (ranks >= batch.targets[:, None])
            student, teacher = (
                (each.gather(1, wrong) / self.temperature).log_softmax(1)
                for each in (own.logits, batch.frozen(message.x).logits)
            )
            divergence = functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
            return batch.loss(own.outputs) + self.beta * self.temperature**2 * divergence

        return Reply(updates={"dx": local.descend(message.x, loss=loss)})
