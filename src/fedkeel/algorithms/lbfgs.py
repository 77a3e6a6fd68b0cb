"""L-BFGS for k problems at once, for ADMM's exact local solve."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

MEMORY = 10
_MOST_HALVINGS = 30
_SUFFICIENT_DECREASE = 1e-4


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def minimise(
    evaluate: Callable[[Tensor], tuple[Tensor, Tensor]], start: Tensor, tolerance: Tensor, iterations: int
) -> Tensor:
    """Each row's minimiser, to a gradient norm of `tolerance` `[k, 1]`. Rows do not affect one another.

    Args:
        evaluate: From points `[k, d]` to values `[k, 1]` and gradients `[k, d]`.
    """
    x, (value, gradient) = start, evaluate(start)
    rounding = 100 * torch.finfo(x.dtype).eps
    pairs: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=MEMORY)
    scale = 1 / gradient.norm(dim=1, keepdim=True).clamp(min=1)
    # A client whose gradient is not finite must say so, and not pass for one that has converged.
    x = torch.where(gradient.isfinite().all(1, keepdim=True), x, torch.nan)
    active = torch.ones_like(value, dtype=torch.bool)
    for _ in range(iterations):
        active &= gradient.norm(dim=1, keepdim=True) > tolerance
        if not active.any():
            break
        direction = -_inverse_hessian_times(gradient, pairs, scale)
        slope, length, searching = _dot(gradient, direction), active.to(x.dtype), active.clone()
        for _ in range(_MOST_HALVINGS):
            new_value, new_gradient = evaluate(x + length * direction)
            lower = new_value <= value + _SUFFICIENT_DECREASE * length * slope
            # Near the minimum, values differ by less than their rounding, and only slopes can be compared.
            level = (new_value - value).abs() <= rounding * value.abs()
            searching &= ~torch.where(level, _dot(new_gradient, direction) <= -0.8 * slope, lower)
            if not searching.any():
                break
            length = torch.where(searching, length / 2, length)
        active &= ~searching
        s, y = torch.where(active, length * direction, 0), torch.where(active, new_gradient - gradient, 0)
        x, value, gradient = x + s, torch.where(active, new_value, value), gradient + y
        curved = _dot(s, y) > rounding * s.norm(dim=1, keepdim=True) * y.norm(dim=1, keepdim=True)
        pairs.append((s, y, torch.where(curved, 1 / _dot(s, y), 0)))
        scale = torch.where(curved, _dot(s, y) / _dot(y, y), scale)
    return x


def _inverse_hessian_times(gradient: Tensor, pairs: deque[tuple[Tensor, Tensor, Tensor]], scale: Tensor) -> Tensor:
    """The two-loop recursion. A pair whose third entry is zero has no effect on its row."""
    q, alphas = gradient.clone(), []
    for s, y, inverse_curvature in reversed(pairs):
        alphas.append(inverse_curvature * _dot(s, q))
        q.addcmul_(alphas[-1], y, value=-1)
    q *= scale
    for (s, y, inverse_curvature), alpha in zip(pairs, reversed(alphas), strict=True):
        q.addcmul_(alpha - inverse_curvature * _dot(y, q), s)
    return q
