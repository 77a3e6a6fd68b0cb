"""Grouping a traced chain into the layers that the C code knows."""

import math
from dataclasses import dataclass, field

from torch import nn

from fedkeel.kernels.compiled.structs import Geometry
from fedkeel.kernels.dropout import mask_shape
from fedkeel.kernels.kernel import Unfit
from fedkeel.kernels.stack.trace import Link

MOST_PATCH_NUMBERS = 1 << 18


@dataclass
class Stage:
    """A Linear layer, or a convolution and its max pooling; then perhaps a ReLU, and perhaps dropout."""

    weight: str | None
    bias: str | None
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    relu: bool = False
    dropout: float = 0.0
    dropped_together: int = 1
    geometry: Geometry = field(default_factory=Geometry)


def stages_of(links: list[Link], shape: tuple[int, ...], module: nn.Module) -> list[Stage]:
    """`shape` is that of one row's input."""
    stages: list[Stage] = []
    can_pool = False
    for link in links:
        if link.kind == "linear":
            stages.append(Stage(link.weight, link.bias, shape, link.shape))
        elif link.kind == "conv":
            geometry = _convolution(link, shape, tuple(module.get_parameter(str(link.weight)).shape))
            stages.append(Stage(link.weight, link.bias, shape, link.shape, geometry=geometry))
        elif link.kind == "relu" and stages:
            stages[-1].relu = True
        elif link.kind == "max_pool" and can_pool:
            _add_pooling(stages[-1], link)
        elif link.kind == "dropout" and stages and not stages[-1].dropout and link.kwargs["p"] < 1:
            _add_dropout(stages[-1], link)
        elif link.kind != "reshape":
            raise Unfit("it has layers other than Linear, Conv2d, max pooling after a convolution, ReLU and dropout")
        shape, can_pool = link.shape, link.kind == "conv"
    return stages


def _add_dropout(stage: Stage, link: Link) -> None:
    assert link.function is not None
    draws = math.prod(mask_shape(link.function, (1, *link.shape)))
    stage.dropout, stage.dropped_together = link.kwargs["p"], math.prod(link.shape) // draws


def _convolution(link: Link, image: tuple[int, ...], weight: tuple[int, ...]) -> Geometry:
    if link.kwargs["groups"] != 1:
        raise Unfit("a convolution has groups")
    if math.prod(weight[1:]) * math.prod(link.shape[1:]) > MOST_PATCH_NUMBERS:
        raise Unfit("a convolution is too large to stay in the cache")
    moves = {key: tuple(link.kwargs[key]) for key in ("stride", "padding", "dilation")}
    unpooled = {"convolved": link.shape[1:], "pooled": link.shape[1:], "window": (1, 1), "window_stride": (1, 1)}
    return Geometry(channels=image[0], image=image[1:], filter=weight[2:], **moves, **unpooled)


def _add_pooling(stage: Stage, link: Link) -> None:
    pooling, geometry = link.kwargs, stage.geometry
    if any(pooling["padding"]) or pooling["ceil_mode"] or pooling["dilation"] != [1, 1]:
        raise Unfit("its max pooling has padding or dilation")
    geometry.window, geometry.window_stride = tuple(pooling["kernel_size"]), tuple(pooling["stride"])
    geometry.pooled, stage.outputs = link.shape[1:], link.shape
