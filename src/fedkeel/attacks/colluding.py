"""Attacks that see the honest clients' updates, and are built to pass for one of them."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from fedkeel.attacks.attack import Attack, Scene
from fedkeel.core.options import Positive


@dataclass(frozen=True, kw_only=True)
class _Colluding(Attack):
    colludes = True

    @abstractmethod
    def forge(self, honest: Tensor, attackers: int) -> Tensor:
        """What every attacker sends, `[w]`, having seen one or more honest updates."""

    def corrupt(self, scene: Scene) -> Tensor:
        if scene.honest is None or not len(scene.honest):
            # Each falls back on its own update alone, so that it does not matter who shares its block.
            return torch.stack([self.forge(own[None], scene.attackers) for own in scene.moves])
        return self.forge(scene.honest, scene.attackers).repeat(len(scene.moves), 1)


@dataclass(frozen=True, kw_only=True)
class ALIE(_Colluding):
    """A little is enough: each coordinate's honest mean, less `scale` standard deviations (Baruch et al., 2019).

    Args:
        scale: How many standard deviations.
    """

    name = "alie"

    scale: Positive = 1.5

    def forge(self, honest: Tensor, attackers: int) -> Tensor:
        deviation, mean = torch.std_mean(honest, 0, correction=0)
        return mean - self.scale * deviation


@dataclass(frozen=True, kw_only=True)
class IPM(_Colluding):
    """Inner-product manipulation: `-scale` times the honest mean (Xie, Koyejo and Gupta, 2019).

    Args:
        scale: The factor. By default the number of honest replies for each attacker's, which makes the plain mean
            zero.
    """

    name = "ipm"

    scale: Positive | None = None

    def forge(self, honest: Tensor, attackers: int) -> Tensor:
        return -(self.scale or len(honest) / attackers) * honest.mean(0)


@dataclass(frozen=True, kw_only=True)
class Mimic(_Colluding):
    """Copies the first honest client that replied, so that its data counts many times (Karimireddy et al., 2022)."""

    name = "mimic"

    def forge(self, honest: Tensor, attackers: int) -> Tensor:
        return honest[0]
