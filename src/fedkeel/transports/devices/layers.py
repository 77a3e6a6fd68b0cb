"""Reading single calls of PyTorch as the runtime's layers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.kernels.dropout import DROPOUTS, mask_shape
from fedkeel.kernels.kernel import Unsupported
from fedkeel.kernels.trace import RESHAPES, Node
from fedkeel.transports.devices.format import Kind, Layer, Pair, Shape, Slot

SlotOf = Callable[[Tensor | None], Slot]

_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_ACTIVATIONS = {"tanh": Kind.TANH, "sigmoid": Kind.SIGMOID, "silu": Kind.SILU, "hardswish": Kind.HARDSWISH}
_ARITHMETIC = {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv"}
_FROZEN_BATCH_NORM = (
    "its BatchNorm uses each batch's statistics. Clients train in train() mode, so to freeze it, override the layer's "
    "or the model's train() to keep it in eval() mode"
)


def _as_image(shape: Sequence[int]) -> Shape:
    """For a row of any shape: its channels, and all else as a plane."""
    if len(shape) == 3:
        return shape[0], shape[1], shape[2]
    return math.prod(shape[:1]), 1, math.prod(shape[1:])


def _pair(value: Any, axes: int, across_a_line: int) -> Pair:
    values = [value] if isinstance(value, int) else list(value)
    return (values[0] if axes == 2 else across_a_line), values[-1]


def _axes(node: Node) -> int:
    """Of a call such as conv1d or conv2d."""
    axes = int(node.name[-2])
    if node.input.dim() != axes + 2:
        raise Unsupported(f"its call to {node.name} takes the rows of a batch as channels")
    return axes


def _linear(node: Node, slot: SlotOf) -> Layer:
    given = node.named("weight bias")
    weight, bias = given["weight"], given.get("bias")
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise Unsupported("a Linear layer has no matrix, or not one bias for each output")
    if node.input[0].numel() != weight.shape[1]:
        raise Unsupported("a Linear layer is applied at several positions of a row")
    return Layer(Kind.LINEAR, (weight.shape[1], 1, 1), (weight.shape[0], 1, 1), weight=slot(weight), bias=slot(bias))


def _convolution(node: Node, slot: SlotOf) -> Layer:
    given, axes = node.named("weight bias stride padding dilation groups"), _axes(node)
    window, dilation = _pair(given["weight"].shape[2:], axes, 1), _pair(given.get("dilation", 1), axes, 1)
    padding = given.get("padding", 0)
    if padding == "same":
        reach = [gap * (side - 1) for gap, side in zip(dilation, window, strict=True)]
        if any(total % 2 for total in reach):
            raise Unsupported("a convolution pads one side more than the other")
        padding = [total // 2 for total in reach]
    return Layer(
        Kind.CONVOLUTION,
        _as_image(node.input.shape[1:]),
        _as_image(node.shape),
        window,
        _pair(given.get("stride", 1), axes, 1),
        _pair(0 if padding == "valid" else padding, axes, 0),
        dilation,
        given.get("groups", 1),
        weight=slot(given["weight"]),
        bias=slot(given.get("bias")),
    )


def _pooling(node: Node) -> Layer:
    is_max, axes = node.name.startswith("max"), _axes(node)
    last = "dilation ceil_mode" if is_max else "ceil_mode count_include_pad divisor_override"
    given = node.named(f"kernel_size stride padding {last}")
    takes, gives = _as_image(node.input.shape[1:]), _as_image(node.shape)
    window, padding = _pair(given["kernel_size"], axes, 1), _pair(given.get("padding", 0), axes, 0)
    stride = _pair(given.get("stride") or given["kernel_size"], axes, 1)
    if _pair(given.get("dilation", 1), axes, 1) != (1, 1) or given.get("divisor_override"):
        raise Unsupported(f"its {node.name} has dilation or divisor_override")
    if any(gives[i + 1] != (takes[i + 1] + 2 * padding[i] - window[i]) // stride[i] + 1 for i in range(2)):
        raise Unsupported(f"its {node.name} has ceil_mode")
    kind = Kind.MAX_POOL if is_max else Kind.AVERAGE_POOL
    return Layer(kind, takes, gives, window, stride, padding, numbers=(given.get("count_include_pad", True), 0))


def _adaptive_pooling(node: Node) -> Layer:
    _axes(node)
    takes, gives = _as_image(node.input.shape[1:]), _as_image(node.shape)
    if "avg" in node.name:
        return Layer(Kind.ADAPTIVE_POOL, takes, gives)
    if takes[1] % gives[1] or takes[2] % gives[2]:
        raise Unsupported(f"its {node.name} has windows of unequal size")
    window = takes[1] // gives[1], takes[2] // gives[2]
    return Layer(Kind.MAX_POOL, takes, gives, window, window)


def _mean(node: Node) -> Layer:
    given, shape = node.named("dim"), node.input.shape
    dims = given.get("dim", given.get("axis"))
    dims = sorted(dim % len(shape) for dim in ([dims] if isinstance(dims, int) else dims or [0]))
    if dims[0] == 0 or dims != list(range(dims[0], dims[-1] + 1)):
        raise Unsupported("it takes a mean over rows, or over axes that are not neighbours")
    before, within, after = map(math.prod, (shape[1 : dims[0]], shape[dims[0] : dims[-1] + 1], shape[dims[-1] + 1 :]))
    if after == 1:
        return Layer(Kind.ADAPTIVE_POOL, (before, 1, within), (before, 1, 1))
    return Layer(Kind.ADAPTIVE_POOL, (before, within, after), (before, 1, after))


def _constant(value: Any, node: Node) -> Tensor:
    if isinstance(value, Tensor) and value.requires_grad:
        raise Unsupported(f"it calls {node.name} on a parameter that trains, outside a Linear layer or convolution")
    return torch.as_tensor(value, dtype=torch.float64)


def _batch_norm(node: Node, slot: SlotOf) -> list[Layer]:
    """A fixed scale and shift, and then its own. Where those are frozen too, the two are folded into one."""
    given = node.named("running_mean running_var weight bias training momentum eps")
    if given.get("training") or given["running_mean"] is None:
        raise Unsupported(_FROZEN_BATCH_NORM)
    shape = _as_image(node.shape)
    scale = 1 / np.sqrt(_constant(given["running_var"], node).numpy() + given.get("eps", 1e-5))
    return [
        Layer(Kind.SCALE, shape, shape, weight=scale, bias=-scale * _constant(given["running_mean"], node).numpy()),
        Layer(Kind.SCALE, shape, shape, weight=slot(given.get("weight")), bias=slot(given.get("bias"))),
    ]


def _arithmetic(node: Node, name: str, current: Tensor) -> Layer:
    """With a constant, as in normalising the inputs or in a BatchNorm that was frozen by hand."""
    is_first = node.input is current
    other = _constant(node.args[1] if is_first else node.input, node) if len(node.args) == 2 else None
    is_reversed = is_first == name.startswith("r")
    spans_rows = other is not None and other.dim() == current.dim() and len(other) > 1
    if other is None or spans_rows or node.kwargs or node.result.shape != current.shape:
        raise Unsupported(f"its call to {node.name} is no scale or shift of each row")
    if is_reversed and "div" in name:
        raise Unsupported("it divides by a layer's output")
    values = other.expand(1, *node.shape).reshape(math.prod(node.shape[:1]), -1).numpy()
    by_channel = bool((values == values[:, :1]).all())
    shape = _as_image(node.shape) if by_channel else (values.size, 1, 1)
    values = values[:, 0] if by_channel else values.ravel()
    if "mul" in name or "div" in name:
        return Layer(Kind.SCALE, shape, shape, weight=values if "mul" in name else 1 / values)
    if "sub" in name and is_reversed:
        return Layer(Kind.SCALE, shape, shape, weight=-np.ones_like(values), bias=values)
    return Layer(Kind.SCALE, shape, shape, bias=-values if "sub" in name else values)


def _dropout(node: Node) -> Layer:
    if node.options["p"] >= 1:
        raise Unsupported("its dropout drops everything")
    draws = math.prod(mask_shape(node.function, (1, *node.shape)))
    shape = draws, 1, math.prod(node.shape) // draws
    return Layer(Kind.DROPOUT, shape, shape, numbers=(node.options["p"], 0))


def _activation(node: Node, name: str) -> tuple[Kind, tuple[float, float]] | None:
    if name in _ACTIVATIONS:
        return _ACTIVATIONS[name], (0, 0)
    if name in ("relu", "leaky_relu"):
        return Kind.LEAKY_RELU, (0 if name == "relu" else node.named("negative_slope").get("negative_slope", 0.01), 0)
    if name == "relu6":
        return Kind.CLAMP, (0, 6)
    if name == "hardtanh":
        given = node.named("min_val max_val")
        return Kind.CLAMP, (
            max(given.get("min_val", -1), -_LARGEST_FLOAT),
            min(given.get("max_val", 1), _LARGEST_FLOAT),
        )
    if name == "elu":
        return Kind.ELU, (node.named("alpha").get("alpha", 1), 0)
    if name == "gelu" and node.kwargs.get("approximate", "none") != "none":
        raise Unsupported("its gelu is approximated by tanh")
    return (Kind.GELU, (0, 0)) if name == "gelu" else None


def layers_of(node: Node, current: Tensor, slot: SlotOf) -> list[Layer]:
    """For a call that takes `current`, the last layer's output, and nothing else that depends on the rows."""
    name = node.name.strip("_")
    if name in _ARITHMETIC:
        return [_arithmetic(node, name, current)]
    if node.input is not current:
        raise Unsupported(f"it calls {node.name}")
    if node.op == "identity" or node.function in RESHAPES or name == "clone":
        return []
    if node.function in DROPOUTS:
        return [_dropout(node)]
    if (activation := _activation(node, name)) is not None:
        shape = _as_image(node.shape)
        return [Layer(activation[0], shape, shape, numbers=activation[1])]
    if name == "linear":
        return [_linear(node, slot)]
    if name in ("conv1d", "conv2d"):
        return [_convolution(node, slot)]
    if name == "batch_norm":
        return _batch_norm(node, slot)
    if name in ("max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d"):
        return [_pooling(node)]
    if name in ("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_avg_pool1d", "adaptive_avg_pool2d"):
        return [_adaptive_pooling(node)]
    if name == "mean":
        return [_mean(node)]
    raise Unsupported(f"it calls {node.name}")
