"""Inner products with an aggregate that is not yet known, without keeping every update."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from fedkeel.core import streams
from fedkeel.core.moves import Moves

BUCKETS = 8192
"""A cosine taken from sketches is off by about 1 / sqrt(BUCKETS), or 0.01."""


@lru_cache(maxsize=1)
def _signs(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    bits = streams.generator(0, "sketch").integers(0, 2, width, dtype="int8")
    return torch.from_numpy(2 * bits - 1).to(device, dtype)


def fold(rows: Tensor, buckets: int = BUCKETS) -> Tensor:
    """A count sketch: random signs, then numbers that are `buckets` apart added together."""
    width = rows.shape[-1]
    signed = rows * _signs(width, rows.dtype, rows.device)
    whole = width - width % buckets
    rest = functional.pad(signed[..., whole:], (0, whole + buckets - width))
    return torch.unflatten(signed[..., :whole], -1, (whole // buckets, buckets)).sum(-2) + rest


class Sketch:
    def __init__(self, moves: Moves) -> None:
        self.folded = moves.reduced(fold)

    def dots(self, vector: Tensor) -> Tensor:
        return self.folded @ fold(vector)
