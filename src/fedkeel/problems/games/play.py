"""A game as one module, and its operator on the batches of many clients at once."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from fedkeel.core import streams
from fedkeel.core.arrays import Ints, Keys
from fedkeel.data.examples import Examples
from fedkeel.errors import ExperimentError, describe_failure
from fedkeel.kernels.choose import Choice, check_observable
from fedkeel.kernels.kernel import Unfit
from fedkeel.kernels.losses import Loss
from fedkeel.kernels.replica import Network


class Rows(NamedTuple):
    """What comes with a batch's inputs.

    Attributes:
        shares: Each row's weight in the batch's mean, which is 0 for padding.
        extra: What else the game needs of each row, such as its group.
    """

    y: Tensor
    shares: Tensor
    extra: Tensor


Extras = Callable[[Ints, Keys], Tensor]
"""`Rows.extra` as `[k, batch, ...]`, from those rows and a key for each client."""


class Play(nn.Module):
    """Both players. A subclass says what moves them.

    Attributes:
        pads: `potential` honours `shares`, so that batches of unequal size can go together.
        zero_sum: The adversary climbs the potential, where otherwise both players descend it.
    """

    pads: ClassVar[bool] = False
    zero_sum: ClassVar[bool] = False

    def __init__(self, model: nn.Module, adversary: nn.Module | None) -> None:
        super().__init__()
        self.model, self.adversary = model, adversary

    def potential(self, x: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """A number whose gradient is the operator, and the loss to report.

        With `detach` each player can have an objective of its own, so the operator need not be a true gradient.
        """
        raise NotImplementedError

    def forward(self, x: Tensor, rows: Rows | None = None) -> Any:
        """The loss's value with the potential's gradient. `Network` gives inputs first, and the rest to the result."""
        if rows is None:
            return partial(self, x)
        potential, loss = self.potential(x, rows)
        return loss.detach() + (potential - potential.detach())


def moving_only(parameter: Tensor, operator: Tensor) -> Tensor:
    """The term of a potential that gives `parameter` this operator, and moves nothing else."""
    return (parameter * operator.detach()).sum()


class Evaluator:
    """Evaluates a game's operator, one client at a time with plain autograd or many under `vmap`."""

    def __init__(self, play: Play, examples: Examples, extras: Extras | None) -> None:
        self.network = Network(play, Loss(lambda waiting, rows: waiting(rows)))
        self._play, self._examples, self._extras = play, examples, extras
        self.batched = False
        self._own = sum(p.numel() for p in play.model.parameters() if p.requires_grad)

    def take(self, rows: Ints, sizes: Ints, keys: Keys) -> tuple[Tensor, Rows]:
        """For `rows` of shape `[k, batch]`, of which each client's first `sizes` count."""
        slots = np.arange(rows.shape[1])
        augment = streams.derive(keys[:, None], "augment", slots).ravel() if self._examples.random else None
        x, y = (part.view(*rows.shape, *part.shape[1:]) for part in self._examples.take(rows.ravel(), augment))
        shares = torch.from_numpy((slots < sizes[:, None]) / sizes[:, None]).to(next(self._play.parameters()))
        return x, Rows(y, shares, shares if self._extras is None else self._extras(rows, keys).to(x.device))

    def __call__(
        self, points: Tensor, buffers: dict[str, Tensor], rows: Ints, sizes: Ints, keys: Keys
    ) -> tuple[Tensor, Tensor]:
        """Losses `[k]` and operators `[k, d]`. The first k rows of each buffer are changed in place."""
        if not self.batched:
            sets = list(np.arange(len(sizes))[:, None])
        elif self._play.pads and not self.network.has_batch_norm:
            sets = [np.arange(len(sizes))]
        else:
            sets = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
        losses, values = points.new_empty(len(points)), points.new_empty(points.shape)
        for who in sets:
            at = slice(None, len(who)) if len(sets) == 1 else torch.from_numpy(who).to(points.device)
            own = {name: buffer[at] for name, buffer in buffers.items()}
            x, rest = self.take(rows[who, : sizes[who].max()], sizes[who], keys[who])
            evaluate = self._alone if len(who) == 1 else self._together
            losses[at], values[at] = evaluate(points[at].clone(), own, x, rest, keys[who])
            for name, buffer in own.items() if len(sets) > 1 else ():
                buffers[name][at] = buffer
        if self._play.zero_sum:
            values[:, self._own :].neg_()
        return losses, values

    def _alone(
        self, points: Tensor, buffers: dict[str, Tensor], x: Tensor, rest: Rows, keys: Keys
    ) -> tuple[Tensor, Tensor]:
        parts, own = self.network.layout.split(points[0]), {name: buffer[0] for name, buffer in buffers.items()}
        rows: Any = Rows(*(part[0] for part in rest))
        loss, found = self.network.gradients(parts, own, x[0], rows, keys, 0)
        gradients = (torch.zeros_like(part) if g is None else g for part, g in zip(parts, found, strict=True))
        return loss, self.network.layout.join(gradients)

    def _together(
        self, points: Tensor, buffers: dict[str, Tensor], x: Tensor, rest: Rows, keys: Keys
    ) -> tuple[Tensor, Tensor]:
        network = self.network
        module = network.replica.in_mode(training=True)

        def one(tensors: dict[str, Tensor], x: Tensor, position: Tensor, *rest: Tensor) -> Any:
            with network.keyed(keys, 0, len(x), position):
                return functional_call(module, tensors, (x, Rows(*rest)))

        with torch.enable_grad():
            tensors = dict(zip(network.layout.names, network.layout.split(points.requires_grad_()), strict=True))
            losses = vmap(one)(tensors | buffers, x, torch.arange(len(keys), device=x.device), *rest)
            (values,) = torch.autograd.grad(losses.sum(), points)
        return losses.detach(), values

    def choose(self, wanted: Choice, trial: Callable[[], list[Tensor]]) -> str:
        """Batch the clients if `trial` then gives what the plain loop gave. Returns a sentence on the choice."""
        if wanted in ("compiled", "stack"):
            raise ExperimentError(f'engine.kernel cannot be "{wanted}" in a game, which runs on "batched" or "loop".')
        expected = trial()
        if wanted == "loop":
            return "loop: as asked"
        self.batched, obstacle = True, "its result differed from the plain loop's in a trial"
        try:
            check_observable(self.network)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", message=".*performance drop.*")
                pairs = [
                    (ours.cpu().double(), theirs.cpu().double()) for ours, theirs in zip(trial(), expected, strict=True)
                ]
            if all((ours - theirs).norm() <= 1e-3 * theirs.norm() + 1e-6 for ours, theirs in pairs):
                return "batched: it matched the plain loop in a trial"
        except Unfit as unfit:
            obstacle = str(unfit)
        except Exception as failure:
            obstacle = f"a trial step raised {describe_failure(failure)}"
        if wanted == "batched":
            raise ExperimentError(f'engine.kernel = "batched" cannot run this game, because {obstacle}.')
        self.batched = False
        return f"loop: not batched, because {obstacle}"
