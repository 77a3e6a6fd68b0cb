"""The keys of `[data]` that say how images become rows."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from fedkeel.core.options import OptionError, Options

Side = Annotated[int, Field(ge=4, le=8192)]
Augmentation = Literal["flip", "turn", "shift", "brightness"]


@dataclass(frozen=True, kw_only=True)
class ImageKeys(Options):
    size: Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | None = None
    tile: Side | None = None
    channels: Literal[1, 3] | None = None
    augment: list[Augmentation] = field(default_factory=list)

    def check(self) -> None:
        if self.size is not None and self.tile is not None:
            raise OptionError("tile", "and size both say how large a row is. Give only one.")
