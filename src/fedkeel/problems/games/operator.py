"""A game's operator on the batches of many clients at once, by the fastest way that agrees with the plain loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams, trees
from fedkeel.core.arrays import Ints, Keys
from fedkeel.core.layout import Layout
from fedkeel.data.examples import Examples
from fedkeel.errors import ExperimentError
from fedkeel.kernels.choose import Choice, first_that_passes, takes_size
from fedkeel.kernels.network import ClientReplicas, Network
from fedkeel.kernels.stack.chain import as_chain
from fedkeel.kernels.stack.layers import LayerStack
from fedkeel.kernels.stack.weights import Formed
from fedkeel.kernels.trace import CheckedTrace, Node
from fedkeel.kernels.trial import check_evaluation, check_module_under_vmap
from fedkeel.kernels.trial_runs import made_up_rows
from fedkeel.problems.games.players import Extras, GameTargets, OnOutputs, Players
from fedkeel.tasks.losses import Loss

Together = Callable[[Tensor, dict[str, Tensor], Tensor, GameTargets, Keys], tuple[Tensor, Tensor]]


class _Stacked:
    """Replays the model's chain of layers on a whole block. Only the game's own few terms go through autograd.

    Args:
        layout: Of both players.
    """

    def __init__(self, players: OnOutputs, layout: Layout, chain: list[Node]) -> None:
        self._players = players
        self._layout = layout
        self._chain = chain
        self._names = [name for name, parameter in players.model.named_parameters() if parameter.requires_grad]

    def __call__(
        self, points: Tensor, buffers: dict[str, Tensor], x: Tensor, rest: GameTargets, keys: Keys
    ) -> tuple[Tensor, Tensor]:
        parts = self._layout.split(points)
        trained = dict(zip(self._names, parts, strict=False))

        def values(name: str) -> Tensor:
            if name in trained:
                return trained[name]
            frozen = self._players.model.get_parameter(name).data
            return frozen.expand(len(keys), *frozen.shape)

        layers = LayerStack(self._chain, keys, trained, values, lambda name: Formed(values(name)))
        outputs = layers.forward(x, 0)
        with torch.enable_grad():
            leaves = [part.detach().requires_grad_() for part in (outputs, *parts[len(trained) :])]
            potential, losses = self._players.terms(leaves[0], rest, *leaves[1:])
            deltas, *of_adversary = torch.autograd.grad(potential, leaves)
        found = layers.backward(deltas)
        of_model = [torch.zeros_like(value) if (g := found.get(name)) is None else g for name, value in trained.items()]
        return losses.detach(), torch.cat([part.reshape(len(points), -1) for part in (*of_model, *of_adversary)], 1)


class GameOperator:
    """A game's losses and operator, on batches of these examples.

    Attributes:
        together: Evaluates many clients at once. Without it, each goes alone through plain autograd.
    """

    def __init__(self, players: Players, examples: Examples, extras: Extras | None) -> None:
        self.network = Network(players, Loss(lambda waiting, rows: waiting(rows)))
        self.together: Together | None = None
        self._traced: CheckedTrace[list[Node]] | None = None
        self._players = players
        self._examples = examples
        self._extras = extras
        self._made_up: tuple[Tensor, Tensor, Tensor] | None = None
        self._like = next(players.parameters()).detach()
        self._model_size = sum(p.numel() for p in players.model.parameters() if p.requires_grad)

    @contextmanager
    def on_made_up_rows(self, rows: Ints) -> Iterator[None]:
        """A context in which `take` gives rows that have the form of these, and no client's values or groups."""
        x, real = trees.select(self.take(rows.reshape(1, -1), np.array([rows.size]), streams.derive(0)), 0)
        self._made_up = *made_up_rows(x, real.y), made_up_rows(real.extra, real.y)[0]
        try:
            yield
        finally:
            self._made_up = None

    def take(self, rows: Ints, sizes: Ints, keys: Keys) -> tuple[Tensor, GameTargets]:
        """The batches of `rows`, which has shape `[k, batch]`. Only each client's first `sizes` count."""
        slots = np.arange(rows.shape[1])
        shares = torch.from_numpy(np.where(slots < sizes[:, None], 1 / sizes[:, None], 0)).to(self._like)
        if self._made_up is not None:
            x, y, extra = trees.select(self._made_up, torch.arange(rows.size).view(rows.shape) % len(self._made_up[0]))
            return x, GameTargets(y, shares, extra)
        augment = streams.derive(keys[:, None], "augment", slots) if self._examples.random else None
        x, y = self._examples.take_by_client(rows, augment)
        return x, GameTargets(y, shares, shares if self._extras is None else self._extras(rows, keys).to(x.device))

    def __call__(
        self, points: Tensor, buffers: dict[str, Tensor], rows: Ints, sizes: Ints, keys: Keys, replicas: ClientReplicas
    ) -> tuple[Tensor, Tensor]:
        """Losses `[k]` and operators `[k, d]`. The first k rows of each buffer are changed in place."""
        together = self.together
        if together and (replicas or not all(takes_size(self.network, self._traced, n) for n in {*sizes.tolist()})):
            together = None
        if together is None:
            sets = list(np.arange(len(sizes))[:, None])
        elif self._players.pads and (isinstance(together, _Stacked) or not self._may_mix_rows):
            sets = [np.arange(len(sizes))]
        else:
            sets = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
        losses, values = points.new_empty(len(points)), points.new_empty(points.shape)
        for who in sets:
            at = slice(None, len(who)) if len(sets) == 1 else torch.from_numpy(who).to(points.device)
            own = {name: buffer[at] for name, buffer in buffers.items()}
            x, rest = self.take(rows[who, : sizes[who].max()], sizes[who], keys[who])
            evaluate = together or partial(self._alone, replicas, int(who[0]))
            losses[at], values[at] = evaluate(points[at].clone(), own, x, rest, keys[who])
            for name, buffer in own.items() if len(sets) > 1 else ():
                buffers[name][at] = buffer
        if self._players.zero_sum:
            values[:, self._model_size :].neg_()
        return losses, values

    @property
    def _may_mix_rows(self) -> bool:
        """Whether a row's outputs may depend on other rows, and so on padding."""
        return self.network.has_batch_norm or self.network.trial.behaviour.own_code or bool([*self._players.buffers()])

    def _alone(
        self,
        replicas: ClientReplicas,
        client: int,
        points: Tensor,
        buffers: dict[str, Tensor],
        x: Tensor,
        rest: GameTargets,
        keys: Keys,
    ) -> tuple[Tensor, Tensor]:
        parts = self.network.layout.split(points[0])
        own = {name: buffer[0] for name, buffer in buffers.items()}
        rows = GameTargets(*(part[0] for part in rest))
        loss, found = self.network.gradients(parts, own, x[0], rows, keys, 0, replicas, client)
        gradients = (torch.zeros_like(part) if g is None else g for part, g in zip(parts, found, strict=True))
        return loss, self.network.layout.join(gradients)

    def _batched(
        self, points: Tensor, buffers: dict[str, Tensor], x: Tensor, rest: GameTargets, keys: Keys
    ) -> tuple[Tensor, Tensor]:
        layout = self.network.layout
        with torch.enable_grad():
            tensors = dict(zip(layout.names, layout.split(points.requires_grad_()), strict=True))
            losses = self.network.losses_under_vmap(tensors | buffers, (x, rest), keys, 0)
            (values,) = torch.autograd.grad(losses.sum(), points)
        return losses.detach(), values

    def choose(self, wanted: Choice, trial: Callable[[], list[Tensor]], batch: int) -> str:
        """Take the first kernel with which `trial` gives what the plain loop gave. Returns a sentence on the choice."""
        network = self.network
        players = self._players
        names = ["stack", "batched"] if isinstance(players, OnOutputs) else ["batched"]
        if wanted not in ("auto", "loop", *names):
            raise ExperimentError(
                f'engine.kernel cannot be "{wanted}" in this game. It takes {", ".join(names)} or loop.'
            )
        expected = [] if wanted == "loop" or network.trial.behaviour.obstacle else trial()

        def attempt(name: str) -> Together:
            if name == "stack" and isinstance(players, OnOutputs):
                self._traced = CheckedTrace(as_chain, players.model, lambda rows: network.sample(rows)[0], batch)
                self.together = _Stacked(players, network.layout, self._traced.lowered)
            else:
                check_module_under_vmap(network, batch)
                self._traced = None
                self.together = self._batched
            check_evaluation(trial, expected)
            return self.together

        self.together, sentence = first_that_passes(network, wanted, names, attempt, "game")
        return sentence
