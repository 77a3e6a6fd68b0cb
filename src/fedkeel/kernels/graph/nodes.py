"""The graph of a step. A node is a tensor's value, which never changes, and has no layout until it is scheduled."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import ClassVar

import torch

from fedkeel.kernels.graph.formulas import C_TYPES, LOOKUP, UNDEFINED, Expression, Formula, literal, natural_order
from fedkeel.kernels.graph.instructions import FAULT, KEY, Instruction, Instructions, given, order_around
from fedkeel.kernels.graph.views import Array, Shape, View, Viewable
from fedkeel.kernels.kernel import Unsupported

_serials = itertools.count()


class Node(Viewable["Node"]):
    """Nodes of one class with equal inputs and options have equal values.

    Attributes:
        is_constant: It is the same at every step.
        reads_arrays: It cannot take its inputs as formulas.
    """

    reads_arrays: ClassVar[bool] = False

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, inputs: Sequence["Node"], *options: Hashable) -> None:
        if dtype not in C_TYPES:
            raise Unsupported(f"it computes in {dtype}")
        self.shape, self.dtype, self.inputs, self.options = tuple(shape), dtype, list(inputs), options
        self.serial = next(_serials)
        self.is_constant: bool = all(each.is_constant for each in inputs)

    def emit(self, code: Instructions, inputs: list[Expression]) -> Expression:
        """Its value, after any instructions that this needs."""
        raise NotImplementedError

    def viewed(self, view: View) -> "Node":
        return self if view == View.whole(self.shape) else Viewed(self, view)

    def to(self, dtype: torch.dtype) -> "Node":
        return self if dtype == self.dtype else elementwise("{0} != 0" if dtype == torch.bool else "{0}", dtype, self)


class Scalar(Node):
    """One number in every place. None stands for memory that has not been written."""

    def __init__(self, value: float | None, dtype: torch.dtype, shape: Sequence[int] = ()) -> None:
        self.value = value
        self._text = UNDEFINED if value is None else literal(value, dtype)
        super().__init__(shape, dtype, [], self._text)

    def viewed(self, view: View) -> Node:
        return Scalar(self.value, self.dtype, view.shape)

    def emit(self, code: Instructions, inputs: list[Expression]) -> Expression:
        return Formula(self._text, (), self.shape, self.dtype)


class Stored(Node):
    """A constant, or something that a step is given. Until scheduling, a weight's layout may still be changed."""

    def __init__(self, array: Array) -> None:
        super().__init__(array.shape, array.dtype, [], array)
        self.array = array
        self.is_constant = array.buffer.constant is not None

    def emit(self, code: Instructions, inputs: list[Expression]) -> Expression:
        return self.array


def constant(tensor: torch.Tensor) -> Node:
    return Stored(Array.holding(tensor))


class Viewed(Node):
    def __init__(self, source: Node, view: View) -> None:
        super().__init__(view.shape, source.dtype, [source], view)
        self.view = view

    def viewed(self, view: View) -> Node:
        return self.inputs[0].viewed(self.view.viewed(view))

    def emit(self, code: Instructions, inputs: list[Expression]) -> Expression:
        (source,) = inputs
        is_repeated = self.size > source.size and isinstance(source, Formula) and bool(source.operands)
        return (code.copy(source) if is_repeated else source).viewed(self.view)


class Merged(Node):
    """Each group of so many neighbouring axes becomes one, which takes a copy if they are not so in memory."""

    def __init__(self, source: Node, groups: Shape) -> None:
        sizes = iter(source.shape)
        super().__init__(
            [math.prod(itertools.islice(sizes, count)) for count in groups], source.dtype, [source], groups
        )
        self._groups = groups

    def emit(self, code: Instructions, inputs: list[Expression]) -> Expression:
        (source,) = inputs
        if isinstance(source, Array):
            return self._merged(code, source)
        # A small operand that is broadcast along only a part of a group is cheap to write out.
        unfit = [array for array in source.arrays if array.merged(self._groups) is None]
        if all(self._spread(array).size < source.size and not source.looks_up for array in unfit):
            return source.rebuilt(lambda array: self._merged(code, array), self.shape)
        return self._copied(code, source)

    def _spread(self, array: Array) -> Array:
        """Without the groups along which it does not vary."""
        first = 0
        for count in self._groups:
            for axis in () if any(array.strides[first : first + count]) else range(first, first + count):
                array = array.narrow(axis, 0, 1)
            first += count
        return array

    def _merged(self, code: Instructions, array: Array) -> Array:
        return array.merged(self._groups) or self._copied(code, self._spread(array)).expand(self.shape)

    def _copied(self, code: Instructions, value: Expression) -> Array:
        """Each group goes where its innermost axis was."""
        rank = {axis: position for position, axis in enumerate(natural_order(value))}
        ends = list(itertools.accumulate(self._groups))
        groups = [range(end - count, end) for end, count in zip(ends, self._groups, strict=True)]
        order = sorted(range(len(groups)), key=lambda group: max(rank[axis] for axis in groups[group]))
        copied = code.copy(value, [axis for group in order for axis in groups[group]])
        shape = tuple(math.prod(value.shape[axis] for axis in group) for group in groups)
        return Array(copied.buffer, copied.dtype, shape, Array.new(shape, copied.dtype, order).strides)


class Elementwise(Node):
    def __init__(self, template: str, dtype: torch.dtype, inputs: Sequence[Node]) -> None:
        super().__init__(inputs[0].shape, dtype, inputs, template)
        self._template = template

    def emit(self, code: Instructions, inputs: list[Expression]) -> Expression:
        return Formula(self._template, tuple(inputs), self.shape, self.dtype)


def broadcast(*nodes: Node) -> list[Node]:
    sides = itertools.zip_longest(*(reversed(node.shape) for node in nodes), fillvalue=1)
    shape = tuple(reversed([0 if 0 in sizes else max(sizes) for sizes in sides]))
    return [node if node.shape == shape else node.expand(shape) for node in nodes]


def elementwise(template: str, dtype: torch.dtype, *operands: Node | float) -> Node:
    """A format string of C, applied to operands that broadcast."""
    nodes = (each if isinstance(each, Node) else Scalar(each, dtype) for each in operands)
    return Elementwise(template, dtype, broadcast(*nodes))


class Reduced(Node):
    """The `sum`, `max` or `min` along some axes, which stay with size 1."""

    def __init__(self, kind: str, source: Node, axes: frozenset[int]) -> None:
        shape = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
        super().__init__(shape, source.dtype, [source], kind, axes)
        self._kind, self.axes = kind, axes

    def emit(self, code: Instructions, inputs: list[Expression]) -> Expression:
        return code.reduce(self._kind, inputs[0], self.axes)


class Checked(Node):
    """Indices into an axis of some size. One that is out of range becomes 0, and ends the step with a fault."""

    def __init__(self, index: Node, size: int) -> None:
        super().__init__(index.shape, torch.int64, [index], size)
        self._bound = size

    def emit(self, code: Instructions, inputs: list[Expression]) -> Expression:
        fault = given(FAULT, torch.int64).expand(self.shape)
        template = f"checked(&{{0}}, {{1}}, {self._bound})"
        return code.copy(Formula(template, (fault, inputs[0]), self.shape, self.dtype))


def _lookup(array: Array, view: View, axes: Shape, indices: Sequence[Expression]) -> Formula:
    place = " + ".join(f"{array.strides[axis]} * {{{i}}}" for i, axis in enumerate(axes))
    operands = array.viewed(view), Formula(place, tuple(indices), view.shape, torch.int64)
    return Formula(LOOKUP, operands, view.shape, array.dtype)


class Gathered(Node):
    """A view of the source that stays at the start of some axes, with indices of its shape along those."""

    reads_arrays = True

    def __init__(self, source: Node, view: View, indices: dict[int, Node]) -> None:
        super().__init__(view.shape, source.dtype, [source, *indices.values()], view, *indices)
        self.view, self.axes = view, tuple(indices)

    def emit(self, code: Instructions, inputs: list[Expression]) -> Expression:
        return _lookup(code.stored(inputs[0]), self.view, self.axes, inputs[1:])


class Updated(Node):
    """The base, with a value written or added to a view of it. Any indices are as in `Gathered`.

    Attributes:
        in_place: Nothing else reads the base, which scheduling finds out.
    """

    def __init__(
        self, base: Node, view: View, value: Node, adds: bool = False, indices: dict[int, Node] | None = None
    ) -> None:
        indices = indices or {}
        inputs = [base, value.to(base.dtype).expand(view.shape), *indices.values()]
        super().__init__(base.shape, base.dtype, inputs, view, adds, *indices)
        self.view, self.adds, self.axes = view, adds, tuple(indices)
        self.in_place = False

    def viewed(self, view: View) -> Node:
        """A view looks past the updates that it does not meet, so that a recurrent cell's gates are never assembled."""
        node: Node = self
        while isinstance(node, Updated) and not node.axes and view.size < self.size:
            if node.view == view and not node.adds:
                return node.inputs[1]
            if not node.view.is_apart_from(view):
                break
            node = node.inputs[0]
        return Node.viewed(node, view) if isinstance(node, Updated) else node.viewed(view)

    def emit(self, code: Instructions, inputs: list[Expression]) -> Expression:
        base, value, *indices = inputs
        if not (self.in_place and isinstance(base, Array)):
            is_blank = isinstance(base, Formula) and not base.arrays
            base = code.copy(base, self._order(value) if is_blank else None)
        target = _lookup(base, self.view, self.axes, indices) if indices else base.viewed(self.view)
        code.assign(target, value, self.adds)
        return base

    def _order(self, value: Expression) -> list[int]:
        is_alike = len(self.view.shape) == len(self.shape)
        return natural_order(value) if is_alike else order_around(self.view, value)


def concatenated(parts: Sequence[Node], axis: int, dtype: torch.dtype) -> Node:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    result: Node = Scalar(None, dtype, shape)
    start = 0
    for part in parts:
        result = Updated(result, View.whole(result.shape).narrow(axis, start, part.shape[axis]), part)
        start += part.shape[axis]
    return result


class Mask(Node):
    """The scaled mask that `kernels/dropout.py` gives a step's dropout of this number."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, call: int, p: float) -> None:
        super().__init__(shape, dtype, [], call, p)
        self._call, self._p = call, p
        self.is_constant = False

    def emit(self, code: Instructions, inputs: list[Expression]) -> Expression:
        mask = Array.new(self.shape, self.dtype)
        rate = Array.holding(torch.tensor(self._p, dtype=torch.float64))
        code.steps.append(Instruction("mask", [mask, given(KEY, torch.int64), rate], [self.size, self._call]))
        return mask
