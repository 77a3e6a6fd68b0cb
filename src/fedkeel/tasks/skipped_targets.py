"""The targets that a loss of the user's takes no account of, and which are therefore not scored.

This looks at the rows that are being scored, so it is no part of a run's set-up.
"""

import torch
from torch import Tensor

from fedkeel.tasks.loss_gradients import both_slopes, value_and_grad
from fedkeel.tasks.losses import Loss
from fedkeel.tasks.outputs import Outputs

_LEVEL = 0.37
"""An output that suits a loss of proportions too, and that few targets equal."""

_ERRORS = (0.1, 3.0), (-0.1, 0.0), (3.0, 0.0), (-3.0, 0.0)
"""For the targets in question and for the others. A loss may be flat for small errors, large ones or one sign."""

_MOST_PASSES = 3


class SkippedLabels:
    """The labels that a loss of the user's takes no account of, as cross-entropy does of its `ignore_index`."""

    def __init__(self, loss: Loss, outputs: Outputs) -> None:
        self._evaluate = value_and_grad(loss)
        self._outputs = outputs
        self._skips: dict[int, bool] = {}

    def _counted(self, outputs: Tensor, y: Tensor) -> set[int]:
        """The labels at whose positions the loss has a gradient, when all outputs are alike."""
        axis = self._outputs.class_axis
        has_classes = self._outputs.kind == "classes"
        level = 1 / outputs.shape[axis] if has_classes else 0.5
        if (found := self._evaluate(torch.full_like(outputs, level), y)) is None:
            return set()
        moves = found[1].any(axis) if has_classes else found[1].reshape(y.shape) != 0
        return {*y[moves].unique().tolist()}

    def _is_skipped(self, label: int, outputs: Tensor, y: Tensor) -> bool:
        """A loss may pick the hardest rows, so the label is tried both by itself and beside another."""
        other = 1 if label == 0 else 0
        pair = outputs[[0, 0]]
        alone = torch.full_like(y[[0, 0]], label)
        mixed = torch.stack([alone[0], torch.full_like(alone[0], other)])
        is_flat = self._counted(pair, mixed) == {other} and not self._counted(pair, alone)
        return is_flat and not (self._outputs.kind == "classes" and self._prefers_a_class(pair, alone))

    def _prefers_a_class(self, outputs: Tensor, y: Tensor) -> bool:
        """Equal outputs may be best for this label, as for the middle grade under a loss of the expected grade."""
        axis = self._outputs.class_axis
        classes = outputs.shape[axis]
        rising = torch.arange(1, classes + 1).to(outputs) * 2 / (classes * (classes + 1))
        uneven = rising.expand(outputs.movedim(axis, -1).shape).movedim(-1, axis)
        one, other = (self._evaluate(each.contiguous(), y) for each in (uneven, uneven.roll(1, axis)))
        return one is not None and other is not None and not torch.isclose(one[0], other[0], 1e-4, 1e-7)

    def among(self, outputs: Tensor, y: Tensor) -> list[int]:
        labels = y.unique().tolist()
        if unseen := [label for label in labels if label not in self._skips]:
            counted = self._counted(outputs, y)
            self._skips |= {label: label not in counted and self._is_skipped(label, outputs, y) for label in unseen}
        return [label for label in labels if self._skips[label]]


def skipped_quantities(loss: Loss, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Which targets the loss masks out, and of which that cannot be told. Of `outputs` only the form counts.

    A target counts if the loss has a gradient both in it and in its output. The second alone may come from a penalty
    on the outputs, but just as well from a target that the loss clips.
    """
    rows = len(y)
    shape = rows + 2, *outputs.shape[1:]
    # Beside two ordinary rows, a loss has something to average or compare however few of these count.
    ordinary = (0.3, 0.7) if y.is_floating_point() else (1, 2)
    y = torch.cat([y, *(torch.full_like(y[:1], value) for value in ordinary)])
    exact = y.to(outputs).nan_to_num(_LEVEL, _LEVEL, _LEVEL)
    none = torch.zeros_like(y[:rows], dtype=torch.bool)
    # Equal outputs give a penalty on their smoothness no gradient.
    if (first := both_slopes(loss, exact.new_full(shape, _LEVEL), y)) is None:
        return none, none
    # A loss that detaches or rounds its targets has no gradient in any.
    follows_targets = bool(first[1].any())

    def counts(slopes: tuple[Tensor, Tensor]) -> Tensor:
        return (slopes[0] != 0) & (slopes[1] != 0) if follows_targets else slopes[0] != 0

    def counted_among(asked: Tensor) -> Tensor:
        counted = torch.zeros_like(asked)
        for own, others in _ERRORS:
            if not (asked & ~counted).any():
                break
            # An error must not be lost in the rounding of a large target.
            errors = torch.where(asked & ~counted, own, others) * (1 + 1e-4 * exact.abs())
            if (found := both_slopes(loss, (exact + errors).to(outputs).reshape(shape), y)) is not None:
                counted |= asked & counts(found)
        return counted

    left = ~counts(first) & ~y.isnan()
    left[rows:] = False
    for _ in range(_MOST_PASSES):
        if not (counted := counted_among(left)).any():
            return left[:rows], (left & (first[0] != 0))[:rows]
        left &= ~counted
    # The loss picks a few targets each time, such as the hardest. A mask would take in an extreme value or 0.
    suspects = [left & (y == value) for value in (y[left].min(), y[left].max(), 0)] if left.any() else []
    is_masked = any(asked.any() and not counted_among(asked).any() for asked in suspects)
    return none, left[:rows] if is_masked else none
