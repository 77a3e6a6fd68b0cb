"""A module, a loss, and clients that hold rows."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Ints, Keys
from fedkeel.core.peers import Examination
from fedkeel.core.problem import Examiner, Map, Model, Objective, Oracle, Outcome, Problem, StepRule, Work
from fedkeel.core.randomness import Randomness
from fedkeel.core.torch_settings import without_compiling
from fedkeel.data.examples import TensorExamples, fingerprint
from fedkeel.data.federation import Federation, Split
from fedkeel.errors import ModelError, blame
from fedkeel.kernels.batches import Batches, Minibatches, steps_per_epoch
from fedkeel.kernels.choose import Choice, choose
from fedkeel.kernels.copies import copy_module
from fedkeel.kernels.kernel import Block, cut_into_blocks
from fedkeel.kernels.network import ClientReplicas, Network
from fedkeel.kernels.operators import KernelOracle
from fedkeel.kernels.optimizer import Descent
from fedkeel.kernels.trial import TRIAL_SIZES
from fedkeel.kernels.trial_runs import made_up_rows, on_a_copy, outputs_of
from fedkeel.metrics.held_out import Scorer, rows_in_a_chunk
from fedkeel.metrics.peer_evaluation import PeerEvaluator
from fedkeel.metrics.set_loss import SetLoss
from fedkeel.metrics.solutions import distance
from fedkeel.models.spec import StatedOutputs
from fedkeel.problems import fitting
from fedkeel.problems.output_checks import work_out
from fedkeel.problems.weights import weights_of, with_weights
from fedkeel.tasks.losses import Loss
from fedkeel.tasks.outputs import Outputs

POOLED_ID = "all"
_CHUNKS_IN_ONE_STEP = 4
LARGEST_PRIVATE_BATCH = 1024
"""What a kernel is chosen for at most, where the clients' numbers of rows may not decide that."""


@dataclass(frozen=True)
class Training:
    """How a module is to be trained and scored.

    Attributes:
        like: Has the run's dtype and device.
        key: Seeds the module's lazy layers.
        private: The clients' values may decide nothing that the run releases, such as its kernel.
    """

    loss: Loss
    rule: StepRule
    like: Tensor
    kernel: Choice = "auto"
    key: int = 0
    private: bool = False
    outputs: StatedOutputs | None = None
    unused_outputs: Callable[[int], tuple[int, ...]] = lambda classes: ()


class SupervisedProblem(Problem):
    """Client i minimises the mean loss over its training rows.

    Attributes:
        solution: The exact minimiser, for the few problems that know theirs.
        output_shape: For one row, if the outputs are a tensor.
    """

    measures_training_rows = frozenset({"distance"})

    def __init__(self, module: nn.Module, federation: Federation, training: Training, pooled: bool = False) -> None:
        self.given_data, self._rule = federation, training.rule
        fitted = fitting.fit_together(module, training.loss, federation, training.like, training.key, training.private)
        training = replace(training, loss=fitted.loss)
        self.network, self.federation = Network(fitted.template, training.loss), fitted.federation
        self.changes_when_run, self.rounded = fitted.changes_when_run, fitted.rounded
        self.train = self.federation.train.merged() if pooled else self.federation.train
        self.ids = [POOLED_ID] if pooled else federation.ids
        self.rows, self.mass = self.train.counts, self.train.counts.astype(np.float64)
        self.layout = self.network.layout
        self.solution: Tensor | None = None

        rows = fitting.sample_rows(self.train)
        real = self.train.examples.take(rows)
        made_up = made_up_rows(*real)
        with blame(ModelError, "A trial step of training failed"), without_compiling():
            self.network.observe(*real)
            self.signature = [value if math.isfinite(value) else 1.0 for value in self.network.trial.signature]
            self.initial_loss, self.learns_buffers = abs(self.signature[0]), self.signature[2] > 0
            self.shared_state = self.network.trial.behaviour.carried
            self.integer_buffer = self.network.trial.behaviour.integer_buffer
            self._trial_rows = self.train.examples, rows
            if training.private:
                self.network.observe_made_up(*made_up)
                self._trial_rows = TensorExamples(*made_up), np.arange(len(rows))
            x = self.layout.join(fitted.template.get_parameter(name).detach() for name in self.layout.names)
            self.initial = Model(x, self.network.initial_buffers())
            self._chunk = rows_in_a_chunk(self.train, self.network.activation_bytes)
            batch = min(self._rule.batch_size, LARGEST_PRIVATE_BATCH if training.private else int(self.rows.max()))
            self._kernel, self.kernel = choose(
                self.network, training.kernel, self.train.examples, batch, self._trial_block, self._rule
            )
        self.assigned = next((name for name in self.layout.names if name in self.network.trial.behaviour.written), None)
        try:
            self._read_outputs(training, *made_up)
        except ModelError:
            self._read_outputs(training, *real)

    def _read_outputs(self, training: Training, x: Tensor, y: Tensor) -> None:
        def read(module: nn.Module) -> tuple[Any, Outputs]:
            with torch.enable_grad():
                outputs = outputs_of(module, x)
            return pytree.tree_map_only(Tensor, Tensor.detach, outputs), work_out(
                training.loss, outputs, y, training.outputs
            )

        with blame(ModelError, "The model failed in evaluation mode"):
            outputs, self.outputs = on_a_copy(self.network.template, read, y.device)
        self.output_shape = tuple(outputs.shape[1:]) if isinstance(outputs, Tensor) else None
        if self.outputs.kind == "classes" and len(outputs.shape) == 2:
            self.outputs = replace(self.outputs, unused=training.unused_outputs(outputs.shape[1]))
        self.scorer = Scorer(self.network, self.federation, self.outputs, SetLoss(self.network, (outputs, y)))

    def _trial_block(self) -> Block:
        """Three clients with unequal steps and a short last batch, which is where kernels could differ."""
        examples, sample = self._trial_rows
        split = Split(examples, np.resize(sample, 20), np.array([0, 8, 16, 20]))
        batch_size = min(max(TRIAL_SIZES), self._rule.batch_size)
        keys = streams.derive(0, np.arange(3))
        # A rate scaled to the gradient keeps the trial finite whatever the scale of the data.
        norm = self.network.trial.signature[1]
        work = Work(np.arange(3), np.full(3, 0.01 / (norm if 1 < norm < math.inf else 1)), np.array([3, 3, 2]), keys)
        # Decay that is strong enough to show which parameters a kernel leaves out of it.
        rule = StepRule(batch_size, weight_decay=float(bool(self._rule.weight_decay)))
        descent = Descent(self.layout, rule, Objective(self.initial.x), work.lr)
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
        own, kept = {name: buffer[position] for name, buffer in buffers.items()}, ClientReplicas()
        for step, chunk in enumerate(np.array_split(rows, math.ceil(len(rows) / self._chunk))):
            x, y = train.examples.take(chunk)
            part_loss, parts = self.network.gradients(self.layout.split(point.clone()), own, x, y, keys, step, kept, 0)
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
        with (Randomness.GLOBAL if self.network.trial.behaviour.own_code else Randomness.TORCH).seeded(
            key, self.device
        ):
            for parameter in module.parameters():
                if parameter.requires_grad or id(parameter) in written:
                    parameter.data = torch.randn_like(parameter) * parameter.data.square().mean().sqrt()
            for layer in resetting:
                layer.reset_parameters()  # type: ignore[operator]
        return self.layout.join(module.get_parameter(name).detach() for name in self.layout.names)

    def examiner(self, examination: Examination, clients: Ints) -> Examiner:
        return PeerEvaluator(self.network, self.outputs, self.federation, examination, clients)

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
