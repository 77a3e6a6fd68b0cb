"""What is trained, as immutable parts: the clients, the model, a trainer and an evaluator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fedkeel.core import streams
from fedkeel.core.arrays import Floats, Ints, Keys
from fedkeel.core.evaluation import Metric
from fedkeel.core.model import ModelInfo
from fedkeel.core.training import Trainer

if TYPE_CHECKING:
    from fedkeel.problems.supervised import Supervised


@dataclass(frozen=True)
class Participants:
    """All that a server knows of the clients before the first round. Every array has an entry for each.

    Attributes:
        rows: How many training rows each holds.
        mass: Their weights in the global objective, in any unit.
    """

    ids: Sequence[str]
    rows: Ints
    mass: Floats
    steps_per_epoch: Ints

    @classmethod
    def by_rows(cls, ids: Sequence[str], rows: Ints, steps_per_epoch: Ints) -> "Participants":
        return cls(ids, rows, rows.astype(np.float64), steps_per_epoch)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def keys(self) -> Keys:
        """A hash of each id, so that a client's randomness does not depend on its position."""
        return np.array([streams.text_key(name) for name in self.ids], np.uint64)

    def names(self, positions: Ints) -> list[str]:
        return [self.ids[client] for client in positions.tolist()]


@dataclass(frozen=True, kw_only=True)
class ProblemInfo:
    """The parts that a run needs wherever the data is.

    Attributes:
        kernel: Which way of training was chosen and why, in words.
        fingerprint: Computes hashes of the data and of the initial model.
        supervised: The module with its loss and rows, if it predicts targets and the rows are here.
    """

    clients: Participants
    model: ModelInfo
    kernel: str
    fingerprint: Callable[[], dict[str, str]]
    supervised: "Supervised | None" = None


@dataclass(frozen=True, kw_only=True)
class Problem(ProblemInfo):
    """Clients whose data is in this process, each with its own objective over the same d numbers."""

    trainer: Trainer
    evaluator: Metric
