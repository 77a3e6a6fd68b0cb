"""A model that gives each pixel a class."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fedkeel.core.options import Count, OptionError
from fedkeel.models.convolutional import normalisation
from fedkeel.models.spec import BuiltIn, Shapes


def _stage(inputs: int, outputs: int, norm: Literal["batch", "group"]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), normalisation(norm, outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class Hourglass(nn.Module):
    """Halves the image `depth` times and doubles it back, joining equal sizes. Any size goes through."""

    def __init__(self, channels: int, width: int, depth: int, norm: Literal["batch", "group"]) -> None:
        super().__init__()
        widths = [width << level for level in range(depth + 1)]
        self.down = nn.ModuleList(_stage(a, b, norm) for a, b in zip([channels, *widths], widths, strict=False))
        self.narrow = nn.ModuleList(nn.Conv2d(2 * own, own, 1) for own in widths[-2::-1])
        self.up = nn.ModuleList(_stage(2 * own, own, norm) for own in widths[-2::-1])

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level, stage in enumerate(self.down):
            x = stage(functional.max_pool2d(x, 2, ceil_mode=True) if level else x)
            skips.append(x)
        for narrow, stage, skip in zip(self.narrow, self.up, skips[-2::-1], strict=True):
            x = stage(torch.cat([skip, functional.interpolate(narrow(x), skip.shape[2:])], 1))
        return x


@dataclass(frozen=True, kw_only=True)
class UNet(BuiltIn):
    """A small U-Net, for images of any size with masks.

    Args:
        width: Channels at full size.
        depth: How often the image is halved.
        norm: BatchNorm or GroupNorm.
    """

    name = "unet"
    width: Count = 8
    depth: Annotated[int, Field(ge=1, le=8)] = 3
    norm: Literal["batch", "group"] = "group"

    def layers(self, shapes: Shapes) -> list[nn.Module]:
        layers, (channels, *sides) = self.image_shape(shapes, smallest_side=4)
        if list(shapes.outputs[-2:]) != sides or len(shapes.outputs) > 3:
            raise OptionError("model.name", '= "unet" needs a mask for each image. For one label an image, use "cnn".')
        outputs = shapes.outputs[0] if len(shapes.outputs) == 3 else 1
        return [*layers, Hourglass(channels, self.width, self.depth, self.norm), nn.Conv2d(self.width, outputs, 1)]
