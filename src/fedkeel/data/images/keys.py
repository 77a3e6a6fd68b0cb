"""The keys of `[data]` that say how images become rows."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from fedkeel.core.options import OptionError, Options

Side = Annotated[int, Field(ge=4, le=8192)]
Augmentation = Literal["flip", "turn", "shift", "brightness"]


@dataclass(frozen=True, kw_only=True)
class ImageKeys(Options):
    """Shared by every source of images.

    Args:
        size: Resize to this side, or to `[height, width]`. By default it is the median size, shrunk to 64 a side.
        tile: With masks, cut into squares of this side instead. It is 64 by default where the median side is over 128.
        channels: By default 1 if all images are grey, and otherwise 3.
        augment: `flip` mirrors left to right. `turn` adds all mirrorings and, for squares, quarter turns. `shift`
            moves by up to an eighth of a side. `brightness` changes contrast by up to 20%, and level by up to 0.2
            deviations.
    """

    size: Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | None = None
    tile: Side | None = None
    channels: Literal[1, 3] | None = None
    augment: list[Augmentation] = field(default_factory=list)

    def check(self) -> None:
        if self.size is not None and self.tile is not None:
            raise OptionError("tile", "and size both say how large a row is. Give only one.")
