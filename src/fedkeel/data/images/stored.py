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

from fedkeel.core.arrays import Ints, Keys
from fedkeel.data.examples import Examples, Form, fingerprint
from fedkeel.data.images.augmentation import augmented
from fedkeel.data.images.keys import Augmentation
from fedkeel.errors import DataError

LARGEST_IN_MEMORY = 1 << 30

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
