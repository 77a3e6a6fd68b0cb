"""Views of a tensor's numbers that move none of them, and arrays in memory that has no address yet."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch
from torch import Tensor

Shape = tuple[int, ...]
Viewed = TypeVar("Viewed")


class Viewable(ABC, Generic[Viewed]):
    """PyTorch's methods of the same names, for anything that can be viewed."""

    shape: Shape

    @abstractmethod
    def viewed(self, view: "View") -> Viewed: ...

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _replacing(self, axis: int, new: Sequence[tuple[int, int]], start: int = 0) -> Viewed:
        """One axis gives way to any number of others, each with its size and its step along the old one."""
        axis %= len(self.shape)
        found = [(size, each, 1) for each, size in enumerate(self.shape)]
        found[axis : axis + 1] = [(size, axis, step) for size, step in new]
        return self.viewed(View.of(found, [start * (each == axis) for each in range(len(self.shape))]))

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> Viewed:
        return self._replacing(axis, [(count, step)], start)

    def select(self, axis: int, index: int) -> Viewed:
        return self._replacing(axis, [], index)

    def unflatten(self, axis: int, outer: int) -> Viewed:
        inner = self.shape[axis] // outer
        return self._replacing(axis, [(outer, inner), (inner, 1)])

    def arranged(self, axes: Sequence[int | None], shape: Sequence[int] | None = None) -> Viewed:
        """These axes in this order, with a new one for each None. Those of size 1 are broadcast to `shape`."""
        sizes = [1 if axis is None else self.shape[axis] for axis in axes]
        found = [
            (size, (axis or 0) % max(len(self.shape), 1), int(own > 1))
            for axis, own, size in zip(axes, sizes, sizes if shape is None else shape, strict=True)
        ]
        return self.viewed(View.of(found, [0] * len(self.shape)))

    def expand(self, shape: Sequence[int]) -> Viewed:
        return self.arranged([*[None] * (len(shape) - len(self.shape)), *range(len(self.shape))], shape)


@dataclass(frozen=True)
class View(Viewable["View"]):
    """One place along its axis i is `steps[i]` places along the source's axis `axes[i]`, counted from `starts`."""

    shape: Shape
    axes: Shape
    steps: Shape
    starts: Shape

    @classmethod
    def of(cls, found: Sequence[tuple[int, int, int]], starts: Sequence[int]) -> "View":
        """From each axis's size, source and step. Axes that go nowhere are written alike, so that views compare."""
        found = [(size, axis, step) if size > 1 and step else (size, 0, 0) for size, axis, step in found]
        shape, axes, steps = zip(*found, strict=True) if found else ((), (), ())
        return cls(shape, axes, steps, tuple(starts))

    @classmethod
    def whole(cls, shape: Shape) -> "View":
        return cls.of([(size, axis, 1) for axis, size in enumerate(shape)], [0] * len(shape))

    def viewed(self, view: "View") -> "View":
        starts = list(self.starts)
        for axis, step, start in zip(self.axes, self.steps, view.starts, strict=True):
            if step:
                starts[axis] += step * start
        found = [
            (size, self.axes[axis], step * self.steps[axis]) if step else (size, 0, 0)
            for size, axis, step in zip(view.shape, view.axes, view.steps, strict=True)
        ]
        return View.of(found, starts)

    def _bounds(self) -> list[list[int]]:
        """The first and last place that it reaches along each of the source's axes."""
        bounds = [[start, start] for start in self.starts]
        for size, axis, step in zip(self.shape, self.axes, self.steps, strict=True):
            if step:
                bounds[axis][step > 0] += (size - 1) * step
        return bounds

    def is_apart_from(self, other: "View") -> bool:
        return any(a[1] < b[0] or b[1] < a[0] for a, b in zip(self._bounds(), other._bounds(), strict=True))


@dataclass(eq=False)
class Buffer:
    """Some memory. Unless it has a `space` or is a `constant`, it is scratch, and is placed after scheduling.

    Attributes:
        space: Which of the addresses that a step is given `start` counts from, in bytes.
        is_seen_by_python: So it has to stay scratch.
    """

    nbytes: int = 0
    space: int | None = None
    start: int = 0
    constant: Tensor | None = None
    is_seen_by_python: bool = False

    @property
    def is_scratch(self) -> bool:
        return self.space is None and self.constant is None


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """With the axes in this order in memory, the outermost first."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride if shape[axis] > 1 else 0
        stride *= shape[axis]
    return tuple(strides)


def order_of(strides: Sequence[int]) -> list[int]:
    """The axes from the outermost in memory. One without a stride goes beside its neighbour."""
    order = sorted((axis for axis, stride in enumerate(strides) if stride), key=lambda axis: -abs(strides[axis]))
    last = max(order, default=-1)
    at = order.index(last) + 1 if order else 0
    order[at:at] = range(last + 1, len(strides))
    for axis in range(last - 1, -1, -1):
        if not strides[axis]:
            order.insert(order.index(axis + 1), axis)
    return order


@dataclass(frozen=True)
class Array(Viewable["Array"]):
    """Strides and the offset count numbers. An axis of size 1 has stride 0."""

    buffer: Buffer
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def new(cls, shape: Shape, dtype: torch.dtype, order: Sequence[int] | None = None) -> "Array":
        return cls(Buffer(math.prod(shape) * dtype.itemsize), dtype, shape, dense_strides(shape, order))

    @classmethod
    def holding(cls, tensor: Tensor) -> "Array":
        strides = tuple(stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return cls(Buffer(constant=tensor), tensor.dtype, tuple(tensor.shape), strides)

    @property
    def distinct(self) -> int:
        """How many numbers it has, apart from broadcasting."""
        return math.prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride)

    def viewed(self, view: View) -> "Array":
        strides = tuple(step and step * self.strides[axis] for axis, step in zip(view.axes, view.steps, strict=True))
        offset = self.offset + sum(start * stride for start, stride in zip(view.starts, self.strides, strict=True))
        return Array(self.buffer, self.dtype, view.shape, strides, offset)

    def merged(self, groups: Shape) -> "Array | None":
        """With each group of so many neighbouring axes as one, if its strides allow that."""
        shape, strides, axes = [], [], iter(zip(self.shape, self.strides, strict=True))
        for count in groups:
            total, inner = next(axes)
            for size, stride in (next(axes) for _ in range(count - 1)):
                if inner != size * stride:
                    return None
                total, inner = total * size, stride
            shape.append(total)
            strides.append(inner)
        return replace(self, shape=tuple(shape), strides=tuple(strides))
