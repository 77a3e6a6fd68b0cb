"""A game's operator on the batches of many clients at once, by the fastest way that agrees with the plain loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap

from fedkeel.core import streams
from fedkeel.core.arrays import Ints, Keys
from fedkeel.data.examples import Examples
from fedkeel.errors import ExperimentError, describe_failure
from fedkeel.kernels import under_vmap
from fedkeel.kernels.choose import Choice, takes_size
from fedkeel.kernels.kernel import Unfit
from fedkeel.kernels.network import Kept, Network
from fedkeel.kernels.trial import refusing_fallbacks
from fedkeel.kernels.trial_runs import made_up_rows
from fedkeel.problems.games.play import Extras, OnOutputs, Play, Rows
from fedkeel.problems.games.stacked import Stacked
from fedkeel.tasks.losses import Loss

Together = Callable[[Tensor, dict[str, Tensor], Tensor, Rows, Keys], tuple[Tensor, Tensor]]


class Evaluator:
    """`together` evaluates many clients at once. Without it, each goes alone through plain autograd."""

    def __init__(self, play: Play, examples: Examples, extras: Extras | None) -> None:
        self.network = Network(play, Loss(lambda waiting, rows: waiting(rows)))
        self._play, self._examples, self._extras = play, examples, extras
        self.together: Together | None = None
        self._made_up: Callable[[Ints, Ints, Keys], tuple[Tensor, Rows]] | None = None
        self._like = next(play.parameters()).detach()
        self._own = sum(p.numel() for p in play.model.parameters() if p.requires_grad)

    @contextmanager
    def on_made_up_rows(self, rows: Ints) -> Iterator[None]:
        """Meanwhile `take` gives rows that have the form of these, and no client's values or groups."""
        real = self.take(rows.reshape(1, -1), np.array([rows.size]), streams.derive(0))
        (x, y), extra = made_up_rows(real[0][0], real[1].y[0]), made_up_rows(real[1].extra[0], real[1].y[0])[0]

        def take(rows: Ints, sizes: Ints, keys: Keys) -> tuple[Tensor, Rows]:
            at = torch.arange(rows.size).view(rows.shape) % len(x)
            return x[at], Rows(y[at], self._shares(rows, sizes), extra[at])

        self._made_up = take
        try:
            yield
        finally:
            self._made_up = None

    def _shares(self, rows: Ints, sizes: Ints) -> Tensor:
        return torch.from_numpy((np.arange(rows.shape[1]) < sizes[:, None]) / sizes[:, None]).to(self._like)

    def take(self, rows: Ints, sizes: Ints, keys: Keys) -> tuple[Tensor, Rows]:
        """For `rows` of shape `[k, batch]`, of which each client's first `sizes` count."""
        if self._made_up is not None:
            return self._made_up(rows, sizes, keys)
        slots = np.arange(rows.shape[1])
        augment = streams.derive(keys[:, None], "augment", slots).ravel() if self._examples.random else None
        x, y = (part.view(*rows.shape, *part.shape[1:]) for part in self._examples.take(rows.ravel(), augment))
        shares = self._shares(rows, sizes)
        return x, Rows(y, shares, shares if self._extras is None else self._extras(rows, keys).to(x.device))

    def __call__(
        self, points: Tensor, buffers: dict[str, Tensor], rows: Ints, sizes: Ints, keys: Keys, kept: Kept
    ) -> tuple[Tensor, Tensor]:
        """Losses `[k]` and operators `[k, d]`. The first k rows of each buffer are changed in place."""
        together = self.together if self.together and not kept and all(map(self._takes, {*sizes.tolist()})) else None
        if together is None:
            sets = list(np.arange(len(sizes))[:, None])
        elif self._play.pads and (isinstance(together, Stacked) or not self._may_mix_rows):
            sets = [np.arange(len(sizes))]
        else:
            sets = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
        losses, values = points.new_empty(len(points)), points.new_empty(points.shape)
        for who in sets:
            at = slice(None, len(who)) if len(sets) == 1 else torch.from_numpy(who).to(points.device)
            own = {name: buffer[at] for name, buffer in buffers.items()}
            x, rest = self.take(rows[who, : sizes[who].max()], sizes[who], keys[who])
            evaluate = together or partial(self._alone, kept, int(who[0]))
            losses[at], values[at] = evaluate(points[at].clone(), own, x, rest, keys[who])
            for name, buffer in own.items() if len(sets) > 1 else ():
                buffers[name][at] = buffer
        if self._play.zero_sum:
            values[:, self._own :].neg_()
        return losses, values

    @property
    def _may_mix_rows(self) -> bool:
        """Padding would then change the real rows' outputs."""
        return self.network.has_batch_norm or self.network.trial.behaviour.own_code or bool([*self._play.buffers()])

    def _takes(self, rows: int) -> bool:
        traces = self.together.traces if isinstance(self.together, Stacked) else None
        return not self.network.trial.behaviour.own_code or takes_size(self.network, traces, rows)

    def _alone(
        self, kept: Kept, client: int, points: Tensor, buffers: dict[str, Tensor], x: Tensor, rest: Rows, keys: Keys
    ) -> tuple[Tensor, Tensor]:
        parts, own = self.network.layout.split(points[0]), {name: buffer[0] for name, buffer in buffers.items()}
        rows: Any = Rows(*(part[0] for part in rest))
        loss, found = self.network.gradients(parts, own, x[0], rows, keys, 0, kept, client)
        gradients = (torch.zeros_like(part) if g is None else g for part, g in zip(parts, found, strict=True))
        return loss, self.network.layout.join(gradients)

    def _mapped(
        self, points: Tensor, buffers: dict[str, Tensor], x: Tensor, rest: Rows, keys: Keys
    ) -> tuple[Tensor, Tensor]:
        network = self.network

        def one(tensors: dict[str, Tensor], x: Tensor, position: Tensor, *rest: Tensor) -> Any:
            with network.substituted(tensors) as play, network.keyed(keys, 0, len(x), position):
                return play(x, Rows(*rest))

        with torch.enable_grad():
            tensors = dict(zip(network.layout.names, network.layout.split(points.requires_grad_()), strict=True))
            losses = vmap(one)(tensors | buffers, x, torch.arange(len(keys), device=x.device), *rest)
            (values,) = torch.autograd.grad(losses.sum(), points)
        return losses.detach(), values

    def choose(self, wanted: Choice, trial: Callable[[], list[Tensor]], batch: int) -> str:
        """Take the first way for which `trial` gives what the plain loop gave. Returns a sentence on the choice."""
        ways = ["stack"] * isinstance(self._play, OnOutputs) + ["batched"]
        if wanted not in ("auto", "loop", *ways):
            raise ExperimentError(
                f'engine.kernel cannot be "{wanted}" in this game. It takes {", ".join(ways)} or loop.'
            )
        if wanted == "loop":
            return "loop: as asked"
        expected, excuses = [] if self.network.trial.behaviour.obstacle else trial(), list[str]()
        for way in ways if wanted == "auto" else [wanted]:
            if (obstacle := self._obstacle(way, trial, expected, batch)) is None:
                return "; ".join([f"{way}: it matched the plain loop in a trial", *excuses])
            if wanted != "auto":
                raise ExperimentError(f'engine.kernel = "{way}" cannot run this game, because {obstacle}.')
            excuses.append(f"not {way}, because {obstacle}")
        self.together = None
        return f"loop: {'; '.join(excuses)}"

    def _obstacle(self, way: str, trial: Callable[[], list[Tensor]], expected: list[Tensor], batch: int) -> str | None:
        try:
            if obstacle := self.network.trial.behaviour.obstacle:
                return obstacle
            self.together = self._mapped
            if way == "stack" and isinstance(self._play, OnOutputs):
                self.together = Stacked(self._play, self.network.layout, lambda n: self.network.sample(n)[0], batch)
            else:
                under_vmap.check_module(self.network, batch)
            with refusing_fallbacks():
                found = trial()
        except Unfit as unfit:
            return str(unfit)
        except Exception as failure:
            return f"a trial step raised {describe_failure(failure)}"
        pairs = [(ours.cpu().double(), theirs.cpu().double()) for ours, theirs in zip(found, expected, strict=True)]
        agrees = all((ours - theirs).norm() <= 1e-3 * theirs.norm() + 1e-6 for ours, theirs in pairs)
        return None if agrees else "its result differed from the plain loop's in a trial"
