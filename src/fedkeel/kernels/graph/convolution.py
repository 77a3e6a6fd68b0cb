"""A convolution of any rank and its two gradients, each as a few matrix products.

Along an axis, a convolution links an input, an output and a tap of the filter. Each of its three passes keeps one of
those and sums over the others. Places that sum over the same links make one product, so nothing is ever padded, and
a tap that sees only padding costs nothing.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cache

from fedkeel.kernels.graph.formulas import Expression
from fedkeel.kernels.graph.instructions import VALUES, Instructions
from fedkeel.kernels.graph.nodes import Merged, Node, Scalar, Stored, Viewed
from fedkeel.kernels.graph.products import in_strips, multiply, multiply_channels
from fedkeel.kernels.graph.views import Array, Shape, View, dense_strides

INPUT, OUTPUT, WEIGHT = range(3)
_FEWEST_CHANNELS_IN_VECTORS = 16


@dataclass(frozen=True)
class Geometry:
    """The shapes of the input, output and weight, and the settings of `torch.convolution`."""

    shapes: tuple[Shape, Shape, Shape]
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.shapes[WEIGHT][:2] == (self.groups, 1)

    @property
    def has_narrow_groups(self) -> bool:
        """Whether vectors are better filled with groups than with one group's channels."""
        outputs, inputs = self.shapes[WEIGHT][:2]
        return self.is_depthwise or (self.groups >= 8 and min(inputs, outputs // self.groups) < 4)

    @property
    def has_many_inputs(self) -> bool:
        channels = self.shapes[WEIGHT][1]
        return channels >= _FEWEST_CHANNELS_IN_VECTORS and channels % 8 == 0


@dataclass(frozen=True)
class _Run:
    """Along one axis, `count` places of the result that each sum `terms` links. The rest is by role."""

    count: int
    terms: int
    starts: Shape
    place_steps: Shape
    term_steps: Shape


@cache
def _runs(sizes: Shape, stride: int, padding: int, dilation: int, result: int, right: int) -> list[_Run]:
    """The right factor of a product has no axis for places, so places go together if they read the same of it."""
    links: dict[int, list[Shape]] = {}
    for output, tap in itertools.product(range(sizes[OUTPUT]), range(sizes[WEIGHT])):
        link = output * stride + tap * dilation - padding, output, tap
        if 0 <= link[INPUT] < sizes[INPUT]:
            links.setdefault(link[result], []).append(link)
    alike: dict[Shape, list[list[Shape]]] = {}
    for _, terms in sorted(links.items()):
        terms.sort(key=lambda link: link[right])
        alike.setdefault(tuple(link[right] for link in terms), []).append(terms)

    def steps(along: list[Shape]) -> Shape:
        return tuple(b - a for a, b in zip(along[0], along[:2][-1], strict=True))

    return [
        _Run(len(places), len(places[0]), places[0][0], steps([terms[0] for terms in places]), steps(places[0]))
        for places in alike.values()
    ]


def _part(array: Array, role: int, runs: tuple[_Run, ...], layout: list[int | str]) -> Array:
    """A view of `[groups, first, second, *sides]`. `layout` has its first three axes, `places` and `terms` in order."""
    found: list[tuple[int, int, int]] = []
    for item in layout:
        if item == "places":
            found += [(run.count, 3 + axis, run.place_steps[role]) for axis, run in enumerate(runs)]
        elif item == "terms":
            found += [(run.terms, 3 + axis, run.term_steps[role]) for axis, run in enumerate(runs)]
        else:
            found.append((array.shape[int(item)], int(item), 1))
    return array.viewed(View.of(found, [0, 0, 0, *(run.starts[role] for run in runs)]))


_AXES = {INPUT: ("rows", "inputs"), OUTPUT: ("rows", "outputs"), WEIGHT: ("outputs", "inputs")}


class ConvolutionPass(Node):
    """One of the three tensors from the other two, all as `[groups, first, second, *sides]`."""

    reads_arrays = True

    def __init__(self, geometry: Geometry, result: int, factors: dict[int, Node], shape: Shape) -> None:
        wide_weight = INPUT if geometry.has_many_inputs else OUTPUT
        self._right = wide_weight if result == WEIGHT else WEIGHT
        self._left = 3 - result - self._right
        self._geometry, self.result = geometry, result
        super().__init__(
            shape, factors[self._left].dtype, [factors[self._left], factors[self._right]], geometry, result
        )

    def _axis(self, role: int, shared_with: int) -> int:
        """The axis of one tensor that another has too."""
        return 1 + (_AXES[role][1] in _AXES[shared_with])

    def emit(self, code: Instructions, inputs: list[Expression]) -> Expression:
        g, result, left, right = self._geometry, self.result, self._left, self._right
        sides = list(range(3, len(self.shape)))
        settings = zip(
            zip(*(shape[2:] for shape in g.shapes), strict=True), g.stride, g.padding, g.dilation, strict=True
        )
        runs = [_runs(*each, result, right) for each in settings]
        free, columns = self._axis(result, left), self._axis(result, right)
        summed, right_columns = self._axis(right, left), self._axis(right, result)
        left_layout: list[int | str] = [self._axis(left, result), "places", self._axis(left, right), "terms"]
        if g.has_narrow_groups:
            order = [free, *sides, columns, 0]
        elif result == WEIGHT:
            order = [0, free, *sides, columns]
        else:
            order = [free, *sides, 0, columns]
        out = Array.new(self.shape, self.dtype, order)
        if any(sum(run.count for run in along) < self.shape[axis] for axis, along in zip(sides, runs, strict=True)):
            code.assign(out, Scalar(0, self.dtype, self.shape).emit(code, []))
        if not all(runs):
            return out
        if g.has_narrow_groups:
            a, other = (code.with_innermost(each, 0) for each in inputs)
            for part in itertools.product(*runs):
                into = _part(out, result, part, [columns, free, "places", 0])
                first = _part(a, left, part, [*left_layout, 0]).arranged([None, *range(2 * len(sides) + 3)])
                second = _part(other, right, part, [right_columns, summed, "terms", 0])
                for column in range(self.shape[columns]):
                    multiply_channels(code, into.narrow(0, column, 1), first, second.narrow(0, column, 1))
            return out
        a, b = code.stored(inputs[0]), inputs[1]
        # Only what some product reads is packed.
        for axis, along in enumerate(runs):
            ends = [run.starts[right] + step * run.term_steps[right] for run in along for step in (0, run.terms - 1)]
            b = b.narrow(3 + axis, min(ends), max(ends) - min(ends) + 1)
            shift = [min(ends) * (role == right) for role in range(3)]
            runs[axis] = [
                replace(run, starts=tuple(start - by for start, by in zip(run.starts, shift, strict=True)))
                for run in along
            ]
        strips = in_strips(code, b.arranged([0, summed, *sides, right_columns]))
        strips = strips.arranged([0, 1, -1, *range(2, 2 + len(sides))])
        for part in itertools.product(*runs):
            into = _part(out, result, part, [0, free, "places", columns])
            multiply(
                code, into, _part(a, left, part, [0, *left_layout]), _part(strips, right, part, [0, 1, "terms", 2])
            )
        return out


def convolve(geometry: Geometry, result: int, factors: dict[int, Node]) -> Node:
    """The output, or the gradient of the input or weight, from the other two. An output stands for its gradient."""

    def grouped(role: int, node: Node) -> Node:
        if role == WEIGHT:
            return node.unflatten(0, geometry.groups)
        return node.unflatten(1, geometry.groups).arranged([1, 0, *range(2, len(node.shape) + 1)])

    if WEIGHT in factors:
        _lay_out_weight(factors[WEIGHT], geometry)
    shape = geometry.shapes[result]
    grouped_shape = grouped(result, Scalar(0, factors[min(factors)].dtype, shape)).shape
    found: Node = ConvolutionPass(
        geometry, result, {role: grouped(role, each) for role, each in factors.items()}, grouped_shape
    )
    if result != WEIGHT:
        found = found.arranged([1, 0, *range(2, len(grouped_shape))])
    axis = int(result != WEIGHT)
    if 1 in found.shape[axis : axis + 2]:
        return found.select(axis + (found.shape[axis] > 1), 0)
    return Merged(found, tuple(1 + (each == axis) for each in range(len(shape))))


def _lay_out_weight(weight: Node, geometry: Geometry) -> None:
    """A client keeps a trained weight in the order in which its gradient comes out."""
    source = weight.inputs[0] if isinstance(weight, Viewed) else weight
    if not (isinstance(source, Stored) and source.array.buffer.space == VALUES and len(source.shape) > 2):
        return
    sides = list(range(2, len(source.shape)))
    if geometry.has_many_inputs:
        order = [0, *sides, 1]
    else:
        order = [1, *sides, 0] if geometry.groups == 1 or geometry.is_depthwise else [0, 1, *sides]
    if math.prod(source.shape) == weight.size:
        source.array = replace(source.array, strides=dense_strides(source.shape, order))
