"""From pictures to a federation. Each is decoded once, and the clients agree on the scaling afterwards."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.options import OptionError
from fedkeel.core.phrases import counted, quoted, some
from fedkeel.data.federation import FEWEST_HELD_OUT_WHOLE, Federation, Pool
from fedkeel.data.files import natural, spelt_as
from fedkeel.data.images import pixels as decoding
from fedkeel.data.images.encoding import ImageEncoding
from fedkeel.data.images.folders import Picture
from fedkeel.data.images.keys import ImageKeys
from fedkeel.data.images.pixels import Header, Pixels
from fedkeel.data.images.stored import StoredImages, allocate
from fedkeel.data.labels import MOST_LABELS, Value, agree_labels
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.source import Loaded, Profile
from fedkeel.data.summary import Summary, combine
from fedkeel.data.words import fold
from fedkeel.errors import DataError

MOST_MASK_VALUES = 256
DEFAULT_SIDE = 64
"""Unless told, larger images are shrunk to this for classification, and cut into tiles of it for segmentation."""

_CHANNELS = {1: ["brightness"], 3: ["red", "green", "blue"]}
_BYTES_AT_ONCE = 1 << 24


def load_pictures(
    keys: ImageKeys,
    groups: Mapping[str, list[Value]] | None,
    own: Sequence[Picture],
    test: Sequence[Picture],
    deal: Callable[[Pool], Loaded],
    remarks: Remarks,
) -> Loaded:
    pictures, masked = [*own, *test], own[0].mask is not None
    if test and (test[0].mask is not None) != masked:
        raise DataError(f"Only one of {own[0].where} and the test image {test[0].where} has a mask.")
    headers = [decoding.read_header(picture) for picture in pictures]
    encoding = geometry(keys, headers[: len(own)], masked)
    origin = origins(headers, encoding)
    count = int(np.count_nonzero(origin < len(own)))
    if masked:
        labels, values, y = masks_of(pictures, headers, len(origin), encoding, groups)
    else:
        values, (labels, y) = [], _classes(pictures, groups)
    if not 2 <= len(labels) <= MOST_LABELS:
        raise DataError(
            f"The images, such as {own[0].where}, have {counted(len(labels), 'label')}: {some(labels)}. "
            f"From 2 to {MOST_LABELS:,} are needed."
        )
    pixels, moments = decode(pictures, len(origin), encoding, any(header.deep for header in headers))
    stored = StoredImages(pixels[:count], torch.from_numpy(y[:count]))
    tested = StoredImages(pixels[count:], torch.from_numpy(y[count:])) if test else None
    pool = Pool(stored, test=tested, origin=origin[:count] if encoding.tiled else None)
    loaded = deal(_with_sites(pool, own, test, origin))

    dealt, area = loaded.federation, encoding.height * encoding.width
    answers = [summaries(moments[dealt.train.of(client)], area) for client in range(len(dealt.ids))]
    totals = [combine(channel) for channel in zip(*answers, strict=True)]
    mean, scale = [total.mean for total in totals], [max(total.deviation, 1e-6) for total in totals]
    encoding = encoding.model_copy(update={"labels": labels, "mask_values": values, "mean": mean, "scale": scale})
    stored = replace(stored, mean=mean, scale=scale, augment=keys.augment, random=bool(keys.augment))
    federation = dealt.holding(stored, None if tested is None else replace(tested, mean=mean, scale=scale), encoding)
    remarks.notes.append(_description(encoding, len(pictures), len(origin)))
    if not test and dealt.test and len(shared := np.intersect1d(origin[dealt.train.rows], origin[dealt.test.rows])):
        remarks.notes.append(
            f"A client with fewer than {FEWEST_HELD_OUT_WHOLE} images tests on some tiles of the images that it trains "
            f"on ({counted(len(shared), 'image')}). To score on whole unseen images, set data.test_path."
        )
    return replace(loaded, federation=federation, remarks=remarks, profile=partial(_profile, federation, moments))


def origins(headers: list[Header], encoding: ImageEncoding) -> Ints:
    """The image that each row is cut from."""
    side = encoding.height
    pieces = [math.ceil(h.height / side) * math.ceil(h.width / side) if encoding.tiled else 1 for h in headers]
    return np.repeat(np.arange(len(headers)), pieces)


def _description(encoding: ImageEncoding, images: int, rows: int) -> str:
    size = f"{encoding.height} by {encoding.width} pixels, in {'grey' if encoding.channels == 1 else 'colour'}"
    return f"{counted(images, 'image')} become {f'{rows:,} tiles' if encoding.tiled else 'rows'} of {size}."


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


def _classes(pictures: Sequence[Picture], groups: Mapping[str, list[Value]] | None) -> tuple[list[str], Ints]:
    written = Counter(picture.label or "" for picture in pictures)
    # A site that has both a and A, as one with handwriting would, means two classes.
    at_sites = {(picture.site, picture.label or "") for picture in pictures}
    distinct = len({(site, fold(label)) for site, label in at_sites}) < len(at_sites)
    labels, class_of = agree_labels(written, {label: label if distinct else fold(label) for label in written}, groups)
    for picture in pictures:
        if picture.label not in class_of:
            raise DataError(
                f"{picture.where} has the label {quoted(picture.label or '')}, which data.labels does not list."
            )
    return labels, np.array([class_of[picture.label or ""] for picture in pictures])


def masks_of(
    pictures: Sequence[Picture],
    headers: list[Header],
    rows: int,
    encoding: ImageEncoding,
    groups: Mapping[str, list[Value]] | None,
) -> tuple[list[str], list[int], Pixels]:
    """The labels, the mask value to write for each, and every row's mask of classes."""
    size, row = (encoding.height, encoding.width), 0
    masks, first_seen = allocate((rows, *size), np.uint8), dict[int, str]()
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
            masks[row], row = numbers[np.searchsorted(values, piece)], row + 1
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
    size, row = (encoding.height, encoding.width), 0
    pixels = allocate((rows, encoding.channels, *size), np.uint16 if deep else np.uint8)
    moments, white = np.empty((rows, 2, encoding.channels)), np.iinfo(pixels.dtype).max
    for picture in pictures:
        image = decoding.read_image(picture, encoding.channels, None if encoding.tiled else size)
        for piece in decoding.tiles(image, size[0]) if encoding.tiled else [image]:
            planes = np.ascontiguousarray(piece, pixels.dtype) * (white // np.iinfo(piece.dtype).max)
            pixels[row], values = planes, planes.reshape(len(planes), -1) / white
            moments[row], row = (values.mean(1), values.var(1)), row + 1
    return pixels, moments


def _with_sites(pool: Pool, own: Sequence[Picture], test: Sequence[Picture], origin: Ints) -> Pool:
    if own[0].site is None:
        return pool
    ids = sorted({picture.site or "" for picture in own}, key=natural)
    positions, count = {name: i for i, name in enumerate(ids)}, len(pool.examples)
    sites = spelt_as((picture.site or "" for picture in (*own, *test)), ids)
    owner = np.array([positions.get(site, -1) for site in sites])[origin]
    # Test images of other sites, or of none, are a test set that all share.
    by_site = bool(test) and (owner >= 0).all()
    return replace(pool, ids=ids, owner=owner[:count], test_owner=owner[count:] if by_site else None)


def summaries(moments: Floats, area: int) -> list[Summary]:
    """One client's answer for each channel."""
    means, count = moments[:, 0], len(moments) * area
    variances = moments[:, 1].mean(0) + means.var(0)
    return [
        Summary(rows=count, numbers=count, mean=float(mean), squares=float(variance * count))
        for mean, variance in zip(means.mean(0), variances, strict=True)
    ]


def _profile(federation: Federation, moments: Floats) -> list[Profile]:
    """An image counts once, because its pixels are not independent evidence."""
    answers = (summaries(moments[federation.own_rows(client)], 1) for client in range(len(federation.ids)))
    return [dict(zip(_CHANNELS[len(answer)], answer, strict=True)) for answer in answers]
