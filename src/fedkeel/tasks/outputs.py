"""What a model's outputs stand for, which decides its scores and its predictions."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fedkeel.tasks.losses import BinaryCrossEntropy, CrossEntropy, Loss, RowLoss, classes_second

Kind = Literal["classes", "binary", "quantities", "other"]
Scale = Literal["logits", "probabilities", "scores"]

_NEVER = -1e9
"""The logit of an output that is no label's."""


def are_zeros_and_ones(y: Tensor) -> bool:
    """Whether all targets are 0 or 1, apart from those that are missing."""
    return bool(((y == 0) | (y == 1) | y.isnan()).all())


@dataclass(frozen=True)
class Outputs:
    """What a model's outputs stand for. With the kind `other` nothing is known, and only the loss is scored.

    Attributes:
        kind: With `classes` there is an output for each class, and with `binary` one for each yes or no.
        scale: Logits include log-probabilities. Plain `scores` say only that more is likelier.
        classes_last: The outputs are `[rows, ..., classes]`, and not `[rows, classes, ...]`.
        unused: The outputs that no label has, which are never predicted.
    """

    kind: Kind = "other"
    scale: Scale = "logits"
    classes_last: bool = False
    unused: tuple[int, ...] = ()

    @classmethod
    def for_loss(cls, loss: Loss) -> "Outputs":
        """The outputs that a built-in loss takes."""
        if isinstance(loss, CrossEntropy | BinaryCrossEntropy):
            return cls("classes" if isinstance(loss, CrossEntropy) else "binary")
        return cls("quantities" if isinstance(loss, RowLoss) else "other")

    @property
    def classifies(self) -> bool:
        return self.kind in ("classes", "binary")

    @property
    def class_axis(self) -> int:
        return -1 if self.classes_last else 1

    def logits(self, outputs: Tensor) -> Tensor:
        """Logits as `[rows, classes, ...]`, from outputs that have their classes second, or one for each yes or no."""
        if self.scale == "probabilities":
            chances = torch.stack([1 - outputs, outputs], 1) if self.kind == "binary" else outputs
            logits = chances.clamp(min=torch.finfo(chances.dtype).tiny).log()
        else:
            logits = torch.stack([torch.zeros_like(outputs), outputs], 1) if self.kind == "binary" else outputs
        unused = [label for label in self.unused if label < logits.shape[1]]
        return logits.index_fill(1, torch.tensor(unused, device=logits.device), _NEVER) if unused else logits

    def is_one_hot(self, outputs: Any, y: Tensor) -> bool:
        """Whether the targets have a number for each class, and not a label. Floats may be soft labels."""
        return self.kind == "classes" and (y.is_floating_point() or outputs.shape == y.shape)

    def channels(self, outputs: Any, y: Tensor) -> int:
        """How many masks of yes or no a row has, as `[rows, channels, height, width, ...]`."""
        return y.shape[1] if self.kind == "binary" and y.dim() > 3 and outputs.shape == y.shape else 1

    def classes(self, outputs: Any, y: Tensor) -> tuple[Tensor, Tensor] | None:
        """Logits as `[rows, classes, ...]` and labels as `[rows, ...]`, if the model is a classifier."""
        if not self.classifies:
            return None
        if self.kind == "binary":
            y = y.squeeze(1) if y.dim() > 1 else y
            labels = (y > 0.5).long().masked_fill_(y.isnan(), -1) if y.is_floating_point() else y
            return self.logits(outputs.reshape(y.shape)), labels
        labels = y.argmax(self.class_axis) if self.is_one_hot(outputs, y) else y
        outputs = outputs.movedim(-1, 1) if self.classes_last else outputs
        return self.logits(classes_second(outputs, labels)), labels
