"""Whether a compiled step may take a short batch with padding.

A trial cannot tell: a module may mix rows only where values are missing, or only at some random draws. So this follows
from the graph which numbers could depend on the padding, whatever their values.
"""

from fractions import Fraction
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.dispatch import Operation, PrivateGenerator, ThreadMode
from fedkeel.kernels.dropout import KeyedStep
from fedkeel.kernels.graph.calls import Call, Result
from fedkeel.kernels.graph.convolution import WEIGHT, ConvolutionPass
from fedkeel.kernels.graph.nodes import Checked, Elementwise, Gathered, Mask, Merged, Node, Reduced, Updated, Viewed
from fedkeel.kernels.graph.products import Product, ProductSum
from fedkeel.kernels.graph.tracing import Graph
from fedkeel.kernels.graph.views import Array, View
from fedkeel.kernels.network import Network
from fedkeel.kernels.watching import BY_LAYOUT

_CUTTING = "slice", "select", "split", "unfold"


def reads_padding(graph: Graph, rows: int, size: int) -> bool:
    """Whether the first `size` rows' losses, a buffer or a condition could depend on the later rows."""
    if graph.row_losses is None:
        return True
    real = Fraction(size, rows)
    marks = {node: _past(node.shape, 0, real) for node in graph.batch}
    checked = [*(node for _, node in graph.buffers), *graph.conditions]
    waiting = [graph.row_losses, *checked]
    while waiting:
        if missing := [each for each in waiting[-1].inputs if each not in marks]:
            waiting += missing
        elif (node := waiting.pop()) not in marks:
            marks[node] = _marks(node, [marks[each] for each in node.inputs], real).expand(node.shape)
    return bool(marks[graph.row_losses][:size].any() or any(marks[node].any() for node in checked))


def _past(shape: tuple[int, ...], axis: int, real: Fraction) -> Tensor:
    found = torch.ones(shape, dtype=torch.bool)
    found.narrow(axis, 0, int(shape[axis] * real)).fill_(False)
    return found


def _viewed(marks: Tensor, view: View) -> Tensor:
    """With an axis that runs backwards turned round."""
    array = Array.holding(marks).viewed(view)
    first = array.offset + sum(
        (size - 1) * min(stride, 0) for size, stride in zip(array.shape, array.strides, strict=True)
    )
    return marks.as_strided(array.shape, [*map(abs, array.strides)], int(marks.storage_offset()) + first)


def _backwards(view: View) -> list[int]:
    return [axis for axis, step in enumerate(view.steps) if step < 0]


def _any(marks: Tensor, *axes: int) -> Tensor:
    return marks.any(axes, keepdim=True) if axes else marks


def _marks(node: Node, inputs: list[Tensor], real: Fraction) -> Tensor:
    """Which of a node's numbers could depend on the padding, given the same for its inputs."""
    anywhere = torch.tensor(any(map(torch.any, inputs)))
    match node:
        case Mask():
            # Its numbers are drawn in order, so only the first are those of a shorter batch.
            return _past((node.size,), 0, real).view(node.shape)
        case Call() if node.batch_axis is not None:
            return _past(node.shape, node.batch_axis, real)
        case Call():
            return anywhere | node.draws
        case Result():
            return inputs[0] if node.shape == inputs[0].shape else anywhere
        case _ if not anywhere:
            return anywhere
        case Viewed():
            found = _viewed(inputs[0], node.view)
            return found.flip(_backwards(node.view)) if _backwards(node.view) else found
        case Merged():
            return inputs[0].reshape(node.shape)
        case Elementwise() | Checked():
            return reduce(torch.logical_or, inputs)
        case Reduced():
            return _any(inputs[0], *node.axes)
        case Product() | ProductSum():
            return reduce(torch.logical_or, (_any(each, -1 - i % 2) for i, each in enumerate(inputs)))
        case ConvolutionPass() if node.result != WEIGHT:
            return _any(inputs[0], 0, *range(2, len(node.shape))) | inputs[1].any()
        case Gathered():
            source = _any(inputs[0], *node.axes).expand(inputs[0].shape)
            return reduce(torch.logical_or, inputs[1:], _viewed(source, node.view))
        case Updated() if not _backwards(node.view):
            base, written = inputs[0].clone(memory_format=torch.contiguous_format), reduce(torch.logical_or, inputs[1:])
            # An indexed value may land anywhere along the indexed axes.
            landed = torch.zeros_like(base)
            indexed = [axis for axis, step in enumerate(node.view.steps) if not step]
            target = _viewed(landed, node.view)[tuple(slice(None if step else 1) for step in node.view.steps)]
            target |= _any(written, *indexed)
            return base | _any(landed, *node.axes)
    return anywhere


class _Numbers(ThreadMode):
    """Each operation with the single numbers that it was given. Lists are shapes, and may follow the batch."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Operation, str]] = []

    def __torch_dispatch__(
        self, operation: Operation, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        given, name = [*args, *(kwargs or {}).values()], operation.__name__
        if name.startswith("lift_fresh"):
            self.calls.append((operation, repr(args[0].tolist())))
        elif name.startswith(_CUTTING) or not (operation.is_view or operation in BY_LAYOUT):
            # Its fourth argument is the number of rows.
            given = given[4:] if name.startswith("native_group_norm") else given
            numbers = [each for each in given if isinstance(each, int | float)]
            # Whether a bias is added apart from its product is a matter of layout too.
            if numbers or operation is not torch.ops.aten.add.Tensor:
                self.calls.append((operation, repr(numbers)))
        return operation(*args, **kwargs or {})


def calls_at(network: Network, rows: int) -> list[tuple[Operation, str]]:
    """They differ between two sizes of batch if the module's Python computes with the size, or branches on it."""
    replica, (x, _) = network.new_replica(training=True), network.sample(rows)
    with torch.no_grad(), PrivateGenerator(0), _Numbers() as numbers, _Unmasked(streams.derive(0), 0):
        replica(x)
    return numbers.calls


class _Unmasked(KeyedStep):
    def mask(self, shape: tuple[int, ...], p: float, like: Tensor) -> Tensor:
        return like.new_full(shape, p)
