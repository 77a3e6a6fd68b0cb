"""Decoded images as a model's rows: in memory or on disk, standardised and augmented as they are taken."""

import math
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.arrays import Ints, Keys
from fedkeel.data.examples import Examples, Form, fingerprint
from fedkeel.data.images.keys import Augmentation
from fedkeel.errors import DataError

LARGEST_IN_MEMORY = 1 << 30

_LARGEST_SHIFT = 1 / 8
_LARGEST_CHANGE_OF_LIGHT = 0.2
_AS_READ = Form(torch.device("cpu"), torch.float32, torch.int64)


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """In memory if it is small, and otherwise in a temporary file that goes when the process does."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= LARGEST_IN_MEMORY:
        return np.empty(shape, dtype)
    # Writing to a mapped file on a full disk kills the process without a word.
    if size > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        raise DataError(
            f"The decoded images need {size / 1e9:,.1f} GB, and {tempfile.gettempdir()} has {free / 1e9:,.1f} GB free. "
            "Set TMPDIR to a folder with room, or make data.size smaller."
        )
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def standardised(pixels: NDArray[Any], mean: Sequence[float], scale: Sequence[float], dtype: torch.dtype) -> Tensor:
    """From `[..., channels, height, width]` in 8 or 16 bits."""
    x = torch.from_numpy(pixels.astype(np.float32)).to(dtype).div_(np.iinfo(pixels.dtype).max)
    return x.sub_(x.new_tensor(mean)[:, None, None]).div_(x.new_tensor(scale)[:, None, None])


@dataclass(frozen=True)
class StoredImages(Examples):
    """`y` holds a label for each row, or a mask in bytes."""

    pixels: NDArray[Any]
    y: Tensor
    mean: Sequence[float] = (0.0,)
    scale: Sequence[float] = (1.0,)
    augment: Sequence[Augmentation] = ()
    random: bool = False
    form: Form = _AS_READ

    def take(self, rows: Ints, keys: Keys | None = None) -> tuple[Tensor, Tensor]:
        x, y = standardised(self.pixels[rows], self.mean, self.scale, self.form.x), self.y[torch.as_tensor(rows)]
        if keys is not None and self.augment:
            x, y = augmented(x, y, keys, self.augment)
        return x.to(self.form.device), y.to(self.form.y).to(self.form.device)

    def to(self, form: Form) -> Examples:
        return replace(self, form=form)

    def fingerprint(self) -> bytes:
        return fingerprint(self.pixels, self.y)


def augmented(x: Tensor, y: Tensor, keys: Keys, kinds: Sequence[Augmentation]) -> tuple[Tensor, Tensor]:
    """Each row changes by its own key alone. A mask moves with its image."""

    def draw(purpose: str) -> Tensor:
        return torch.from_numpy(streams.uniform(streams.derive(keys, purpose)))

    def sources(axis: str, side: int, may_mirror: bool) -> Tensor:
        """Where along one axis each pixel comes from, `[rows, side]`."""
        places, reach = torch.arange(side).expand(len(x), side), math.ceil(side * _LARGEST_SHIFT)
        if "shift" in kinds:
            places = places + (draw(f"shift {axis}") * (2 * reach + 1)).long()[:, None] - reach
            places = (side - 1) - (side - 1 - places.abs()).abs()
        return torch.where(draw(f"mirror {axis}")[:, None] < 0.5, side - 1 - places, places) if may_mirror else places

    height, width = x.shape[2:]
    down = sources("down", height, "turn" in kinds)[:, :, None]
    places = down * width + sources("across", width, "turn" in kinds or "flip" in kinds)[:, None, :]
    if "turn" in kinds and height == width:
        places = torch.where(draw("transpose")[:, None, None] < 0.5, places.mT, places)
    places = places.flatten(1)
    x = x.flatten(2).gather(2, places[:, None].expand(-1, x.shape[1], -1)).view_as(x)
    if y.dim() == 3:
        y = y.flatten(1).gather(1, places).view_as(y)
    if "brightness" in kinds:
        gain, offset = (
            ((2 * draw(purpose) - 1) * _LARGEST_CHANGE_OF_LIGHT).to(x.dtype).view(-1, 1, 1, 1)
            for purpose in ("gain", "offset")
        )
        x = x * (1 + gain) + offset
    return x, y
