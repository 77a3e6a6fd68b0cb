"""Momentum and look-ahead around any algorithm's server step."""

from dataclasses import dataclass

import torch

from fedkeel.core.algorithm import Algorithm, Cohort
from fedkeel.core.state import State

USUAL_MOMENTUM = 0.85
_VELOCITY = "server velocity"
"""Its name in the server's state, which no algorithm's own entry can have as a keyword."""


@dataclass(frozen=True)
class ServerMomentum:
    """With v the model's last move, the algorithm's round starts from `s = x + lookahead v` and takes a step D.

    Then `x += momentum v + D`. With no look-ahead that is the heavy ball, and with as much as momentum, Nesterov's.
    """

    momentum: float = 0.0
    lookahead: float = 0.0

    @property
    def is_on(self) -> bool:
        return bool(self.momentum or self.lookahead)

    def round(self, algorithm: Algorithm, state: State, cohort: Cohort) -> State:
        if not self.is_on:
            return algorithm.round(state, cohort)
        name = algorithm.traits().stepped
        project = cohort.context.domain.project
        x = state[name]
        v = state[_VELOCITY] if _VELOCITY in state else torch.zeros_like(x)
        sent = project(x.add(v, alpha=self.lookahead))
        own = State(**{key: tensor for key, tensor in state.items() if key != _VELOCITY})
        own = algorithm.round(own.replace(**{name: sent}), cohort)
        # As a correction to the algorithm's own result, so that under Nesterov's rule an exact zero stays one.
        moved = project(own[name].add(v, alpha=self.momentum - self.lookahead))
        velocity = moved - x
        cohort.note(velocity_norm=velocity.norm())
        return own.replace(**{name: moved, _VELOCITY: velocity})
