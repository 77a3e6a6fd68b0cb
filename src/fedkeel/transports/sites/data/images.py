"""A site's images: its labels and the moments of its pixels, and their encoding once that is agreed."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from fedkeel.core.arrays import Ints
from fedkeel.core.options import OptionError
from fedkeel.core.phrases import counted, quoted
from fedkeel.data.federation import Pool
from fedkeel.data.images import loading
from fedkeel.data.images import pixels as decoding
from fedkeel.data.images.encoding import ImageEncoding
from fedkeel.data.images.stored import StoredImages
from fedkeel.data.labels import MOST_LABELS, agree_labels
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.source import Loaded, Reading
from fedkeel.data.sources.images import Images
from fedkeel.data.summary import combine
from fedkeel.data.words import fold
from fedkeel.errors import DataError
from fedkeel.transports.sites.data.holding import WITHHELD_LABELS, Ask, Holding, Moments, same_at_all
from fedkeel.transports.sites.messages import Agreement, Nothing, RowForm, SiteError, Tally, Text
from fedkeel.transports.sites.min_rows import rare_value, without_rare
from fedkeel.transports.sites.wire import Said


class Survey(Said):
    """A site has either `labels`, with the number of images under each, or the `mask_values` that occur.

    Attributes:
        withheld: It has others, which fewer than `min_rows` images have.
    """

    labels: Annotated[dict[Text, Tally], Field(max_length=MOST_LABELS)]
    mask_values: Annotated[list[Annotated[int, Field(ge=0, lt=1 << 32)]], Field(max_length=loading.MOST_MASK_VALUES)]
    channels: list[Moments]
    withheld: bool


def _geometry(keys: Images, masked: bool) -> ImageEncoding:
    if keys.channels is None or (keys.size is None and keys.tile is None):
        missing = "channels" if keys.channels is None else "size"
        reason = "no one sees all the images. Set data.channels, and data.size or, for masks, data.tile"
        raise OptionError(f"data.{missing}", f"is required across sites, where {reason}.")
    return loading.geometry(keys, [decoding.Header(1, 1, True, False)], masked)


class ImageHolding(Holding[Images]):
    def __init__(self, source: Images, site: str, reading: Reading, min_rows: int) -> None:
        super().__init__(source, site, reading, min_rows)
        self._remarks = Remarks()
        own, test = source.pictures(self._remarks)
        if len(named := sorted({picture.site or "" for picture in own})) > 1:
            self._own_place(named)
            own, test = ([p for p in side if p.site == site or p.site not in named] for side in (own, test))
        pictures, masked = [*own, *test], own[0].mask is not None
        if any((picture.mask is not None) != masked for picture in test):
            raise DataError(f"Only one of {own[0].where} and the test image {test[0].where} has a mask.")
        headers, geometry = [decoding.read_header(picture) for picture in pictures], _geometry(source, masked)
        self._origin = origin = loading.origins(headers, geometry)
        self._count = int((origin < len(own)).sum())
        # Until the classes are agreed, a target is a position among the site's own names.
        if masked:
            self._names, self._values, self._y = loading.masks_of(pictures, headers, len(origin), geometry, None)
            in_images = {(image, name) for image, mask in zip(origin, self._y, strict=True) for name in np.unique(mask)}
            self._written = Counter(self._names[name] for _, name in in_images)
        else:
            self._written = Counter(picture.label or "" for picture in pictures)
            self._names, self._values = list(self._written), []
            position = {name: i for i, name in enumerate(self._names)}
            self._y = np.array([position[picture.label or ""] for picture in pictures])
        self._pixels, moments = loading.decode(pictures, len(origin), geometry, any(h.deep for h in headers))
        stored, tested = self._stored(self._y)
        self._split = self._dealt(Pool(stored, test=tested, origin=origin[: self._count] if geometry.tiled else None))
        area = geometry.height * geometry.width
        self._channels = loading.summaries(moments[self._split.federation.train.rows], area)

    def _stored(self, y: np.typing.NDArray[np.integer]) -> tuple[StoredImages, StoredImages | None]:
        own, tested = (
            StoredImages(self._pixels[rows], torch.from_numpy(y[rows]))
            for rows in (slice(self._count), slice(self._count, None))
        )
        return own, tested if len(tested) else None

    def origins(self) -> dict[str, Ints]:
        federation, (own, tested) = self._split.federation, np.split(self._origin, [self._count])
        splits = federation.splits.items()
        return {name: own if split.examples is federation.train.examples else tested for name, split in splits}

    def survey(self) -> Survey:
        common = without_rare(self._written, self.min_rows)
        return Survey(
            labels={} if self._values else common,
            mask_values=[value for value in self._values if decoding.mask_name(value) in common],
            channels=[Moments.of(channel) for channel in self._channels],
            withheld=len(common) < len(self._written),
        )

    def _classes(self, agreed: dict[str, int]) -> list[int]:
        """The class of each of the site's own names. It has not told the coordinator the rare ones."""
        are_distinct = bool(self._values) or len(set(map(fold, self._names))) < len(self._names)
        keys = {name: name if are_distinct else fold(name) for name in self._names}
        if self.source.labels is not None:
            class_of = agree_labels(self._written, keys, self.source.labels)[1]
        else:
            folded = {fold(name): label for name, label in agreed.items()}
            class_of = {name: folded[keys[name]] for name in keys if not are_distinct and keys[name] in folded} | agreed
        for name in self._names:
            if name not in class_of and self.source.labels is None and self._written[name] < self.min_rows:
                raise rare_value("label", name, self.min_rows)
            if name not in class_of:
                raise DataError(
                    f"The label {quoted(name)} is none of those that were agreed, or listed in data.labels."
                )
        return [class_of[name] for name in self._names]

    def load(self, agreement: Agreement) -> Loaded:
        encoding = ImageEncoding.model_validate_json(agreement.preprocessing or "")
        stored, tested = self._stored(np.array(self._classes(agreement.classes), self._y.dtype)[self._y])
        mean, scale, augment = encoding.mean, encoding.scale, self.source.augment
        stored = replace(stored, mean=mean, scale=scale, augment=augment, random=bool(augment))
        federation = self._split.federation.holding(
            stored, tested and replace(tested, mean=mean, scale=scale), encoding
        )
        return replace(self._split, federation=federation, remarks=self._remarks)

    @classmethod
    def agree(cls, source: Images, ask: Ask, warn: Callable[[str], None]) -> Agreement:
        _geometry(source, masked=True)
        surveys = ask("survey", Nothing(), Survey)
        same_at_all({site: "masks" if own.mask_values else "classes" for site, own in surveys.items()}, "their targets")
        same_at_all({"the experiment": source.channels} | {s: len(o.channels) for s, o in surveys.items()}, "channels")
        values = {decoding.mask_name(value): value for own in surveys.values() for value in own.mask_values}
        written = {
            site: own.labels or dict.fromkeys(map(decoding.mask_name, own.mask_values), 1)
            for site, own in surveys.items()
        }
        # A site that has both a and A, as one with handwriting would, means two classes.
        distinct = values or any(len(set(map(fold, own))) < len(own) for own in written.values())
        counts = sum(map(Counter, written.values()), Counter[str]())
        labels, classes = agree_labels(counts, {n: n if distinct else fold(n) for n in counts}, source.labels)
        for site, own in written.items():
            if strangers := [name for name in own if name not in classes]:
                raise SiteError(f"Site {site} has the label {quoted(strangers[0])}, which data.labels does not list.")
        withheld = WITHHELD_LABELS if any(own.withheld for own in surveys.values()) else ""
        if not 2 <= len(labels) <= (most := loading.MOST_MASK_VALUES if values else MOST_LABELS):
            found = counted(len(labels), "label")
            raise SiteError(f"The sites' images have {found}. From 2 to {most:,} are needed.{withheld}")
        lowest = {classes[name]: value for name, value in sorted(values.items(), key=lambda pair: -pair[1])}
        if values and (unused := [label for i, label in enumerate(labels) if i not in lowest]):
            raise OptionError("data.labels", f"lists {unused[0]}, whose values are in no site's masks.{withheld}")
        by_channel = zip(*(own.channels for own in surveys.values()), strict=True)
        totals = [combine(own.summary for own in channel) for channel in by_channel]
        fitted = {
            "labels": labels,
            "mask_values": [lowest[label] for label in sorted(lowest)],
            "mean": [total.mean for total in totals],
            "scale": [max(total.deviation, 1e-6) for total in totals],
        }
        encoding = _geometry(source, bool(values)).model_copy(update=fitted)
        size = [encoding.height, encoding.width]
        form = RowForm(x_shape=[encoding.channels, *size], y_shape=size * bool(values), highest_label=len(labels) - 1)
        return Agreement(form=form, preprocessing=encoding.model_dump_json(), classes=classes)
