"""Attacks that a client makes by itself, knowing nothing of the others."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedkeel.attacks.attack import Attack, Scene
from fedkeel.core import streams
from fedkeel.core.options import Positive


@dataclass(frozen=True, kw_only=True)
class SignFlip(Attack):
    """Sends `-scale` times its weights, or times its update.

    Args:
        scale: The factor. By default 1 for the weights and 10 for the update, which only slows the mean down at 1.
        target: What is negated.
    """

    name = "sign_flip"

    scale: Positive | None = None
    target: Literal["weights", "update"] = "weights"

    def corrupt(self, scene: Scene) -> Tensor:
        if self.target == "update":
            return -(self.scale or 10) * scene.moves
        return -(self.scale or 1) * (scene.base + scene.moves) - scene.base


@dataclass(frozen=True, kw_only=True)
class Noise(Attack):
    """Sends its weights plus `scale` N(0, 1), or times 1 + `scale` N(0, 1).

    Args:
        scale: The standard deviation.
        kind: Whether it is added or multiplies.
    """

    name = "noise"

    scale: Positive = 5.0
    kind: Literal["additive", "multiplicative"] = "additive"

    def corrupt(self, scene: Scene) -> Tensor:
        noise = torch.empty_like(scene.moves)
        for row, key in zip(noise, scene.keys.tolist(), strict=True):
            row.copy_(torch.from_numpy(streams.generator(key, "noise").standard_normal(len(row), np.float32)))
        if self.kind == "multiplicative":
            noise.mul_(scene.base + scene.moves)
        return noise.mul_(self.scale).add_(scene.moves)


@dataclass(frozen=True, kw_only=True)
class Random(Attack):
    """Sends newly initialised weights."""

    name = "random"

    def corrupt(self, scene: Scene) -> Tensor:
        return torch.stack([scene.fresh(key) for key in scene.keys.tolist()]) - scene.base


@dataclass(frozen=True, kw_only=True)
class Dynamic(Attack):
    """In every round, each attacker draws one of `sign_flip`, `noise` and `random`, with their defaults."""

    name = "dynamic"

    def corrupt(self, scene: Scene) -> Tensor:
        attacks = SignFlip(), Noise(), Random()
        drawn = streams.derive(scene.keys, "dynamic") % np.uint64(len(attacks))
        sent = torch.empty_like(scene.moves)
        base = scene.base.expand_as(scene.moves)
        for number in np.unique(drawn).tolist():
            rows = np.flatnonzero(drawn == number)
            part = replace(scene, moves=scene.moves[rows], base=base[rows], keys=scene.keys[rows])
            sent[rows] = attacks[number].corrupt(part)
        return sent


@dataclass(frozen=True, kw_only=True)
class NaN(Attack):
    """Sends NaN for every weight."""

    name = "nan"

    def corrupt(self, scene: Scene) -> Tensor:
        return torch.full_like(scene.moves, torch.nan)


@dataclass(frozen=True, kw_only=True)
class LabelFlip(Attack):
    """Trains on labels that are shifted by one class, and sends the result as it is."""

    name = "label_flip"
    flips_labels = True
    poisons = True
    changes_updates = False

    def corrupt(self, scene: Scene) -> Tensor:
        return scene.moves
