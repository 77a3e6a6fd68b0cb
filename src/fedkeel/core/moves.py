"""A `[k, d]` block of client updates that is formed only when something needs it row by row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fedkeel.core.allocation import new_empty

_NUMBERS_IN_ONE_NORM = 1 << 18


class Piece(Protocol):
    """Some consecutive columns of the block, in whatever form a kernel left them."""

    @property
    def width(self) -> int: ...

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""

    def squares(self) -> Tensor:
        """Each row's squared norm, `[k]`."""

    def dots(self, vector: Tensor) -> Tensor:
        """Each row's inner product with `vector`, `[k]`."""

    def combine(self, weights: Tensor, out: Tensor) -> None:
        """Write the weighted sum of the rows, `[width]`."""

    def select(self, rows: Tensor) -> "Piece": ...

    def columns(self, rows: Tensor, start: int, stop: int) -> Tensor:
        """That part of `form()`."""

    def form(self) -> Tensor:
        """The rows themselves, `[k, width]`."""


@dataclass(frozen=True)
class FormedPiece:
    rows: Tensor

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def squares(self) -> Tensor:
        if self.width <= _NUMBERS_IN_ONE_NORM:
            return torch.linalg.vector_norm(self.rows, dim=1).square_()  # type: ignore[no-any-return]
        # PyTorch's norm adds one number after another, and over millions the later ones are lost to rounding.
        parts = [torch.linalg.vector_norm(part, dim=1) for part in self.rows.split(_NUMBERS_IN_ONE_NORM, 1)]
        return torch.linalg.vector_norm(torch.stack(parts), dim=0).square_()  # type: ignore[no-any-return]

    def dots(self, vector: Tensor) -> Tensor:
        return self.rows @ vector

    def combine(self, weights: Tensor, out: Tensor) -> None:
        if len(self.rows) == 1:
            # BLAS takes several times as long over a matrix of one column.
            torch.mul(self.rows[0], weights[0], out=out)
        else:
            torch.mv(self.rows.T, weights, out=out)

    def select(self, rows: Tensor) -> Piece:
        return FormedPiece(self.rows[rows])

    def columns(self, rows: Tensor, start: int, stop: int) -> Tensor:
        return self.rows[:, start:stop].index_select(0, rows)

    def form(self) -> Tensor:
        return self.rows


def _sum(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.stack(parts).sum(0)


class Moves:
    """How far each of k clients moved: new minus old.

    Upload it as it is and the rows may never be formed, which is the fastest path. `dense()` gives
    them as a `[k, d]` tensor.
    """

    def __init__(self, pieces: Sequence[Piece], scale: Tensor | None = None) -> None:
        self._pieces = pieces
        self._scale = scale
        self._unscaled_norms: Tensor | None = None
        self._given: tuple[Tensor, Tensor, int] | None = None

    @classmethod
    def of(cls, rows: "Tensor | Moves") -> "Moves":
        return rows if isinstance(rows, Moves) else cls([FormedPiece(rows)])

    @classmethod
    def with_norms(cls, rows: Tensor, norms: Tensor) -> "Moves":
        """For a kernel that took the norms while the rows were in the cache. They count until the rows change."""
        moves = cls.of(rows)
        moves._given = None if rows.is_inference() else (norms, rows, rows._version)
        return moves

    @property
    def width(self) -> int:
        return sum(piece.width for piece in self._pieces)

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self._pieces)

    def dense(self) -> Tensor:
        """The `[k, d]` rows. They may share memory with this object, so do not use it once you have changed them."""
        formed = [piece.form() for piece in self._pieces]
        rows = formed[0] if len(formed) == 1 else torch.cat(formed, 1)
        return rows if self._scale is None else rows * self._scale[:, None]

    def joined(self) -> "Moves":
        """The same rows as one tensor, so that `dense` costs nothing from here on."""
        is_one = len(self._pieces) == 1 and isinstance(self._pieces[0], FormedPiece) and self._scale is None
        return self if is_one else Moves.of(self.dense())

    def formed(self) -> "Moves":
        """The same rows, held as such. A bound needs that: the norm of a product of factors can be lost to rounding."""
        return Moves([FormedPiece(piece.form()) for piece in self._pieces], self._scale)

    def reader(self, rows: Tensor) -> Callable[[int, int], Tensor]:
        """A function that forms the rows at these positions, but only from one column up to another."""

        def read(start: int, stop: int) -> Tensor:
            parts = []
            for piece in self._pieces:
                if start < piece.width and stop > 0:
                    parts.append(piece.columns(rows, max(start, 0), min(stop, piece.width)))
                start = start - piece.width
                stop = stop - piece.width
            found = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
            return found if self._scale is None else found * self._scale[rows, None]

        return read

    def reduced(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of the dense rows, which an engine may apply where they are."""
        return function(self.dense())

    def norms(self) -> Tensor:
        """Each row's norm. It is finite only if the whole row is."""
        if self._given is not None:
            (norms, rows, version), self._given = self._given, None
            self._unscaled_norms = norms if rows._version == version else None
        if self._unscaled_norms is None:
            self._unscaled_norms = _sum([piece.squares() for piece in self._pieces]).sqrt()
        return self._unscaled_norms if self._scale is None else self._unscaled_norms * self._scale.abs()

    def _with_parts(self, vector: Tensor) -> Iterator[tuple[Piece, Tensor]]:
        """Each piece with its own columns of a vector."""
        widths = [piece.width for piece in self._pieces]
        return zip(self._pieces, vector.split(widths) if len(widths) > 1 else [vector], strict=True)

    def dots(self, vector: Tensor) -> Tensor:
        dots = _sum([piece.dots(part) for piece, part in self._with_parts(vector)])
        return dots if self._scale is None else dots * self._scale

    def combine(self, weights: Tensor) -> Tensor:
        weights = weights if self._scale is None else weights * self._scale
        total = new_empty(weights, [self.width])
        for piece, part in self._with_parts(total):
            piece.combine(weights, part)
        return total

    def scaled(self, factors: Tensor) -> "Moves":
        """Each row times its own factor, at no cost."""
        factors = factors.reshape(-1)
        scaled = Moves(self._pieces, factors if self._scale is None else factors * self._scale)
        scaled._unscaled_norms = self._unscaled_norms
        return scaled

    def select(self, rows: Tensor) -> "Moves":
        """Only the rows at these positions. A zero weight would not remove a NaN; this does."""
        pieces = [piece.select(rows) for piece in self._pieces]
        return Moves(pieces, None if self._scale is None else self._scale[rows])
