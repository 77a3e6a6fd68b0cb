"""What all peer-to-peer algorithms share. Each adds only its `mix`."""

from abc import abstractmethod
from dataclasses import dataclass

from fedkeel.core.algorithm import Algorithm, Cohort, Context, Local, Reply
from fedkeel.core.peers import Peers, Trust
from fedkeel.core.state import State
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class PeerAlgorithm(Algorithm):
    """Every client trains its own model, sends it to its neighbours, and mixes in some of theirs."""

    def traits(self) -> Traits:
        return Traits(own_models=True, peer_to_peer=True, ignores=("updates", "aggregator", "clients.weighting"))

    def init_client(self, message: State, context: Context) -> State:
        return State(x=message.x)

    def client(self, local: Local, mine: State, message: State) -> Reply:
        dx = local.descend(mine.x).dense()
        return Reply(State(x=mine.x + dx), updates={"dx": dx})

    @abstractmethod
    def mix(self, peers: Peers) -> Trust: ...

    def round(self, server: State, cohort: Cohort) -> State:
        cohort.gossip(server)
        return server
