"""Joining, gathering and scattering."""

import itertools
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from fedkeel.kernels.graph.lowering.arithmetic import typed, where
from fedkeel.kernels.graph.lowering.registry import LOWERINGS, lowers, require
from fedkeel.kernels.graph.nodes import (
    Checked,
    Gathered,
    Node,
    Scalar,
    Updated,
    broadcast,
    concatenated,
)
from fedkeel.kernels.graph.views import View


@lowers("cat")
def _concatenate(out: Tensor, parts: Sequence[Node], dim: int = 0) -> Node:
    return concatenated([part for part in parts if part.size], dim, out.dtype)


@lowers("stack")
def _stack(out: Tensor, parts: Sequence[Node], dim: int = 0) -> Node:
    whole = View.whole(tuple(out.shape))
    blank: Node = Scalar(None, out.dtype, out.shape)
    return reduce(lambda found, i: Updated(found, whole.select(dim, i), parts[i]), range(len(parts)), blank)


@lowers("flip")
def _flip(out: Tensor, x: Node, dims: Sequence[int]) -> Node:
    return reduce(lambda node, axis: node.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1), dims, x)


@lowers("slice_backward")
def _slice_backward(out: Tensor, gradient: Node, _: Any, dim: int, start: int, end: int, step: int) -> Node:
    first = range(out.shape[dim])[start:end:step].start
    view = View.whole(tuple(out.shape)).narrow(dim, first, gradient.shape[dim], step)
    return Updated(Scalar(0, out.dtype, out.shape), view, gradient)


@lowers("select_backward")
def _select_backward(out: Tensor, gradient: Node, _: Any, dim: int, index: int) -> Node:
    view = View.whole(tuple(out.shape)).select(dim, index % out.shape[dim])
    return Updated(Scalar(0, out.dtype, out.shape), view, gradient)


def _along(x: Node, dim: int, index: Node) -> tuple[View, dict[int, Node]]:
    """As `torch.gather` indexes."""
    require(x.shape and x.size and len(index.shape) == len(x.shape))
    dim %= len(x.shape)
    view = View.of([(size, axis, int(axis != dim)) for axis, size in enumerate(index.shape)], [0] * len(x.shape))
    return view, {dim: Checked(index, x.shape[dim])}


def _indexed(x: Node, indices: Sequence[Node | None], wraps: bool) -> tuple[View, dict[int, Node]]:
    """As NumPy's advanced indexing does. With `wraps`, a negative index counts from the end."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(x.size and all(index.dtype in (torch.int64, torch.int32) for index in given.values()))
    checked = []
    for axis, index in given.items():
        size = x.shape[axis]
        checked.append(Checked(typed("{0} + ({0} < 0) * {1}", torch.int64, index, size) if wraps else index, size))
    checked_alike = broadcast(*checked)
    at = min(given) if max(given) - min(given) + 1 == len(given) else 0
    found = [(size, axis, 1) for axis, size in enumerate(x.shape) if axis not in given]
    inner = checked_alike[0].shape
    placed = [*[None] * at, *range(len(inner)), *[None] * (len(found) - at)]
    found[at:at] = [(size, 0, 0) for size in inner]
    view = View.of(found, [0] * len(x.shape))
    return view, {axis: index.arranged(placed, view.shape) for axis, index in zip(given, checked_alike, strict=True)}


def _rows_along(x: Node, dim: int, index: Node) -> tuple[View, dict[int, Node]]:
    require(x.shape and index.shape)
    return _indexed(x, [*itertools.repeat(None, dim % len(x.shape)), index], wraps=False)


@lowers("gather.default")
def _gather(out: Tensor, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    return Gathered(x, *_along(x, dim, index))


@lowers("index.Tensor", "_unsafe_index.Tensor")
def _index(out: Tensor, x: Node, indices: Sequence[Node | None]) -> Node:
    return Gathered(x, *_indexed(x, indices, wraps=True))


@lowers("index_select")
def _index_select(out: Tensor, x: Node, dim: int, index: Node) -> Node:
    return Gathered(x, *_rows_along(x, dim, index))


@lowers("embedding")
def _embedding(out: Tensor, weight: Node, index: Node, *_: Any) -> Node:
    return Gathered(weight, *_indexed(weight, [index], wraps=False))


def _scatter(adds: bool, out: Tensor, x: Node, dim: int, index: Node, source: Node | float) -> Node:
    view, indices = _along(x, dim, index)
    value = source if isinstance(source, Node) else Scalar(source, out.dtype, index.shape)
    require(len(value.shape) == len(index.shape) and not (adds and out.dtype == torch.bool))
    for axis, size in enumerate(index.shape):
        value = value.narrow(axis, 0, size)
    return Updated(x, view, value, adds, indices)


LOWERINGS |= {name: partial(_scatter, "add" in name) for name in ("scatter.src", "scatter.value", "scatter_add")}


@lowers("index_put", "_unsafe_index_put")
def _index_put(out: Tensor, x: Node, indices: Sequence[Node | None], value: Node, accumulate: bool = False) -> Node:
    if len(indices) == 1 and indices[0] is not None and indices[0].dtype == torch.bool:
        require(value.size == 1 and not accumulate)
        mask = indices[0].arranged([*range(len(indices[0].shape)), *[None] * (len(x.shape) - len(indices[0].shape))])
        return where(out, mask, value.arranged([]), x)
    view, places = _indexed(x, indices, wraps=True)
    require(len(value.shape) <= len(view.shape) and out.dtype != torch.bool)
    return Updated(x, view, value, accumulate, places)


@lowers("index_add")
def _index_add(out: Tensor, x: Node, dim: int, index: Node, source: Node, alpha: float = 1) -> Node:
    require(alpha == 1)
    view, indices = _rows_along(x, dim, index)
    return Updated(x, view, source, True, indices)
