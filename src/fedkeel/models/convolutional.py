"""Models for images."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fedkeel.core.options import Count, OptionError, Share
from fedkeel.models.spec import BuiltIn, Shapes, head


@dataclass(frozen=True, kw_only=True)
class LeNet(BuiltIn):
    """Two 5x5 convolutions of 6 and 16 channels, then layers of 120 and 84."""

    name = "lenet"

    def layers(self, shapes: Shapes) -> list[nn.Module]:
        layers, (channels, *sides) = self.image_shape(shapes, smallest_side=4)
        # Images under 16 pixels would shrink to nothing without padding.
        padding = 0 if min(sides) >= 16 else 2
        for width in (6, 16):
            layers += [nn.Conv2d(channels, width, 5, padding=padding), nn.ReLU(), nn.MaxPool2d(2)]
            channels, sides = width, [(side + 2 * padding - 4) // 2 for side in sides]
        layers += [nn.Flatten(), nn.Linear(channels * math.prod(sides), 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()]
        return layers + head(84, shapes)


@dataclass(frozen=True, kw_only=True)
class Cnn(BuiltIn):
    """Two 3x3 convolutions, each with pooling, then one hidden layer.

    Args:
        channels: Of the two convolutions.
        width: Of the hidden layer.
        dropout: The chance that training drops a hidden unit.
    """

    name = "cnn"
    channels: Annotated[list[Count], Field(min_length=2, max_length=2)] = field(default_factory=lambda: [32, 64])
    width: Count = 128
    dropout: Share = 0.0

    def layers(self, shapes: Shapes) -> list[nn.Module]:
        layers, (channels, *sides) = self.image_shape(shapes, smallest_side=4)
        for next_channels in self.channels:
            layers += [nn.Conv2d(channels, next_channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
            channels, sides = next_channels, [side // 2 for side in sides]
        layers += [nn.Flatten(), nn.Linear(channels * math.prod(sides), self.width), nn.ReLU()]
        layers += [nn.Dropout(self.dropout)] if self.dropout else []
        return layers + head(self.width, shapes)


def normalisation(kind: Literal["batch", "group"], channels: int) -> nn.Module:
    return nn.BatchNorm2d(channels) if kind == "batch" else nn.GroupNorm(math.gcd(2, channels), channels)


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: Literal["batch", "group"]) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
            normalisation(norm, outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            normalisation(norm, outputs),
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, normalisation(norm, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.body(x) + self.shortcut(x))


@dataclass(frozen=True, kw_only=True)
class ResNet(BuiltIn):
    """A residual network for small images, in three stages. Its depth is 6n + 2, such as 8, 20 or 110.

    Args:
        depth: Layers: 6n + 2.
        width: Channels in the first stage.
        norm: BatchNorm or GroupNorm.
    """

    name = "resnet"
    depth: Annotated[int, Field(ge=8, le=1202)] = 8
    width: Count = 16
    norm: Literal["batch", "group"] = "batch"

    def check(self) -> None:
        if self.depth % 6 != 2:
            raise OptionError("depth", f"should be 6n + 2, such as 8, 20 or 110, not {self.depth}.")

    def layers(self, shapes: Shapes) -> list[nn.Module]:
        layers, (channels, _, _) = self.image_shape(shapes, smallest_side=4)
        width = self.width
        layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False), normalisation(self.norm, width), nn.ReLU()]
        for stage in range(3):
            for block in range(self.depth // 6):
                stride = 2 if stage and not block else 1
                layers.append(ResidualBlock(width, width * stride, stride, self.norm))
                width *= stride
        return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head(width, shapes)]
