"""FedRep."""

from dataclasses import dataclass

from fedkeel.algorithms.fedper import FedPer
from fedkeel.core.algorithm import Local, Reply
from fedkeel.core.options import Steps
from fedkeel.core.state import State
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class FedRep(FedPer):
    """FedPer in which a client first trains its head alone, and then the body alone.

    The body trains for `local.epochs` or `local.steps`.

    Args:
        head_epochs: Passes over the client's rows with the body frozen.

    Reference: Collins et al. 2021, "Exploiting Shared Representations for Personalized Federated Learning".
    """

    name = "fedrep"

    head_epochs: Steps = 1

    def traits(self) -> Traits:
        return Traits(needs=("phases",), personal=("head",), head=self.head)

    def client(self, local: Local, mine: State, message: State) -> Reply:
        local.descend(message.x, only=local.context.personal, epochs=self.head_epochs)
        return Reply(updates={"dx": local.descend(message.x, only=local.context.layout.names)})
