"""A model for text and other sequences."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from fedkeel.core.options import Count, OptionError
from fedkeel.models.spec import BuiltIn, Shapes, head

MOST_TOKENS = 1 << 22


class Recurrence(nn.Module):
    """An LSTM's output at every position, or at the last."""

    def __init__(self, inputs: int, width: int, depth: int, every_position: bool) -> None:
        super().__init__()
        self.lstm, self.every_position = nn.LSTM(inputs, width, depth, batch_first=True), every_position

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.lstm(x)[0]
        return outputs if self.every_position else outputs[:, -1]


class ClassesSecond(nn.Module):
    """`[rows, classes, positions]` is never in doubt, even when there are as many classes as positions."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mT


@dataclass(frozen=True, kw_only=True)
class Lstm(BuiltIn):
    """An LSTM over characters, other tokens, or rows of shape [steps, features].

    Args:
        embedding: Numbers for each token. Rows of features need none.
        width: Of the hidden state.
        depth: Stacked layers.
    """

    name = "lstm"
    takes_text = True
    embedding: Count = 16
    width: Count = 128
    depth: Annotated[int, Field(ge=1, le=32)] = 1

    def layers(self, shapes: Shapes) -> list[nn.Module]:
        tokens = shapes.symbols > 0 and len(shapes.inputs) == 1
        if not tokens and len(shapes.inputs) != 2:
            raise OptionError(
                "model.name",
                f'= "lstm" needs text, integer tokens or rows of shape [steps, features], not {list(shapes.inputs)}.',
            )
        if tokens and shapes.symbols > MOST_TOKENS:
            reason = f"takes tokens below {MOST_TOKENS:,}, and one is {shapes.symbols - 1:,}. Number them from 0."
            raise OptionError("model.name", f'= "lstm" {reason}')
        every_position = shapes.outputs[1:] == shapes.inputs[:1]
        layers: list[nn.Module] = [nn.Embedding(shapes.symbols, self.embedding)] if tokens else []
        layers.append(
            Recurrence(self.embedding if tokens else shapes.inputs[1], self.width, self.depth, every_position)
        )
        if every_position:
            return [*layers, nn.Linear(self.width, shapes.outputs[0]), ClassesSecond()]
        return layers + head(self.width, shapes)
