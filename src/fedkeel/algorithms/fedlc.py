"""FedLC."""

from dataclasses import dataclass, field

from torch import Tensor

from fedkeel.algorithms.fedavg import FedAvg
from fedkeel.core.algorithm import Local, Reply
from fedkeel.core.batch import Batch
from fedkeel.core.options import NonNegative
from fedkeel.core.state import State
from fedkeel.core.traits import Traits

_COUNT_IF_ABSENT = 1e-8


@dataclass(frozen=True, kw_only=True)
class FedLC(FedAvg):
    """FedAvg in which each client calibrates its logits by how many rows it has of each class.

    In training, `tau n_c^(-1/4)` is subtracted from the logit of class c. An absent class counts as 1e-8 rows.

    Args:
        tau: The strength of the calibration.

    Reference: Zhang et al. 2022, "Federated Learning with Label Distribution Skew via Logits Calibration".
    """

    name = "fedlc"

    tau: NonNegative = field(default=1.0, metadata={"table": "algorithm"})

    def traits(self) -> Traits:
        return Traits(needs=("loss", "labels"))

    def client(self, local: Local, mine: State, message: State) -> Reply:
        margins = self.tau * local.label_counts().clamp(min=_COUNT_IF_ABSENT) ** -0.25

        def loss(batch: Batch) -> Tensor:
            # Normalised again, for a model that gives log-probabilities to a loss that takes them as they are.
            return batch.loss((batch.forward().logits - margins[batch.client]).log_softmax(1))

        return Reply(updates={"dx": local.descend(message.x, loss=loss)})
