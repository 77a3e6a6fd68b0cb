"""The tuned kernel: it replays a traced chain of layers on a whole block, without autograd."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap

from fedkeel.core.arrays import Bools
from fedkeel.core.moves import Moves
from fedkeel.core.problem import Outcome, StepRule
from fedkeel.kernels import optimizer
from fedkeel.kernels.kernel import Block, Kernel, clients_that_fit
from fedkeel.kernels.losses import RowLoss
from fedkeel.kernels.replica import Network
from fedkeel.kernels.stack import layers, weights
from fedkeel.kernels.stack.trace import Link


def _factoring_pays(shape: tuple[int, ...], rows_seen: int) -> bool:
    """Whether the corrections cost less than giving every client its own copy of this matrix."""
    return rows_seen * sum(shape) < math.prod(shape)


class StackKernel(Kernel):
    name = "stack"

    def __init__(self, network: Network, rule: StepRule, links: list[Link], input_shape: tuple[int, ...]) -> None:
        self.network, self.links, self._rule = network, links, rule
        self.positions = {name: i for i, name in enumerate(network.layout.names)}
        self._like = next(network.template.parameters())
        computed = [link.shape for link in links if link.kind != "reshape"]
        self._activations = math.prod(input_shape) + 2 * sum(math.prod(shape) for shape in computed)
        matrices = [link.weight for link in links if link.kind == "linear" and link.weight in self.positions]
        self._matrices = [network.layout.shapes[self.positions[str(name)]] for name in matrices]
        trains = [bool({link.weight, link.bias} & self.positions.keys()) for link in links]
        self.first_trained = trains.index(True) if any(trains) else len(links)

    def capacity(self, batch: int, rows_seen: int, formed: bool) -> int:
        numbers = self.network.layout.size * (2 if formed or not self._rule.plain else 1)
        if self._rule.plain and not self._rule.weight_decay and not formed:
            factored = [shape for shape in self._matrices if _factoring_pays(shape, rows_seen)]
            numbers -= sum(math.prod(shape) - rows_seen * sum(shape) // 2 for shape in factored)
        return clients_that_fit((numbers + batch * self._activations) * self._like.element_size(), self._like)

    def train(self, block: Block) -> Outcome:
        stack = _Stack(self, block)
        sizes = block.batches.sizes
        loss_sums = block.descent.lr.new_zeros(block.descent.k)
        for step in range(len(sizes)):
            if not (n := block.batches.active(step)):
                break
            who = slice(0, n)
            activations, targets = block.batches.take(step, who)
            for layer in stack.layers:
                activations = layer.forward(activations, step)
            losses, deltas = self._loss(block, step, activations, targets)
            loss_sums[who].add_(losses)
            if (stopped := stack.learn(who, deltas)) is not None:
                block.batches.stop(step, who, stopped)
        return block.outcome(stack.moves(), loss_sums)

    def _loss(self, block: Block, step: int, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each client's loss, and its gradient in the outputs, which is zero for rows that are padding."""
        loss = self.network.loss
        if isinstance(loss, RowLoss):
            sizes = block.batches.sizes[step, : len(outputs), None]
            shares = (np.arange(outputs.shape[1]) < sizes) / np.maximum(sizes, 1)
            return loss.weighted(outputs, targets, torch.from_numpy(shares).to(outputs.dtype).to(outputs.device))
        # A user's loss may compare the rows of a batch, so it is never shown the padding.
        losses, deltas = outputs.new_zeros(len(outputs)), torch.zeros_like(outputs)
        for who in block.batches.equal_runs(step):
            real = who, slice(0, int(block.batches.sizes[step, who.start]))
            with torch.enable_grad():
                leaf = outputs[real].detach().requires_grad_()
                found = vmap(loss)(leaf, targets[real])
                deltas[real] = torch.autograd.grad(found.sum(), leaf)[0]
            losses[who] = found.detach()
        return losses, deltas


class _Stack:
    """The layers and parameters of one block."""

    def __init__(self, kernel: StackKernel, block: Block) -> None:
        self._kernel, self._descent = kernel, block.descent
        self._rows_seen = int(block.batches.sizes.max(1).sum())
        self._self_stepping: dict[int, weights.SelfStepping] = {}
        self._stepped: dict[int, optimizer.Parameter] = {}
        self.layers: list[layers.Layer] = []
        for link in kernel.links:
            self.layers.append(self._layer(link, block))
        for name, index in kernel.positions.items():
            if index not in self._self_stepping:
                self._values(name)

    def _layer(self, link: Link, block: Block) -> layers.Layer:
        bias = None if link.bias is None else self._values(link.bias)
        match link.kind:
            case "linear":
                return layers.Linear(link, self._weight(str(link.weight)), bias)
            case "conv":
                trains = bool({link.weight, link.bias} & self._kernel.positions.keys())
                return layers.Convolution(link, self._values(str(link.weight)), bias, trains)
            case "relu":
                return layers.Relu()
            case "max_pool":
                return layers.MaxPool(link)
            case "reshape":
                return layers.Reshape(link)
            case "dropout":
                earlier = sum(isinstance(layer, layers.Dropout) for layer in self.layers)
                return layers.Dropout(link, block.work.keys, earlier)
            case _:
                return layers.Differentiated(link)

    def _values(self, name: str) -> Tensor:
        """The `[k, ...]` values of a parameter that the optimiser steps, or of a frozen one."""
        if (index := self._kernel.positions.get(name)) is None:
            frozen = self._kernel.network.template.get_parameter(name).data
            return frozen.expand(self._descent.k, *frozen.shape)
        if index not in self._stepped:
            self._stepped[index] = optimizer.Parameter(self._descent, index)
        return self._stepped[index].value

    def _weight(self, name: str) -> weights.Weight:
        descent, objective = self._descent, self._descent.objective
        if (index := self._kernel.positions.get(name)) is None:
            return weights.Frozen(self._values(name)[0])
        stays_near_start = objective.start.dim() == 1 and not descent.rule.weight_decay
        if not descent.fusable or (objective.subspace is not None and not stays_near_start):
            return weights.Formed(self._values(name))
        low_rank = stays_near_start and objective.shift is None and objective.anchor is None
        weight: weights.SelfStepping
        if objective.subspace is not None:
            weight = weights.Projected(descent, index)
        elif low_rank and _factoring_pays(descent.starts[index].shape[1:], self._rows_seen):
            weight = weights.Factored(descent, index, self._rows_seen)
        else:
            weight = weights.Fused(descent, index)
        self._self_stepping[index] = weight
        return weight

    def learn(self, who: slice, deltas: Tensor) -> Bools | None:
        gradients: dict[str, Tensor | None] = {}
        first = self._kernel.first_trained
        for position in range(len(self.layers) - 1, first - 1, -1):
            layer = self.layers[position]
            # The layer below needs this layer's weights as they were before the step.
            below = layer.backward(deltas) if position > first else deltas
            layer.learn(deltas, gradients)
            deltas = below
        names = self._kernel.network.layout.names
        return optimizer.step(self._descent, self._stepped, who, [gradients.get(names[i]) for i in self._stepped])

    def moves(self) -> Moves:
        holders = self._stepped | self._self_stepping
        return Moves([holders[index].moved() for index in range(len(holders))])
