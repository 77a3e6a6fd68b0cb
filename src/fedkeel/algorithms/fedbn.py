"""FedBN."""

from dataclasses import dataclass

from torch.nn.modules.batchnorm import _BatchNorm

from fedkeel.algorithms.fedavg import FedAvg
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class FedBN(FedAvg):
    """FedAvg in which whole BatchNorm layers stay with each client: statistics, scale and shift.

    Reference: Li et al. 2021, "FedBN: Federated Learning on Non-IID Features via Local Batch Normalization".
    """

    name = "fedbn"

    def traits(self) -> Traits:
        return Traits(personal=(_BatchNorm,))
