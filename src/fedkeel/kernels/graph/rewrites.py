"""Layers for which PyTorch calls one opaque operation, written again in operations that can be traced."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedkeel.core.dispatch import Operation
from fedkeel.kernels.dropout import KeyedStep

_LARGEST_PROBE = 1 << 22


def _lstm(function: Any, x: Tensor, state: Any, weights: Any, *settings: Any) -> Any:
    if isinstance(state, Tensor):
        return None
    has_bias, depth, dropout, training, both_ways, batch_first = settings
    x = x.transpose(0, 1) if batch_first else x
    directions = 1 + both_ways
    each = len(weights) // (depth * directions)
    last = []
    for layer in range(depth):
        x = torch.dropout(x, dropout, training) if layer and dropout else x
        outputs = []
        for backwards in range(directions):
            at = layer * directions + backwards
            own = list(weights[at * each : (at + 1) * each])
            bias = own.pop(2) + own.pop(2) if has_bias else None
            inputs = functional.linear(x, own[0], bias).unbind()
            hidden, cell = _lstm_steps(inputs[:: -1 if backwards else 1], state[0][at], state[1][at], *own[1:])
            outputs.append(torch.stack(hidden[:: -1 if backwards else 1]))
            last.append((hidden[-1], cell))
        x = torch.cat(outputs, 2) if both_ways else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *(torch.stack(part) for part in zip(*last, strict=True))


def _lstm_steps(
    inputs: Sequence[Tensor], hidden: Tensor, cell: Tensor, weight: Tensor, projection: Tensor | None = None
) -> tuple[list[Tensor], Tensor]:
    outputs = []
    for given in inputs:
        enter, forget, fresh, leave = (given + hidden @ weight.T).chunk(4, 1)
        cell = forget.sigmoid() * cell + enter.sigmoid() * fresh.tanh()
        hidden = leave.sigmoid() * cell.tanh()
        hidden = hidden if projection is None else hidden @ projection.T
        outputs.append(hidden)
    return outputs, cell


def _embedding(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs | {"sparse": False}) if kwargs.get("sparse") else None


def _one_hot(function: Any, labels: Tensor, num_classes: int = -1) -> Tensor | None:
    """PyTorch's own reads the labels' range, to check it."""
    if num_classes < 1:
        return None
    return labels.new_zeros(*labels.shape, num_classes).scatter(-1, labels.unsqueeze(-1), 1)


def _resample(function: Any, x: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor | None:
    """Average pooling and interpolation are linear along each side, so unit impulses show their weights."""
    if x is None or x.dim() < 3 or not x.is_floating_point():
        return None
    rank, sides = function.__name__[-2], x.shape[2:]
    if (rank.isdigit() and int(rank) != len(sides)) or math.prod(sides) * max(sides) > _LARGEST_PROBE:
        return None
    whole = function(x.new_ones(1, 1, *sides), *args, **kwargs)
    if whole.numel() == 1:
        return None
    for axis, size in enumerate(sides, 2):
        impulses = torch.eye(size, dtype=x.dtype).view(size, 1, *(size if a == axis else 1 for a in range(2, x.dim())))
        responses = function(impulses.expand(size, 1, *sides).contiguous(), *args, **kwargs).double()
        matrix = responses.movedim(axis, 0).flatten(2).sum(2)
        # Each side's sum includes the other sides' totals, which only the first may keep.
        matrix = matrix if axis == 2 else matrix / matrix.sum()
        taps = max(1, int((matrix != 0).sum(1).max()))
        places = matrix.abs().topk(taps, 1).indices
        weights = matrix.gather(1, places).to(x.dtype).view(-1, taps, *[1] * (x.dim() - 1 - axis))
        x = (x.index_select(axis, places.flatten()).unflatten(axis, (-1, taps)) * weights).sum(axis + 1)
    return x


REWRITES: dict[Any, Callable[..., Any]] = {torch.lstm: _lstm, functional.embedding: _embedding}
"""By one of PyTorch's functions, one that is given it and its arguments, and gives its result or else None."""
REWRITES |= dict.fromkeys(
    [getattr(functional, f"{kind}avg_pool{rank}d") for kind in ("", "adaptive_") for rank in (1, 2, 3)], _resample
)
REWRITES |= {functional.interpolate: _resample, functional.one_hot: _one_hot}


class Rewriting(KeyedStep):
    """A step that uses the rewrites."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in REWRITES and (result := REWRITES[function](function, *args, **kwargs or {})) is not None:
            return result
        return super().__torch_function__(function, types, args, kwargs)


def _attention_weights(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float) -> Tensor:
    scores = _product(query, key.mT) * scale
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    weights: Tensor = torch.ops.aten._safe_softmax(scores if mask is None else scores + mask, -1)
    return weights


def _product(a: Tensor, b: Tensor) -> Tensor:
    return torch.unflatten(torch.bmm(a.flatten(0, 1), b.flatten(0, 1)), 0, a.shape[:2])


def _attention(query: Tensor, key: Tensor, value: Tensor, _: float = 0, is_causal: bool = False, **more: Any) -> Any:
    if query.shape[:2] != key.shape[:2]:
        return NotImplemented
    weights = _attention_weights(
        query, key, is_causal, more.get("attn_mask"), more.get("scale") or key.shape[3] ** -0.5
    )
    return _product(weights, value), query.new_zeros(query.shape[:3])


def _attention_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **more: Any) -> Any:
    """The weights are the same nodes as in the forward pass, so they are computed once."""
    if query.shape[:2] != key.shape[:2]:
        return NotImplemented
    scale = more.get("scale") or key.shape[3] ** -0.5
    weights = _attention_weights(query, key, rest[-1], more.get("attn_mask"), scale)
    of_weights = _product(gradient, value.mT)
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * scale
    return _product(of_scores, key), _product(of_scores.mT, query), _product(weights.mT, gradient)


DECOMPOSITIONS: dict[Operation, Callable[..., Any]] = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
}
