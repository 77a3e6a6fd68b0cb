"""Training a supervised module on the clients' rows, with the kernel that was chosen for it."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.arrays import Ints, Keys
from fedkeel.core.peers import EvaluationSettings, JudgingRows
from fedkeel.core.problem import Participants
from fedkeel.core.training import LocalResult, Objective, Oracle, PeerEvaluator, StepRule, Trainer, Work
from fedkeel.data.federation import Split
from fedkeel.errors import ModelError, blame
from fedkeel.kernels.batches import Batches, Minibatches
from fedkeel.kernels.kernel import Block, cut_into_blocks
from fedkeel.kernels.network import ClientReplicas
from fedkeel.kernels.operators import KernelOracle
from fedkeel.kernels.optimizer import Descent
from fedkeel.metrics.held_out import rows_in_a_chunk
from fedkeel.metrics.peer_evaluation import ValidationScorer, judging_rows
from fedkeel.problems.supervised import Supervised

_CHUNKS_IN_ONE_STEP = 4


class RowTrainer(Trainer):
    has_descent = True

    def __init__(self, supervised: Supervised, clients: Participants) -> None:
        self._supervised = supervised
        self._clients = clients
        self._rule = supervised.training.rule
        self._kernel = supervised.kernel
        self.network = supervised.network
        self._chunk = rows_in_a_chunk(supervised.train, self.network.activation_bytes)

    def blocks(self, work: Work, dense_rows: bool) -> list[Ints]:
        rows = self._clients.rows[work.clients]
        blocks = cut_into_blocks(self._kernel, work, rows, self._rule.batch_size, dense_rows)
        if "phases" not in self._supervised.training.needs:
            return blocks
        # A phase that counts in epochs must also find its block sorted by falling step count.
        return [part for block in blocks for part in np.split(block, np.flatnonzero(np.diff(rows[block]) > 0) + 1)]

    def steps_per_epoch(self, work: Work) -> Ints:
        return self._clients.steps_per_epoch[work.clients]

    def batches(self, work: Work, position: int) -> Iterator[tuple[Any, Any]]:
        train, placed = self.rows_for(work)
        rows = train.of(placed.clients[position])
        return map(train.examples.take, np.array_split(rows, math.ceil(len(rows) / self._chunk)))

    def labels(self, work: Work, position: int) -> Tensor:
        train, placed = self.rows_for(work)
        return train.examples.y[train.of(placed.clients[position])]

    def rows_for(self, work: Work) -> tuple[Split, Work]:
        """Training rows that include these clients', and the work with their positions in that split."""
        return self._supervised.train, work

    def descend(self, work: Work, objective: Objective, buffers: dict[str, Tensor]) -> LocalResult:
        batches = Batches(*self.rows_for(work), self._rule.batch_size, self.network.has_batch_norm)
        block = Block(work, batches, Descent(self.network.layout, self._rule, objective, work.lr), buffers)
        return self._train(work, block)

    def _train(self, work: Work, block: Block) -> LocalResult:
        """The block has the first clients of the work."""
        try:
            return self._kernel.train(block)
        except Exception:
            with self._naming(work[block.failed or slice(len(block.work))]):
                raise

    def oracle(self, work: Work, buffers: dict[str, Tensor]) -> Oracle:
        batches = Minibatches(*self.rows_for(work), self._rule.batch_size, self.network.has_batch_norm)
        return KernelOracle(partial(self._train, work), self.network.layout, batches, buffers)

    def _naming(self, work: Work) -> AbstractContextManager[None]:
        names = ", ".join(self._clients.ids[client] for client in work.clients[:8])
        return blame(ModelError, f"Training failed at client {names}{' or another' if len(work) > 8 else ''}")

    def gradients(self, work: Work, points: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        longest, (train, placed) = int(self._clients.rows[work.clients].max()), self.rows_for(work)
        with self._naming(work):
            fits_a_batch = longest <= (train.examples.largest_batch or longest)
            if fits_a_batch and longest * len(work) <= _CHUNKS_IN_ONE_STEP * self._chunk:
                # One step at rate 1 on all of a client's rows is minus its gradient, and gets the tuned kernel.
                step = replace(placed, lr=np.ones(len(work)), steps=np.ones_like(work.steps))
                descent = Descent(self.network.layout, StepRule(longest), Objective(points), step.lr)
                outcome = self._kernel.train(Block(step, Batches(train, step, longest, False), descent, buffers))
                assert outcome.loss is not None
                losses, gradients = outcome.loss, -outcome.moves.dense()
            else:
                found = [
                    self._gradient(train, train.of(client), points[i], buffers, work.keys[i : i + 1], i)
                    for i, client in enumerate(placed.clients)
                ]
                losses, gradients = torch.stack([loss for loss, _ in found]), torch.stack([g for _, g in found])
        if decay := self._rule.weight_decay:
            return losses + decay / 2 * points.square().sum(1), gradients.add_(points, alpha=decay)
        return losses, gradients

    def _gradient(
        self, train: Split, rows: Ints, point: Tensor, buffers: dict[str, Tensor], keys: Keys, position: int
    ) -> tuple[Tensor, Tensor]:
        """The same keys give the same dropout masks, so this is one fixed function for a solver to minimise."""
        loss, gradient = point.new_zeros(()), torch.zeros_like(point)
        own, replicas = {name: buffer[position] for name, buffer in buffers.items()}, ClientReplicas()
        for step, chunk in enumerate(np.array_split(rows, math.ceil(len(rows) / self._chunk))):
            x, y = train.examples.take(chunk)
            part_loss, parts = self.network.gradients(
                self.network.layout.split(point.clone()), own, x, y, keys, step, replicas, 0
            )
            loss.add_(part_loss, alpha=len(chunk) / len(rows))
            for total, part in zip(self.network.layout.split(gradient), parts, strict=True):
                if part is not None:
                    total.add_(part, alpha=len(chunk) / len(rows))
        return loss, gradient

    def peer_evaluator(self, examination: EvaluationSettings) -> PeerEvaluator:
        return ValidationScorer(self.network, self._supervised.outputs, self._supervised.federation, examination)

    def judging_rows(self) -> list[JudgingRows]:
        return judging_rows(self._supervised.federation)
