"""Federated dual extrapolation, for games and losses with a regulariser."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from fedkeel.core.algorithm import Algorithm, Cohort, Context, Local, Reply
from fedkeel.core.iterates import Iterate, advanced, started
from fedkeel.core.options import IgnoredOption, NonNegative, OptionError, Positive
from fedkeel.core.state import State
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class DualAveraging(Algorithm):
    """For a regulariser h: average the dual point s and never the model, so that sparsity survives.

    With t the sum of all rates so far, a step is `z = prox_{t h}(s)`, `w = prox_{(t + eta) h}(s - eta F(z))` and
    `s -= eta F(w)`. The model is `prox_{t h}(mean s)`.

    Args:
        l1: The weight of `|x|_1` in the regulariser h.
        l2: The weight of `|x|^2 / 2` in h.
        penalised: Patterns for the names of the parameters that h applies to.
        iterate: The result is the last model, or the average of the points w, which is not sparse.
        lr: The server's learning rate: the factor on its step.

    Reference: Bai and Bullins 2024, "Local Composite Saddle Point Optimization", after Yuan, Zaheer and Reddi
    2021, "Federated Composite Optimization".
    """

    name = "dual_averaging"
    l1: NonNegative = 0.0
    l2: NonNegative = 0.0
    penalised: list[str] = field(default_factory=lambda: ["*"])
    iterate: Iterate = "last"
    lr: Positive = 1.0

    def check(self) -> None:
        if self.penalised != ["*"] and not (self.l1 or self.l2):
            raise IgnoredOption("penalised", "would be ignored: neither l1 nor l2 is set.")

    def traits(self) -> Traits:
        reason = "its dual point would run ahead of the sum of learning rates that weighs its regulariser"
        return Traits(plain_sgd=True, no_momentum=reason, regularised=bool(self.l1 or self.l2), solves_games=True)

    def init(self, x: Tensor) -> State:
        return started(x, self.iterate).replace(s=x, t=x.new_zeros(()))

    def _reach(self, context: Context) -> Tensor:
        """How strongly h acts on each number. A player's own rate scales its part of h as it does its operator."""
        layout, rates = context.layout, context.domain.rates
        for pattern in self.penalised:
            if not any(fnmatchcase(name, pattern) for name in layout.names):
                raise OptionError("algorithm.penalised", f"has {pattern}, which is none of {', '.join(layout.names)}.")
        chosen = [any(fnmatchcase(name, pattern) for pattern in self.penalised) for name in layout.names]
        reach = torch.tensor(chosen).repeat_interleave(torch.tensor(layout.sizes)).to(context.device, context.dtype)
        return reach if rates is None else reach * rates

    def _prox(self, context: Context, s: Tensor, t: Tensor) -> Tensor:
        damping = 1 + t * self.l2
        if not self.l1:
            return context.domain.project(s / damping)
        return context.domain.prox(s / damping, t * self.l1 / damping)

    def client(self, local: Local, mine: State, message: State) -> Reply:
        F, context, reach = local.operators(), local.context, self._reach(local.context)
        s = message.x.repeat(len(local.lr), 1)
        ahead = torch.zeros_like(s)
        for step, active in enumerate(F.steps()):
            t = message.t + step * local.lr
            z = self._prox(context, s, t * reach)
            w = self._prox(context, s.addcmul(F(z), local.lr, value=-1), (t + local.lr) * reach)
            s.addcmul_(F(w), local.lr, value=-1)
            if self.iterate == "average":
                ahead += (w - message.z) * active
        updates = {"ds": s.sub_(message.x)} | ({"ahead": ahead / local.steps} if self.iterate == "average" else {})
        return Reply(updates=updates, scalars={} if context.private else {"span": local.lr * local.steps})

    def round(self, server: State, cohort: Cohort) -> State:
        reach, averaging = self._reach(cohort.context), self.iterate == "average"
        if cohort.context.round == 1 and self.l2:
            _check_separable(cohort.context, reach > 0)
        got = cohort.aggregate(State(x=server.s, t=server.t, **({"z": server.z} if averaging else {})))
        lr = cohort.scheduled(self.lr)
        s, t = server.s.add(got.ds, alpha=lr), server.t + lr * self._span(got, cohort)
        last = self._prox(cohort.context, s, t * reach)
        cohort.note(nonzeros=last.count_nonzero())
        return advanced(server, last, server.z + got.ahead if averaging else None).replace(s=s, t=t)

    def _span(self, got: State, cohort: Cohort) -> Tensor | float:
        """The round's sum of local learning rates, which clients do not send under privacy."""
        if "span" in got:
            return got.span
        # It only weighs the regulariser. Without one, the run need not be refused for steps that follow the rows.
        return (cohort.lr * cohort.steps).mean() if self.l1 or self.l2 else 0.0


def _check_separable(context: Context, penalised: Tensor) -> None:
    """Damping and then projecting is the proximal map only if no constraint ties damped numbers to others."""
    far, project = torch.full_like(penalised, 1e6, dtype=context.dtype), context.domain.project
    if not torch.allclose(project(far * penalised)[penalised], project(far)[penalised]):
        raise OptionError("algorithm.penalised", "should take all of a ball or a simplex, or none of it, with l2.")
