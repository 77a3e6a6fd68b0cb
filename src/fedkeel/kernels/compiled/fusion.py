"""Grouping a chain into the layers that the C code knows."""

import math

from fedkeel.kernels.compiled.structs import CLayer, Geometry
from fedkeel.kernels.dropout import mask_shape
from fedkeel.kernels.kernel import Unsupported
from fedkeel.kernels.trace import Node

MOST_PATCH_NUMBERS = 1 << 18


def fuse(chain: list[Node], shape: tuple[int, ...]) -> list[CLayer]:
    """The layers without their parameters, for inputs whose rows have this shape.

    Each is a Linear layer, or a convolution and its max pooling; then perhaps a ReLU, and perhaps dropout.
    """
    layers: list[CLayer] = []
    can_pool = False
    for node in chain:
        if node.op in ("linear", "conv"):
            layer = CLayer(inputs=math.prod(shape), outputs=math.prod(node.shape), dropped_together=1)
            layer.geometry = _convolution(node, shape) if node.op == "conv" else Geometry()
            layers.append(layer)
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


def _add_pooling(layer: CLayer, node: Node) -> None:
    pooling = node.options
    if any(pooling["padding"]) or pooling["ceil_mode"] or pooling["dilation"] != [1, 1]:
        raise Unsupported("its max pooling has padding or dilation")
    layer.geometry.window = tuple(pooling["kernel_size"])
    layer.geometry.window_stride = tuple(pooling["stride"])
    layer.geometry.pooled = node.shape[1:]
    layer.outputs = math.prod(node.shape)
