"""Max pooling, as elementwise choices among one view of the input for each place in the window."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch

from fedkeel.kernels.graph.nodes import Elementwise, Node, Scalar, Updated, constant, elementwise
from fedkeel.kernels.graph.views import Shape, View, dense_strides

_MOST_PLACES = 64


def per_axis(setting: int | Sequence[int], rank: int) -> Shape:
    values = (setting,) if isinstance(setting, int) else tuple(setting)
    return values * rank if len(values) == 1 else values


@dataclass(frozen=True)
class Window:
    """The shapes of the input and the result, and the settings for their last axes."""

    source: Shape
    result: Shape
    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @classmethod
    def of(cls, rank: int, source: Shape, result: Shape, *settings: Sequence[int]) -> "Window":
        size, stride, padding, dilation = (*settings, *[[], [0], [1]][len(settings) - 1 :])[:4]
        return cls(source, result, *(per_axis(each, rank) for each in (size, stride or size, padding, dilation)))

    @property
    def is_small(self) -> bool:
        return math.prod(self.size) <= _MOST_PLACES

    @property
    def axes(self) -> range:
        return range(-len(self.size), 0)

    @property
    def padded(self) -> Shape:
        """With `ceil_mode` the last window may reach past the padding."""
        reach = [(self.result[a] - 1) * self.stride[a] + (self.size[a] - 1) * self.dilation[a] + 1 for a in self.axes]
        return *self.source[: -len(self.size)], *(max(reach[a], self.source[a] + self.padding[a]) for a in self.axes)

    def inside(self) -> View:
        whole = View.whole(self.padded)
        return reduce(lambda view, axis: view.narrow(axis, self.padding[axis], self.source[axis]), self.axes, whole)

    def places(self) -> list[View]:
        """Of the padded input."""
        views = []
        for place in itertools.product(*map(range, self.size)):
            view = View.whole(self.padded)
            for axis in self.axes:
                view = view.narrow(axis, place[axis] * self.dilation[axis], self.result[axis], self.stride[axis])
            views.append(view)
        return views


class Winners(Elementwise):
    """PyTorch's indices of the largest numbers. The backward pass takes `place`, their positions in their windows."""

    def __init__(self, window: Window, place: Node) -> None:
        plane = dense_strides(window.source[-len(window.size) :])
        grid = torch.meshgrid(*(torch.arange(window.padded[a]) - window.padding[a] for a in window.axes), indexing="ij")
        flat = torch.stack([along * stride for along, stride in zip(grid, plane, strict=True)]).sum(0)
        index = constant(flat).expand(window.padded)
        choices = [index.viewed(view) for view in window.places()]
        found = choices[0]
        for number, choice in enumerate(choices[1:], 1):
            found = elementwise(f"{{0}} == {number} ? {{1}} : {{2}}", torch.int64, place, choice, found)
        super().__init__("{0}", torch.int64, [found])
        self.window, self.place = window, place


def max_pool(window: Window, x: Node) -> list[Node]:
    if window.padded != x.shape:
        x = Updated(Scalar(-math.inf, x.dtype, window.padded), window.inside(), x)
    seen = [x.viewed(view) for view in window.places()]
    largest = reduce(lambda a, b: elementwise("MAXIMUM({0}, {1})", x.dtype, a, b), seen)
    # Of equal numbers the first wins, as in PyTorch.
    place: Node = Scalar(len(seen) - 1, x.dtype, window.result)
    for number in reversed(range(len(seen) - 1)):
        place = elementwise(f"WHERE({{0}} == {{1}}, {number}, {{2}})", x.dtype, seen[number], largest, place)
    return [largest, Winners(window, place)]


def max_pool_backward(winners: Winners, gradient: Node) -> Node:
    window = winners.window
    tiles = all(
        (window.stride[a], window.dilation[a], window.padded[a])
        == (window.size[a], 1, window.size[a] * window.result[a])
        for a in window.axes
    )
    total: Node = Scalar(None if tiles else 0, gradient.dtype, window.padded)
    # Read from memory, the numbers leave all places with the same loop.
    numbers = constant(torch.arange(math.prod(window.size), dtype=gradient.dtype))
    for number, view in enumerate(window.places()):
        won = elementwise(
            "WHERE({0} == {1}, {2}, 0)", gradient.dtype, winners.place, numbers.select(0, number), gradient
        )
        total = Updated(total, view, won, adds=not tiles)
    return total.viewed(window.inside())
