"""A traced network's layers, and the structs of `node.h` that they become."""

import ctypes
import enum
import math
from collections import Counter
from ctypes import c_double, c_int64, c_void_p
from dataclasses import dataclass, field, replace

from fedkeel.kernels.compiled.structs import fields

STRIP = 16
Pair = tuple[int, ...]
Kind = enum.IntEnum("Kind", "INPUT COPY FILTER NORM MAX_POOL MEAN LAST_POSITION EMBEDDING RECURRENCE", start=0)


@dataclass(frozen=True)
class GraphLayer:
    """A layer whose result has `channels` numbers at each of an example's `positions`.

    Attributes:
        source: The index of the layer that it reads, as is `addend`, which is added before any `relu`.
        tensors: The names of its parameters and buffers, by their field in `CNode`.
    """

    kind: Kind
    source: int
    positions: int
    channels: int
    addend: int = -1
    relu: bool = False
    groups: int = 0
    momentum: float = 0.0
    epsilon: float = 0.0
    window: dict[str, Pair] = field(default_factory=dict)
    tensors: dict[str, str] = field(default_factory=dict)


def window(image: Pair, size: Pair, result: Pair, **moves: Pair) -> dict[str, Pair]:
    plain = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1)}
    return plain | {
        key: tuple(pair) for key, pair in (moves | {"image": image, "size": size, "result": result}).items()
    }


def products(layers: list[GraphLayer]) -> int:
    """The multiplications that an example's forward pass takes."""
    return sum(
        layer.positions * layer.channels * layers[layer.source].channels * math.prod(layer.window["size"])
        for layer in layers
        if layer.kind in (Kind.FILTER, Kind.RECURRENCE)
    )


def simplified(layers: list[GraphLayer], output: int) -> list[GraphLayer]:
    """The layers that the output needs, with sums and ReLUs done in place where nothing else reads."""
    readers = Counter([output])
    for index in range(output, 0, -1):
        if readers[index]:
            readers.update([layers[index].source, layers[index].addend])
    kept = [layers[0]]
    moved = {-1: -1, 0: 0}
    for index in (i for i in range(1, output + 1) if readers[i]):
        layer = replace(layers[index], source=moved[layers[index].source], addend=moved[layers[index].addend])
        last = kept[-1]
        follows = layer.kind == Kind.COPY and layer.source == len(kept) - 1 and readers[layers[index].source] == 1
        free = last.kind not in (Kind.INPUT, Kind.RECURRENCE) and not last.relu and min(last.addend, layer.addend) < 0
        if follows and free:
            kept[-1] = replace(last, addend=max(last.addend, layer.addend), relu=layer.relu)
        else:
            kept.append(layer)
        moved[index] = len(kept) - 1
    return kept


class Window(ctypes.Structure):
    _fields_ = fields(c_int64 * 2, "image size stride padding dilation result")


class CNode(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "kind source positions channels addend relu groups"),
        *fields(c_double, "momentum epsilon"),
        ("window", Window),
        *fields(c_void_p, "weight bias weight_gradient bias_gradient running_mean running_variance values deltas"),
        *fields(c_int64, "stride reached"),
        ("scratch", c_void_p),
    )


def as_nodes(layers: list[GraphLayer]) -> "ctypes.Array[CNode]":
    nodes = (CNode * len(layers))()
    for index, layer in enumerate(layers):
        numbers = {key: value for key, value in vars(layer).items() if not isinstance(value, dict)}
        nodes[index] = CNode(**numbers, window=Window(**layer.window), stride=-(-layer.channels // STRIP) * STRIP)
    # Filters read any stride, which spares an image of one channel fifteen of padding.
    if all(layer.addend and (layer.source or layer.kind in (Kind.FILTER, Kind.EMBEDDING)) for layer in layers[1:]):
        nodes[0].stride = layers[0].channels
    return nodes
