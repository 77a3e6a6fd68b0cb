"""Sums, extremes, means and variances."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from fedkeel.kernels.graph.lowering.registry import LOWERINGS, lowers, require
from fedkeel.kernels.graph.nodes import (
    Node,
    Reduced,
    elementwise,
)


def _axes(x: Node, dim: int | Sequence[int] | None) -> frozenset[int]:
    require(x.size)
    listed = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return frozenset(axis % len(x.shape) for axis in listed if x.shape)


def _shaped(out: Tensor, node: Node, axes: frozenset[int]) -> Node:
    """Without the axes that were reduced, unless the operation keeps them."""
    return node if out.dim() == len(node.shape) else node.arranged([a for a in range(len(node.shape)) if a not in axes])


def _reduction(kind: str, out: Tensor, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
    axes = _axes(x, dim)
    return _shaped(out, Reduced(kind, x.to(out.dtype), axes), axes)


_REDUCTIONS = {"sum": "sum", "amax": "max", "amin": "min", "max.default": "max", "min.default": "min"}
LOWERINGS |= {name: partial(_reduction, kind) for name, kind in (_REDUCTIONS | {"all": "min"}).items()}
LOWERINGS |= dict.fromkeys(("any.default", "any.dim"), partial(_reduction, "max"))


def _mean_of(x: Node, axes: frozenset[int], correction: float = 0) -> Node:
    count = math.prod(x.shape[axis] for axis in axes)
    return elementwise("{0} / {1}", x.dtype, Reduced("sum", x, axes), max(count - correction, 0))


@lowers("mean")
def _mean(out: Tensor, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
    return _shaped(out, _mean_of(x.to(out.dtype), _axes(x, dim)), _axes(x, dim))


@lowers("var_mean.correction")
def _variance_and_mean(
    outs: Sequence[Tensor], x: Node, dim: Any = None, correction: float | None = None, keepdim: bool = False
) -> list[Node]:
    axes = _axes(x, dim)
    mean = _mean_of(x, axes)
    squares = elementwise("({0} - {1}) * ({0} - {1})", x.dtype, x, mean)
    variance = _mean_of(squares, axes, 1 if correction is None else correction)
    return [_shaped(outs[0], each, axes) for each in (variance, mean)]


@lowers("var.correction")
def _variance(out: Tensor, *args: Any, **kwargs: Any) -> Node:
    return _variance_and_mean([out], *args, **kwargs)[0]
