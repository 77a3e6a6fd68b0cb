"""A backdoor: the model is to give the attackers' label to any row that carries their trigger."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedkeel.attacks.attack import Attack, Scene, Victim
from fedkeel.core import streams
from fedkeel.core.options import Count, OptionError, Positive, Ratio, Whole, nearest
from fedkeel.core.phrases import some
from fedkeel.data.poisoning import Rows

_CHANNELS = 1, 3, 4


@dataclass(frozen=True, kw_only=True)
class Backdoor(Attack):
    """Trains on rows of which a share carry a trigger and the target label. The run reports the
    [`attack_success_rate`](defences.md#backdoors).

    Args:
        target: The label that the trigger is to give: a class's number, or its name if the data names its labels.
        fraction: The share of each attacker's training rows that carry the trigger, rounded up.
        size: The side of the square in an image's bottom right corner, or the number of a row's last features.
        value: What the trigger sets those to, as the model gets them. By default 1 in images and 3 in feature rows.
        scale: A factor on the attackers' updates. For model replacement, the clients in a round divided by the
            attackers among them.
    """

    name = "backdoor"
    poisons = True

    target: Whole | str = 0
    fraction: Ratio = 0.5
    size: Count = 3
    value: Annotated[float, Field(ge=-1e30, le=1e30)] | None = None
    scale: Positive = 1.0

    @property
    def changes_updates(self) -> bool:  # type: ignore[override]
        return self.scale != 1

    def corrupt(self, scene: Scene) -> Tensor:
        return self.scale * scene.moves

    def label(self, victim: Victim) -> int:
        """The number of the target class."""
        if isinstance(self.target, str):
            if self.target not in victim.labels:
                known = f"The labels are {some(victim.labels, 20)}." if victim.labels else "Give a class's number."
                raise OptionError(
                    "attack.target", f"cannot be {self.target!r}.{nearest(self.target, victim.labels)} {known}"
                )
            return victim.labels.index(self.target)
        if self.target >= victim.classes:
            raise OptionError("attack.target", f"is {self.target}, and the classes go from 0 to {victim.classes - 1}.")
        return self.target

    def stamp(self, x: Tensor) -> Tensor:
        """A copy of these rows with the trigger on each."""
        stamped = x.clone()
        is_image = x.dim() > 2
        channels_last = x.dim() == 4 and x.shape[3] in _CHANNELS and x.shape[1] not in _CHANNELS
        view = stamped.movedim(3, 1) if channels_last else stamped if is_image else stamped.view(len(x), -1)
        if self.size > (most := min(view.shape[-2:]) if is_image else view.shape[1]):
            raise OptionError("attack.size", f"is {self.size}, and rows of shape {list(x.shape[1:])} allow {most}.")
        corner = view[..., -self.size :, -self.size :] if is_image else view[:, -self.size :]
        corner.fill_(self.value if self.value is not None else 1 if is_image else 3)
        return stamped

    def poison(self, x: Tensor, y: Tensor, victim: Victim) -> Rows:
        key = 'attack.name = "backdoor"'
        if not victim.classes or y.numel() != len(y):
            raise OptionError(key, "needs one class label a row.")
        if not x.is_floating_point():
            raise OptionError(key, "stamps images and features that are floats, and these inputs are integers.")
        # Rounding first, since 0.07 * 100 is a little over 7.
        count = math.ceil(round(self.fraction * len(x), 9))
        chosen = torch.from_numpy(streams.generator(victim.key).permutation(len(x))[:count])
        return x.index_copy(0, chosen, self.stamp(x)[chosen]), y.index_fill(0, chosen, self.label(victim))
