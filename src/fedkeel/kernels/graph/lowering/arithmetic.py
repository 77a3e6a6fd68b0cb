"""Elementwise operations."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedkeel.kernels.graph.lowering.registry import LOWERINGS, lowers, require
from fedkeel.kernels.graph.nodes import (
    Node,
    Scalar,
    Updated,
    elementwise,
)
from fedkeel.kernels.graph.products import ProductSum

_IN_THE_C_LIBRARY = "log", "log2", "log10", "log1p", "expm1", "sqrt", "sin", "cos", "tan", "atan", "floor", "ceil"
_OF_FLOATS = {
    **{
        name: f"{name}({{0}})"
        for name in [
            "log",
            "log2",
            "log10",
            "log1p",
            "expm1",
            "sqrt",
            "sin",
            "cos",
            "tan",
            "atan",
            "floor",
            "ceil",
            "trunc",
        ]
    },
    **{name: f"{name.upper()}({{0}})" for name in ("exp", "tanh", "erf")},
    "sigmoid": "1 / (1 + EXP(-{0}))",
    "rsqrt": "1 / sqrt({0})",
    "reciprocal": "1 / {0}",
    "round.default": "rint({0})",
    "div.Tensor": "{0} / {1}",
    "div.Scalar": "{0} / {1}",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "threshold_backward": "WHERE({1} <= {2}, 0, {0})",
}
_OF_NUMBERS = {
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "abs": "ABS({0})",
    "sign": "({0} > 0) - ({0} < 0)",
    "sgn": "({0} > 0) - ({0} < 0)",
    "relu": "WHERE({0} < 0, 0, {0})",
    "maximum": "MAXIMUM({0}, {1})",
    "minimum": "MINIMUM({0}, {1})",
    "clamp_min": "MAXIMUM({0}, {1})",
    "clamp_max": "MINIMUM({0}, {1})",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_not": "!{0}",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def typed(template: str, dtype: torch.dtype, *operands: Node | float) -> Node:
    return elementwise(template, dtype, *(each.to(dtype) if isinstance(each, Node) else each for each in operands))


def _arithmetic(template: str, only_floats: bool, out: Tensor, *operands: Node | float) -> Node:
    require(out.is_floating_point() or not only_floats)
    return typed(template, out.dtype, *operands)


def _comparison(sign: str, out: Tensor, *operands: Node | float) -> Node:
    stand_ins: list[Any] = [
        torch.empty([1][: len(x.shape)], dtype=x.dtype) if isinstance(x, Node) else x for x in operands
    ]
    dtype = torch.result_type(*stand_ins)
    sides = (each.to(dtype) if isinstance(each, Node) else Scalar(each, dtype) for each in operands)
    return elementwise(f"{{0}} {sign} {{1}}", torch.bool, *sides)


LOWERINGS |= {name: partial(_arithmetic, template, True) for name, template in _OF_FLOATS.items()}
LOWERINGS |= {name: partial(_arithmetic, template, False) for name, template in _OF_NUMBERS.items()}
LOWERINGS |= {name: partial(_comparison, sign) for name, sign in _COMPARISONS.items()}


@lowers("clone", "_to_copy", "lift_fresh_copy")
def _same(out: Tensor, x: Node, **_: Any) -> Node:
    return x


@lowers("copy", "fill.Tensor")
def _copy(out: Tensor, _: Node, source: Node, non_blocking: bool = False) -> Node:
    return source.expand(out.shape)


@lowers("fill.Scalar", "zero")
def _fill(out: Tensor, _: Node, value: float = 0) -> Node:
    return Scalar(value, out.dtype, out.shape)


@lowers("add.Tensor", "add.Scalar")
def _add(out: Tensor, a: Node, b: Node | float, alpha: float = 1) -> Node:
    if out.dtype == torch.bool:
        return typed("{0} | {1}", out.dtype, a, b)
    if alpha != 1:
        return typed("{0} + {1} * {2}", out.dtype, a, b, alpha)
    if isinstance(a, Node) and isinstance(b, Node) and (a.shape, a.dtype) == (b.shape, b.dtype):
        if isinstance(a, ProductSum) and isinstance(b, ProductSum) and a.is_shallow and b.is_shallow:
            return ProductSum(*a.inputs, *b.inputs)
        # The gradient of a slice is zero elsewhere, and need not be written out.
        for total, term in (a, b), (b, a):
            if isinstance(term, Updated) and not term.axes and getattr(term.inputs[0], "value", None) == 0:
                return Updated(total, term.view, term.inputs[1], adds=True)
    return typed("{0} + {1}", out.dtype, a, b)


@lowers("sub.Tensor", "sub.Scalar")
def _sub(out: Tensor, a: Node, b: Node | float, alpha: float = 1) -> Node:
    return typed("{0} - {1}", out.dtype, a, b) if alpha == 1 else _add(out, a, b, -alpha)


@lowers("pow")
def _power(out: Tensor, x: Node | float, exponent: Node | float) -> Node:
    require(out.is_floating_point())
    simple = {1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}", 0.5: "sqrt({0})", -0.5: "1 / sqrt({0})", -1: "1 / {0}"}
    if not isinstance(exponent, Node) and exponent in simple:
        return typed(simple[exponent], out.dtype, x)
    return typed("pow({0}, {1})", out.dtype, x, exponent)


@lowers("where.self")
def where(out: Tensor, condition: Node, chosen: Node, otherwise: Node) -> Node:
    return elementwise("WHERE({0}, {1}, {2})", out.dtype, condition, chosen.to(out.dtype), otherwise.to(out.dtype))


@lowers("masked_fill")
def _masked_fill(out: Tensor, x: Node, mask: Node, value: Node | float) -> Node:
    return where(out, mask, value if isinstance(value, Node) else Scalar(value, out.dtype), x)


@lowers("bitwise_not")
def _invert(out: Tensor, x: Node) -> Node:
    return typed("!{0}" if out.dtype == torch.bool else "~{0}", out.dtype, x)
