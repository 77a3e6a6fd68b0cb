"""A game whose clients hold rows."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.arrays import Ints, Keys
from fedkeel.core.evaluation import Evaluator, Metric
from fedkeel.core.layout import Layout
from fedkeel.core.model import Model, ModelInfo, TrialStep, Weights
from fedkeel.core.problem import Problem
from fedkeel.core.state import unnest
from fedkeel.core.torch_settings import without_compiling
from fedkeel.core.training import Oracle, Trainer, Work
from fedkeel.errors import ModelError, blame
from fedkeel.kernels.batches import Minibatches
from fedkeel.kernels.kernel import clients_that_fit
from fedkeel.kernels.network import ClientReplicas
from fedkeel.kernels.trial import buffer_move
from fedkeel.metrics.held_out import rows_in_a_chunk
from fedkeel.problems.constraints import ADVERSARY
from fedkeel.problems.fitting import sample_rows
from fedkeel.problems.games.operator import GameOperator
from fedkeel.problems.games.players import GameTargets, TensorPlayer
from fedkeel.problems.games.spec import GameContext, PreparedGame
from fedkeel.problems.supervised import Training, hashes, trial_step
from fedkeel.problems.weights import weights_of, with_weights

Evaluate = Callable[[Tensor, Ints, Ints, Keys], tuple[Tensor, Tensor]]


def game_problem(
    prepared: PreparedGame, context: GameContext, metrics: Sequence[Metric], constrain: Callable[[ModelInfo], ModelInfo]
) -> Problem:
    """The model's numbers come first, under their own names, and then those of the adversary.

    Args:
        metrics: Scores of the model alone, besides the game's own.
    """
    players = prepared.players
    groups = context.groups
    supervised = context.supervised
    own = Layout.of((name, p) for name, p in players.model.named_parameters() if p.requires_grad)
    if not own.size or any(name.partition(".")[0] == ADVERSARY for name in own.names):
        raise ModelError(f"In a game the model needs a parameter to train, and none that is called {ADVERSARY}.")
    trainer = _GameTrainer(
        prepared, context.training, supervised is not None and supervised.model.trial.changes_when_run
    )
    network = trainer.network

    def first_player(both: Model) -> Model:
        buffers = {name.replace(".", "/", 1): buffer for name, buffer in both.buffers.items()}
        return Model(both.x[: own.size], unnest(buffers, "model"))

    def adversary(both: Model) -> Weights:
        tensors, prefix = weights_of(players, network.layout, both), f"{ADVERSARY}."
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    unconstrained = ModelInfo(
        layout=Layout(tuple(name.removeprefix("model.") for name in network.layout.names), network.layout.shapes),
        initial=Model(trainer.start, network.initial_buffers()),
        has_loss=prepared.has_loss,
        trial=trainer.trial,
        weights=lambda both: weights_of(players.model, own, first_player(both)),
        adversary=adversary,
        assemble=itemgetter("x") if isinstance(players.model, TensorPlayer) else partial(with_weights, players.model),
    )
    model = constrain(unconstrained)
    return Problem(
        clients=context.training.participants(trainer.ids, trainer.rows, network),
        model=model,
        kernel=trainer.kernel,
        fingerprint=lambda: (
            hashes(prepared.federation, model) | ({"set of groups": groups.fingerprint()} if groups else {})
        ),
        supervised=supervised,
        trainer=trainer,
        evaluator=Evaluator([*metrics, *prepared.metrics], lambda models: models.map(first_player)),
    )


class _GameOracle(Oracle):
    def __init__(self, evaluate: Evaluate, batches: Minibatches, has_loss: bool) -> None:
        self._evaluate = evaluate
        self._batches = batches
        self._has_loss = has_loss

    def __call__(self, points: Tensor, batch: int) -> tuple[Tensor | None, Tensor]:
        work, batches = self._batches.at(batch, len(points))
        sizes, slots = batches.sizes[0], np.arange(batches.sizes.max())
        rows = batches.order[batches.begins[0, :, None] + slots * (slots < sizes[:, None])]
        losses, values = self._evaluate(points, rows, sizes, work.keys)
        return losses if self._has_loss else None, values


class _GameTrainer(Trainer):
    def __init__(self, prepared: PreparedGame, training: Training, changes_when_run: bool) -> None:
        self.ids, self.train = training.rows_of(prepared.federation)
        self.rows = self.train.counts
        self.has_loss = prepared.has_loss
        self._rule = training.rule
        self._chunk = rows_in_a_chunk(self.train)
        self._operator = GameOperator(prepared.players, self.train.examples, prepared.extras)
        self.network = network = self._operator.network
        self.start = Layout.join(network.template.get_parameter(name).detach() for name in network.layout.names)
        self.trial, self.kernel = self._try_out(training, changes_when_run)
        self._row_size = network.sample(1)[0].numel()

    def _try_out(self, training: Training, changes_when_run: bool) -> tuple[TrialStep, str]:
        """On three clients with unequal batches: check the game, take a signature and choose a kernel."""
        operator = self._operator
        network = self.network
        x = self.start
        sample, sizes = sample_rows(self.train).reshape(3, -1), np.array([4, 3, 4])
        keys = streams.derive(0, np.arange(3))
        # Away from the start, where a player that is all zeros would hide the other's part of the operator.
        offsets = torch.from_numpy(streams.generator(0, "trial").standard_normal((3, len(x)))).to(x)
        points = x + 0.01 * offsets

        def one_batch() -> tuple[Tensor, GameTargets]:
            inputs, rest = operator.take(sample.reshape(1, -1), np.array([sample.size]), keys[:1])
            return inputs[0], GameTargets(*(part[0] for part in rest))

        def trial() -> list[Tensor]:
            before = network.initial_buffers()
            buffers = {name: torch.stack([buffer] * 3) for name, buffer in before.items()}
            found = operator(points, buffers, sample, sizes, keys, {})
            return [*found, *(buffer_move(before[name], buffer) for name, buffer in buffers.items())]

        with blame(ModelError, "A trial step of the game failed"), torch.no_grad(), without_compiling():
            network.observe(*one_batch())
            step = trial_step(network, float((trial()[1] * offsets).sum()), changes_when_run=changes_when_run)
            choose = partial(operator.choose, training.kernel, trial, training.largest_batch(self.train))
            if training.may_use_rows:
                return step, choose()
            with operator.on_made_up_rows(sample):
                network.observe_made_up(*one_batch())
                return step, choose()

    def blocks(self, work: Work, dense_rows: bool) -> list[Ints]:
        x, batch = self.start, min(self._rule.batch_size, int(self.rows.max()))
        size = clients_that_fit(4 * (len(x) + batch * self._row_size) * x.element_size(), x)
        order = np.lexsort((work.keys, -self.rows[work.clients], -work.steps))
        return np.array_split(order, math.ceil(len(work) / (size if self._operator.together else 1)))

    def _evaluate(self, clients: Ints, buffers: dict[str, Tensor]) -> Evaluate:
        names = f"{', '.join(self.ids[client] for client in clients[:8])}{' or another' if len(clients) > 8 else ''}"
        replicas: ClientReplicas = {}

        def evaluate(points: Tensor, rows: Ints, sizes: Ints, keys: Keys) -> tuple[Tensor, Tensor]:
            with blame(ModelError, f"The game failed at client {names}"):
                return self._operator(points, buffers, rows, sizes, keys, replicas)

        return evaluate

    def oracle(self, work: Work, buffers: dict[str, Tensor]) -> Oracle:
        batches = Minibatches(self.train, work, self._rule.batch_size, self.network.has_batch_norm)
        return _GameOracle(self._evaluate(work.clients, buffers), batches, self.has_loss)

    def gradients(self, work: Work, points: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        losses, values = points.new_zeros(len(work)), points * self._rule.weight_decay
        counts, first = self.rows[work.clients], self.train.offsets[work.clients]
        # Pieces depend on the client alone, so that its operator does not depend on who shares its block.
        pieces = -(-counts // min(self._chunk, max(256, self._rule.batch_size)))
        for piece in range(pieces.max()):
            who = np.flatnonzero(pieces > piece)
            begins, ends = (counts[who] * cut // pieces[who] for cut in (piece, piece + 1))
            sizes, at = ends - begins, torch.from_numpy(who).to(points.device)
            rows = self.train.rows[(first[who] + begins)[:, None] + np.arange(sizes.max()) % sizes[:, None]]
            own = {name: buffer[at] for name, buffer in buffers.items()}
            evaluate, keys = self._evaluate(work.clients[who], own), streams.derive(work.keys[who], "piece", piece)
            loss, value = evaluate(points[at], rows, sizes, keys)
            shares = points.new_tensor(sizes / counts[who])
            losses[at] += shares * loss
            values[at] += shares[:, None] * value
        return losses, values
