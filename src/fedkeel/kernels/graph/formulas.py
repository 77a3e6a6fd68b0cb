"""Elementwise C expressions over arrays, which are what fusion builds."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from fedkeel.kernels.graph.views import Array, Shape, View, Viewable, order_of

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "uint8_t",
}
UNDEFINED = "0 /* undefined */"
LOOKUP = "(&{0})[{1}]"
"""The number that lies so many places after an array's. It can be assigned to."""


def literal(value: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return str(int(bool(value)))
    if not dtype.is_floating_point:
        return f"({C_TYPES[dtype]}){int(value) % (1 << 64)}u"
    text = float(value).hex() if math.isfinite(value) else str(value).upper().replace("INF", "INFINITY")
    return f"({C_TYPES[dtype]}){text}"


@dataclass(frozen=True, eq=False)
class Formula(Viewable["Formula"]):
    """A format string of C, whose operands all have its shape."""

    template: str
    operands: tuple["Expression", ...]
    shape: Shape
    dtype: torch.dtype

    @cached_property
    def arrays(self) -> list[Array]:
        return list(dict.fromkeys(array for operand in self.operands for array in arrays_in(operand)))

    @cached_property
    def operations(self) -> int:
        return bool(self.operands) + sum(each.operations for each in self.operands if isinstance(each, Formula))

    @cached_property
    def looks_up(self) -> bool:
        """Whether it reads other numbers than those of its arrays."""
        return self.template == LOOKUP or any(each.looks_up for each in self.operands if isinstance(each, Formula))

    def viewed(self, view: View) -> "Formula":
        return self.rebuilt(lambda array: array.viewed(view), view.shape)

    def rebuilt(self, change: Callable[[Array], Array], shape: Shape) -> "Formula":
        operands = (change(each) if isinstance(each, Array) else each.rebuilt(change, shape) for each in self.operands)
        return Formula(self.template, tuple(operands), shape, self.dtype)


Expression = Array | Formula


def arrays_in(expression: Expression) -> list[Array]:
    return [expression] if isinstance(expression, Array) else expression.arrays


def natural_order(expression: Expression) -> list[int]:
    """The order of axes in which its largest operand is read straight through."""
    largest = max(arrays_in(expression), key=lambda array: array.distinct, default=None)
    return list(range(len(expression.shape))) if largest is None else order_of(largest.strides)
