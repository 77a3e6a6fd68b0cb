"""A device-aware heuristic that circulates under LIPPAX's name. It is not the method of that paper."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedkeel.core.algorithm import Algorithm, Cohort, Context, Local, Reply
from fedkeel.core.options import NonNegative, Positive
from fedkeel.core.state import State
from fedkeel.core.traits import Traits

VISITS_REMEMBERED = 5
VISITS_ON_PRIOR = 3
NOISE_FLOOR = 0.01


@dataclass(frozen=True, kw_only=True)
class LippaxAdaptive(Algorithm):
    """Proximal local steps for a mixed fleet: noisy devices count for less, and rare ones step with care.

    A client's noise s is the variance of `|F(x)|` over its last five visits. It takes K steps of
    `y -= eta_i (F(y) + b (x - x_prev) + 2 lam (y - x))`, where `b = s / (s + 0.01)`, and
    `eta_i = eta min(1, sqrt(visits / round))`. It uploads `(y - x) / (1 + decay (round - 1))`. The server drops
    the tenth of largest norm, and averages the rest with weights `p / (s + 0.01)`, halved for degraded precision.

    Args:
        lam: The proximal weight. A group of clients may have its own.
        decay: Uploads shrink by `1 + decay (round - 1)`.
        noise_prior: A client's noise s during its first three visits. A group of clients may have its own.
        radius: The server projects the average on a ball of this radius.
        correct_drift: Add `c - c_i` to the operator, where c_i is its value at the start of the last visit.
        lr: The server's learning rate: the factor on its step.
    """

    name = "lippax_adaptive"
    lam: NonNegative = 0.1
    decay: NonNegative = 0.0
    noise_prior: NonNegative = 0.05
    radius: Positive | None = None
    correct_drift: bool = False
    lr: Positive = 0.1

    def traits(self) -> Traits:
        return Traits(
            increments=self.correct_drift,
            plain_sgd=True,
            solves_games=True,
            aggregator="ramp",
            by_group=("lam", "noise_prior"),
        )

    def init(self, x: Tensor) -> State:
        server = State(x=x, last_step=torch.zeros_like(x))
        return server.replace(c=torch.zeros_like(x)) if self.correct_drift else server

    def init_client(self, message: State, context: Context) -> State:
        state = State(norms=message.x.new_zeros(VISITS_REMEMBERED), visits=message.x.new_zeros(1))
        return state.replace(c=torch.zeros_like(message.x)) if self.correct_drift else state

    def _noise(self, local: Local, norms: Tensor, visits: Tensor) -> Tensor:
        known = torch.arange(VISITS_REMEMBERED, device=norms.device) < visits
        count = known.sum(1, keepdim=True)
        variance = ((norms - norms.sum(1, keepdim=True) / count) * known).square().sum(1, keepdim=True) / count
        return torch.where(visits > VISITS_ON_PRIOR, variance, local.setting("noise_prior", self.noise_prior))

    def weight(self, noise: Tensor, degraded: Tensor) -> Tensor:
        """For real devices it is the server that works this out, from what they report."""
        return torch.where(degraded, 0.5, 1) / (noise + NOISE_FLOOR)

    def client(self, local: Local, mine: State, message: State) -> Reply:
        F, x, context = local.operators(), message.x, local.context
        y = x.expand(len(local.lr), -1)
        at_start = F(y)
        visits, norms = mine.visits + 1, torch.cat([at_start.norm(dim=1, keepdim=True), mine.norms[:, :-1]], 1)
        noise = self._noise(local, norms, visits)
        shift = noise / (noise + NOISE_FLOOR) * message.last_step
        if self.correct_drift:
            shift += message.c - mine.c
        eta, pull = local.lr * (visits / context.round).sqrt().clamp(max=1), 2 * local.setting("lam", self.lam)
        for step, active in enumerate(F.steps()):
            g = (F(y) if step else at_start) + shift
            y = torch.where(active, context.domain.project(y.addcmul(g.addcmul_(y - x, pull), eta, value=-1)), y)

        state, updates = State(norms=norms, visits=visits), {"d": (y - x) / (1 + self.decay * (context.round - 1))}
        if context.private:
            return Reply(state, updates)
        weight = self.weight(noise, local.degraded)
        if not self.correct_drift:
            return Reply(state, updates, scalars={"noise": noise}, weight=weight)
        return Reply(state.replace(c=at_start), updates, {"dc": at_start - mine.c}, {"noise": noise}, weight)

    def round(self, server: State, cohort: Cohort) -> State:
        got = cohort.aggregate(server)
        d = got.d if self.radius is None else got.d * (self.radius / got.d.norm()).clamp(max=1)
        x = cohort.context.domain.project(server.x.add(d, alpha=cohort.scheduled(self.lr)))
        if "noise" in got:
            cohort.note(noise_estimate=got.noise)
        moved = State(x=x, last_step=x - server.x)
        return moved.replace(c=server.c + got.dc) if self.correct_drift else moved
