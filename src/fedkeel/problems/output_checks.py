"""Working out what a model's outputs are, from how it ends and from what its loss does to made-up outputs.

No client's values take part. So every site comes to the same answer, and a private run may publish it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.options import OptionError
from fedkeel.kernels.losses import Loss, RowLoss
from fedkeel.models.spec import StatedOutputs
from fedkeel.problems.outputs import Outputs, Scale

Probe = Callable[[Tensor, Tensor], tuple[Tensor, Tensor] | None]
"""The loss and its gradient in the outputs, or None if it fails or is not finite."""

_RESHAPES = ("View", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Permute", "Transpose", "TBack", "Clone")
_KEEP_VALUES = (*_RESHAPES, "Alias", "UnsafeView", "ToCopy", "Clamp")
_RESCALE = (*_KEEP_VALUES, "AddBack", "SubBack", "MulBack", "DivBack", "Index", "Where", "MaskedFill")
_SOFTMAXES = "Softmax", "LogSoftmax", "Logsumexp"
_MOST_LABELS_TRIED = 6

_STATED = {
    "logits": Outputs("classes"),
    "probabilities": Outputs("classes", "probabilities"),
    "multilabel_logits": Outputs("binary"),
    "multilabel_probabilities": Outputs("binary", "probabilities"),
    "quantities": Outputs("quantities"),
    "other": Outputs(),
}


def prober(loss: Loss) -> Probe:
    def probe(outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor] | None:
        try:
            with torch.enable_grad():
                leaf = outputs.detach().clone().requires_grad_()
                value = loss(leaf.clone(), y.clone())
                (gradient,) = torch.autograd.grad(value, leaf, retain_graph=True)
        except Exception:
            return None
        return (value, gradient) if value.isfinite() and gradient.isfinite().all() else None

    return probe


def _sources(node: Any, through: tuple[str, ...]) -> Iterator[Any]:
    """The steps of autograd's graph behind this one, passing through those whose names start so."""
    if node is not None and node.name().startswith(through):
        for earlier, _ in node.next_functions:
            yield from _sources(earlier, through)
    elif node is not None:
        yield node


def _ends_in_sigmoid(outputs: Tensor) -> bool:
    return [node.name()[:7] for node in _sources(outputs.grad_fn, _KEEP_VALUES)] == ["Sigmoid"]


def _takes_softmax(value: Tensor, shape: torch.Size) -> bool:
    """Whether a loss applies a softmax to its outputs as they are, or shifted or scaled."""
    waiting, seen = [value.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    softmaxes = (node for node in seen if node.name().startswith(_SOFTMAXES))
    sources = (source for node in softmaxes for source in _sources(node.next_functions[0][0], _RESCALE))
    return any(hasattr(source, "variable") and source.variable.shape == shape for source in sources)


def _sums_to_one(values: Tensor, axis: int) -> bool:
    return bool((values >= 0).all() and ((values.sum(axis) - 1).abs() < 1e-4).all())


def _class_axes(outputs: Tensor, y: Tensor) -> list[int]:
    """Those along which the outputs could have their classes."""
    axes = [axis for axis in (1, -1)[: outputs.dim() - 1] if outputs.shape[axis] > 1]
    if y.is_floating_point():
        return axes if outputs.shape == y.shape else []
    return [axis for axis in axes if outputs.movedim(axis, -1).shape[:-1] == y.shape]


def _favours_labels(probe: Probe, outputs: Tensor, y: Tensor, axis: int) -> Tensor | None:
    """The loss at equal outputs, if a step on it raises a class's output most where that class is the label."""
    classes, positions = outputs.shape[axis], outputs.movedim(axis, -1).shape[:-1]
    tried = np.unique([*range(min(classes, _MOST_LABELS_TRIED - 1)), classes - 1])
    # In no order, so that a loss which pairs an output with the next position's label does not pass.
    labels = torch.from_numpy(streams.generator(0, "labels").permutation(np.resize(tried, positions.numel())))
    labels = targets = labels.view(positions).to(y.device)
    if y.is_floating_point():
        targets = torch.nn.functional.one_hot(labels, classes).movedim(-1, axis).to(y.dtype)
    if (found := probe(torch.full_like(outputs, 1 / classes), targets)) is None:
        return None
    slopes, labels = found[1].movedim(axis, -1).reshape(-1, classes), labels.flatten()
    # The loss may skip a label, such as that of padding.
    counted = torch.isin(labels, labels[slopes.any(1)])
    gaps = [
        slopes[counted & (labels != label), label].min() - slopes[labels == label, label].max()
        for label in labels[counted].unique().tolist()
        if (counted & (labels != label)).any()
    ]
    return found[0] if gaps and min(gaps) >= 0 and max(gaps) > 0 else None


def class_scale(outputs: Tensor, axis: int) -> Scale | None:
    """If the outputs themselves show it."""
    if _sums_to_one(outputs, axis) and not _ends_in_sigmoid(outputs):
        return "probabilities"
    return "logits" if _sums_to_one(outputs.exp(), axis) else None


def _as_classes(probe: Probe, outputs: Tensor, y: Tensor) -> Outputs | None:
    for axis in _class_axes(outputs, y):
        if (value := _favours_labels(probe, outputs, y, axis)) is None:
            continue
        scale = class_scale(outputs, axis) or ("logits" if _takes_softmax(value, outputs.shape) else None)
        # A row of floats may as well hold several labels, or quantities.
        if scale is not None or not y.is_floating_point():
            return Outputs("classes", scale or "scores", axis == -1)
    return None


def _as_binary(probe: Probe, outputs: Tensor, y: Tensor) -> Outputs | None:
    labels = torch.from_numpy(streams.generator(0, "labels").permutation(y.numel()) % 2).view(y.shape).to(y)
    towards = (2 * labels - 1).reshape(outputs.shape)

    def pushes(level: float) -> Tensor | None:
        """How hard a step moves each output towards its label, when all are at this level."""
        found = probe(torch.full_like(outputs, level), labels)
        return None if found is None else -found[1] * towards

    def all_pushed(*levels: float) -> bool:
        return all((found := pushes(level)) is not None and bool((found > 0).all()) for level in levels)

    low, middle, high = pushes(-3.0), pushes(0.0), pushes(3.0)
    is_bounded = all(found is None or not found.any() for found in (low, high))
    if all_pushed(0.1, 0.5, 0.9) and (is_bounded or _ends_in_sigmoid(outputs)):
        return Outputs("binary", "probabilities")
    # A loss that only ranks the rows is the same at any level, and so has no threshold.
    if low is None or middle is None or high is None or torch.allclose(low, high) or not all_pushed(0.0):
        return None
    if all_pushed(-3.0, 3.0):
        return Outputs("binary")
    return Outputs("binary", "scores") if (low >= 0).all() and (high >= 0).all() else None


def _as_quantities(probe: Probe, outputs: Tensor, y: Tensor) -> Outputs | None:
    """They are if the loss is least where they equal the targets."""
    drawn = torch.from_numpy(streams.generator(0, "targets").uniform(0.2, 0.8, y.shape)).to(outputs.dtype)
    targets = (drawn if y.is_floating_point() else 1 + 5 * drawn).to(y)
    best = targets.reshape(outputs.shape).to(outputs.dtype)

    def losses(*changed: Tensor) -> list[float]:
        return [
            float("inf") if (found := probe(each, targets)) is None else float(found[0].detach()) for each in changed
        ]

    (least,), near = losses(best), losses(best - 0.05, best + 0.05, best * 0.9, best * 1.1)
    far = losses(best - 3, best + 3, best * 10)
    return Outputs("quantities") if min(near) >= least - 1e-6 and min(far) > least + 1e-6 else None


def _as_stated(stated: StatedOutputs, outputs: Any, y: Tensor) -> Outputs:
    wanted = _STATED[stated]
    if isinstance(outputs, Tensor) and outputs.dim():
        is_one_each, axes = outputs.numel() == y.numel(), _class_axes(outputs, y)
        if wanted.kind == "classes" and axes:
            return replace(wanted, classes_last=axes[0] == -1)
        if is_one_each:
            return replace(wanted, kind="binary") if wanted.kind == "classes" else wanted
    if wanted.kind == "other":
        return wanted
    found = f"shape {list(outputs.shape[1:])}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
    raise OptionError(
        f'model.outputs = "{stated}"',
        f"does not fit: for a row the model gives {found}, and the target has shape {list(y.shape[1:])}.",
    )


def work_out(loss: Loss, outputs: Any, y: Tensor, stated: StatedOutputs | None) -> Outputs:
    """`outputs` are the model's in evaluation mode, with their graph. Of `y` only the shape and type count."""
    if stated is not None:
        return _as_stated(stated, outputs, y)
    if not isinstance(outputs, Tensor) or not outputs.is_floating_point() or outputs.shape[:1] != y.shape[:1]:
        return Outputs()
    if not isinstance(loss, RowLoss):
        probe, is_one_each = prober(loss), outputs.numel() == y.numel()
        checks = (_as_classes, _as_binary, _as_quantities) if is_one_each else (_as_classes,)
        return next(filter(None, (check(probe, outputs, y) for check in checks)), Outputs())
    # A softmax or sigmoid that the loss will apply again is a mistake, but it does show what the outputs are.
    usual = Outputs.for_loss(loss)
    if usual.kind == "classes" and (axes := _class_axes(outputs, y)):
        return replace(usual, scale=class_scale(outputs, axes[0]) or "logits")
    return replace(usual, scale="probabilities") if usual.kind == "binary" and _ends_in_sigmoid(outputs) else usual


class SkippedLabels:
    """The labels that a loss of the user's takes no account of, as cross-entropy does of its `ignore_index`."""

    def __init__(self, loss: Loss, outputs: Outputs) -> None:
        self._probe, self._outputs = prober(loss), outputs
        self._skips: dict[int, bool] = {}

    def _counted(self, outputs: Tensor, y: Tensor) -> set[int]:
        """The labels at whose positions the loss has a gradient, when all outputs are alike."""
        axis, has_classes = -1 if self._outputs.classes_last else 1, self._outputs.kind == "classes"
        if (found := self._probe(torch.full_like(outputs, 1 / outputs.shape[axis] if has_classes else 0.5), y)) is None:
            return set()
        moves = found[1].any(axis) if has_classes else found[1].reshape(y.shape) != 0
        return {*y[moves].unique().tolist()}

    def _is_skipped(self, label: int, outputs: Tensor, y: Tensor) -> bool:
        """A loss may pick the hardest rows, so the label is tried both by itself and beside another."""
        pair, alone = outputs[[0, 0]], torch.full_like(y[[0, 0]], label)
        mixed = torch.stack([alone[0], torch.full_like(alone[0], int(label == 0))])
        return self._counted(pair, mixed) == {int(label == 0)} and not self._counted(pair, alone)

    def among(self, outputs: Tensor, y: Tensor) -> list[int]:
        labels = y.unique().tolist()
        if unseen := [label for label in labels if label not in self._skips]:
            counted = self._counted(outputs, y)
            self._skips |= {label: label not in counted and self._is_skipped(label, outputs, y) for label in unseen}
        return [label for label in labels if self._skips[label]]
