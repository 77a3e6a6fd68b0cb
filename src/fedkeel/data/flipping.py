"""The label-flipping attack's data: some clients' training labels, each shifted to the next class."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.arrays import Bools, Ints, Keys
from fedkeel.data.examples import AS_KEPT, Examples, Form, GivenLabels, TensorExamples
from fedkeel.data.federation import Federation


def _shifted(y: Tensor, flipped: Bools, classes: int) -> Tensor:
    """A negative label marks a position without a target, and stays."""
    rows = torch.from_numpy(flipped).to(y.device).view(-1, *[1] * (y.dim() - 1))
    return torch.where(rows & (y >= 0), (y + 1) % classes, y)


@dataclass(frozen=True)
class _Flipped(Examples):
    """For rows that are decoded or augmented as they are taken."""

    true: Examples
    flipped: Bools
    classes: int
    y: Tensor
    random: bool = False
    given: GivenLabels = AS_KEPT

    def take(self, rows: Ints, keys: Keys | None = None) -> tuple[Tensor, Tensor]:
        x, y = self.true.take(rows, keys)
        return x, _shifted(y, self.flipped[rows], self.classes)

    def to(self, form: Form) -> Examples:
        return replace(self, true=self.true.to(form))

    def fingerprint(self) -> bytes:
        return self.true.fingerprint()


def with_flipped_labels(federation: Federation, attackers: Bools, classes: int) -> Federation:
    train, true = federation.train, federation.train.examples
    flipped = np.zeros(len(true), np.bool_)
    flipped[train.rows[np.repeat(attackers, train.counts)]] = True
    y = _shifted(true.y, flipped, classes)
    examples = (
        replace(true, y=y)
        if isinstance(true, TensorExamples)
        else _Flipped(true, flipped, classes, y, true.random, true.given)
    )
    splits = {name: replace(s, examples=examples) for name, s in federation.splits.items() if s.examples is true}
    return replace(federation, **splits)  # type: ignore[arg-type]
