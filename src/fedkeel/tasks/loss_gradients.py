"""Trying a loss of the user's on outputs that no model gave."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.dispatch import Operation, ThreadMode
from fedkeel.tasks.losses import Loss

ValueAndGrad = Callable[[Tensor, Tensor], tuple[Tensor, Tensor] | None]
"""The loss and its gradient in the outputs, or None if it fails or is not finite."""

_SOFTMAXES = "_softmax", "_log_softmax", "logsumexp"
_SIGMOIDS = "sigmoid", "log_sigmoid_forward", "softplus", "binary_cross_entropy_with_logits", "soft_margin_loss"


def value_and_grad(loss: Loss) -> ValueAndGrad:
    def evaluate(outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor] | None:
        try:
            with torch.enable_grad():
                leaf = outputs.detach().clone().requires_grad_()
                value = loss(leaf.clone(), y.clone())
                (gradient,) = torch.autograd.grad(value, leaf, retain_graph=True)
        except Exception:
            return None
        return (value, gradient) if value.isfinite() and gradient.isfinite().all() else None

    return evaluate


def both_slopes(loss: Loss, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor] | None:
    """The gradient in the outputs and that in the targets, which may be all 0. None if the loss fails or is not finite.

    Both have the targets' shape. A NaN, which is what masking leaves of a missing target's gradient, becomes 0.
    """
    for differentiable in (True, False):
        try:
            with torch.enable_grad():
                leaves = [outputs.detach().clone().requires_grad_()]
                if differentiable:
                    leaves.append((y if y.is_floating_point() else y.to(outputs)).detach().clone().requires_grad_())
                value = loss(leaves[0].clone(), (leaves[1] if differentiable else y).clone())
                found = torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)
        except Exception:
            continue
        slopes = [slope.nan_to_num(0).reshape(y.shape) for slope in found]
        return (slopes[0], slopes[1] if differentiable else torch.zeros_like(slopes[0])) if value.isfinite() else None
    return None


class _Squashed(ThreadMode):
    """Notes what each softmax and sigmoid is given, with a softmax's axis."""

    def __init__(self) -> None:
        super().__init__()
        self.given: list[tuple[Tensor, Any]] = []
        self._powers: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(
        self, operation: Operation, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = operation.overloadpacket.__name__.removesuffix("_")
        if name in (*_SOFTMAXES, *_SIGMOIDS):
            beta = args[1] if name == "softplus" and len(args) > 1 else 1
            self.given.append((args[0] * beta, args[1] if name in _SOFTMAXES else None))
        elif name == "logaddexp":
            self.given.append((args[0] - args[1], None))
        elif name == "log1p" or (name == "add" and isinstance(args[1], int | float) and args[1] == 1):
            # One plus an exponential is a sigmoid or its logarithm, written out.
            self.given += [(exponent, None) for exponent, power in self._powers if power is args[0]]
        result = operation(*args, **kwargs or {})
        if name == "exp":
            self._powers.append((args[0].clone(), result))
        return result


def keeps_scale(loss: Loss, outputs: Tensor, y: Tensor) -> bool:
    """Whether some softmax or sigmoid in the loss gets the outputs as they are, or shifted, and not multiplied."""
    step = 0.5
    raised = torch.from_numpy(streams.generator(0, "raised").random(outputs.shape) < 0.5).to(outputs)
    runs = []
    for tried in (torch.full_like(outputs, 0.25), 0.25 + step * raised):
        try:
            with _Squashed() as seen, torch.no_grad():
                loss(tried, y.clone())
        except Exception:
            return False
        runs.append(seen.given)
    tolerance = max(1e-3, 8 * torch.finfo(outputs.dtype).eps)
    for (before, axis), (after, _) in zip(*runs, strict=False):
        if before.shape == after.shape and before.numel():
            moved = (after - before).nan_to_num(0)
            # To a softmax only the differences within a row matter.
            sizes = (moved.abs() if axis is None else moved.amax(axis) - moved.amin(axis)) / step
            same = (sizes - 1).abs() < tolerance
            if same.any() and (same | (sizes < tolerance)).all():
                return True
    return False
