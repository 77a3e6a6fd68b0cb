"""Grouping a chain into the layers that the C code knows."""

import math
from dataclasses import dataclass, field

from fedkeel.kernels.compiled.structs import Geometry
from fedkeel.kernels.dropout import mask_shape
from fedkeel.kernels.kernel import Unsupported
from fedkeel.kernels.trace import Node

MOST_PATCH_NUMBERS = 1 << 18


@dataclass
class FusedLayer:
    """A Linear layer, or a convolution and its max pooling; then perhaps a ReLU, and perhaps dropout."""

    weights: dict[str, str]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    relu: bool = False
    dropout: float = 0.0
    dropped_together: int = 1
    geometry: Geometry = field(default_factory=Geometry)


def fuse(chain: list[Node], shape: tuple[int, ...]) -> list[FusedLayer]:
    """`shape` is that of one row's input."""
    layers: list[FusedLayer] = []
    can_pool = False
    for node in chain:
        if node.op == "linear":
            layers.append(FusedLayer(node.weights, shape, node.shape))
        elif node.op == "conv":
            layers.append(FusedLayer(node.weights, shape, node.shape, geometry=_convolution(node, shape)))
        elif node.op == "relu" and layers:
            layers[-1].relu = True
        elif node.op == "max_pool" and can_pool:
            _add_pooling(layers[-1], node)
        elif node.op == "dropout" and layers and not layers[-1].dropout and node.options["p"] < 1:
            draws = math.prod(mask_shape(node.options["function"], (1, *node.shape)))
            layers[-1].dropout = node.options["p"]
            layers[-1].dropped_together = math.prod(node.shape) // draws
        elif node.op != "reshape":
            raise Unsupported(
                "it has layers other than Linear, Conv2d, max pooling after a convolution, ReLU and dropout"
            )
        shape = node.shape
        can_pool = node.op == "conv"
    return layers


def _convolution(node: Node, image: tuple[int, ...]) -> Geometry:
    size, result = node.options["size"], node.shape[1:]
    if node.options["groups"] != 1:
        raise Unsupported("a convolution has groups")
    if image[0] * math.prod(size) * math.prod(result) > MOST_PATCH_NUMBERS:
        raise Unsupported("a convolution is too large to stay in the cache")
    moves = {key: tuple(node.options[key]) for key in ("stride", "padding", "dilation")}
    unpooled = {"convolved": result, "pooled": result, "window": (1, 1), "window_stride": (1, 1)}
    return Geometry(channels=image[0], image=image[1:], filter=size, **moves, **unpooled)


def _add_pooling(layer: FusedLayer, node: Node) -> None:
    pooling = node.options
    if any(pooling["padding"]) or pooling["ceil_mode"] or pooling["dilation"] != [1, 1]:
        raise Unsupported("its max pooling has padding or dilation")
    layer.geometry.window = tuple(pooling["kernel_size"])
    layer.geometry.window_stride = tuple(pooling["stride"])
    layer.geometry.pooled = node.shape[1:]
    layer.outputs = node.shape
