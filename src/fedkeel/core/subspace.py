"""Random subspaces of a model's parameters, small enough to hold for any network.

A parameter is read as a matrix whose rows have the layer's input width m, and each row is projected on
the same r = ratio * m directions. So P is block diagonal and is never formed.
"""

import copy
import math
from functools import lru_cache
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.layout import Layout

Projector = Literal["orthogonal", "coordinates"]

WIDEST_DENSE_BASIS = 1024
LEAVES_THE_SUBSPACE = "projecting a step on the constraints would take it out of the subspace"


class Basis(Protocol):
    """r orthonormal directions among m, applied along the last dimension."""

    rank: int

    def project(self, wide: Tensor) -> Tensor: ...

    def lift(self, narrow: Tensor) -> Tensor: ...


class _Directions:
    """Uniformly random directions, held as an m by r matrix."""

    def __init__(self, width: int, ratio: float, rng: np.random.Generator, like: Tensor) -> None:
        self.rank = _rank(width, ratio)
        self._matrix = torch.linalg.qr(torch.from_numpy(rng.standard_normal((width, self.rank))))[0].to(like)

    def project(self, wide: Tensor) -> Tensor:
        return wide @ self._matrix  # type: ignore[no-any-return]

    def lift(self, narrow: Tensor) -> Tensor:
        return narrow @ self._matrix.T  # type: ignore[no-any-return]


class _Coordinates:
    """A random subset of the coordinates."""

    def __init__(self, width: int, ratio: float, rng: np.random.Generator, like: Tensor) -> None:
        self.rank = _rank(width, ratio)
        self._width = width
        self._kept = torch.from_numpy(np.sort(rng.choice(width, self.rank, replace=False))).to(like.device)

    def project(self, wide: Tensor) -> Tensor:
        return wide.index_select(-1, self._kept)

    def lift(self, narrow: Tensor) -> Tensor:
        return narrow.new_zeros((*narrow.shape[:-1], self._width)).index_copy_(-1, self._kept, narrow)


class _Tiled:
    """For wide layers: shuffle the coordinates, then use one small basis on each tile of them."""

    def __init__(self, width: int, ratio: float, rng: np.random.Generator, like: Tensor) -> None:
        self._tiles = math.ceil(width / WIDEST_DENSE_BASIS)
        self._width, tile_width = width, width // self._tiles
        # Fewer than `tiles` coordinates are left over. They sit this draw out, and differ in the next.
        self._order = torch.from_numpy(rng.permutation(width)[: self._tiles * tile_width]).to(like.device)
        self._tile = _Directions(tile_width, ratio, rng, like)
        self.rank = self._tiles * self._tile.rank

    def project(self, wide: Tensor) -> Tensor:
        return self._tile.project(wide[..., self._order].unflatten(-1, (self._tiles, -1))).flatten(-2)

    def lift(self, narrow: Tensor) -> Tensor:
        shuffled = self._tile.lift(narrow.unflatten(-1, (self._tiles, -1))).flatten(-2)
        return narrow.new_zeros((*narrow.shape[:-1], self._width)).index_copy_(-1, self._order, shuffled)


def _rank(width: int, ratio: float) -> int:
    return max(1, round(ratio * width))


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


class Subspace:
    """The r by d matrix P with orthonormal rows.

    Attributes:
        bases: One for each parameter.
        wide: The parameters as matrices of m columns.
        narrow: Their coordinates in the subspace, as matrices of r columns.
    """

    def __init__(self, layout: Layout, ratio: float, projector: Projector, key: int, like: Tensor) -> None:
        wide = Layout(layout.names, tuple(matrix_shape(shape) for shape in layout.shapes))
        bases: list[Basis] = []
        for position, (_, width) in enumerate(wide.shapes):
            whole = _rank(width, ratio) == width
            dense = _Directions if width <= WIDEST_DENSE_BASIS else _Tiled
            kind = _Coordinates if whole or projector == "coordinates" else dense
            bases.append(kind(width, ratio, streams.generator(key, position), like))
        self._hold(wide, bases)

    def within(self, larger: Layout, like: Tensor) -> "Subspace":
        """The same subspace among more parameters, with all directions of those that are new."""
        wider = copy.copy(self)
        own = dict(zip(self.wide.names, self.bases, strict=True))
        wide = Layout(larger.names, tuple(matrix_shape(shape) for shape in larger.shapes))
        widths = zip(wide.names, wide.shapes, strict=True)
        wider._hold(wide, [own.get(name) or _Coordinates(m, 1, streams.generator(0), like) for name, (_, m) in widths])
        return wider

    def _hold(self, wide: Layout, bases: list[Basis]) -> None:
        self.wide = wide
        self.bases = bases
        shapes = tuple((rows, basis.rank) for (rows, _), basis in zip(wide.shapes, bases, strict=True))
        self.narrow = Layout(wide.names, shapes)

    @property
    def size(self) -> int:
        """r, over all parameters."""
        return self.narrow.size

    @property
    def shares(self) -> list[float]:
        """r / m for each parameter."""
        return [narrow / wide for narrow, wide in zip(self.narrow.sizes, self.wide.sizes, strict=True)]

    def project(self, full: Tensor) -> Tensor:
        """P v, from `[..., d]` to `[..., r]`."""
        parts = zip(self.bases, self.wide.split(full), strict=True)
        return torch.cat([basis.project(part).flatten(-2) for basis, part in parts], -1)

    def add_lifted(self, full: Tensor, coordinates: Tensor) -> Tensor:
        """`full += P^T coordinates`, in place."""
        for basis, wide, narrow in zip(self.bases, self.wide.split(full), self.narrow.split(coordinates), strict=True):
            wide += basis.lift(narrow.contiguous())
        return full

    def lift(self, coordinates: Tensor) -> Tensor:
        """P^T w, from `[..., r]` to `[..., d]`."""
        return self.add_lifted(coordinates.new_zeros((*coordinates.shape[:-1], self.wide.size)), coordinates)


@lru_cache(maxsize=2)
def shared_subspace(
    layout: Layout, ratio: float, projector: Projector, key: int, dtype: torch.dtype, device: torch.device
) -> Subspace:
    """The server and every block of clients ask for the same draw, so it is made once."""
    return Subspace(layout, ratio, projector, key, torch.empty(0, dtype=dtype, device=device))
