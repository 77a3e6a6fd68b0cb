"""Matrix products. Their operands are read through tables of offsets, so any view of an array is a matrix."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from fedkeel.kernels.graph.formulas import Expression
from fedkeel.kernels.graph.instructions import Instruction, Instructions
from fedkeel.kernels.graph.nodes import Node, concatenated
from fedkeel.kernels.graph.views import Array, Shape, order_of
from fedkeel.kernels.kernel import Unsupported

_ROWS_AT_ONCE = 96
"""As in `product.h`."""
_FEWEST_STRIPS_WORTH_A_COPY = 8
_WIDEST_UNPACKED_BYTES = 128
"""Rows that lie further apart would crowd each other out of the first-level cache."""


def _table(code: Instructions, shape: Shape, strides: Shape) -> Array:
    """The offset of each place along these axes, taken together."""

    def make() -> Array:
        offsets = np.zeros(1, np.int64)
        for size, stride in zip(shape, strides, strict=True):
            offsets = (offsets[:, None] + stride * np.arange(size)).ravel()
        if np.abs(offsets).max() >= 1 << 31:
            raise Unsupported("one of its tensors has more than two billion numbers")
        return Array.holding(torch.from_numpy(offsets.astype(np.int32)))

    return code.once(("table", shape, strides), make)


def _tables(code: Instructions, array: Array, axes: Sequence[int]) -> Array:
    return _table(code, tuple(array.shape[axis] for axis in axes), tuple(array.strides[axis] for axis in axes))


def in_strips(code: Instructions, value: Expression) -> Array:
    """`[groups, ..., columns]` as `[groups, ..., strips]`, each place being the start of two vectors of columns."""
    array = code.stored(value)
    return code.once(("strips", array), lambda: _in_strips(code, array))


def _in_strips(code: Instructions, array: Array) -> Array:
    width = 2 * code.vector_bytes // array.dtype.itemsize
    groups, *depths, columns = array.shape
    strips = -(-columns // width)
    shape = groups, *depths, strips
    nearest = min((abs(stride) for stride in array.strides[1:-1] if stride), default=0) * array.dtype.itemsize
    if array.strides[-1] == 1 and columns % (width // 2) == 0 and nearest <= _WIDEST_UNPACKED_BYTES:
        return Array(array.buffer, array.dtype, shape, (*array.strides[:-1], width), array.offset)
    inner = [axis + 1 for axis in order_of(array.strides[1:-1])]
    packed = Array.new((*shape, width), array.dtype, [0, len(shape) - 1, *inner, len(shape)])
    numbers = groups, math.prod(depths), columns, array.strides[0], array.strides[-1]
    operands = [packed, array, _tables(code, array, inner)]
    code.steps.append(Instruction("pack", operands, numbers, groups * strips, 2 * array.size))
    return packed.select(-1, 0)


def multiply(code: Instructions, out: Array, a: Array, b: Array) -> None:
    """`out[g, m..., n]` becomes the sum over k of `a[g, m..., k...] b[g, k..., n]`, where b is `in_strips`."""
    _emit(code, "product", out, a, b, b.shape[-1], b.strides[-1])


def multiply_channels(code: Instructions, out: Array, a: Array, b: Array) -> None:
    """The same for `a[g, m..., k..., n]`, with n innermost in the memory of all three."""
    _emit(code, "channel_product", out, a.select(-1, 0), b, 1, 0)


def _emit(code: Instructions, function: str, out: Array, a: Array, b: Array, strips: int, strip_step: int) -> None:
    free = len(out.shape) - 2
    rows = [axis + 1 for axis in order_of(out.strides[1:-1])]
    larger = a.strides[1 + free :] if a.distinct > b.distinct * out.shape[-1] // strips else b.strides[1:-1]
    depths = order_of(larger)
    tables = [
        _tables(code, out, rows),
        _tables(code, a, rows),
        _tables(code, a, [axis + 1 + free for axis in depths]),
        _tables(code, b, [axis + 1 for axis in depths]),
    ]
    count, depth = math.prod(out.shape[1:-1]), math.prod(b.shape[1:-1])
    has_adjacent_rows = [a.strides[axis] for axis in rows if a.shape[axis] > 1] == [1]
    copies_a = has_adjacent_rows and strips >= _FEWEST_STRIPS_WORTH_A_COPY and count >= _ROWS_AT_ONCE
    numbers = count, depth, out.shape[-1], strips, strip_step, out.strides[0], a.strides[0], b.strides[0], copies_a
    extent = out.shape[0] * -(-count // _ROWS_AT_ONCE) * strips
    code.steps.append(Instruction(function, [out, a, b, *tables], numbers, extent, out.size * (1 + depth // 2)))


class Product(Node):
    """`[groups, m, k]` times `[groups, k, n]`."""

    reads_arrays = True

    def __init__(self, a: Node, b: Node) -> None:
        super().__init__((*a.shape[:2], b.shape[2]), a.dtype, [a, b])

    def emit(self, code: Instructions, inputs: list[Expression]) -> Expression:
        out = Array.new(self.shape, self.dtype)
        multiply(code, out, code.stored(inputs[0]), in_strips(code, inputs[1]))
        return out


class ProductSum(Node):
    """A sum of products of matrices, which are its inputs in pairs.

    The gradient of a weight that a recurrent layer uses at every position is such a sum. It is one deep product.
    """

    def __init__(self, *factors: Node) -> None:
        super().__init__((factors[0].shape[0], factors[1].shape[1]), factors[0].dtype, factors)

    @property
    def is_shallow(self) -> bool:
        """Whether copying its last factors costs less than adding its result to another."""
        return self.inputs[-1].size + self.inputs[-2].size < 2 * self.size

    def as_one(self) -> Node:
        left, right = [each.arranged([1, 0]) for each in self.inputs[::2]], self.inputs[1::2]
        a, b = (parts[0] if len(parts) == 1 else _stacked(parts) for parts in (left, right))
        return Product(a.arranged([None, 1, 0]), b.arranged([None, 0, 1])).select(0, 0)


def _stacked(parts: list[Node]) -> Node:
    return concatenated(parts, 0, parts[0].dtype)
