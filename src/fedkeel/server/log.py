"""What became of each client of one round."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from fedkeel.aggregation.sketch import Sketch
from fedkeel.core.arrays import Bools, Floats, Ints
from fedkeel.core.moves import Moves
from fedkeel.core.peers import Trust
from fedkeel.core.problem import Work
from fedkeel.core.transport import Delivery

Uploads = list[tuple[Ints, Moves | Sketch]]
"""Block by block: positions in the cohort, and those clients' first uploads as the server received them."""


@dataclass(frozen=True)
class Links:
    """An entry for each model that a `client` got from a `peer`.

    Attributes:
        decided: Whether accepting it was a decision. Plain gossip makes none about a sane model.
        reason: Why it was rejected.
    """

    client: Ints
    peer: Ints
    agreement: Floats
    peer_score: Floats
    own_score: Floats
    weight: Floats
    accepted: Bools
    decided: Bools
    reason: NDArray[np.object_]
    bytes: Ints

    @classmethod
    def unjudged(cls, client: int, peers: Ints, bytes_each: int) -> "Links":
        m = len(peers)
        agreement, peer_score, own_score = np.full((3, m), np.nan)
        flags = np.zeros(m, np.bool_), np.ones(m, np.bool_)
        rest = np.full(m, None, object), np.full(m, bytes_each)
        return cls(np.full(m, client), peers, agreement, peer_score, own_score, np.zeros(m), *flags, *rest)

    @classmethod
    def joined(cls, parts: Sequence["Links"]) -> "Links":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def enter(self, shown: Ints, trust: Trust) -> None:
        """What the client's rule made of the models at these positions."""
        found = (self.weight, trust.weights), (self.agreement, trust.agreements), (self.peer_score, trust.scores)
        for column, values in found:
            if values is not None:
                column[shown] = values.cpu().numpy()
        self.own_score[:] = np.nan if trust.own_score is None else trust.own_score
        self.accepted[shown] = True if trust.accepted is None else trust.accepted.cpu().numpy()
        self.decided[shown] = trust.accepted is not None
        self.reason[shown] = [None if accepted else "distrusted" for accepted in self.accepted[shown]]


class Ledger:
    """Every array has an entry for each client of the cohort. NaN stands for what is not known.

    Attributes:
        spoilt: The reply arrived but was not finite.
        too_few: It was valid, but the round had fewer such replies than its aggregator needs.
        distrusted: It was accepted, but the aggregator left it out. `judged` says whether that chooses at all.
        set_aside: By client, why the engine could not use a reply.
        links: In a peer-to-peer round, what each client made of each neighbour.
        weight: Its part in the mean of the updates.
        update_norm: Of its first upload before clipping, and `received_norm` after it.
        cosine: Between that upload and the aggregate.
        agreement: The same, with the client's own part taken out of the aggregate.
    """

    def __init__(self, work: Work) -> None:
        self.work, n = work, len(work)
        self.accepted, self.spoilt, self.too_few, self.distrusted = np.zeros((4, n), np.bool_)
        self.judged = False
        self.links: Links | None = None
        self.set_aside: dict[int, str] = {}
        (self.steps, self.calls), self.weight = np.zeros((2, n), np.int64), np.zeros(n)
        self.loss, self.update_norm, self.received_norm, self.cosine, self.agreement = np.full((5, n), np.nan)
        self.bytes_up = self.bytes_down = 0

    def enter(self, positions: Ints, delivery: Delivery, finite: Bools) -> None:
        self.accepted[positions], self.spoilt[positions] = finite, ~finite
        self.steps[positions], self.calls[positions] = delivery.steps, delivery.calls
        if delivery.loss is not None:
            self.loss[positions] = delivery.loss.cpu().numpy()
        if delivery.sent_norms is not None:
            self.update_norm[positions] = delivery.sent_norms.cpu().numpy()

    def compare(self, dots: Floats, aggregate_norm: float, weights: Floats) -> None:
        """From each upload's inner product with the aggregate, in which it has `weights`."""
        norms = self.received_norm
        with np.errstate(all="ignore"):
            others_squared = np.square(aggregate_norm) - 2 * weights * dots + (weights * norms) ** 2
            # With nobody else in the round, what is left of the aggregate is rounding.
            others = np.where(others_squared > 1e-4 * np.square(aggregate_norm), np.sqrt(others_squared), np.nan)
            self.cosine = np.clip(dots / (norms * aggregate_norm), -1, 1)
            self.agreement = np.clip((dots - weights * norms**2) / (norms * others), -1, 1)
