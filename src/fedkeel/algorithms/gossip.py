"""Peer-to-peer rules that judge a neighbour, if at all, by its distance."""

import math
from dataclasses import dataclass

from fedkeel.core.options import NonNegative, Positive, Ratio
from fedkeel.core.peer_algorithm import PeerAlgorithm
from fedkeel.core.peers import Peers, Trust


@dataclass(frozen=True, kw_only=True)
class Gossip(PeerAlgorithm):
    """Peer to peer: each client averages its model with its neighbours', by Metropolis weights.

    `x_i += sum_j w_ij (x_j - x_i)`, with `w_ij = 1 / (1 + max(degree_i, degree_j))`.

    Reference: Lian et al. 2017, "Can Decentralized Algorithms Outperform Centralized Algorithms?".
    """

    name = "gossip"

    def mix(self, peers: Peers) -> Trust:
        return Trust(peers.metropolis)


@dataclass(frozen=True, kw_only=True)
class Balance(PeerAlgorithm):
    """Peer to peer: accept the neighbours within a shrinking distance, and move towards their mean.

    In round t of T, j is accepted if `|x_i - x_j| <= radius exp(-decay t / T) |x_i|`. The client goes the share
    `step` of the way to the mean of those accepted, and stays if there is none.

    Args:
        radius: The furthest that a neighbour may be at first, in the client's own norms.
        decay: The radius shrinks by `exp(-decay)` over the horizon.
        step: The share of the way to the mean of those accepted.

    Reference: Fang et al. 2024, "Byzantine-Robust Decentralized Federated Learning".
    """

    name = "balance"
    radius: Positive = 0.3
    decay: NonNegative = 1.0
    step: Ratio = 0.5

    def mix(self, peers: Peers) -> Trust:
        progress = min(1, peers.round / peers.horizon)
        accepted = peers.distances <= self.radius * math.exp(-self.decay * progress) * peers.own_norm
        return Trust(accepted.to(peers.distances) * self.step / accepted.sum().clamp(min=1), accepted)


@dataclass(frozen=True, kw_only=True)
class SCClip(PeerAlgorithm):
    """Peer to peer: gossip in which no neighbour can pull a client further than a set distance.

    `x_i += sum_j w_ij clip(x_j - x_i)`, with Metropolis weights.

    Args:
        radius: The bound on each difference. By default, how far the client's own training moved it in this round.

    Reference: He, Karimireddy and Jaggi 2022, "Byzantine-Robust Decentralized Learning via Self-Centered
    Clipping". The default radius is ours.
    """

    name = "scclip"
    radius: Positive | None = None

    def mix(self, peers: Peers) -> Trust:
        radius = self.radius or peers.own_move
        return Trust(peers.metropolis * (radius / peers.distances).where(peers.distances > radius, 1))
