"""A module, a loss, and clients that hold rows."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Ints, Keys
from fedkeel.core.peers import Examination
from fedkeel.core.problem import Examiner, Map, Model, Objective, Oracle, Outcome, Problem, StepRule, Work
from fedkeel.core.state import State
from fedkeel.data.examples import fingerprint
from fedkeel.data.federation import Federation, Split
from fedkeel.errors import ModelError, blame
from fedkeel.kernels.batches import Batches, Minibatches, steps_per_epoch
from fedkeel.kernels.choose import Choice, choose
from fedkeel.kernels.kernel import Block, cut_into_blocks
from fedkeel.kernels.losses import Loss
from fedkeel.kernels.operators import KernelOracle
from fedkeel.kernels.optimizer import Descent
from fedkeel.kernels.replica import Network, copy_module
from fedkeel.problems.examiner import RowExaminer
from fedkeel.problems.fitting import fit_together, sample_rows
from fedkeel.problems.scores import Scorer, rows_in_a_chunk
from fedkeel.problems.solutions import distance
from fedkeel.problems.weights import weights_of, with_weights

POOLED_ID = "all"
_CHUNKS_IN_ONE_STEP = 4


class SupervisedProblem(Problem):
    """Client i minimises the mean loss over its training rows.

    Attributes:
        solution: The exact minimiser, for the few problems that know theirs.
    """

    measures_training_rows = frozenset({"distance"})

    def __init__(
        self,
        module: nn.Module,
        loss: Loss,
        federation: Federation,
        rule: StepRule,
        like: Tensor,
        kernel: Choice = "auto",
        pooled: bool = False,
    ) -> None:
        self.given_data, self._rule = federation, rule
        template, federation = fit_together(module, loss, federation, like)
        self.network = Network(template, loss)
        self.federation = federation
        self.train = federation.train.merged() if pooled else federation.train
        self.ids = [POOLED_ID] if pooled else federation.ids
        self.rows, self.mass = self.train.counts, self.train.counts.astype(np.float64)
        self.layout = self.network.layout
        x = self.layout.join(template.get_parameter(name).detach() for name in self.layout.names)
        self.initial = Model(x, State(**{name: b.detach().clone() for name, b in template.named_buffers()}))
        self.solution: Tensor | None = None

        self._sample = sample_rows(self.train)
        inputs, targets = self.train.examples.take(self._sample)
        with blame(ModelError, "A trial step of training failed"):
            self.network.observe(inputs.clone(), targets)
            self._chunk = rows_in_a_chunk(self.train, self.network.activation_bytes)
            self._kernel, self.kernel = choose(self.network, kernel, self.train, inputs, self._trial_block, rule)
        self.scorer = Scorer(self.network, federation)
        self.signature = [value if math.isfinite(value) else 1.0 for value in self.network.signature]
        self.initial_loss, self.learns_buffers = abs(self.signature[0]), self.signature[2] > 0

    def _trial_block(self) -> Block:
        """Three clients with unequal steps and a short last batch, which is where kernels could differ."""
        rows = np.resize(self._sample, 20)
        split = Split(self.train.examples, rows, np.array([0, 8, 16, 20]))
        batch_size = min(3, self._rule.batch_size)
        keys = streams.derive(0, np.arange(3))
        # A rate scaled to the gradient keeps the trial finite whatever the scale of the data.
        norm = float(self._gradient(split, self._sample, self.initial.x, self._spread(1), keys[:1], 0)[1].norm())
        work = Work(np.arange(3), np.full(3, 0.01 / (norm if 1 < norm < math.inf else 1)), np.array([3, 3, 2]), keys)
        descent = Descent(self.layout, StepRule(batch_size), Objective(self.initial.x), work.lr)
        return Block(work, Batches(split, work, batch_size, self.network.has_batch_norm), descent, self._spread(3))

    def _spread(self, k: int) -> dict[str, Tensor]:
        return {name: torch.stack([buffer] * k) for name, buffer in self.initial.buffers.items()}

    def steps_per_epoch(self, clients: Ints) -> Ints:
        return steps_per_epoch(self.rows[clients], self._rule.batch_size, self.network.has_batch_norm)

    def blocks(self, work: Work, formed: bool) -> list[Ints]:
        return cut_into_blocks(self._kernel, work, self.rows[work.clients], self._rule.batch_size, formed)

    def holdings(self, work: Work) -> tuple[Split, Work]:
        """Training rows that include these clients', and the work with their positions in that split."""
        return self.train, work

    def descend(self, work: Work, objective: Objective, buffers: dict[str, Tensor]) -> Outcome:
        batches = Batches(*self.holdings(work), self._rule.batch_size, self.network.has_batch_norm)
        block = Block(work, batches, Descent(self.layout, self._rule, objective, work.lr), buffers)
        with self._naming(work):
            return self._kernel.train(block)

    def oracle(self, work: Work, buffers: dict[str, Tensor]) -> Oracle:
        def train(block: Block) -> Outcome:
            with self._naming(work[: len(block.work)]):
                return self._kernel.train(block)

        batches = Minibatches(*self.holdings(work), self._rule.batch_size, self.network.has_batch_norm)
        return KernelOracle(train, self.layout, batches, buffers)

    def _naming(self, work: Work) -> AbstractContextManager[None]:
        names = ", ".join(self.ids[client] for client in work.clients[:8])
        return blame(ModelError, f"Training failed at client {names}{' or another' if len(work) > 8 else ''}")

    def gradients(self, work: Work, points: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        longest, (train, placed) = int(self.rows[work.clients].max()), self.holdings(work)
        with self._naming(work):
            if longest * len(work) <= _CHUNKS_IN_ONE_STEP * self._chunk:
                # One step at rate 1 on all of a client's rows is minus its gradient, and gets the tuned kernel.
                step = replace(placed, lr=np.ones(len(work)), steps=np.ones_like(work.steps))
                descent = Descent(self.layout, StepRule(longest), Objective(points), step.lr)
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
        own = {name: buffer[position] for name, buffer in buffers.items()}
        for step, chunk in enumerate(np.array_split(rows, math.ceil(len(rows) / self._chunk))):
            x, y = train.examples.take(chunk)
            part_loss, parts = self.network.gradients(self.layout.split(point.clone()), own, x, y, keys, step)
            loss.add_(part_loss, alpha=len(chunk) / len(rows))
            for total, part in zip(self.layout.split(gradient), parts, strict=True):
                if part is not None:
                    total.add_(part, alpha=len(chunk) / len(rows))
        return loss, gradient

    def fresh(self, key: int) -> Tensor:
        """Layers are reset as they were built. A parameter that none resets gets noise of its initial size."""
        module = copy_module(self.network.template, share=False)
        trained = [layer for layer in module.modules() if any(p.requires_grad for p in layer.parameters())]
        resetting = [layer for layer in trained if callable(getattr(layer, "reset_parameters", None))]
        # A frozen parameter may share its memory, so one that will be reset gets its own first.
        written = {id(parameter) for layer in resetting for parameter in layer.parameters()}
        with streams.global_streams(key, self.device):
            for parameter in module.parameters():
                if parameter.requires_grad or id(parameter) in written:
                    parameter.data = torch.randn_like(parameter) * parameter.data.square().mean().sqrt()
            for layer in resetting:
                layer.reset_parameters()  # type: ignore[operator]
        return self.layout.join(module.get_parameter(name).detach() for name in self.layout.names)

    def examiner(self, examination: Examination, clients: Ints) -> Examiner:
        return RowExaminer(self.network, self.federation, examination, clients)

    @property
    def scored(self) -> Bools:
        """The clients that count in the scores."""
        return self.scorer.scored

    def score_only(self, clients: Bools) -> None:
        self.scorer.scored = clients

    def score(self, model: Model | Callable[[int], Model], map_: Map) -> dict[str, Any]:
        scores = self.scorer.score(model, map_)
        if self.solution is not None and isinstance(model, Model):
            scores["distance"] = distance(model.x, self.solution)
        for measure in self.measures:
            scores |= measure(model, map_)
        return scores

    def weights(self, model: Model) -> dict[str, Tensor]:
        return weights_of(self.network.template, self.layout, model)

    def assembler(self) -> Callable[[dict[str, Tensor]], nn.Module]:
        return partial(with_weights, self.network.template)

    def fingerprint(self) -> dict[str, str]:
        initial = fingerprint(*self.weights(self.initial).values())
        trained = f"{streams.text_key(' '.join(self.layout.names)):x}"
        return {
            "data": self.given_data.fingerprint(),
            "initial model": initial.hex(),
            "set of frozen parameters": trained,
        }
