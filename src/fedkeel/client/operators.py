"""The minibatch operators of a block of clients, for steps that no kernel takes by itself."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedkeel.core import streams
from fedkeel.core.algorithm import Gradient, Operators
from fedkeel.core.arrays import Keys
from fedkeel.core.training import Work

if TYPE_CHECKING:
    from fedkeel.client.local_update import LocalUpdate


def _normal(keys: Keys, like: Tensor) -> Tensor:
    rows = [streams.generator(key).standard_normal(like.shape[1]) for key in keys.tolist()]
    return torch.from_numpy(np.stack(rows)).to(like)


class DeviceOperators(Operators):
    """The problem's operators as these clients' devices compute them, with weight decay and the players' rates.

    Attributes:
        clients: How many of the block's first clients are taking the current step.
        losses: How many each client has in its `loss_sums`.
    """

    def __init__(self, update: "LocalUpdate", work: Work, gradient: Gradient | None) -> None:
        self._gradient = gradient
        self._has_loss = False
        self._update = update
        self._work = work
        self.clients = len(work)
        self._oracle = update.trainer.oracle(work, update.buffers)
        self._noise = update.setting("gradient_noise", 0) if "gradient_noise" in work.devices else None
        self._batch = -1
        self._draws = itertools.count()
        self.taken = work.steps.copy()
        self.calls, self.losses = np.zeros((2, len(work)), np.int64)
        self.loss_sums: Tensor | None = None

    def unclipped(self, points: Tensor, same_batch: bool = False) -> Tensor:
        """For the clients that are stepping, `[m, d]`."""
        update = self._update
        m = len(points)
        self._batch = max(0, self._batch) if same_batch else self._batch + 1
        self._has_loss = False
        values = self._of_the_loss(points) if self._gradient is None else self._gradient(points, self._of_the_loss)
        if not isinstance(values, Tensor) or values.shape != points.shape:
            raise ValueError(f"gradient should return a tensor shaped like its points, {list(points.shape)}")
        if update.rule.weight_decay:
            values.add_(points, alpha=update.rule.weight_decay)
        if self._noise is not None:
            keys = streams.derive(self._work.keys[:m], "gradient noise", self._batch)
            values.addcmul_(_normal(keys, values), self._noise[:m])
        values = self._rounded(values)
        rates = update.context.domain.rates
        return values if rates is None else values.mul_(rates)

    def _of_the_loss(self, points: Tensor) -> Tensor:
        """The gradient on the current batch. Of several for one step, the first gives the loss for the records."""
        m = len(points)
        losses, values = self._oracle(self._rounded(points), self._batch)
        self.calls[:m] += 1
        if losses is not None and not self._has_loss:
            self._has_loss = True
            self.losses[:m] += 1
            padded = functional.pad(losses, (0, len(self._work) - m))
            self.loss_sums = padded if self.loss_sums is None else self.loss_sums + padded
        return values

    def _rounded(self, rows: Tensor) -> Tensor:
        if "precision" not in self._work.devices:
            return rows
        return torch.where(self._update.degraded[: len(rows)], rows.half().to(rows.dtype), rows)

    def __call__(self, points: Tensor, *, same_batch: bool = False) -> Tensor:
        shape = [len(self._work), self._update.context.layout.size]
        if list(points.shape) not in (shape, shape[1:]):
            raise ValueError(f"points should have shape {shape[1:]} or {shape}, not {list(points.shape)}")
        values = self.unclipped(points.expand(shape)[: self.clients], same_batch)
        if (clip := self._update.rule.clip) is not None:
            values.mul_((clip / values.norm(dim=1, keepdim=True)).clamp_(max=1))
        return values if self.clients == shape[0] else functional.pad(values, (0, 0, 0, shape[0] - self.clients))

    def schedule(self) -> Iterator[int]:
        for step in itertools.count():
            if not len(stepping := np.flatnonzero(self.taken > step)):
                return
            self.clients = int(stepping[-1]) + 1
            yield self.clients
            self._oracle.stepped(self.clients)

    def steps(self) -> Iterator[Tensor]:
        self._update.takes_own_steps = True
        return (self._update.steps > step for step, _ in enumerate(self.schedule()))

    def normal(self) -> Tensor:
        like = self._update.plan.model.initial.x[None]
        return _normal(streams.derive(self._work.keys, "normal", next(self._draws)), like)
