"""Clipping, normalising and compressing what a client uploads: the `[updates]` table."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fedkeel.core.moves import Moves
from fedkeel.core.options import OptionError, Options, Positive, Ratio

_INDEX_BYTES = 4
_ROUNDING = 1.01


@dataclass(frozen=True)
class Sent:
    """An upload as the server will decode it.

    Attributes:
        residual: What was meant but not sent, which the client adds to its next upload.
    """

    moves: Moves
    bytes_each: int
    residual: Tensor | None


@dataclass(frozen=True, kw_only=True)
class Uplink(Options):
    """What is done to each upload of each client, in the order of the keys.

    Args:
        clip: A bound on its norm, which the server enforces too.
        normalize: A norm to give it, or `true` for 1. A zero update stays zero.
        compress: `topk` sends the largest numbers, and the rest later (error feedback).
        keep: The share of the numbers that `topk` sends.
    """

    clip: Positive | None = None
    normalize: Positive | bool = False
    compress: Literal["none", "float16", "topk"] = "none"
    keep: Ratio = 0.1

    def check(self) -> None:
        if self.clip is not None and self.normalize:
            raise OptionError("clip", "would be ignored beside normalize, which sets every update's norm.")

    @property
    def lossy(self) -> bool:
        return self.clip is not None or bool(self.normalize) or self.compress != "none"

    def send_update(self, moves: Moves, residual: Tensor | None, item_bytes: int) -> Sent:
        """Clipping an update is meant to lose something. Only what top-k leaves out is sent later."""
        moves = self._bound(moves)
        if self.compress != "topk":
            return Sent(*self._encode(moves, item_bytes), None)
        meant = moves.dense() if residual is None else moves.dense() + residual
        sent, size = self._encode(Moves.of(meant), item_bytes)
        return Sent(sent, size, meant - sent.dense())

    def send_increment(self, moves: Moves, residual: Tensor | None, item_bytes: int) -> Sent:
        """Whatever an increment loses is sent later, or the server's sum would be wrong for ever."""
        if not self.lossy:
            return Sent(moves, moves.width * item_bytes, None)
        meant = moves.dense() if residual is None else moves.dense() + residual
        sent, size = self._encode(self._bound(Moves.of(meant)), item_bytes)
        return Sent(sent, size, meant - sent.dense())

    def enforce(self, moves: Moves, is_update: bool) -> Moves:
        """At the server: bound again the rows that are over it by more than rounding."""
        bound = self.clip or float(self.normalize)
        if not bound:
            return moves
        if is_update and self.compress == "topk":
            # It also carries what earlier updates left out, which shrinks by at least this factor each time.
            bound /= 1 - math.sqrt(1 - self._kept(moves.width) / moves.width)
        return moves.scaled(torch.where((norms := moves.norms()) > bound * _ROUNDING, bound / norms, 1))

    def _kept(self, width: int) -> int:
        return max(1, round(self.keep * width))

    def _bound(self, moves: Moves) -> Moves:
        moves = moves.formed() if self.clip is not None or self.normalize else moves
        if self.clip is not None:
            return moves.scaled((self.clip / moves.norms()).clamp_(max=1))
        if self.normalize:
            norms = moves.norms()
            return moves.scaled(torch.where(norms > 0, float(self.normalize) / norms, 0))
        return moves

    def _encode(self, moves: Moves, item_bytes: int) -> tuple[Moves, int]:
        width = moves.width
        if self.compress == "none":
            return moves, width * item_bytes
        rows = moves.dense()
        if self.compress == "float16":
            return Moves.of(rows.half().to(rows.dtype)), width * 2
        kept = self._kept(width)
        # NaN sorts as the largest value, so a spoilt update is still seen to be one.
        largest = rows.abs().topk(kept, sorted=False).indices
        sparse = torch.zeros_like(rows).scatter_(1, largest, rows.gather(1, largest))
        # Positions go as a list of indices or as a bitmap, whichever is shorter.
        return Moves.of(sparse), kept * item_bytes + min(kept * _INDEX_BYTES, math.ceil(width / 8))
