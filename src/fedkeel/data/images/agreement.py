"""From the parties' summaries of their images to one encoding."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import Field

from fedkeel.core.options import OptionError
from fedkeel.core.phrases import counted, quoted
from fedkeel.data.agreement import (
    WITHHELD_LABELS,
    Agreement,
    Ask,
    Moments,
    Name,
    Strict,
    Tally,
    Warn,
    check_same,
)
from fedkeel.data.images.encoding import ImageEncoding
from fedkeel.data.images.keys import ImageKeys
from fedkeel.data.images.loading import MOST_MASK_VALUES, geometry
from fedkeel.data.images.pixels import Header, mask_name
from fedkeel.data.labels import MOST_LABELS, Value, agree_labels
from fedkeel.data.summary import combine
from fedkeel.data.words import fold
from fedkeel.errors import SiteError

Classes = Mapping[str, list[Value]] | None
"""The key `data.labels`."""


class ImageSummary(Strict):
    """Each channel's moments, and either `labels` with the number of images under each, or the `mask_values`.

    Attributes:
        withheld: The site has others, which fewer than `min_rows` images have.
    """

    labels: Annotated[dict[Name, Tally], Field(max_length=MOST_LABELS)]
    mask_values: Annotated[list[Annotated[int, Field(ge=0, lt=1 << 32)]], Field(max_length=MOST_MASK_VALUES)]
    channels: list[Moments]
    withheld: bool


def require_geometry(keys: ImageKeys) -> None:
    if keys.channels is None or (keys.size is None and keys.tile is None):
        missing = "channels" if keys.channels is None else "size"
        reason = "no one sees all the images. Set data.channels, and data.size or, for masks, data.tile"
        raise OptionError(f"data.{missing}", f"is required across sites, where {reason}.")


def has_alike(labels: Collection[str]) -> bool:
    """Whether it has both a and A, as a site with handwriting would. It then means two classes."""
    return len(set(map(fold, labels))) < len(labels)


def agree_on_images(source: Any, ask: Ask, warn: Warn, known: ImageEncoding | None = None) -> Agreement:
    if known is None:
        require_geometry(source)
    summaries = ask(ImageSummary)
    known, classes = (known, {}) if known else _agree_on_classes(source, source.labels, summaries)
    by_channel = zip(*(own.channels for own in summaries.values()), strict=True)
    totals = [combine(own.summary for own in channel) for channel in by_channel]
    fitted = {"mean": [total.mean for total in totals], "scale": [max(total.deviation, 1e-6) for total in totals]}
    return Agreement.on(known.model_copy(update=fitted), classes=classes)


def _agree_on_classes(
    keys: ImageKeys, listed: Classes, summaries: dict[str, ImageSummary]
) -> tuple[ImageEncoding, dict[str, int]]:
    """The encoding without its scaling, and the class of each label or mask value."""
    check_same({site: "masks" if own.mask_values else "classes" for site, own in summaries.items()}, "their targets")
    check_same({"the experiment": keys.channels} | {s: len(own.channels) for s, own in summaries.items()}, "channels")
    values = {mask_name(value): value for own in summaries.values() for value in own.mask_values}
    written = {site: own.labels or dict.fromkeys(map(mask_name, own.mask_values), 1) for site, own in summaries.items()}
    distinct = values or any(map(has_alike, written.values()))
    counts = sum(map(Counter, written.values()), Counter[str]())
    labels, classes = agree_labels(counts, {name: name if distinct else fold(name) for name in counts}, listed)
    for site, own in written.items():
        if strangers := [name for name in own if name not in classes]:
            raise SiteError(f"Site {site} has the label {quoted(strangers[0])}, which data.labels does not list.")
    withheld = WITHHELD_LABELS if any(own.withheld for own in summaries.values()) else ""
    if not 2 <= len(labels) <= (most := MOST_MASK_VALUES if values else MOST_LABELS):
        found = counted(len(labels), "label")
        raise SiteError(f"The sites' images have {found}. From 2 to {most:,} are needed.{withheld}")
    lowest = {classes[name]: value for name, value in sorted(values.items(), key=lambda pair: -pair[1])}
    if values and (unused := [label for i, label in enumerate(labels) if i not in lowest]):
        raise OptionError("data.labels", f"lists {unused[0]}, whose values are in no site's masks.{withheld}")
    targets = {"labels": labels, "mask_values": [lowest[label] for label in sorted(lowest)]}
    # The keys give the geometry, so that any header will do.
    return geometry(keys, [Header(1, 1, True, False)], bool(values)).model_copy(update=targets), classes
