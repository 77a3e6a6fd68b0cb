"""Decoding image files and masks into rows, each of them once."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.options import OptionError
from fedkeel.data.images import pixels as decoding
from fedkeel.data.images.encoding import ImageEncoding
from fedkeel.data.images.folders import Picture
from fedkeel.data.images.keys import ImageKeys
from fedkeel.data.images.pixels import Header, Pixels
from fedkeel.data.images.stored import allocate
from fedkeel.data.labels import Value, agree_labels
from fedkeel.errors import DataError

MOST_MASK_VALUES = 256
DEFAULT_SIDE = 64
"""Unless told, larger images are shrunk to this for classification, and cut into tiles of it for segmentation."""

_BYTES_AT_ONCE = 1 << 24


def origins(headers: list[Header], encoding: ImageEncoding) -> Ints:
    """The image that each row is cut from."""
    side = encoding.height
    pieces = [math.ceil(h.height / side) * math.ceil(h.width / side) if encoding.tiled else 1 for h in headers]
    return np.repeat(np.arange(len(headers)), pieces)


def geometry(keys: ImageKeys, headers: list[Header], masked: bool) -> ImageEncoding:
    if keys.tile is not None and not masked:
        raise OptionError("data.tile", "needs masks: a tile may not show what its image is labelled as. Use data.size.")
    height, width = statistics.median_low(h.height for h in headers), statistics.median_low(h.width for h in headers)
    tile = keys.tile
    if keys.size is not None:
        height, width = (keys.size, keys.size) if isinstance(keys.size, int) else keys.size
    elif tile is not None or (masked and max(height, width) > 2 * DEFAULT_SIDE):
        height = width = tile = tile or DEFAULT_SIDE
    elif not masked and (longer := max(height, width)) > DEFAULT_SIDE:
        height, width = (max(4, round(side * DEFAULT_SIDE / longer)) for side in (height, width))
    channels = keys.channels or (1 if all(header.grey for header in headers) else 3)
    return ImageEncoding(channels=channels, height=height, width=width, tiled=tile is not None)


def masks_of(
    pictures: Sequence[Picture],
    headers: list[Header],
    rows: int,
    encoding: ImageEncoding,
    groups: Mapping[str, list[Value]] | None,
) -> tuple[list[str], list[int], Pixels]:
    """The labels, the mask value to write for each, and every row's mask of classes."""
    size = encoding.height, encoding.width
    row = 0
    masks = allocate((rows, *size), np.uint8)
    first_seen: dict[int, str] = {}
    for picture, header in zip(pictures, headers, strict=True):
        assert picture.mask is not None
        mask = decoding.read_mask(picture.mask, header)
        values = np.unique(mask)
        first_seen |= {
            value: picture.mask.where for value in values[: MOST_MASK_VALUES + 1].tolist() if value not in first_seen
        }
        if len(first_seen) > MOST_MASK_VALUES:
            raise DataError(
                f"With {picture.mask.where}, the masks pass the limit of {MOST_MASK_VALUES} different values. "
                "A mask has one value for each class, and no smoothed edges."
            )
        numbers = np.array([list(first_seen).index(value) for value in values.tolist()], np.uint8)
        for piece in decoding.tiles(mask, size[0]) if encoding.tiled else [decoding.nearest_resize(mask, size)]:
            masks[row] = numbers[np.searchsorted(values, piece)]
            row += 1
    names = {value: decoding.mask_name(value) for value in first_seen}
    labels, class_of = agree_labels(Counter(names.values()), {name: name for name in names.values()}, groups)
    for value, name in names.items():
        if name not in class_of:
            raise DataError(f"The mask {first_seen[value]} has the value {name}, which data.labels does not list.")
    written = {class_of[names[value]]: value for value in sorted(names, reverse=True)}
    if unused := [label for i, label in enumerate(labels) if i not in written]:
        raise OptionError("data.labels", f"lists {unused[0]}, whose values are in no mask.")
    classes = np.array([class_of[name] for name in names.values()], np.uint8)
    step = _BYTES_AT_ONCE // math.prod(size) + 1
    for begin in range(0, rows, step):
        masks[begin : begin + step] = classes[masks[begin : begin + step]]
    return labels, [written[i] for i in range(len(labels))], masks


def decode(pictures: Sequence[Picture], rows: int, encoding: ImageEncoding, deep: bool) -> tuple[Pixels, Floats]:
    """All rows, and each one's mean and variance by channel on a scale of 0..1."""
    size = encoding.height, encoding.width
    row = 0
    pixels = allocate((rows, encoding.channels, *size), np.uint16 if deep else np.uint8)
    moments = np.empty((rows, 2, encoding.channels))
    white = np.iinfo(pixels.dtype).max
    for picture in pictures:
        image = decoding.read_image(picture, encoding.channels, None if encoding.tiled else size)
        for piece in decoding.tiles(image, size[0]) if encoding.tiled else [image]:
            planes = np.ascontiguousarray(piece, pixels.dtype) * (white // np.iinfo(piece.dtype).max)
            pixels[row] = planes
            values = planes.reshape(len(planes), -1) / white
            moments[row] = values.mean(1), values.var(1)
            row += 1
    return pixels, moments
