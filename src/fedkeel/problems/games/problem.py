"""A game whose clients hold rows."""

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Ints, Keys
from fedkeel.core.layout import Layout
from fedkeel.core.problem import Map, Model, Oracle, Problem, StepRule, Work
from fedkeel.core.state import unnest
from fedkeel.core.torch_settings import without_compiling
from fedkeel.data.examples import fingerprint
from fedkeel.data.groups import Groups
from fedkeel.errors import ModelError, blame
from fedkeel.kernels.batches import Minibatches, steps_per_epoch
from fedkeel.kernels.choose import Choice
from fedkeel.kernels.kernel import clients_that_fit
from fedkeel.kernels.network import ClientReplicas
from fedkeel.kernels.trial import buffer_move
from fedkeel.metrics.held_out import rows_in_a_chunk
from fedkeel.problems.constraints import ADVERSARY
from fedkeel.problems.fitting import sample_rows
from fedkeel.problems.games.evaluator import GameOperator
from fedkeel.problems.games.play import Point, Rows
from fedkeel.problems.games.spec import Staged
from fedkeel.problems.supervised import LARGEST_PRIVATE_BATCH, POOLED_ID, SupervisedProblem
from fedkeel.problems.weights import weights_of, with_weights

Evaluate = Callable[[Tensor, Ints, Ints, Keys], tuple[Tensor, Tensor]]


class _GameOracle(Oracle):
    def __init__(self, evaluate: Evaluate, batches: Minibatches, has_loss: bool) -> None:
        self._evaluate, self._batches, self._has_loss = evaluate, batches, has_loss

    def __call__(self, points: Tensor, batch: int) -> tuple[Tensor | None, Tensor]:
        work, batches = self._batches.at(batch, len(points))
        sizes, slots = batches.sizes[0], np.arange(batches.sizes.max())
        rows = batches.order[batches.begins[0, :, None] + slots * (slots < sizes[:, None])]
        losses, values = self._evaluate(points, rows, sizes, work.keys)
        return losses if self._has_loss else None, values


class GameProblem(Problem):
    """The model's numbers come first, under their own names, and then those of the adversary.

    Args:
        supervised: The model alone on the same rows, if it predicts their targets. It gives the usual scores.
    """

    has_descent = False

    def __init__(
        self,
        staged: Staged,
        supervised: SupervisedProblem | None,
        groups: Groups | None,
        rule: StepRule,
        kernel: Choice,
        pooled: bool,
        private: bool,
    ) -> None:
        play, federation = staged.play, staged.federation
        self.staged, self.supervised, self._rule, self.has_loss = staged, supervised, rule, staged.has_loss
        self._groups, self.scored = groups, np.ones(len(federation.ids), np.bool_)
        self.train = federation.train.merged() if pooled else federation.train
        self.ids = [POOLED_ID] if pooled else federation.ids
        self.rows, self.mass = self.train.counts, self.train.counts.astype(np.float64)
        self._evaluator = GameOperator(play, self.train.examples, staged.extras)
        network, self._chunk = self._evaluator.network, rows_in_a_chunk(self.train)
        names = network.layout.names
        self._own = Layout.of((name, p) for name, p in play.model.named_parameters() if p.requires_grad)
        if not self._own.size or any(name.partition(".")[0] == ADVERSARY for name in self._own.names):
            raise ModelError(f"In a game the model needs a parameter to train, and none that is called {ADVERSARY}.")
        self.layout = Layout(tuple(name.removeprefix("model.") for name in names), network.layout.shapes)
        self.changes_when_run = supervised is not None and supervised.changes_when_run
        self._try_out(kernel, private)

    def _try_out(self, kernel: Choice, private: bool) -> None:
        """On three made-up clients with unequal batches: check the game, take a signature and choose a kernel."""
        evaluator, network = self._evaluator, self._evaluator.network
        x = self.layout.join(network.template.get_parameter(name).detach() for name in network.layout.names)
        sample, sizes = sample_rows(self.train).reshape(3, -1), np.array([4, 3, 4])
        keys = streams.derive(0, np.arange(3))
        # Away from the start, where a player that is all zeros would hide the other's part of the operator.
        offsets = torch.from_numpy(streams.generator(0, "trial").standard_normal((3, len(x)))).to(x)
        points = x + 0.01 * offsets

        def one_batch() -> tuple[Tensor, Rows]:
            inputs, rest = evaluator.take(sample.reshape(1, -1), np.array([sample.size]), keys[:1])
            return inputs[0], Rows(*(part[0] for part in rest))

        def trial() -> list[Tensor]:
            before = network.initial_buffers()
            buffers = {name: torch.stack([buffer] * 3) for name, buffer in before.items()}
            found = evaluator(points, buffers, sample, sizes, keys, {})
            return [*found, *(buffer_move(before[name], buffer) for name, buffer in buffers.items())]

        with blame(ModelError, "A trial step of the game failed"), torch.no_grad(), without_compiling():
            network.observe(*one_batch())
            tried, found = [*network.trial.signature, float((trial()[1] * offsets).sum())], network.trial.behaviour
            self.assigned = next((name for name in network.layout.names if name in found.written), None)
            self.shared_state, self.integer_buffer = found.carried, found.integer_buffer
            if private:
                with evaluator.on_made_up_rows(sample):
                    network.observe_made_up(*one_batch())
                    self.kernel = evaluator.choose(kernel, trial, min(self._rule.batch_size, LARGEST_PRIVATE_BATCH))
            else:
                self.kernel = evaluator.choose(kernel, trial, min(self._rule.batch_size, int(self.rows.max())))
        self.initial = Model(x, network.initial_buffers())
        self.signature = [value if math.isfinite(value) else 1.0 for value in tried]
        self.initial_loss, self.learns_buffers = abs(self.signature[0]), self.signature[2] > 0
        self._row_size = network.sample(1)[0].numel()

    def steps_per_epoch(self, clients: Ints) -> Ints:
        return steps_per_epoch(self.rows[clients], self._rule.batch_size, self._evaluator.network.has_batch_norm)

    def blocks(self, work: Work, formed: bool) -> list[Ints]:
        x, batch = self.initial.x, min(self._rule.batch_size, int(self.rows.max()))
        size = clients_that_fit(4 * (len(x) + batch * self._row_size) * x.element_size(), x)
        order = np.lexsort((work.keys, -self.rows[work.clients], -work.steps))
        return np.array_split(order, math.ceil(len(work) / (size if self._evaluator.together else 1)))

    def _evaluate(self, clients: Ints, buffers: dict[str, Tensor]) -> Evaluate:
        names = f"{', '.join(self.ids[client] for client in clients[:8])}{' or another' * (len(clients) > 8)}"

        kept: ClientReplicas = {}

        def evaluate(points: Tensor, rows: Ints, sizes: Ints, keys: Keys) -> tuple[Tensor, Tensor]:
            with blame(ModelError, f"The game failed at client {names}"):
                return self._evaluator(points, buffers, rows, sizes, keys, kept)

        return evaluate

    def oracle(self, work: Work, buffers: dict[str, Tensor]) -> Oracle:
        batches = Minibatches(self.train, work, self._rule.batch_size, self._evaluator.network.has_batch_norm)
        return _GameOracle(self._evaluate(work.clients, buffers), batches, self.has_loss)

    def gradients(self, work: Work, points: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        losses, values = points.new_zeros(len(work)), points * self._rule.weight_decay
        counts, first = self.rows[work.clients], self.train.offsets[work.clients]
        # Pieces depend on the client alone, so that its operator does not depend on who shares its block.
        pieces = -(-counts // min(self._chunk, max(256, self._rule.batch_size)))
        for piece in range(pieces.max()):
            who = np.flatnonzero(pieces > piece)
            begins, ends = (counts[who] * cut // pieces[who] for cut in (piece, piece + 1))
            sizes, at = ends - begins, torch.from_numpy(who).to(self.device)
            rows = self.train.rows[(first[who] + begins)[:, None] + np.arange(sizes.max()) % sizes[:, None]]
            own = {name: buffer[at] for name, buffer in buffers.items()}
            evaluate, keys = self._evaluate(work.clients[who], own), streams.derive(work.keys[who], "piece", piece)
            loss, value = evaluate(points[at], rows, sizes, keys)
            shares = points.new_tensor(sizes / counts[who])
            losses[at] += shares * loss
            values[at] += shares[:, None] * value
        return losses, values

    def _first(self, both: Model) -> Model:
        buffers = {name.replace(".", "/", 1): buffer for name, buffer in both.buffers.items()}
        return Model(both.x[: self._own.size], unnest(buffers, "model"))

    def score_only(self, clients: Bools) -> None:
        self.scored = clients
        self.staged.score_only(clients)
        if self.supervised is not None:
            self.supervised.score_only(clients)

    def score(self, model: Model | Callable[[int], Model], map_: Map) -> dict[str, Any]:
        first = self._first(model) if isinstance(model, Model) else lambda client: self._first(model(client))
        scores = {} if self.supervised is None else self.supervised.score(first, map_)
        for measure in self.staged.measures:
            scores |= measure(first, map_)
        for measure in self.measures:
            scores |= measure(model, map_)
        return scores

    def weights(self, model: Model) -> dict[str, Tensor]:
        return weights_of(self.staged.play.model, self._own, self._first(model))

    def adversary(self, model: Model) -> dict[str, Tensor]:
        both, prefix = weights_of(self.staged.play, self._evaluator.network.layout, model), f"{ADVERSARY}."
        return {name.removeprefix(prefix): tensor for name, tensor in both.items() if name.startswith(prefix)}

    def assembler(self) -> Callable[[dict[str, Tensor]], Any]:
        model = self.staged.play.model
        return itemgetter("x") if isinstance(model, Point) else partial(with_weights, model)

    def fingerprint(self) -> dict[str, str]:
        initial = fingerprint(*self.weights(self.initial).values(), *self.adversary(self.initial).values())
        trained = f"{streams.text_key(' '.join(self.layout.names)):x}"
        hashes = {"data": self.staged.federation.fingerprint(), "initial model": initial.hex()}
        groups = {} if self._groups is None else {"set of groups": self._groups.fingerprint()}
        return hashes | groups | {"set of frozen parameters": trained}
