"""Where each number of a forward pass lies among the layers' results.

Every tensor has a twin of places. A reshape, transpose or slice is simply applied to the twin too, and the layer
that reads the tensor checks that the places are in the order that the C code will take them in.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fedkeel.kernels.graph.nodes import GraphLayer, Kind
from fedkeel.kernels.kernel import Unsupported
from fedkeel.kernels.trace import Node

_LAYER = 1 << 40
"""A place is this times its layer's index, plus its offset in the layer's `[rows, positions, channels]`."""


def as_positions(x: Tensor) -> Tensor:
    """A view of a model's input as `[rows, positions, channels]`: from symbols, images, or sequences and vectors."""
    if not x.is_floating_point():
        return x.reshape(len(x), -1, 1)
    return x.flatten(2).mT if x.dim() == 4 else x.reshape(len(x), -1, x.shape[-1])


class Places:
    """The layers so far, and the twin of each tensor that the input `x` has led to."""

    def __init__(self, x: Tensor) -> None:
        self.rows = len(x)
        self.layers: list[GraphLayer] = []
        self._twins: dict[int, Tensor] = {}
        first = self.add(Kind.INPUT, 0, *as_positions(x).shape[1:])
        self.put(x, first.mT if x.dim() == 4 and x.is_floating_point() else first)

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._twins

    def put(self, tensor: Tensor, places: Tensor) -> None:
        # With the tensor's own strides, the twin allows the same views.
        self._twins[id(tensor)] = torch.empty_like(tensor, dtype=torch.int64).copy_(places.reshape(tensor.shape))

    def read_by(self, node: Node) -> list[Tensor]:
        """The twins of those of its arguments that have one."""
        if node.overwritten & self._twins.keys():
            raise Unsupported("it changes a tensor through a view of it")
        return [self._twins[id(tensor)] for tensor in node.tensors if tensor in self]

    def _whole(self, index: int) -> Tensor:
        shape = self.rows, self.layers[index].positions, self.layers[index].channels
        return torch.arange(math.prod(shape)).view(shape) + index * _LAYER

    def _index(self, places: Tensor) -> int:
        return int(places.flatten()[0]) // _LAYER

    def channels(self, places: Tensor) -> int:
        return self.layers[self._index(places)].channels

    def is_whole(self, places: Tensor) -> bool:
        """Whether these are all of one layer's, in order, with the channels last."""
        whole = self._whole(self._index(places))
        return places.shape[-1] == whole.shape[-1] and torch.equal(places.flatten(), whole.flatten())

    def source(self, places: Tensor) -> int:
        """The layer whose whole result these are. For each row's last position, that is a new one."""
        index = self._index(places)
        if self.is_whole(places):
            return index
        last = self._whole(index)[:, -1]
        if places.shape[-1] != last.shape[-1] or not torch.equal(places.flatten(), last.flatten()):
            raise Unsupported("it rearranges its numbers in a way that has no tuned form")
        return self._index(self.add(Kind.LAST_POSITION, index, 1, last.shape[-1]))

    def add(self, kind: Kind, source: int, positions: int, channels: int, **details: Any) -> Tensor:
        """A new layer's places."""
        self.layers.append(GraphLayer(kind, source, positions, channels, **details))
        return self._whole(len(self.layers) - 1)

    def add_planes(self, result: Tensor, kind: Kind, x: Tensor, **details: Any) -> None:
        """A layer that reads and gives `[rows, channels, ...]`."""
        if len(x) != self.rows:
            raise Unsupported("it takes one row for several")
        source = self.source(x.movedim(1, -1))
        self.put(result, self.add(kind, source, math.prod(result.shape[2:]), result.shape[1], **details).mT)

    def add_sum(self, result: Tensor, *terms: Tensor) -> None:
        """The sum of two terms, or the ReLU of one. The result keeps whatever order they share."""
        *others, latest = sorted(map(self._index, terms))
        offsets = terms[0] % _LAYER
        layer = self.layers[latest]
        for term in terms:
            index = self._index(term)
            alike = self._whole(index).shape == self._whole(latest).shape and term.shape == offsets.shape
            if not alike or not torch.equal(term, offsets + index * _LAYER):
                raise Unsupported("it adds tensors that differ in shape or order")
        self.add(
            Kind.COPY, latest, layer.positions, layer.channels, addend=others[0] if others else -1, relu=not others
        )
        self.put(result, offsets + (len(self.layers) - 1) * _LAYER)
