"""Random changes to a batch of training images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.arrays import Ints, Keys
from fedkeel.data.examples import Examples, Form, TensorExamples

_LARGEST_SHIFT = 1 / 8
_LARGEST_CHANGE_OF_LIGHT = 0.2


def reach_of(side: int) -> int:
    """By how many pixels an image may be moved, unless the user says."""
    return math.ceil(side * _LARGEST_SHIFT)


def _uniform(keys: Keys, purpose: str) -> Tensor:
    return torch.from_numpy(streams.uniform(streams.derive(keys, purpose)))


def cropped(x: Tensor, keys: Keys, padding: int) -> Tensor:
    """Each image padded with zeros on all sides, and cut to its own size again at a place that its key decides."""
    top, left = ((_uniform(keys, f"crop {axis}") * (2 * padding + 1)).long() for axis in ("down", "across"))
    windows = torch.nn.functional.pad(x, [padding] * 4).unfold(2, x.shape[2], 1).unfold(3, x.shape[3], 1)
    return windows[torch.arange(len(x)), :, top, left]


def augmented(x: Tensor, y: Tensor, keys: Keys, kinds: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Each row changes by its own key alone. A mask moves with its image."""

    def sources(axis: str, side: int, may_mirror: bool) -> Tensor:
        """Where along one axis each pixel comes from, `[rows, side]`."""
        places, reach = torch.arange(side).expand(len(x), side), reach_of(side)
        if "shift" in kinds:
            places = places + (_uniform(keys, f"shift {axis}") * (2 * reach + 1)).long()[:, None] - reach
            places = (side - 1) - (side - 1 - places.abs()).abs()
        if not may_mirror:
            return places
        return torch.where(_uniform(keys, f"mirror {axis}")[:, None] < 0.5, side - 1 - places, places)

    height, width = x.shape[2:]
    down = sources("down", height, "turn" in kinds)[:, :, None]
    places = down * width + sources("across", width, "turn" in kinds or "flip" in kinds)[:, None, :]
    if "turn" in kinds and height == width:
        places = torch.where(_uniform(keys, "transpose")[:, None, None] < 0.5, places.mT, places)
    places = places.flatten(1).to(x.device)
    x = x.flatten(2).gather(2, places[:, None].expand(-1, x.shape[1], -1)).view(x.shape)
    if y.dim() == 3:
        y = y.flatten(1).gather(1, places).view_as(y)
    if "brightness" in kinds:
        gain, offset = (
            ((2 * _uniform(keys, purpose) - 1) * _LARGEST_CHANGE_OF_LIGHT).to(x.dtype).to(x.device).view(-1, 1, 1, 1)
            for purpose in ("gain", "offset")
        )
        x = x * (1 + gain) + offset
    return x, y


@dataclass(frozen=True)
class AugmentedImages(TensorExamples):
    """Labelled images in memory, which change only when they are taken for training.

    Attributes:
        padding: That of a random crop, or 0 for none.
    """

    kinds: Sequence[str] = ()
    padding: int = 0
    random: bool = True

    def take(self, rows: Ints, keys: Keys | None = None) -> tuple[Tensor, Tensor]:
        x, y = super().take(rows)
        if keys is not None and self.padding:
            x = cropped(x, keys, self.padding)
        return augmented(x, y, keys, self.kinds) if keys is not None and self.kinds else (x, y)

    def to(self, form: Form) -> Examples:
        plain = super().to(form)
        assert isinstance(plain, TensorExamples)
        return replace(self, x=plain.x, y=plain.y, pixels=plain.pixels)
