"""Local training with compiled steps, one client after another."""

import threading
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams, trees
from fedkeel.core.allocation import Recycler
from fedkeel.core.arrays import offsets_of
from fedkeel.core.moves import Moves
from fedkeel.core.training import LocalResult
from fedkeel.core.trees import Tree
from fedkeel.kernels.autograd import Gradients, LoopKernel
from fedkeel.kernels.graph.step import CompiledStep, StepRunner
from fedkeel.kernels.graph.weights import Weights
from fedkeel.kernels.graph.whole_block import train_at_once
from fedkeel.kernels.kernel import Block, Capacity, clients_that_fit
from fedkeel.kernels.network import Network

_NUMBERS_TAKEN_AT_ONCE = 1 << 16
_BYTES_COMPUTED_IN_A_BLOCK = 32 << 20
"""Counted in the layers' outputs. It is some tens of milliseconds of work."""

_HeldBatch = tuple[CompiledStep, int, int, int]
"""The arguments of `StepRunner.run`."""


class GraphKernel(LoopKernel):
    """A batch without a compiled step goes through autograd, as does one with a bad index or on another branch.

    Args:
        step_for: Gives the compiled step for a size of batch, if there is one. All hold their weights as `first` does.
    """

    name = "graph"

    def __init__(self, network: Network, first: CompiledStep, step_for: Callable[[int], CompiledStep | None]) -> None:
        super().__init__(network)
        self._first, self._step_for = first, step_for
        self._loop = LoopKernel(network)
        self._recycler = Recycler()
        self._threads = threading.local()

    def capacity(self, batch: int, rows_seen: int, dense_rows: bool) -> Capacity:
        like = next(self._network.template.parameters())
        in_cache = clients_that_fit(self._network.layout.size * like.element_size() * (2 if dense_rows else 0.5), like)
        by_work = _BYTES_COMPUTED_IN_A_BLOCK // max(1, rows_seen * self._network.activation_bytes)
        return Capacity(max(1, min(in_cache, by_work)), step_cost=0)

    def runner(self) -> StepRunner:
        if not hasattr(self._threads, "runner"):
            self._threads.runner = StepRunner(self._network, self._first)
        runner: StepRunner = self._threads.runner
        return runner

    def train(self, block: Block) -> LocalResult:
        sizes = block.batches.distinct_sizes()
        behaviours = [self._network.behaviour(size, training=True) for size in sizes]
        is_plain = all(rows[0].is_contiguous() for rows in block.buffers.values())
        if any(found.side_effect for found in behaviours) or not (is_plain and any([*map(self._step_for, sizes)])):
            return self._loop.train(block)
        objective = block.descent.objective
        if not (objective.subspace is None and objective.tolerance is None and objective.moments is None):
            return super().train(block)
        runner, k = self.runner(), len(block.work)
        weights = runner.weights
        weights.prepare(block.descent)
        starts = objective.start.expand(k, -1)
        moves = self._recycler.empty(tuple(starts.shape), weights.values.dtype)
        if (sums := train_at_once(block, runner, self._step_for, moves)) is not None:
            return block.outcome(Moves.of(moves), sums)
        batches, counts = self._batches(block, runner), np.count_nonzero(block.batches.sizes, axis=0).tolist()
        loss_sums = []
        for client, (start, move, lr) in enumerate(zip(starts, moves, block.work.lr.tolist(), strict=True)):
            weights.begin(client, start, lr)
            runner.bind(block.buffers, client)
            loss_sums.append(
                sum(self._step(block, step, client, runner, next(batches)) for step in range(counts[client]))
            )
            weights.store(weights.values, move, less=start)
        return block.outcome(Moves.of(moves), moves.new_tensor(loss_sums))

    def _batches(self, block: Block, runner: StepRunner) -> Iterator[_HeldBatch | None]:
        """One client's after another's, with None where there is no compiled step. Small ones are taken together."""
        clients, steps = block.batches.sizes.T.nonzero()
        sizes = block.batches.sizes[steps, clients].tolist()
        compiled = list(map(self._step_for, sizes))
        widths = np.array([0 if each is None else each.rows for each in compiled])
        keys = streams.derive(block.work.keys[clients], "dropout", steps).tolist()
        at_once = max(1, _NUMBERS_TAKEN_AT_ONCE // (int(widths.max()) * runner.row_size))
        for begin in range(0, len(sizes), at_once):
            some = slice(begin, begin + at_once)
            is_held = widths[some].any() and runner.take(
                block.batches.take_padded(clients[some], steps[some], widths[some])
            )
            firsts = offsets_of(widths[some]).tolist()
            for found, first, size, key in zip(compiled[some], firsts, sizes[some], keys[some], strict=False):
                yield (found, first, size, key) if found is not None and is_held else None

    def _step(self, block: Block, step: int, client: int, runner: StepRunner, batch: _HeldBatch | None) -> float:
        """Take one, and return its loss."""
        if batch is not None and (loss := self._run(block, step, client, runner, batch)) is not None:
            runner.weights.step(batch[0].reached)
            return loss
        return self._step_by_autograd(block, step, client, runner.weights)

    def _run(self, block: Block, step: int, client: int, runner: StepRunner, batch: _HeldBatch) -> float | None:
        found = batch[0]
        # A copy of the module that a client has for itself may have changed on a branch that was not traced.
        if found.has_conditions and client in block.replicas:
            return None
        if not found.draws:
            return runner.run(*batch)
        behaviour = self._network.behaviour(found.rows, training=True)
        with self._network.running([behaviour], block.work.keys[client : client + 1], step, torch.device("cpu")):
            return runner.run(*batch)

    def _step_by_autograd(self, block: Block, step: int, client: int, weights: Weights) -> float:
        layout, flat = self._network.layout, weights.store(weights.values)
        values = layout.split(flat.expand(len(block.work), -1))
        loss, gradients = super()._of_one(block, values, step, client, *block.batches.take_one(step, client))
        if client in block.replicas:
            weights.load(weights.values, flat)
        pairs = zip(gradients, values, strict=True)
        weights.load(weights.gradients, layout.join(like[0] if found is None else found for found, like in pairs))
        weights.step([gradient is not None for gradient in gradients])
        return float(loss)

    def _of_one(self, block: Block, values: list[Tensor], step: int, client: int, x: Tree, y: Tensor) -> Gradients:
        """For the objectives whose steps are taken in PyTorch."""
        size, runner, layout = trees.count_rows(x), self.runner(), self._network.layout
        found = self._step_for(size)
        if found is not None and runner.take(trees.select(trees.tensors((x, y)), torch.arange(found.rows) % size)):
            runner.weights.load(runner.weights.values, layout.join(value[client] for value in values))
            runner.bind(block.buffers, client)
            key = streams.key(block.work.keys[client : client + 1], "dropout", step)
            if (loss := self._run(block, step, client, runner, (found, 0, size, key))) is not None:
                parts = layout.split(runner.weights.store(runner.weights.gradients)[None])
                pairs = zip(parts, found.reached, strict=True)
                return values[0].new_tensor(loss), [part if is_reached else None for part, is_reached in pairs]
        return super()._of_one(block, values, step, client, x, y)
