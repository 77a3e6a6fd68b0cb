"""The tuned kernel: it replays a traced chain of layers on a whole block, without autograd."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap

from fedkeel.core.arrays import Bools
from fedkeel.core.moves import Moves
from fedkeel.core.training import LocalResult, StepRule
from fedkeel.kernels import optimizer
from fedkeel.kernels.kernel import Block, Capacity, Kernel, clients_that_fit
from fedkeel.kernels.network import Network
from fedkeel.kernels.stack import factored, weights
from fedkeel.kernels.stack.layers import LayerStack
from fedkeel.kernels.trace import Node
from fedkeel.tasks.losses import RowLoss

_LARGEST_BLOCK_PAST_THE_CACHE = 128 << 20


class StackKernel(Kernel):
    """Runs a chain of layers for all of a block's clients at once.

    Attributes:
        first_layer: The position of the first that does more than reshape.
        first_matrix: The name of that layer's weight, if it is a trained matrix.
    """

    name = "stack"

    def __init__(self, network: Network, rule: StepRule, chain: list[Node], input_shape: tuple[int, ...]) -> None:
        self.network = network
        self.chain = chain
        self.input_shape = input_shape
        self.positions = {name: i for i, name in enumerate(network.layout.names)}
        self._rule = rule
        self._like = next(network.template.parameters())
        computing = [position for position, node in enumerate(chain) if node.op != "reshape"]
        self._activations = math.prod(input_shape) + 2 * sum(math.prod(chain[i].shape) for i in computing)
        matrices = [node.weights["weight"] for node in chain if node.op == "linear"]
        shapes = dict(zip(network.layout.names, network.layout.shapes, strict=True))
        self._matrices = {name: shapes[name] for name in matrices if name in shapes}
        self.first_layer = min(computing, default=0)
        first_weight = chain[self.first_layer].weights.get("weight") if computing else None
        self.first_matrix = first_weight if first_weight in self._matrices else None

    def capacity(self, batch: int, rows_seen: int, dense_rows: bool) -> Capacity:
        numbers = self.network.layout.size * (2 if dense_rows or not self._rule.plain else 1)
        shared = 0
        padded = False
        factors_any_layer = not dense_rows and not self._rule.weight_decay
        for name, shape in self._matrices.items() if self._rule.plain else ():
            if rows_seen <= factored.most_factored_rows(shape) and (factors_any_layer or name == self.first_matrix):
                numbers += (rows_seen * sum(shape) - math.prod(shape) * (3 if dense_rows else 2)) // 2
                shared += math.prod(shape)
                padded |= name == self.first_matrix
        each = numbers + batch * self._activations
        size = self._like.element_size()
        # Factored clients read one shared matrix. Once that has left the cache, a block must be worth fetching it for.
        worth = min(4 * shared, _LARGEST_BLOCK_PAST_THE_CACHE // size) // each
        return Capacity(max(clients_that_fit(each * size, self._like), min(worth, 32)), padded)

    def train(self, block: Block) -> LocalResult:
        stack = _BlockState(self, block)
        loss_sums = block.descent.lr.new_zeros(block.descent.k)
        for step in range(len(block.batches.sizes)):
            if not (n := block.batches.active(step)):
                break
            who = slice(0, n)
            losses, deltas = self._loss(block, step, *stack.forward(step, who))
            weights.front(loss_sums, losses).add_(losses)
            if (stopped := stack.learn(who, deltas)) is not None:
                block.batches.stop(step, who, stopped)
        return block.outcome(stack.moves(), loss_sums)

    def _loss(self, block: Block, step: int, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each client's loss, and its gradient in the outputs, which is zero for rows that are padding."""
        loss = self.network.loss
        if isinstance(loss, RowLoss):
            sizes = block.batches.sizes[step, : outputs.shape[0], None, None]
            shares = (np.arange(outputs.shape[1])[:, None] < sizes) / np.maximum(sizes, 1)
            return loss.weighted(outputs, targets, torch.as_tensor(shares, dtype=outputs.dtype, device=outputs.device))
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


class _BlockState:
    """The layers and parameters of one block."""

    def __init__(self, kernel: StackKernel, block: Block) -> None:
        self._kernel = kernel
        self._descent = block.descent
        self._batches = block.batches
        self._all_rows: tuple[Tensor, Tensor] | None = None
        self._rows_taken = 0
        self._rows_seen = int(block.batches.sizes.max(1).sum())
        self._self_stepping: dict[int, weights.SelfStepping] = {}
        self._stepped: dict[int, optimizer.Parameter] = {}
        self._layers = LayerStack(kernel.chain, block.work.keys, kernel.positions, self._values, self._weight)
        for name, index in kernel.positions.items():
            if index not in self._self_stepping:
                self._values(name)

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
        shared_start = objective.start.dim() == 1
        projectable = shared_start and not descent.rule.weight_decay
        if not descent.fusable or (objective.subspace is not None and not projectable):
            return weights.Formed(self._values(name))
        pays = self._rows_seen <= factored.most_factored_rows(descent.starts[index].shape[1:])
        weight: weights.SelfStepping
        if pays and name == self._kernel.first_matrix:
            x, y = self._batches.take_all()
            # The layers before this one only reshape.
            self._all_rows = x.view(*x.shape[:2], -1), y
            weight = factored.FirstFactored(descent, index, self._all_rows[0], self._batches.sizes)
        elif objective.subspace is not None:
            weight = weights.Projected(descent, index)
        elif pays and shared_start and not descent.has_slope:
            weight = factored.Factored(descent, index, self._rows_seen)
        else:
            weight = weights.Fused(descent, index)
        self._self_stepping[index] = weight
        return weight

    def forward(self, step: int, who: slice) -> tuple[Tensor, Tensor]:
        """The outputs for this step's batches, and their targets."""
        if self._all_rows is None:
            x, y = self._batches.take(step, who)
            return self._layers.forward(x, step), y
        begin = self._rows_taken
        self._rows_taken += int(self._batches.sizes[step].max())
        x, y = (rows[who, begin : self._rows_taken] for rows in self._all_rows)
        return self._layers.forward(x, step, self._kernel.first_layer), y

    def learn(self, who: slice, deltas: Tensor) -> Bools | None:
        gradients = self._layers.backward(deltas)
        names = self._kernel.network.layout.names
        return optimizer.step(self._descent, self._stepped, who, [gradients.get(names[i]) for i in self._stepped])

    def moves(self) -> Moves:
        holders = self._stepped | self._self_stepping
        return Moves([holders[index].moved() for index in range(len(holders))])
