"""One model's score on one client's validation rows, with as little work as choosing among peers needs."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedkeel.metrics.classification import mask_counts, mean_overlap
from fedkeel.tasks.losses import Loss, RowLoss
from fedkeel.tasks.outputs import Outputs, are_zeros_and_ones

_MOST_ROWS_FOR_SKILL = 4096
_MOST_LOGITS_KEPT = 1 << 20


def _are_labels(y: Tensor, classes: int) -> bool:
    return are_zeros_and_ones(y) if y.is_floating_point() else bool((y < classes).all())


def _by_position(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """As rows that can be joined whatever a batch's length, and only a few if the classes are a vocabulary."""
    places = (labels >= 0).nonzero()
    at = places[:: 1 + len(places) * logits.shape[1] // _MOST_LOGITS_KEPT].unbind(1)
    return logits.movedim(1, -1)[at], labels[at]


class RunningScore:
    """A model's loss and score on the chunks of rows that have been added."""

    def __init__(self, loss: Loss, outputs: Outputs | None = None) -> None:
        self._loss_of = loss
        self._outputs = outputs or Outputs.for_loss(loss)
        self._rows = self._right = self._labelled = 0
        self._loss_sum = 0.0
        self.losses: Tensor | None = None
        self.classes = 0
        self._overlap: Any = 0
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def add(self, outputs: Any, y: Any, structured_rows: int | None = None) -> None:
        """`structured_rows` counts the rows of a batch that is not two plain tensors."""
        rows = len(y) if structured_rows is None else structured_rows
        self._rows += rows
        if isinstance(self._loss_of, RowLoss):
            losses = self._loss_of.rows(outputs, y)
            self.losses = losses if self.losses is None else torch.cat([self.losses, losses])
            self._loss_sum += float(losses.sum())
        else:
            self._loss_sum += float(self._loss_of(outputs, y)) * rows
        outputs, y = self._outputs.logits_and_labels(outputs, y)
        classified = self._outputs.classes(outputs, y)
        takes_labels = isinstance(self._loss_of, RowLoss) and self._outputs.kind == "classes"
        if classified is None or not (takes_labels or _are_labels(y, classified[0].shape[1])):
            if isinstance(outputs, Tensor) and isinstance(y, Tensor) and outputs.numel() == y.numel():
                shape = (rows, -1) if structured_rows is None else (-1, 1)
                self._pairs.append((outputs.reshape(shape), y.reshape(shape)))
            return
        logits, labels = classified
        self._pairs.append(classified if structured_rows is None else _by_position(logits, labels))
        classes = self.classes = logits.shape[1]
        guesses = logits.max(1).indices.cpu().numpy()
        true = labels.cpu().numpy()
        counted = true >= 0
        self._right += int(np.count_nonzero(guesses == true))
        self._labelled += int(np.count_nonzero(counted))
        if (channels := self._outputs.channels(outputs, y)) > 1:
            self._overlap += mask_counts(true, guesses, classes, channels).sum(0)
        elif true.ndim > 2:
            confusion = np.bincount((true * classes + guesses)[counted], minlength=classes**2).reshape(classes, classes)
            self._overlap += np.stack([2 * confusion.diagonal(), confusion.sum(0) + confusion.sum(1)])[:, 1:]

    @property
    def loss(self) -> float:
        return self._loss_sum / self._rows if self._rows else math.nan

    @property
    def score(self) -> float:
        if not math.isfinite(self.loss):
            return math.nan
        if self._labelled:
            return mean_overlap(self._overlap) if np.ndim(self._overlap) else self._right / self._labelled
        return -math.log(max(self.loss, 1e-30))

    def skill(self) -> float:
        """The correlation of each output with its target, averaged by the targets' spreads. 0 if none varies."""
        if not self._pairs:
            return 0.0
        outputs, targets = (torch.cat(side) for side in zip(*self._pairs, strict=True))
        if self._labelled:
            at = (targets.flatten() >= 0).nonzero()[:, 0]
            at = at[:: len(at) // _MOST_ROWS_FOR_SKILL | 1]
            outputs = outputs.movedim(1, -1).flatten(0, -2)[at].log_softmax(1)
            targets = functional.one_hot(targets.flatten()[at], outputs.shape[1])
        outputs, targets = (side.to(outputs) - side.to(outputs).mean(0) for side in (outputs, targets))
        skill = (functional.normalize(outputs, dim=0) * targets).sum() / targets.norm(dim=0).sum()
        return float(skill.nan_to_num(0, 0, 0))


def coverage(labels: Tensor, classes: int) -> float:
    """The share of the classes that have at least a quarter of the rows that an even spread would give them."""
    if not classes or labels.numel() > len(labels):
        return 1.0
    counts = (labels.flatten() + 0.5).long().clamp(0, classes - 1).bincount(minlength=classes)
    return float((4 * classes * counts >= len(labels)).float().mean())
