"""The two kernels that run the user's own forward pass: one client at a time, or many under `vmap`."""

import torch
from torch import Tensor

from fedkeel.core.moves import Moves
from fedkeel.core.training import LocalResult
from fedkeel.core.trees import Tree
from fedkeel.kernels import optimizer
from fedkeel.kernels.kernel import Block, Capacity, Kernel, clients_that_fit
from fedkeel.kernels.network import Network

Gradients = tuple[Tensor, list[Tensor | None]]

_MOST_BYTES_JOINED = 4 << 20
"""Up to this size, one copy of a client's move costs less than all the later operations on each parameter's part."""


class LoopKernel(Kernel):
    """Plain autograd. It runs any model, and is what the other kernels are checked against."""

    name = "loop"

    def __init__(self, network: Network) -> None:
        self._network = network

    def capacity(self, batch: int, rows_seen: int, dense_rows: bool) -> Capacity:
        return Capacity(1)

    def train(self, block: Block) -> LocalResult:
        descent = block.descent
        parameters = {i: optimizer.Parameter(descent, i) for i in range(len(descent.starts))}
        values = [parameter.value for parameter in parameters.values()]
        loss_sums = descent.lr.new_zeros(descent.k)
        for step in range(len(block.batches.sizes)):
            for who in self._groups(block, step):
                losses, gradients = self._gradients(block, values, step, who)
                loss_sums[who] += losses
                if (stopped := optimizer.step(descent, parameters, who, gradients)) is not None:
                    block.batches.stop(step, who, stopped)
        moves = Moves([parameter.moved() for parameter in parameters.values()])
        if descent.k == 1 and descent.objective.start.nbytes <= _MOST_BYTES_JOINED:
            moves = Moves.of(moves.dense())
        return block.outcome(moves, loss_sums)

    def _groups(self, block: Block, step: int) -> list[slice]:
        return [slice(i, i + 1) for i in block.batches.sizes[step].nonzero()[0].tolist()]

    def _gradients(self, block: Block, values: list[Tensor], step: int, who: slice) -> Gradients:
        return self._of_one(block, values, step, who.start, *block.batches.take_one(step, who.start))

    def _of_one(self, block: Block, values: list[Tensor], step: int, client: int, x: Tree, y: Tensor) -> Gradients:
        buffers = {name: buffer[client] for name, buffer in block.buffers.items()}
        own = [value[client] for value in values]
        keys = block.work.keys[client : client + 1]
        own_loss = block.descent.objective.loss
        try:
            loss, gradients = self._network.gradients(own, buffers, x, y, keys, step, block.replicas, client, own_loss)
        except Exception:
            block.failed.append(client)
            raise
        return loss, [None if gradient is None else gradient.unsqueeze(0) for gradient in gradients]


class BatchedKernel(LoopKernel):
    """Clients whose batches have the same size go through the module together.

    Nothing is padded, so BatchNorm and losses that compare rows see just what the loop shows them.
    """

    name = "batched"

    def __init__(self, network: Network, activations_per_row: int) -> None:
        super().__init__(network)
        self._activations_per_row = activations_per_row

    def capacity(self, batch: int, rows_seen: int, dense_rows: bool) -> Capacity:
        like = next(self._network.template.parameters())
        numbers = 2 * self._network.layout.size + batch * self._activations_per_row
        return Capacity(clients_that_fit(numbers * like.element_size(), like))

    def _groups(self, block: Block, step: int) -> list[slice]:
        return list(block.batches.equal_runs(step))

    def _gradients(self, block: Block, values: list[Tensor], step: int, who: slice) -> Gradients:
        if who.stop - who.start == 1:
            return super()._gradients(block, values, step, who)
        batches = block.batches.take(step, who)
        leaves = [value[who].detach().requires_grad_() for value in values]
        tensors = dict(zip(self._network.layout.names, leaves, strict=True))
        tensors |= {name: buffer[who] for name, buffer in block.buffers.items()}
        with torch.enable_grad():
            losses = self._network.losses_under_vmap(tensors, batches, block.work.keys[who], step)
            gradients = torch.autograd.grad(losses.sum(), leaves, allow_unused=True)
        return losses.detach(), list(gradients)
