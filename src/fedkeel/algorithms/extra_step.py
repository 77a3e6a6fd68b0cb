"""Local methods for variational inequalities that look ahead before they step.

Each client takes K steps from the global point z, projecting every point on the constraints, and the server
averages where they end. The three differ only in the step.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedkeel.core.algorithm import Algorithm, Cohort, Context, Local, Operators, Reply
from fedkeel.core.iterates import Iterate, advanced, started
from fedkeel.core.options import NonNegative, Positive, Steps
from fedkeel.core.state import State
from fedkeel.core.traits import Traits

Step = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From z and who is stepping, to the next z and the point whose operator led there."""

_POWER_STEPS = 2
_PROBE_LENGTH = 1e-3


@dataclass(frozen=True, kw_only=True)
class _ExtraStep(Algorithm):
    """What the three share.

    Args:
        correct_drift: Use `F_i - c_i + c`, with SCAFFOLD's controls, so that differing clients reach the solution.
            It doubles the traffic.
        iterate: The result is the last point, or the mean of all the points that were looked ahead to, which takes
            a second upload.
        lr: The server's learning rate: the factor on its step.
    """

    correct_drift: bool = False
    iterate: Iterate = "last"
    lr: Positive = 1.0

    @abstractmethod
    def stepper(self, local: Local, F: Operators, shift: Tensor | float, mine: State) -> Step:
        """The step for one visit, on the operator `F + shift`."""

    def traits(self) -> Traits:
        stepped = "z" if self.iterate == "average" else "x"
        return Traits(increments=self.correct_drift, plain_sgd=True, solves_games=True, stepped=stepped)

    def init(self, x: Tensor) -> State:
        server = started(x, self.iterate)
        return server.replace(c=torch.zeros_like(x)) if self.correct_drift else server

    def init_client(self, message: State, context: Context) -> State:
        return State(c=torch.zeros_like(message.x)) if self.correct_drift else State()

    def client(self, local: Local, mine: State, message: State) -> Reply:
        F = local.operators()
        step = self.stepper(local, F, message.c - mine.c if self.correct_drift else 0.0, mine)
        z = message.x.expand(len(local.lr), -1)
        ahead = torch.zeros_like(z) if self.iterate == "average" else None
        for active in F.steps():
            moved, point = step(z, active)
            z = torch.where(active, moved, z)
            if ahead is not None:
                ahead += (point - message.x) * active
        dz = z - message.x
        updates = {"dz": dz} if ahead is None else {"dz": dz, "ahead": ahead / local.steps}
        if not self.correct_drift:
            return Reply(mine, updates)
        dc = torch.addcdiv(-message.c, dz, local.steps * local.lr, value=-1)
        return Reply(mine.replace(c=mine.c.add_(dc)), updates, {"dc": dc})

    def round(self, server: State, cohort: Cohort) -> State:
        z = server.get("z", server.x)
        got = cohort.aggregate(State(x=z, c=server.c) if self.correct_drift else State(x=z))
        moved = cohort.context.domain.project(z.add(got.dz, alpha=cohort.scheduled(self.lr)))
        server = advanced(server, moved, z + got.ahead if self.iterate == "average" else None)
        return server.replace(c=server.c + got.dc) if self.correct_drift else server


@dataclass(frozen=True, kw_only=True)
class Extragradient(_ExtraStep):
    """Local extragradient, for games: step with the operator taken one step ahead.

    `z -= eta F(z - eta F(z))`, with a fresh batch for each call.

    Reference: Korpelevich 1976; with local steps, Beznosikov et al. 2022, "Decentralized Local Stochastic
    Extra-Gradient for Variational Inequalities".
    """

    name = "extragradient"

    def stepper(self, local: Local, F: Operators, shift: Tensor | float, mine: State) -> Step:
        project = local.context.domain.project

        def step(z: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
            ahead = project(z.addcmul(F(z).add_(shift), local.lr, value=-1))
            return project(z.addcmul(F(ahead).add_(shift), local.lr, value=-1)), ahead

        return step


@dataclass(frozen=True, kw_only=True)
class OGDA(_ExtraStep):
    """Optimistic gradient descent-ascent, for games: guess the next operator value from the last two.

    `g = F(z)`, then `z -= eta (2 g - g_prev)`. A visit's first step has `g_prev = g`.

    Args:
        remember: Keep `g_prev` from the client's last visit, which short visits need in order not to spiral.

    Reference: Popov 1980; Daskalakis et al. 2018, "Training GANs with Optimism".
    """

    name = "ogda"
    remember: bool = False

    def traits(self) -> Traits:
        caution = (
            "With two local steps or fewer, ogda has too little history, and spirals on a game as FedAvg does. "
            "Take more steps, or set algorithm.remember = true."
        )
        return replace(super().traits(), caution_if_short="" if self.remember else caution)

    def init_client(self, message: State, context: Context) -> State:
        state, x = super().init_client(message, context), message.x
        return state.replace(g=torch.zeros_like(x), seen=x.new_zeros(1, dtype=torch.bool)) if self.remember else state

    def stepper(self, local: Local, F: Operators, shift: Tensor | float, mine: State) -> Step:
        seen = mine.seen if self.remember else torch.zeros_like(local.degraded)
        previous = mine.g if self.remember else local.lr.new_zeros(len(local.lr), local.context.layout.size)

        def step(z: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
            g = F(z)
            guess = (2 * g).sub_(torch.where(seen, previous, g)).add_(shift)
            torch.where(active, g, previous, out=previous)
            seen.logical_or_(active)
            return local.context.domain.project(z.addcmul(guess, local.lr, value=-1)), z

        return step


@dataclass(frozen=True, kw_only=True)
class Lippax(_ExtraStep):
    """LIPPAX, for games: solve for the proximal point roughly, then step with the operator there.

    From `u = z`, repeat `u -= inner_lr (F(u) + (u - z) / eta)`. Then `z -= eta F(u)`.

    Args:
        inner_steps: Steps towards the proximal point. One, at `inner_lr = eta`, is extragradient.
        inner_lr: By default `eta / (1 + eta L)^2`. Each client estimates its L at every visit, with two more calls.
        smoothing: The inner calls are `F(u + smoothing s)`, with s standard normal. This is SLIPPAX.

    Reference: Wang and Kale, arXiv 2602.09164, reconstructed from its abstract and summaries.
    """

    name = "lippax"
    inner_steps: Steps = 5
    inner_lr: Positive | None = None
    smoothing: NonNegative = 0.0

    def stepper(self, local: Local, F: Operators, shift: Tensor | float, mine: State) -> Step:
        eta, project = local.lr, local.context.domain.project
        rate = None if self.inner_lr is None else torch.full_like(eta, self.inner_lr)

        def step(z: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal rate
            u = z
            for _ in range(self.inner_steps):
                at = u.add(F.normal(), alpha=self.smoothing) if self.smoothing else u
                g = F(at)
                if rate is None:
                    rate = eta / (1 + eta * _lipschitz(F, at, g)).square()
                u = project(u.addcmul(g.add_(shift).addcdiv_(u - z, eta), rate, value=-1))
            return project(z.addcmul(F(u).add_(shift), eta, value=-1)), u

        return step


def _lipschitz(F: Operators, at: Tensor, value: Tensor) -> Tensor:
    """Power iteration by finite differences, on one batch so that noise does not pass for curvature.

    It starts along the operator's value. So a direction that it underrates, and that therefore grows, is found
    at the next visit.
    """
    length, direction = _PROBE_LENGTH * (1 + at.norm(dim=1, keepdim=True)), value
    largest = torch.zeros_like(length)
    for _ in range(_POWER_STEPS):
        probe = at + length * torch.nn.functional.normalize(direction, dim=1, eps=1e-30)
        direction = F(probe, same_batch=True).sub_(value)
        largest = largest.maximum(direction.norm(dim=1, keepdim=True).nan_to_num_(0, 0) / length)
    return largest
