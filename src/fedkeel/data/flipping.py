"""The label-flipping attack's data: some clients' training labels, each shifted to the next class."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.arrays import Bools, Ints, Keys
from fedkeel.core.trees import Tree
from fedkeel.data.collating import LABELS, Collator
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
    is_plain: bool = True
    keywords: bool = False
    largest_batch: int | None = None
    collate: Collator | None = None

    def take(self, rows: Ints, keys: Keys | None = None) -> tuple[Tree, Tensor]:
        x, y = self.true.take(rows, keys)
        y = _shifted(y, self.flipped[rows], self.classes)
        if self.keywords:
            x = replace(x, content=x.content | {LABELS: y.view_as(x.content[LABELS])})
        return x, y

    def to(self, form: Form) -> Examples:
        return replace(self, true=self.true.to(form))

    def fingerprint(self) -> bytes:
        return self.true.fingerprint()


def with_flipped_labels(federation: Federation, attackers: Bools, classes: int) -> Federation:
    train, true = federation.train, federation.train.examples
    flipped = np.zeros(len(true), np.bool_)
    flipped[train.rows[np.repeat(attackers, train.counts)]] = True
    y = _shifted(true.y, flipped, classes)
    kept = "random", "given", "is_plain", "keywords", "largest_batch", "collate"
    same = {name: getattr(true, name) for name in kept}
    examples = replace(true, y=y) if isinstance(true, TensorExamples) else _Flipped(true, flipped, classes, y, **same)
    splits = {name: replace(s, examples=examples) for name, s in federation.splits.items() if s.examples is true}
    return replace(federation, **splits)  # type: ignore[arg-type]
