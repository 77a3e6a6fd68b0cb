"""The local optimiser for a block of clients. Every kernel steps through it, so there is one rule."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.allocation import new_empty
from fedkeel.core.arrays import Bools, Floats
from fedkeel.core.layout import Layout
from fedkeel.core.moves import FormedPiece, Piece
from fedkeel.core.training import Objective, StepRule

ADAM_EPSILON = 1e-8


def _per_client(values: Tensor, like: Tensor) -> Tensor:
    """`[k]` shaped to broadcast against `[k, ...]`."""
    return values.view(-1, *[1] * (like.dim() - 1))


def _of(block: Tensor, who: slice) -> Tensor:
    return block if who.stop - who.start == block.shape[0] else block[who]


class Descent:
    """An objective cut up by parameter. Each part has a leading dimension of k, even if shared.

    Beside the loss, the objective's gradient at y is `decay * y + offset`, and at the start `slope`.
    """

    def __init__(self, layout: Layout, rule: StepRule, objective: Objective, lr: Floats) -> None:
        if objective.subspace is not None and objective.pull:
            raise ValueError("descend cannot combine a subspace with a pull")
        self.rule = rule
        self.objective = objective
        self.k = len(lr)
        self._layout = layout
        self._rates = lr
        self.shared_lr = float(lr[0]) if objective.tolerance is None and np.all(lr == lr[0]) else None

    # The compiled kernel needs none of these four, and for a small model making them would show in a round's time.
    @cached_property
    def lr(self) -> Tensor:
        return torch.from_numpy(self._rates).to(self.objective.start, copy=True)

    @cached_property
    def starts(self) -> list[Tensor]:
        return self._layout.split(self.objective.start.expand(self.k, -1))

    @cached_property
    def _shifts(self) -> list[Tensor] | None:
        shift, subspace = self.objective.shift, self.objective.subspace
        coordinates = self._layout if subspace is None else subspace.narrow
        return None if shift is None else coordinates.split(shift.expand(self.k, -1))

    @cached_property
    def _anchors(self) -> list[Tensor] | None:
        anchor = self.objective.anchor if self.objective.pull else None
        return None if anchor is None else self._layout.split(anchor.expand(self.k, -1))

    def pull(self, index: int) -> float:
        return 0.0 if index in self.objective.unpulled else self.objective.pull

    def decay(self, index: int) -> float:
        return self.rule.weight_decay + self.pull(index)

    def offset(self, index: int) -> Tensor | None:
        shift = None if self._shifts is None else self._shifts[index]
        pull = self.pull(index)
        if not pull:
            return shift
        pulled = (self._anchors or self.starts)[index] * -pull
        return pulled if shift is None else pulled.add_(shift)

    @property
    def has_offset(self) -> bool:
        return self.objective.shift is not None or bool(self.objective.pull)

    @property
    def has_slope(self) -> bool:
        return bool(self._shifts or self._anchors or self.rule.weight_decay)

    def slope(self, index: int) -> Tensor | None:
        start = self.starts[index]
        slope = None if self._shifts is None else self._shifts[index]
        terms = [(start - self._anchors[index], self.pull(index))] if self._anchors else []
        terms += [(start, self.rule.weight_decay)] if self.rule.weight_decay else []
        for term, factor in terms:
            slope = term * factor if slope is None else slope.add(term, alpha=factor)
        return slope

    @property
    def fusable(self) -> bool:
        """Whether a layer may step as soon as its own gradient is known, without forming it."""
        return self.rule.plain and self.objective.tolerance is None

    @cached_property
    def is_one_adam(self) -> bool:
        """Whether a step is that of `torch.optim.Adam` or `AdamW` for one client, at one rate."""
        objective, start = self.objective, self.objective.start
        is_plain = objective.subspace is None and objective.rates is None and self.shared_lr is not None
        return self.rule.optimizer == "adam" and self.k == 1 and is_plain and start.is_cpu

    def trains(self, index: int) -> bool:
        return self.objective.only is None or self._layout.names[index] in self.objective.only

    def rate(self, index: int) -> float:
        if not self.trains(index):
            return 0.0
        return 1.0 if self.objective.rates is None else self.objective.rates[index]

    def moments(self, index: int, like: Tensor) -> list[Tensor]:
        """The optimiser's state for one parameter: its velocity, or Adam's two moments and its count of steps."""
        shapes: dict[str, Sequence[int]] = {"velocity": like.shape} if self.rule.momentum else {}
        if self.rule.optimizer == "adam":
            shapes = {"first": like.shape, "second": like.shape, "count": (self.k, *[1] * (like.dim() - 1))}
        kept = {} if self.objective.moments is None else self.objective.moments
        for name, shape in shapes.items():
            if f"{index}/{name}" not in kept:
                kept[f"{index}/{name}"] = like.new_zeros(shape)
        return [kept[f"{index}/{name}"] for name in shapes]


class Parameter:
    """One parameter of k clients, in its own contiguous buffer.

    Attributes:
        value: What the model computes with, `[k, *shape]`.
        moments: The optimiser's state.
    """

    def __init__(self, descent: Descent, index: int) -> None:
        self._descent = descent
        self._rate = descent.rate(index)
        self._trains = descent.trains(index)
        self._pull, self._decay = descent.pull(index), descent.decay(index)
        self._start = descent.starts[index]
        self._offset = descent.offset(index)
        self.value = new_empty(self._start, self._start.shape).copy_(self._start)
        subspace = descent.objective.subspace
        self._basis = None if subspace is None else subspace.bases[index]
        self._point = self.value
        if subspace is not None:
            self._matrix_shape = subspace.wide.shapes[index]
            self._point = self.value.new_zeros((descent.k, *subspace.narrow.shapes[index]))
        self.moments = descent.moments(index, self._point)

    def direction(self, who: slice, gradient: Tensor | None) -> Tensor | None:
        """The gradient of the whole local objective, or None if nothing acts on this parameter."""
        if not self._trains:
            return None
        offset = None if self._offset is None else _of(self._offset, who)
        decay = self._decay
        if gradient is None:
            # As in torch.optim, a parameter that took no part in the loss is not decayed.
            pull = self._pull
            return offset + self.value[who] * pull if offset is not None and pull else offset
        if decay:
            gradient = gradient.add(_of(self.value, who), alpha=decay)
        gradient = self._projected(gradient)
        return gradient if offset is None else gradient + offset

    def _projected(self, values: Tensor) -> Tensor:
        if self._basis is None:
            return values
        return self._basis.project(values.reshape(len(values), *self._matrix_shape))

    def advance(self, who: slice, direction: Tensor) -> None:
        rule = self._descent.rule
        if rule.optimizer == "adam":
            direction = self._adam(who, direction)
        elif rule.momentum:
            velocity = _of(self.moments[0], who)
            torch.add(direction, velocity, alpha=rule.momentum, out=velocity)
            direction = direction.add(velocity, alpha=rule.momentum) if rule.nesterov else velocity
        if rule.decoupled_decay:
            direction = direction.add(self._projected(_of(self.value, who)), alpha=rule.decoupled_decay)
        point = _of(self._point, who)
        if self._descent.shared_lr is not None:
            point.add_(direction, alpha=-self._descent.shared_lr * self._rate)
        else:
            point.addcmul_(direction, _per_client(self._descent.lr[who], point), value=-self._rate)
        if self._basis is not None:
            value = self.value[who]
            torch.add(self._start[who], self._basis.lift(point).view_as(value), out=value)

    def _adam(self, who: slice, gradient: Tensor) -> Tensor:
        first, second, count = (moment[who] for moment in self.moments)
        beta1, beta2 = self._descent.rule.betas
        count += 1
        first.lerp_(gradient, 1 - beta1)
        second.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        scale = (second / (1 - beta2**count)).sqrt_().add_(ADAM_EPSILON).mul_(1 - beta1**count)
        return torch.div(first, scale, out=scale)

    def moved(self) -> Piece:
        """End minus start. It reuses the buffer, so nothing may step afterwards."""
        moved = self._point if self._basis is not None else self.value.sub_(self._start)
        return FormedPiece(moved.view(self._descent.k, -1))


def _fused_adam(descent: Descent, directions: Sequence[tuple[Parameter, Tensor]]) -> None:
    """What `advance` does for each parameter, in one call and one pass over the weights."""
    rule = descent.rule
    assert descent.shared_lr is not None
    first, second, counts = zip(*(parameter.moments for parameter, _ in directions), strict=True)
    # A Python number would be made into a tensor again for each.
    torch._foreach_add_(counts, counts[0].new_ones(()), alpha=1)
    torch._fused_adamw_(
        [parameter.value for parameter, _ in directions],
        [direction.contiguous() for _, direction in directions],
        first,
        second,
        [],
        counts,
        lr=descent.shared_lr,
        beta1=rule.betas[0],
        beta2=rule.betas[1],
        weight_decay=rule.decoupled_decay,
        eps=ADAM_EPSILON,
        amsgrad=False,
        maximize=False,
    )


def step(
    descent: Descent, parameters: Mapping[int, Parameter], who: slice, gradients: Sequence[Tensor | None]
) -> Bools | None:
    """One step for the clients `who`. Returns which of them have met their tolerance, if there is one."""
    directions = [
        (parameter, direction)
        for parameter, gradient in zip(parameters.values(), gradients, strict=True)
        if (direction := parameter.direction(who, gradient)) is not None
    ]
    clip, tolerance = descent.rule.clip, descent.objective.tolerance
    if directions and (clip is not None or tolerance is not None):
        by_parameter = [torch.linalg.vector_norm(d.reshape(len(d), -1), dim=1) for _, d in directions]
        norms = torch.linalg.vector_norm(torch.stack(by_parameter), dim=0)
        if clip is not None:
            shrink = (clip / norms).clamp_(max=1)
            directions = [(parameter, d * _per_client(shrink, d)) for parameter, d in directions]
    if descent.is_one_adam and directions:
        _fused_adam(descent, directions)
    else:
        for parameter, direction in directions:
            parameter.advance(who, direction)
    if tolerance is None or not directions:
        return None
    met = norms <= tolerance
    # A kernel that keeps a stopped client in its block must not move it any further.
    descent.lr[who].masked_fill_(met, 0)
    stopped: Bools = met.cpu().numpy()
    return stopped
