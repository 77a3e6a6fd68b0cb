"""LIGHTYEAR."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from fedkeel.algorithms.alignment import Alignment
from fedkeel.core.options import IgnoredOption, NonNegative, Ratio
from fedkeel.core.peer_algorithm import PeerAlgorithm
from fedkeel.core.peers import EvaluationSettings, Kernel, PeerEvaluation, Peers, Trust
from fedkeel.core.traits import Traits

FURTHEST = 2**0.5
"""In the client's own norms: as far as a model of its size at a right angle. One that is scaled up or negated can
keep its kernel and its accuracy."""

LEAST_SKILL = 0.5
"""As a share of the client's own. It was chosen on MNIST under Dirichlet(0.1) skew."""

PEER_ERRORS, MIXTURE_ERRORS = 3.0, 1.0
"""The standard errors by which the loss may rise. When training is slow, wrong labels stay within any margin."""

NARROW = 0.7
"""A client with no more of the classes than this cannot see what it gains from peers that have the others."""

FURTHEST_UNPROVEN = 1.0
"""In the client's own norms. Freshly drawn weights show as little skill as a peer with other classes, but lie
further away than a model that was trained from the same start."""

PARTIAL_SHARES = (1.0, 0.5, 0.25, 0.125)


@dataclass(frozen=True, kw_only=True)
class Lightyear(PeerAlgorithm):
    """Peer to peer: each client keeps the models that behave like its own on its validation rows.

    A neighbour is accepted if its centred neural tangent kernel is aligned with the client's own by at least
    `threshold`. In round t the client moves by `gamma^(t - 1)` towards the mean of itself and those accepted.

    Args:
        threshold: The least agreement of a neighbour that is accepted.
        gamma: The factor by which the step shrinks in each round.
        score: The kernel over the final layer's parameters, as published, or over all of them, or no kernel.
        head: The final layer's name, if it is not the last one that runs. It must be `Linear` or a 1x1 convolution.
        guard: Our addition, because the kernel sees no labels: a neighbour and the mixture must also do well on the
            client's validation rows. `false` is the published method. With `"skew"`, a client that lacks classes
            gives up more on its own to learn the others.
        margin: How far under the client's own the guard lets a validation score be.

    Reference: Konstantin, Zachow and Mukhopadhyay, arXiv 2608.12108, from the authors' README and a summary.
    """

    name = "lightyear"
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.6
    gamma: Ratio = 0.95
    score: Kernel = "last_layer"
    head: str | None = None
    guard: bool | Literal["skew"] = True
    margin: NonNegative = 0.1

    def check(self) -> None:
        if self.head is not None and self.score != "last_layer":
            raise IgnoredOption("head", 'would be ignored: only score = "last_layer" has one.')

    def traits(self) -> Traits:
        traits = super().traits()
        unused = ("algorithm.margin",) * (not self.guard) + ("algorithm.threshold",) * (self.score == "none")
        settings = EvaluationSettings(self.score, self.head, needs_coverage=self.guard == "skew")
        examines = settings if self.guard or self.score != "none" else None
        return replace(traits, examines=examines, ignores=traits.ignores + unused)

    def _weights(self, shares: Tensor, peers: Peers) -> Tensor:
        """The client's own share is 1."""
        shares = shares.to(peers.distances)
        return shares * (self.gamma ** (peers.round - 1) / (1 + shares.sum()))

    def mix(self, peers: Peers) -> Trust:
        if self.score == "none" and not self.guard:
            everyone = torch.ones_like(peers.distances, dtype=torch.bool)
            return Trust(self._weights(everyone, peers), everyone)
        own = peers.examine(None)
        alignment = None if own.features is None else Alignment(own.features)
        least_skill = cache(lambda: LEAST_SKILL * max(own.skill(), 0))
        lenient = self.guard == "skew" and own.coverage <= NARROW
        found = []
        for peer, distance in enumerate(peers.distances.tolist()):
            evaluation = peers.examine(peer)
            agreement = (
                math.nan if alignment is None or evaluation.features is None else alignment.of(evaluation.features)
            )
            passes, doubted = not agreement < self.threshold, False
            if passes and self.guard:
                plausible = distance <= FURTHEST * peers.own_norm and math.isfinite(evaluation.loss)
                passes = plausible and self._is_near(evaluation, own, PEER_ERRORS)
                doubted = plausible and not passes and evaluation.skill() > least_skill()
                if lenient and plausible and not passes and not doubted:
                    # A peer that has none of this client's classes cannot show skill, but wrong labels show less.
                    doubted = distance <= FURTHEST_UNPROVEN * peers.own_norm and evaluation.skill() >= 0
            found.append((agreement, evaluation.score, passes, doubted))
        agreements, scores, shares, doubts = peers.distances.new_tensor(found).T
        if self.guard:
            shares, rehearsed = self._survivors(peers, own, shares)
            shares = self._with_doubted(peers, rehearsed, shares, doubts) if doubts.any() else shares
        return Trust(self._weights(shares, peers), shares > 0, agreements, scores, own.score)

    def _is_near(self, evaluation: PeerEvaluation, own: PeerEvaluation, errors: float) -> bool:
        if not evaluation.score >= own.score - self.margin:
            return False
        if evaluation.loss <= own.loss or evaluation.losses is None or own.losses is None or len(own.losses) < 2:
            return True
        spread = float((evaluation.losses - own.losses).std()) / math.sqrt(len(own.losses))
        return evaluation.loss - own.loss <= errors * spread

    def _survivors(self, peers: Peers, own: PeerEvaluation, shares: Tensor) -> tuple[Tensor, PeerEvaluation]:
        """Good models can have a bad mean. While they do, drop the further half of them."""
        while shares.any():
            if self._is_near(rehearsed := peers.rehearse(self._weights(shares, peers)), own, MIXTURE_ERRORS):
                return shares, rehearsed
            nearest_first = peers.distances.masked_fill(shares == 0, math.inf).argsort(stable=True)
            shares = shares.index_fill(0, nearest_first[int(shares.sum()) // 2 :], 0)
        return shares, own

    def _with_doubted(self, peers: Peers, without: PeerEvaluation, shares: Tensor, doubts: Tensor) -> Tensor:
        for share in PARTIAL_SHARES:
            tried = peers.rehearse(self._weights(shares + share * doubts, peers))
            if self._is_tolerable(tried, without):
                return shares + share * doubts
        return shares

    def _is_tolerable(self, tried: PeerEvaluation, without: PeerEvaluation) -> bool:
        if tried.loss <= without.loss:
            return True
        if tried.coverage > NARROW:
            return False
        if tried.score >= without.score - self.margin / 5:
            return True
        # Learning other classes biases a model against the client's, which lowers its score but not its skill.
        return self.guard == "skew" and tried.score >= without.score - self.margin and tried.skill() >= without.skill()
