"""Matrix products, convolutions and max pooling."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from fedkeel.kernels.graph import convolution, pooling
from fedkeel.kernels.graph.convolution import INPUT, OUTPUT, WEIGHT
from fedkeel.kernels.graph.lowering.arithmetic import typed
from fedkeel.kernels.graph.lowering.registry import LOWERINGS, lowers, require
from fedkeel.kernels.graph.nodes import (
    Node,
    Reduced,
)
from fedkeel.kernels.graph.products import Product, ProductSum


def _multiplies(*nodes: Node) -> None:
    require(all(node.size and node.dtype == nodes[0].dtype and node.dtype.is_floating_point for node in nodes))


@lowers("mm.default")
def _matrix_product(out: Tensor, a: Node, b: Node) -> Node:
    _multiplies(a, b)
    return ProductSum(a, b)


@lowers("bmm.default")
def _batched_product(out: Tensor, a: Node, b: Node) -> Node:
    _multiplies(a, b)
    return Product(a, b)


@lowers("addmm.default")
def _linear(out: Tensor, bias: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Node:
    require(beta == alpha == 1)
    return typed("{0} + {1}", out.dtype, _matrix_product(out, a, b), bias)


def _geometry(shapes: Sequence[Sequence[int]], *settings: Any) -> tuple[convolution.Geometry, int, int]:
    """From the shapes of the layer's input, output and weight. Also the roles of the first two."""
    *moves, transposed, _, groups = settings
    source, result = (OUTPUT, INPUT) if transposed else (INPUT, OUTPUT)
    stride, padding, dilation = (pooling.per_axis(each, len(shapes[0]) - 2) for each in moves)
    ordered = tuple(shapes[source]), tuple(shapes[result]), tuple(shapes[2])
    return convolution.Geometry(ordered, stride, padding, dilation, groups), source, result


@lowers("convolution.default")
def _convolution(out: Tensor, x: Node, weight: Node, bias: Node | None, *settings: Any) -> Node:
    _multiplies(x, weight)
    geometry, source, result = _geometry([x.shape, out.shape, weight.shape], *settings)
    found = convolution.convolve(geometry, result, {source: x, WEIGHT: weight})
    return (
        found if bias is None else typed("{0} + {1}", out.dtype, found, bias.arranged([0, *[None] * (out.dim() - 2)]))
    )


@lowers("convolution_backward.default")
def _convolution_backward(outs: Any, gradient: Node, x: Node, weight: Node, _: Any, *settings: Any) -> list[Node]:
    _multiplies(x, weight)
    geometry, source, result = _geometry([x.shape, gradient.shape, weight.shape], *settings[:-1])
    return [
        convolution.convolve(geometry, source, {result: gradient, WEIGHT: weight}),
        convolution.convolve(geometry, WEIGHT, {result: gradient, source: x}),
        Reduced("sum", gradient, frozenset(range(len(x.shape))) - {1}).arranged([1]),
    ]


def _max_pool(rank: int, outs: Sequence[Tensor], x: Node, *settings: Any) -> list[Node]:
    window = pooling.Window.of(rank, x.shape, tuple(outs[0].shape), *settings)
    require(window.is_small and x.dtype.is_floating_point)
    return pooling.max_pool(window, x)


def _max_pool_backward(out: Tensor, gradient: Node, *others: Any) -> Node:
    require(isinstance(others[-1], pooling.Winners))
    return pooling.max_pool_backward(others[-1], gradient)


for _rank in 2, 3:
    LOWERINGS[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    LOWERINGS[f"max_pool{_rank}d_with_indices_backward"] = _max_pool_backward
