"""FedPer."""

from dataclasses import dataclass

from fedkeel.algorithms.fedavg import FedAvg
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class FedPer(FedAvg):
    """FedAvg on the body of the model. Each client keeps its own head, and trains it with the body.

    Args:
        head: The layer, or container of layers, that stays with the client. By default the last with parameters.

    Reference: Arivazhagan et al. 2019, "Federated Learning with Personalization Layers".
    """

    name = "fedper"

    head: str | None = None

    def traits(self) -> Traits:
        return Traits(personal=("head",), head=self.head)
