"""Some clients' training rows as an attack has changed them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.arrays import Bools, Ints, Keys
from fedkeel.data.examples import AS_KEPT, Examples, Form, GivenLabels, TensorExamples, fingerprint
from fedkeel.data.federation import Federation

Rows = tuple[Tensor, Tensor]
"""Inputs and targets."""


@dataclass(frozen=True)
class _Poisoned(Examples):
    """For rows that are decoded or augmented as they are taken. An input that was changed is taken as it is.

    Attributes:
        place: Each row's position in `x`, or -1 if its input is the true one.
    """

    true: Examples
    place: Ints
    x: Tensor
    y: Tensor
    random: bool = False
    given: GivenLabels = AS_KEPT

    def take(self, rows: Ints, keys: Keys | None = None) -> Rows:
        x, y = self.true.take(rows, keys)
        changed = np.flatnonzero(self.place[rows] >= 0)
        x[changed] = self.x[self.place[rows[changed]]].to(x)
        # Augmenting an image may move its mask too, so only a target that was changed is replaced.
        relabelled = (self.y[rows] != self.true.y[rows].cpu()).reshape(len(rows), -1).any(1)
        y[relabelled] = self.y[rows][relabelled].to(y)
        return x, y

    @property
    def scales_bytes(self) -> bool:
        return self.true.scales_bytes

    def varies(self, rows: Ints) -> bool:
        return self.true.varies(rows)

    def to(self, form: Form) -> Examples:
        return replace(self, true=self.true.to(form))

    def fingerprint(self) -> bytes:
        return self.true.fingerprint() + fingerprint(self.place, self.x, self.y)


def _with_inputs(true: Examples, rows: Ints, x: Tensor, y: Tensor) -> Examples:
    """Rows that were in memory stay so, and keep their fast kernels, unless bytes cannot hold the new pixels.

    Nor may a changed input be augmented, since a crop or a flip would move its trigger.
    """
    if isinstance(true, TensorExamples) and not (true.random and len(rows)):
        kept = x if true.pixels is None else (x * 255).round().clamp(0, 255).to(torch.uint8)
        if true.pixels is None or torch.equal(kept.to(x.dtype) / 255, x):
            return replace(true, x=true.x.index_copy(0, torch.from_numpy(rows), kept), y=y)
    place = np.full(len(true), -1)
    place[rows] = np.arange(len(rows))
    return _Poisoned(true, place, x, y, true.random, true.given)


def with_poisoned_rows(
    federation: Federation, attackers: Bools, poison: Callable[[str, Tensor, Tensor], Rows]
) -> Federation:
    """`poison` gets each attacker's id, inputs and targets."""
    train, true = federation.train, federation.train.examples
    y = true.y.clone()
    changed_rows, changed_inputs = [], []
    for client in sorted(np.flatnonzero(attackers).tolist(), key=federation.ids.__getitem__):
        rows = train.of(client)
        old_x, old_y = true.take(rows)
        new_x, y[rows] = poison(federation.ids[client], old_x, old_y)
        changed = (new_x != old_x).reshape(len(rows), -1).any(1)
        changed_rows.append(rows[changed.numpy()])
        changed_inputs.append(new_x[changed])
    if not changed_rows:
        return federation
    examples = _with_inputs(true, np.concatenate(changed_rows), torch.cat(changed_inputs), y)
    splits = {name: replace(s, examples=examples) for name, s in federation.splits.items() if s.examples is true}
    return replace(federation, **splits)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Triggered(Examples):
    """Every row with a trigger stamped on it as it is taken, and with the one `label`."""

    true: Examples
    stamp: Callable[[Tensor], Tensor]
    label: int
    y: Tensor

    def take(self, rows: Ints, keys: Keys | None = None) -> Rows:
        x, y = self.true.take(rows, keys)
        return self.stamp(x), torch.full_like(y, self.label)

    def to(self, form: Form) -> Examples:
        return replace(self, true=self.true.to(form))

    def fingerprint(self) -> bytes:
        return self.true.fingerprint()
