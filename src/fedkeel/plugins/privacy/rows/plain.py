"""Clipped gradients by one backward pass for each unit, which works for any model."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.arrays import Ints, Keys
from fedkeel.core.training import StepLoss
from fedkeel.kernels.network import Network
from fedkeel.tasks.task import Batch

log = logging.getLogger("fedkeel.site")

Take = Callable[[Ints, Keys | None], Batch]


@dataclass(frozen=True)
class Step:
    """What every unit's gradient in one step is taken at.

    Attributes:
        values: The trained parameters. Neither they nor the `buffers` are changed.
        take: Makes a batch of rows, as `Examples.take` does.
        loss: The algorithm's own, if it has one.
        forgives: A unit on which the model fails counts for nothing, since an error would tell of its rows.
    """

    values: Sequence[Tensor]
    buffers: Mapping[str, Tensor]
    take: Take
    clip: float
    loss: StepLoss | None = None
    forgives: bool = False


def clipping_factors(norms: Tensor, clip: float) -> Tensor:
    """They are 0 for a gradient that is not finite."""
    return torch.where(norms.isfinite(), (clip / norms).clamp(max=1), 0)


def row_keys(keys: Keys, size: int) -> Keys:
    """For augmentation, one for each row of units that have `size` rows each."""
    return streams.derive(keys[:, None], "augment", np.arange(size)).ravel()


class PlainGradients:
    """The module sees one unit at a time, in at most `most_rows` rows a pass, and keeps nothing of it."""

    def __init__(self, network: Network, most_rows: int) -> None:
        self._network = network
        self._most_rows = most_rows

    def add(self, total: Tensor, step: Step, rows: Ints, keys: Keys) -> None:
        """Add the clipped gradients of the units `rows[i]` to `total`. Each has a key for its random draws."""
        for own, key in zip(rows, keys[:, None], strict=True):
            try:
                gradient = self.gradient(step, own, key)
            except Exception:
                if not step.forgives:
                    raise
                log.exception("The model failed on some training rows, so they count for nothing in this step.")
                continue
            if factor := float(clipping_factors(torch.linalg.vector_norm(gradient), step.clip)):
                total.add_(gradient, alpha=factor)

    def gradient(self, step: Step, rows: Ints, key: Keys) -> Tensor:
        """That of the mean loss over one unit's rows, `[d]`."""
        network = self._network
        augmenting = row_keys(key, len(rows))
        total = None
        for number, begin in enumerate(range(0, len(rows), self._most_rows)):
            part = slice(begin, begin + self._most_rows)
            size = len(rows[part])
            x, y = step.take(rows[part], augmenting[part])
            is_known = network.behaviour(size, training=True).is_known
            values = step.values if is_known else [value.clone() for value in step.values]
            buffers = {name: buffer.clone() for name, buffer in step.buffers.items()}
            _, found = network.gradients(values, buffers, x, y, key, number, {}, 0, step.loss)
            pairs = zip(values, found, strict=True)
            gradient = network.layout.join(torch.zeros_like(value) if own is None else own for value, own in pairs)
            if size == len(rows):
                return gradient
            gradient *= size / len(rows)
            total = gradient if total is None else total.add_(gradient)
        assert total is not None
        return total
