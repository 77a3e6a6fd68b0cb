"""Decoding images of any size, depth and colour mode."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fedkeel.data.images.folders import Picture
from fedkeel.errors import DataError

MOST_PIXELS = 150_000_000
COLOURED = 1 << 24
"""Added to a mask's packed red, green and blue, to tell that from a grey value."""

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM")
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)

Pixels = NDArray[Any]


@dataclass(frozen=True)
class Header:
    height: int
    width: int
    grey: bool
    deep: bool


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    try:
        # Not by name: Pillow would map a TIFF into memory, and then scrambles one that is to be turned.
        with picture.content() if picture.content else Path(picture.where).open("rb") as file:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(file, formats=_FORMATS)
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                raise DataError(f"{picture.where} is a stack of several images. Save each as a file of its own.")
            yield image
    except Image.DecompressionBombError:
        raise DataError(f"{picture.where} is over the limit of {MOST_PIXELS:,} pixels. Cut it up.") from None
    except UnidentifiedImageError:
        raise DataError(f"{picture.where} is not an image that can be read. Replace or remove it.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as failure:
        raise DataError(f"Cannot read the image {picture.where}: {failure}. Replace or remove it.") from None


def read_header(picture: Picture) -> Header:
    with _opened(picture) as image:
        # The base method, because a PNG would decode all its pixels to look for EXIF after them.
        sideways = image.format != "TIFF" and Image.Image.getexif(image).get(_ORIENTATION) in _SIDEWAYS
        height, width = image.size if sideways else image.size[::-1]
        return Header(height, width, _is_deep(image) or image.mode in ("1", "L", "LA"), _is_deep(image))


def read_image(picture: Picture, channels: int, size: tuple[int, int] | None) -> Pixels:
    """`[channels, height, width]`, upright, in 8 or 16 bits as the file has them."""
    with _opened(picture) as opened:
        image = ImageOps.exif_transpose(opened)
        if deep := _is_deep(image):
            values = np.asarray(image, np.float32) * (65535 if image.mode == "F" else 1)
            if not 0 <= values.min() <= values.max() <= 65535:
                raise DataError(f"{picture.where} should hold whole numbers from 0 to 65535, or floats from 0 to 1.")
            image = Image.fromarray(values)
        else:
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("L" if channels == 1 else "RGB")
        if size is not None:
            image = image.resize(size[::-1], Image.Resampling.BILINEAR)
        pixels = np.rint(np.asarray(image)).astype(np.uint16) if deep else np.asarray(image)
    return np.broadcast_to(pixels, (channels, *pixels.shape)) if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def read_mask(picture: Picture) -> NDArray[np.int32]:
    with _opened(picture) as opened:
        if opened.format == "JPEG":
            raise DataError(f"The mask {picture.where} is a JPEG, which blurs its classes into others. Save it as PNG.")
        image = ImageOps.exif_transpose(opened)
        if _is_deep(image):
            values = np.asarray(image)
            if not (0 <= values.min() <= values.max() <= 65535 and np.array_equal(values, np.rint(values))):
                raise DataError(f"The mask {picture.where} should hold whole numbers from 0 to 65535.")
            return values.astype(np.int32)
        if image.mode in ("1", "L"):
            return np.asarray(image.convert("L"), np.int32)
        red, green, blue = (np.asarray(band, np.int32) for band in image.convert("RGBA").split()[:3])
    return np.where((red == green) & (red == blue), red, COLOURED + (red << 16) + (green << 8) + blue)


def mask_name(value: int) -> str:
    return str(value) if value < COLOURED else f"#{value - COLOURED:06x}"


def nearest_resize(mask: Pixels, size: tuple[int, int]) -> Pixels:
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(size, mask.shape, strict=True))
    return np.asarray(mask[rows[:, None], columns])


def mirrored_to(pixels: Pixels, height: int, width: int) -> Pixels:
    """At least this large."""
    lacking = [(0, max(0, side - own)) for side, own in zip((height, width), pixels.shape[-2:], strict=True)]
    return np.pad(pixels, [(0, 0)] * (pixels.ndim - 2) + lacking, "symmetric")


def tiles(pixels: Pixels, side: int) -> Iterator[Pixels]:
    """Equal cells mirrored out to the tile's size. No pixel is lost, and none is in two tiles to leak into a test."""
    for band in np.array_split(pixels, math.ceil(pixels.shape[-2] / side), axis=-2):
        for cell in np.array_split(band, math.ceil(pixels.shape[-1] / side), axis=-1):
            yield mirrored_to(cell, side, side)
