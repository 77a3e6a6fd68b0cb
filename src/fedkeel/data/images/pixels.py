"""Decoding images of any size, depth and colour mode."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fedkeel.data.contents import GIB, opened
from fedkeel.data.images.folders import Picture
from fedkeel.errors import DataError, blame

LARGEST_FILE = 2 * GIB
MOST_PIXELS = 150_000_000
LONGEST_SIDE = 100_000
FREE_PIXELS, MOST_PIXELS_A_BYTE = 25_000_000, 200
"""A few bytes can stand for a huge blank image. Above the first size, a file must be large enough for its pixels."""

COLOURED = 1 << 24
"""Added to a mask's packed red, green and blue, to tell that from a grey value."""

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM")
_LONGEST_EXIF = 1 << 16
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
def _opened(picture: Picture, is_mask: bool = False) -> Iterator[Image.Image]:
    where = picture.where
    # Not by name: Pillow would map a TIFF into memory, and then scrambles one that is to be turned.
    with (
        picture.content() if picture.content else opened(Path(where), LARGEST_FILE) as file,
        blame(DataError, f"Cannot read the image {where}, so replace or remove it"),
        # They concern metadata, or sizes that are checked here.
        warnings.catch_warnings(action="ignore"),
    ):
        packed, too_large = file.seek(0, io.SEEK_END), f"{where} is over the limit of {MOST_PIXELS:,} pixels"
        try:
            image = Image.open(file, formats=_FORMATS)
        except UnidentifiedImageError:
            raise DataError(f"{where} is not an image that can be read. Replace or remove it.") from None
        except Image.DecompressionBombError:
            raise DataError(f"{too_large}. Cut it up.") from None
        if (count := image.width * image.height) > MOST_PIXELS or max(image.size) > LONGEST_SIDE:
            raise DataError(f"{too_large}, or {LONGEST_SIDE:,} a side. Cut it up.")
        # A mask may well be blank, and is held to the size of its image instead.
        if not is_mask and count > max(FREE_PIXELS, MOST_PIXELS_A_BYTE * packed):
            raise DataError(
                f"{where} has {count:,} pixels in {packed:,} bytes; the limit is {MOST_PIXELS_A_BYTE} to a byte. "
                "If it is sound, cut it up or save it without compression."
            )
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            raise DataError(f"{where} is a stack of several images. Save each as a file of its own.")
        # A PNG may have its EXIF after the pixels, and only then is it worth decoding them for it.
        if image.format == "PNG" and not is_mask and b"eXIf" in _end_of(file, packed):
            image.getexif()
        yield image


def _end_of(file: BinaryIO, size: int) -> bytes:
    file.seek(max(0, size - _LONGEST_EXIF))
    return file.read()


def _header(image: Image.Image) -> Header:
    # The base method, because a PNG would decode all its pixels to look for EXIF after them.
    sideways = image.format != "TIFF" and Image.Image.getexif(image).get(_ORIENTATION) in _SIDEWAYS
    height, width = image.size if sideways else image.size[::-1]
    return Header(height, width, _is_deep(image) or image.mode in ("1", "L", "LA"), _is_deep(image))


def read_header(picture: Picture) -> Header:
    with _opened(picture) as image:
        return _header(image)


def read_image(picture: Picture, channels: int, size: tuple[int, int] | None) -> Pixels:
    """`[channels, height, width]`, upright, in 8 or 16 bits as the file has them."""
    with _opened(picture) as stored:
        image = ImageOps.exif_transpose(stored)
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


def read_mask(picture: Picture, image_header: Header) -> NDArray[np.int32]:
    with _opened(picture, is_mask=True) as stored:
        own = _header(stored)
        if (own.height, own.width) != (image_header.height, image_header.width):
            raise DataError(
                f"The mask {picture.where} is {own.height} by {own.width} pixels, "
                f"but its image is {image_header.height} by {image_header.width}."
            )
        if stored.format == "JPEG":
            raise DataError(f"The mask {picture.where} is a JPEG, which blurs its classes into others. Save it as PNG.")
        image = ImageOps.exif_transpose(stored)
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
