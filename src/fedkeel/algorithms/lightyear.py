"""LIGHTYEAR."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedkeel.core.algorithm import Traits
from fedkeel.core.options import NonNegative, OptionError, Ratio
from fedkeel.core.peer_algorithm import PeerAlgorithm
from fedkeel.core.peers import Exam, Examination, Kernel, Peers, Trust

FURTHEST = 3.0
"""In the client's own norms. Scaling a network up changes neither its kernel's alignment nor its accuracy."""


class Alignment:
    """The inner product of centred kernels of unit norm, from their features: linear CKA."""

    def __init__(self, features: Tensor) -> None:
        self._through_rows = len(features) <= features.shape[1]
        self._centred = self._centre(features)
        self._square = self._square_of(self._centred)
        self._norm = float(self._square.norm())

    @staticmethod
    def _centre(features: Tensor) -> Tensor:
        # Against the first row, constant features come out exactly zero. Scaled, no fourth power overflows.
        shifted = features - features[0]
        centred = shifted.sub_(shifted.mean(0))
        return centred.div_(centred.norm())

    def _square_of(self, centred: Tensor) -> Tensor:
        return centred @ centred.T if self._through_rows else centred.T @ centred

    def of(self, features: Tensor) -> float:
        """0 if either side's features are constant or not finite."""
        centred = self._centre(features)
        square = self._square_of(centred)
        inner = (square * self._square).sum() if self._through_rows else (self._centred.T @ centred).square().sum()
        alignment = float(inner / (square.norm() * self._norm))
        return min(1.0, alignment) if math.isfinite(alignment) else 0.0


@dataclass(frozen=True, kw_only=True)
class Lightyear(PeerAlgorithm):
    """Peer to peer: each client keeps the models that behave like its own on its validation rows.

    A neighbour is accepted if its centred neural tangent kernel is aligned with the client's own by at least
    `threshold`. In round t the client moves by `gamma^(t - 1)` towards the mean of itself and those accepted.

    Args:
        score: The kernel over the final layer's parameters, as published, or over all of them, or no kernel.
        head: The final layer's name, if it is not the last one that runs.
        guard: Our addition, because the kernel sees no labels. A neighbour's validation score must also be
            within `margin` of the client's own, or mixing it in must do no harm.

    Reference: Konstantin, Zachow and Mukhopadhyay, arXiv 2608.12108, from the authors' README and a summary.
    """

    name = "lightyear"
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.6
    gamma: Ratio = 0.95
    score: Kernel = "last_layer"
    head: str | None = None
    guard: bool = True
    margin: NonNegative = 0.1

    def check(self) -> None:
        if self.head is not None and self.score != "last_layer":
            raise OptionError("head", 'would be ignored: only score = "last_layer" has one.')

    def traits(self) -> Traits:
        traits = super().traits()
        unused = ("algorithm.margin",) * (not self.guard) + ("algorithm.threshold",) * (self.score == "none")
        examines = Examination(self.score, self.head) if self.guard or self.score != "none" else None
        return replace(traits, examines=examines, ignores=traits.ignores + unused)

    def _weights(self, accepted: Tensor, peers: Peers) -> Tensor:
        return accepted.to(peers.distances) * self.gamma ** (peers.round - 1) / (1 + accepted.sum())

    def mix(self, peers: Peers) -> Trust:
        accepted = torch.ones_like(peers.distances, dtype=torch.bool)
        if self.score == "none" and not self.guard:
            return Trust(self._weights(accepted, peers), accepted)
        own = peers.examine(None)
        alignment = None if own.features is None else Alignment(own.features)
        found = []
        for peer in range(len(accepted)):
            exam = peers.examine(peer)
            agreement = math.nan if alignment is None or exam.features is None else alignment.of(exam.features)
            found.append((agreement, exam.score, exam.loss))
        agreements, scores, losses = peers.distances.new_tensor(found).T
        accepted = ~(agreements < self.threshold)
        if self.guard:
            accepted = self._guarded(peers, own, accepted, scores, losses)
        return Trust(self._weights(accepted, peers), accepted, agreements, scores, own.score)

    def _guarded(self, peers: Peers, own: Exam, aligned: Tensor, scores: Tensor, losses: Tensor) -> Tensor:
        plausible = aligned & (peers.distances <= FURTHEST * peers.own_norm) & losses.isfinite()
        return plausible & (scores >= own.score - self.margin)
