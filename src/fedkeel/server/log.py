"""What became of each client of one round."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedkeel.aggregation.sketch import Sketch
from fedkeel.core.arrays import Bools, Floats, Ints
from fedkeel.core.messages import ClientStatistics, MixResult
from fedkeel.core.moves import Moves
from fedkeel.core.problem import Participants
from fedkeel.core.training import Work
from fedkeel.core.workers import Map

FirstUploads = list[tuple[Ints, Moves | Sketch]]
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
    def undecided(cls, client: int, peers: Ints, bytes_each: int) -> "Links":
        m = len(peers)
        agreement, peer_score, own_score = np.full((3, m), np.nan)
        flags = np.zeros(m, np.bool_), np.ones(m, np.bool_)
        rest = np.full(m, None, object), np.full(m, bytes_each)
        return cls(np.full(m, client), peers, agreement, peer_score, own_score, np.zeros(m), *flags, *rest)

    @classmethod
    def joined(cls, parts: Sequence["Links"]) -> "Links":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def enter(self, finite: Bools, result: MixResult | None) -> None:
        """What one client made of its neighbours' models, of which it was sent the `finite` ones."""
        self.reason[:] = np.where(finite, "lost" if result is None else "huge", "non-finite")
        if result is None:
            self.decided[:] = False
        if result is None or (trust := result.trust) is None:
            return
        shown = np.flatnonzero(finite)[result.shown]
        found = (self.weight, trust.weights), (self.agreement, trust.agreements), (self.peer_score, trust.scores)
        for column, values in found:
            if values is not None:
                column[shown] = values.cpu().numpy()
        self.own_score[:] = np.nan if trust.own_score is None else trust.own_score
        self.accepted[shown] = True if trust.accepted is None else trust.accepted.cpu().numpy()
        self.decided[shown] = trust.accepted is not None
        self.reason[shown] = [None if accepted else "distrusted" for accepted in self.accepted[shown]]


class RoundLog:
    """Every array has an entry for each client of the cohort. NaN stands for what is not known.

    Attributes:
        clients: The whole population, and `work` the cohort's.
        lost: It is a simulated dropout, and `late` a reply that would come too late. Neither is asked to train.
        too_few: The reply was valid, but the round had fewer such replies than its aggregator needs.
        filtered: It was accepted, but the aggregator left it out. `has_filter` says whether that chooses at all.
        faults: By client, why the transport could not use a reply.
        summed: Metrics that came as sums over the cohort, where single clients' are not known.
        links: In a peer-to-peer round, what each client made of each neighbour.
        weight: Its part in the mean of the updates.
        update_norm: Of its first upload before the transforms, and `received_norm` after them.
        cosine: Between that upload and the aggregate.
        agreement: The same, with the client's own part taken out of the aggregate.
    """

    def __init__(self, round: int, clients: Participants, work: Work, lost: Bools | None = None) -> None:
        self.round = round
        self.clients = clients
        self.set_cohort(work, lost)

    def set_cohort(self, work: Work, lost: Bools | None = None) -> None:
        """It forgets all that has been entered."""
        self.work = work
        n = len(work)
        self.accepted, self.non_finite, self.too_few, self.filtered = np.zeros((4, n), np.bool_)
        self.lost = np.zeros(n, np.bool_) if lost is None else lost
        self.late = np.zeros(n, np.bool_)
        self.has_filter = False
        self.links: Links | None = None
        self.faults: dict[int, str] = {}
        self.summed: dict[str, Any] = {}
        self.steps, self.calls = np.zeros((2, n), np.int64)
        self.weight = np.zeros(n)
        self.loss, self.update_norm, self.received_norm, self.cosine, self.agreement = np.full((5, n), np.nan)
        self.bytes_up = self.bytes_down = 0

    def names(self, chosen: Bools) -> list[str]:
        return self.clients.names(self.work.clients[chosen])

    def enter(self, positions: Ints, statistics: ClientStatistics | None, finite: Bools) -> None:
        self.accepted[positions] = finite
        self.non_finite[positions] = ~finite
        if statistics is None:
            return
        self.steps[positions] = statistics.steps
        self.calls[positions] = statistics.calls
        if statistics.loss is not None:
            self.loss[positions] = statistics.loss.cpu().numpy()
        if statistics.update_norms is not None:
            self.update_norm[positions] = statistics.update_norms.cpu().numpy()

    def enter_cosines(self, uploads: FirstUploads, aggregate: Tensor, weights: Floats, map_: Map) -> None:
        """Compare each upload with the aggregate, in which it has `weights`."""
        dots = np.full(len(weights), np.nan)
        found = map_(lambda block: block[1].dots(aggregate).cpu().numpy(), uploads)
        for (positions, _), values in zip(uploads, found, strict=True):
            dots[positions] = values
        weights = np.nan_to_num(weights)
        norms = self.received_norm
        size = float(aggregate.norm())
        with np.errstate(all="ignore"):
            others_squared = np.square(size) - 2 * weights * dots + (weights * norms) ** 2
            # With nobody else in the round, what is left of the aggregate is rounding.
            others = np.where(others_squared > 1e-4 * np.square(size), np.sqrt(others_squared), np.nan)
            self.cosine = np.clip(dots / (norms * size), -1, 1)
            self.agreement = np.clip((dots - weights * norms**2) / (norms * others), -1, 1)

    def decisions(self, attackers: Bools) -> tuple[Ints, Bools]:
        """The senders on whom the server or an honest peer decided, and whether each was rejected."""
        if (links := self.links) is not None:
            counted = links.decided & ~attackers[links.client]
            return links.peer[counted], ~links.accepted[counted]
        arrived = (self.accepted | self.non_finite) & (self.has_filter or self.non_finite.any())
        return self.work.clients[arrived], (self.non_finite | self.filtered)[arrived]

    def metrics(self, has_loss: bool) -> dict[str, Any]:
        """Under their names in `metrics.jsonl`."""
        metrics: dict[str, Any] = {
            "clients": len(self.work),
            "accepted": int(self.accepted.sum()),
            "operator_calls": int(self.calls.sum()),
        }
        if self.has_filter:
            metrics["distrusted"] = int(self.filtered.sum())
        if self.too_few.any():
            metrics["too_few"] = int(self.too_few.sum())
        if has_loss:
            counted = self.accepted & ~self.filtered
            rows = self.clients.rows[self.work.clients[counted]]
            metrics["train_loss"] = float(self.loss[counted] @ rows / rows.sum()) if len(rows) else None
        if self.non_finite.any():
            metrics["rejected"] = self.names(self.non_finite)
        if self.faults:
            metrics["set_aside"] = {self.clients.ids[client]: why for client, why in sorted(self.faults.items())}
        return metrics | self.summed
