"""The passes over a round's updates that rules are made of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from fedkeel.aggregation.rule import RuleResult
from fedkeel.core.arrays import Bools, Floats
from fedkeel.core.workers import Map
from fedkeel.errors import ExperimentError

MOST_PAIRED = 5000
"""A table of all pairs of this many updates takes 200 MB."""

_BLOCK_NUMBERS = 2**18
_NARROWEST_BLOCK = 256
_LARGEST = float(np.finfo(np.float64).max)


@dataclass(frozen=True)
class Stack:
    """Updates `[n, w]` on the CPU, their weights, and the model `[w]` that they are moves from.

    Every pass takes a block at a time. The blocks depend on the shape alone, so the bits do not depend on the
    number of cores. Distances and products are taken in float64, where no float32 number overflows when squared.
    """

    rows: Tensor
    weights: Floats
    base: Tensor
    map: Map

    def __len__(self) -> int:
        return len(self.rows)

    def by_columns(self, function: Callable[[slice], Tensor]) -> Iterator[Tensor]:
        step = max(_NARROWEST_BLOCK, _BLOCK_NUMBERS // len(self))
        return self.map(function, [slice(start, start + step) for start in range(0, self.rows.shape[1], step)])

    def transformed(self, function: Callable[[Tensor], Tensor], count: int) -> Tensor:
        """`count` new rows, from a function that treats every column alike."""
        rows = self.rows.new_empty(count, self.rows.shape[1])
        for _ in self.by_columns(lambda columns: rows[:, columns].copy_(function(self.rows[:, columns].double()))):
            pass
        return rows

    def weighted_sum(self, shares: Floats, dtype: torch.dtype = torch.float64) -> Tensor:
        factors = torch.from_numpy(shares).to(dtype)
        return torch.cat(list(self.by_columns(lambda columns: factors @ self.rows[:, columns].to(dtype))))

    def mean_of(self, trusted: Bools) -> RuleResult:
        shares = np.where(trusted, self.weights, 0)
        shares /= shares.sum() or 1
        return RuleResult(self.weighted_sum(shares, self.rows.dtype), trusted, torch.from_numpy(shares))

    def middle(self, trimmed: int) -> Tensor:
        """Each coordinate's mean without its `trimmed` lowest and `trimmed` highest values."""

        def block(columns: slice) -> Tensor:
            # NumPy sorts with vector instructions, many times faster than `torch.sort`.
            values = self.rows[:, columns].numpy().T.copy()
            values.sort()
            return torch.from_numpy(values[:, trimmed : len(self) - trimmed].mean(1, dtype=np.float64))

        return torch.cat(list(self.by_columns(block)))

    def median(self) -> Tensor:
        return self.middle((len(self) - 1) // 2)

    def norms(self) -> Floats:
        """In the rows' own precision, which is enough to rank them: one that overflows is the largest."""
        blocks = self.rows.split(max(1, _BLOCK_NUMBERS // self.rows.shape[1]))
        return torch.cat(list(self.map(lambda rows: rows.norm(dim=1), blocks))).double().numpy()

    def distances(self, centre: Tensor) -> Floats:
        parts = self.by_columns(lambda columns: torch.linalg.vector_norm(self._around(centre, columns), dim=1) ** 2)
        return reduce(Tensor.add_, parts).clamp_(max=_LARGEST).sqrt_().numpy()

    def products(self, centre: Tensor) -> Tensor:
        """The inner products of all pairs of `row - centre`, `[n, n]`."""
        if len(self) > MOST_PAIRED:
            raise ExperimentError(
                f"This aggregator compares every pair of updates, and takes at most {MOST_PAIRED:,}, not "
                f"{len(self):,}. Lower clients.per_round, raise aggregator.bucket_size, or use median."
            )

        def block(columns: slice) -> Tensor:
            rows = self._around(centre, columns)
            return rows @ rows.T

        total = reduce(Tensor.add_, self.by_columns(block))
        # Exact symmetry, so that rounding does not decide between two rows that are each other's nearest.
        return total.triu() + total.triu(1).T

    def squared_gaps(self) -> Floats:
        """The squared distances between all pairs of rows, `[n, n]`."""
        # Nearby rows cancel unless they are centred, and one huge row would carry their mean away from them all.
        typical = np.argsort(self.norms(), kind="stable")[(len(self) - 1) // 2]
        products = self.products(self.rows[int(typical)])
        squares = products.diagonal()
        gaps = (squares[:, None] + squares).sub_(products, alpha=2)
        return gaps.nan_to_num_(_LARGEST).clamp_(0, _LARGEST / (2 * len(self))).fill_diagonal_(0).numpy()

    def _around(self, centre: Tensor, columns: slice) -> Tensor:
        return self.rows[:, columns].to(torch.float64, copy=True).sub_(centre[columns].double())
