"""What became of each client of one round."""

import numpy as np

from fedkeel.aggregation.sketch import Sketch
from fedkeel.core.arrays import Bools, Floats, Ints
from fedkeel.core.engine import Delivery
from fedkeel.core.moves import Moves
from fedkeel.core.problem import Work

Uploads = list[tuple[Ints, Moves | Sketch]]
"""Block by block: positions in the cohort, and those clients' first uploads as the server received them."""


class Ledger:
    """Every array has an entry for each client of the cohort. NaN stands for what is not known.

    Attributes:
        spoilt: The reply arrived but was not finite.
        weight: Its part in the mean of the updates.
        update_norm: Of its first upload before clipping, and `received_norm` after it.
        cosine: Between that upload and the aggregate.
        agreement: The same, with the client's own part taken out of the aggregate.
    """

    def __init__(self, work: Work) -> None:
        self.work, n = work, len(work)
        self.accepted, self.spoilt = np.zeros((2, n), np.bool_)
        self.steps, self.weight = np.zeros(n, np.int64), np.zeros(n)
        self.loss, self.update_norm, self.received_norm, self.cosine, self.agreement = np.full((5, n), np.nan)
        self.bytes_up = self.bytes_down = 0

    def enter(self, positions: Ints, delivery: Delivery, finite: Bools) -> None:
        self.accepted[positions], self.spoilt[positions] = finite, ~finite
        self.steps[positions] = delivery.steps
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
