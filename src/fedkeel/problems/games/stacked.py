"""The stack kernel's layers, for games in which the adversary sees only the model's outputs."""

import torch
from torch import Tensor

from fedkeel.core.arrays import Keys
from fedkeel.core.layout import Layout
from fedkeel.kernels.stack.layers import LayerStack
from fedkeel.kernels.stack.weights import Formed
from fedkeel.kernels.trace import Node
from fedkeel.problems.games.play import OnOutputs, Rows


class StackedOperator:
    """Replays the model's chain of layers on a whole block. Only the game's own few terms go through autograd.

    Args:
        layout: Of both players.
    """

    def __init__(self, play: OnOutputs, layout: Layout, chain: list[Node]) -> None:
        self._play = play
        self._layout = layout
        self._chain = chain
        self._names = [name for name, parameter in play.model.named_parameters() if parameter.requires_grad]

    def __call__(
        self, points: Tensor, buffers: dict[str, Tensor], x: Tensor, rest: Rows, keys: Keys
    ) -> tuple[Tensor, Tensor]:
        parts = self._layout.split(points)
        trained = dict(zip(self._names, parts, strict=False))

        def values(name: str) -> Tensor:
            if name in trained:
                return trained[name]
            frozen = self._play.model.get_parameter(name).data
            return frozen.expand(len(keys), *frozen.shape)

        layers = LayerStack(self._chain, keys, trained, values, lambda name: Formed(values(name)))
        outputs = layers.forward(x, 0)
        with torch.enable_grad():
            leaves = [part.detach().requires_grad_() for part in (outputs, *parts[len(trained) :])]
            potential, losses = self._play.terms(leaves[0], rest, *leaves[1:])
            deltas, *of_adversary = torch.autograd.grad(potential, leaves)
        found = layers.backward(deltas)
        of_model = [torch.zeros_like(value) if (g := found.get(name)) is None else g for name, value in trained.items()]
        return losses.detach(), torch.cat([part.reshape(len(points), -1) for part in (*of_model, *of_adversary)], 1)
