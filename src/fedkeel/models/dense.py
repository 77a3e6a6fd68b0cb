"""Models for inputs of any shape, which they flatten."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field
from torch import nn

from fedkeel.core.options import Count, Share
from fedkeel.models.spec import BuiltIn, Shapes, head


def _flatten(shapes: Shapes) -> nn.Module:
    return nn.Flatten() if shapes.inputs else nn.Unflatten(0, (-1, 1))


@dataclass(frozen=True, kw_only=True)
class Linear(BuiltIn):
    """One Linear layer: logistic or linear regression.

    Args:
        bias: Whether it has one.
    """

    name = "linear"
    bias: bool = True

    def layers(self, shapes: Shapes) -> list[nn.Module]:
        return [_flatten(shapes), *head(shapes.input_size, shapes, self.bias)]


@dataclass(frozen=True, kw_only=True)
class Mlp(BuiltIn):
    """Linear layers with ReLU between them.

    Args:
        hidden: The widths of the hidden layers. A data source may have another default.
        dropout: The chance that training drops a hidden unit.
    """

    name = "mlp"
    hidden: Annotated[list[Count], Field(max_length=1000)] = field(default_factory=lambda: [200, 200])
    dropout: Share = 0.0

    def layers(self, shapes: Shapes) -> list[nn.Module]:
        layers, width = [_flatten(shapes)], shapes.input_size
        for next_width in self.hidden:
            layers += [nn.Linear(width, next_width), nn.ReLU()]
            layers += [nn.Dropout(self.dropout)] if self.dropout else []
            width = next_width
        return layers + head(width, shapes)
