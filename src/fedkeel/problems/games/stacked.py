"""The tuned kernel's layers, for games in which the adversary sees only the model's outputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedkeel.core.arrays import Keys
from fedkeel.core.layout import Layout
from fedkeel.kernels.calls import Traces
from fedkeel.kernels.stack import layers, weights
from fedkeel.kernels.stack.trace import Link, trace
from fedkeel.problems.games.play import OnOutputs, Rows


class Stacked:
    """Replays the model's traced layers on a whole block. Only the game's own few terms go through autograd.

    Args:
        layout: Of both players.
        sample: Gives inputs with any number of rows.
    """

    def __init__(self, play: OnOutputs, layout: Layout, sample: Callable[[int], Tensor], batch: int) -> None:
        self._play, self._layout = play, layout
        self.traces = Traces(lambda rows: trace(play.model, sample(rows)), batch)
        self._links = self.traces.usual
        self._names = [name for name, parameter in play.model.named_parameters() if parameter.requires_grad]
        self._first_trained = [bool({link.weight, link.bias} & set(self._names)) for link in self._links].index(True)

    def _layers(self, values: dict[str, Tensor], keys: Keys) -> list[layers.Layer]:
        def of(name: str | None) -> Tensor:
            if name in values:
                return values[name]
            frozen = self._play.model.get_parameter(str(name)).data
            return frozen.expand(len(keys), *frozen.shape)

        def layer(link: Link, dropouts: int) -> layers.Layer:
            bias = None if link.bias is None else of(link.bias)
            if link.kind == "linear":
                return layers.Linear(link, weights.Formed(of(link.weight)), bias)
            if link.kind == "conv":
                return layers.Convolution(link, of(link.weight), bias, True)
            return layers.without_parameters(link, keys, dropouts)

        kinds = [link.kind for link in self._links]
        return [layer(link, kinds[:position].count("dropout")) for position, link in enumerate(self._links)]

    def __call__(
        self, points: Tensor, buffers: dict[str, Tensor], x: Tensor, rest: Rows, keys: Keys
    ) -> tuple[Tensor, Tensor]:
        parts = self._layout.split(points)
        values = dict(zip(self._names, parts, strict=False))
        stack = self._layers(values, keys)
        for layer in stack:
            x = layer.forward(x, 0)
        with torch.enable_grad():
            outputs, *adversary = leaves = [part.detach().requires_grad_() for part in (x, *parts[len(values) :])]
            potential, losses = self._play.terms(outputs, rest, *adversary)
            deltas, *found = torch.autograd.grad(potential, leaves)
        gradients: dict[str, Tensor | None] = {}
        for position in range(len(stack) - 1, self._first_trained - 1, -1):
            stack[position].learn(deltas, gradients)
            if position > self._first_trained:
                deltas = stack[position].backward(deltas)
        own = [torch.zeros_like(value) if (g := gradients.get(name)) is None else g for name, value in values.items()]
        return losses.detach(), torch.cat([part.reshape(len(points), -1) for part in (*own, *found)], 1)
