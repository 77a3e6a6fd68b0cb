"""How a model's trainable parameters lie in one vector of d numbers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """Names and shapes, in order. Buffers and frozen parameters are not here; tied ones are, once."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, named: Iterable[tuple[str, Tensor]]) -> "Layout":
        pairs = list(named)
        return cls(tuple(name for name, _ in pairs), tuple(tuple(tensor.shape) for _, tensor in pairs))

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of `[..., d]` as `[..., *shape]`, one for each parameter."""
        leading = flat.shape[:-1]
        parts = flat.split(self.sizes, -1)
        return [part.reshape((*leading, *shape)) for part, shape in zip(parts, self.shapes, strict=True)]

    @staticmethod
    def join(parts: Iterable[Tensor]) -> Tensor:
        """One model's parameters as a new `[d]` vector."""
        return torch.cat([part.reshape(-1) for part in parts])
