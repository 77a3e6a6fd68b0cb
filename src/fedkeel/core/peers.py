"""What one client sees of the models that its neighbours sent, and what it makes of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Kernel = Literal["last_layer", "full", "none"]

JudgingRows = Literal["validation", "training", "none"]
"""The rows on which a client judges its neighbours. With none, it keeps its own model."""


@dataclass(frozen=True)
class EvaluationSettings:
    """Which neural tangent kernel is wanted, and the final layer's name if it is not to be found by a trial.

    With `needs_coverage`, a task whose rows do not each have one class is refused.
    """

    kernel: Kernel
    head: str | None = None
    needs_coverage: bool = False


@dataclass(frozen=True)
class PeerEvaluation:
    """One model on one client's validation rows.

    Attributes:
        score: Accuracy or Dice. For other tasks, minus the logarithm of the loss.
        loss: The mean loss.
        losses: Each row's, if the loss has one for each.
        coverage: The share of the classes that the client's training rows represent, or 1 without classes.
        features: `[rows, p]`. Their inner products are the kernel, up to a constant and a factor.
        skill: Computes how its outputs correlate with the targets, each output on its own scale. A model that
            is only biased against these classes keeps some, and one that has learnt wrong labels has none.
    """

    score: float
    loss: float
    features: Tensor | None
    skill: Callable[[], float]
    losses: Tensor | None = None
    coverage: float = 1.0


class Peers(ABC):
    """The m valid models that one client received. Nothing here tells which came from attackers.

    Attributes:
        round: Counts from 1, and schedules span `horizon`.
        distances: From the client's own model to each, `[m]`.
        metropolis: `1 / (1 + the larger degree)` for each link, `[m]`.
        own_norm: Of the client's own model, and `own_move` of its local training in this round.
    """

    round: int
    horizon: int
    distances: Tensor
    metropolis: Tensor
    own_norm: float
    own_move: float

    @abstractmethod
    def examine(self, peer: int | None) -> PeerEvaluation:
        """One of the m models, or with None the client's own."""

    @abstractmethod
    def rehearse(self, weights: Tensor) -> PeerEvaluation:
        """The model that the client would have after mixing with these weights, without its features."""


@dataclass(frozen=True)
class Trust:
    """The client's model x becomes `x + sum_j weights[j] (x_j - x)`. The rest is for the records.

    Attributes:
        accepted: Booleans `[m]`, from a rule that accepts or rejects.
        agreements: `[m]`, and so are `scores`, beside the client's `own_score`.
    """

    weights: Tensor
    accepted: Tensor | None = None
    agreements: Tensor | None = None
    scores: Tensor | None = None
    own_score: float | None = None
