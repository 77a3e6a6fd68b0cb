"""What a step does, one instruction after another."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fedkeel.kernels.graph import loops
from fedkeel.kernels.graph.formulas import UNDEFINED, Expression, Formula, arrays_in, natural_order
from fedkeel.kernels.graph.views import Array, Buffer, Shape, View

ABSOLUTE, FAULT, SCRATCH, VALUES, GRADIENTS, SHARES, KEY, LOSS, FIRST_TENSOR = range(9)
"""The addresses that a step is given. The last is followed by one for each buffer, then each tensor of the batch."""

_LONGEST_SUM = 512
"""Longer ones are taken in two stages, or the last terms would be lost to rounding."""

Made = TypeVar("Made")


def given(space: int, dtype: torch.dtype, shape: Shape = (), strides: Shape = (), start: int = 0) -> Array:
    return Array(Buffer(space=space, start=start), dtype, shape, strides)


@dataclass(frozen=True)
class Instruction:
    """A call to a C function.

    Attributes:
        function: The name of one in `runtime.c`, or the body of a new one.
        extent: Into how many parts threads may cut it.
        work: About how many numbers it reads or writes in the time that it takes.
    """

    function: str
    operands: Sequence[Array]
    numbers: Sequence[int] = ()
    extent: int = 1
    work: int = 0


@dataclass(frozen=True)
class PythonCall:
    """`function` gets the operands as tensors, and then the share of the batch's rows that are not padding."""

    function: Callable[..., None]
    operands: Sequence[Array]


class Instructions:
    """A list that is being written.

    Args:
        vector_bytes: Those of the processor's vectors, for which matrices are packed.
    """

    def __init__(self, vector_bytes: int) -> None:
        self.vector_bytes = vector_bytes
        self.steps: list[Instruction | PythonCall] = []
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self._made:
            self._made[key] = make()
        made: Made = self._made[key]
        return made

    def assign(self, target: Expression, value: Expression, adds: bool = False) -> None:
        if value.size and not (isinstance(value, Formula) and value.template == UNDEFINED):
            self._add(loops.assignment(target, value, adds), value)

    def _add(self, loop: loops.Loop, value: Expression) -> None:
        self.steps.append(Instruction(loop.body, loop.arrays, (), loop.extent, value.size * len(loop.arrays)))

    def copy(self, value: Expression, order: Sequence[int] | None = None) -> Array:
        array = Array.new(value.shape, value.dtype, natural_order(value) if order is None else order)
        self.assign(array, value)
        return array

    def stored(self, value: Expression) -> Array:
        return value if isinstance(value, Array) else self.copy(value)

    def with_innermost(self, value: Expression, axis: int) -> Array:
        """As an array in which neighbours along this axis are neighbours in memory."""
        if isinstance(value, Array) and (value.strides[axis] == 1 or value.shape[axis] == 1):
            return value
        order = [each for each in natural_order(value) if each != axis]
        return self.once(("innermost", value, axis), lambda: self.copy(value, [*order, axis]))

    def reduce(self, kind: str, value: Expression, axes: frozenset[int]) -> Array:
        """The axes stay, with size 1."""
        order = natural_order(value)
        count = math.prod(value.shape[axis] for axis in axes)
        if kind == "sum" and count > _LONGEST_SUM:
            outermost = next(axis for axis in order if axis in axes and value.shape[axis] > 1)
            size = value.shape[outermost]
            parts = max(each for each in range(1, min(size, math.isqrt(count)) + 1) if size % each == 0)
            if parts > 1:
                inner = frozenset(axis + (axis >= outermost) for axis in axes)
                sums = self._reduce(kind, value.unflatten(outermost, parts), inner).select(outermost + 1, 0)
                return self._reduce(kind, sums, axes)
        return self._reduce(kind, value, axes)

    def _reduce(self, kind: str, value: Expression, axes: frozenset[int]) -> Array:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(value.shape))
        result = Array.new(shape, value.dtype, natural_order(value))
        self._add(loops.reduction(kind, result.expand(value.shape), value), value)
        return result


def order_around(view: View, value: Expression) -> list[int]:
    """An order for the axes of an array of which `value` is to be this view."""
    rank = {axis: position for position, axis in enumerate(natural_order(value))}
    inner = {view.axes[axis]: rank[axis] for axis in rank if view.steps[axis]} if arrays_in(value) else {}
    return sorted(range(len(view.starts)), key=lambda axis: inner.get(axis, -1))
