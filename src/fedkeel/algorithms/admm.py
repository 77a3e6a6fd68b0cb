"""Consensus ADMM, with inexact or exact local solves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from fedkeel.algorithms import lbfgs
from fedkeel.algorithms.damping import MOST_AUTOMATIC, Damping, damping_for
from fedkeel.algorithms.presets import WithPreset
from fedkeel.core.algorithm import Cohort, Context, Local, Reply
from fedkeel.core.moves import Moves
from fedkeel.core.options import IgnoredOption, NonNegative, Positive
from fedkeel.core.state import State
from fedkeel.core.traits import Traits

IMBALANCE = 10
LBFGS_ITERATIONS = 100
_SGD_KEYS = (
    "lr",
    "lr_decay",
    "lr_decay_every",
    "warmup",
    "schedule",
    "epochs",
    "steps",
    "batch_size",
    "optimizer",
    "momentum",
    "clip",
)
_TAKES_NO_STEP = 'its z is a mean of the clients\' own models, and takes no step. Set algorithm.start = "consensus"'


@dataclass(frozen=True, kw_only=True)
class ADMM(WithPreset):
    """Clients keep their own models, and duals draw them to a consensus that may be regularised.

    It solves `min sum p_i f_i(x_i) + g(z)` subject to `x_i = z`. At a visit, a client sets `u_i += x_i - z`,
    then moves x_i towards the minimum of `f_i(x_i) + rho/2 |x_i - z + u_i|^2`. The server sets z to the
    prox of `g / rho` at the sum of `p_i (x_i + u_i)` over all clients, with stale values for the absent.

    With `start = "consensus"`, a client solves from z and then sets `u_i += x_i - z`. The server sets z to the prox of
    `damping g / rho` at `mean(x_i) + damping sum p_i u_i`, where only the sum is over all clients.

    Args:
        rho: The penalty. If it is not given it starts at `0.5 / (eta K)`, or 1 for L-BFGS, and is balanced. From the
            consensus it is `min(damping, 0.1) / (eta K)` in each round, or 1.
        balance: Double rho while the primal residual is over ten times the dual one, and halve it in the opposite
            case. By default, only if rho is not given and solves start at the previous one.
        l1: The weight of `|z|_1` in the regulariser g, over all trainable numbers.
        l2: The weight of `|z|^2 / 2` in g.
        solver: Local SGD steps, or up to 100 iterations of L-BFGS on all the client's rows, which of `[local]` uses
            only `weight_decay`.
        local_tolerance: A local solve stops at a gradient norm of this over `round^2`.
        tolerance: The run stops, `converged`, when both residuals are under this.
        start: Where a local solve starts. By default at the client's `previous` one.
        damping: From the consensus, a factor on the duals' part in the server's step. By default 1. `auto` is as for
            SCAFFOLD.

    Reference: Boyd et al. 2011, "Distributed Optimization and Statistical Learning via the Alternating
    Direction Method of Multipliers".
    """

    name = "admm"
    network_keys: ClassVar[Mapping[str, Any]] = {"start": "consensus"}

    rho: Positive | None = None
    balance: bool | None = None
    l1: NonNegative = 0.0
    l2: NonNegative = 0.0
    solver: Literal["sgd", "lbfgs"] = "sgd"
    local_tolerance: Positive | None = None
    tolerance: Positive | None = None
    start: Literal["previous", "consensus"] | None = None
    damping: Damping | None = None

    def check(self) -> None:
        super().check()
        if self.damping is not None and not self._restarts:
            raise IgnoredOption("damping", 'would be ignored: it applies only to start = "consensus".')
        if self.preset and not self._restarts:
            raise IgnoredOption("preset", 'would be ignored: all that it sets needs start = "consensus".')
        if self.preset and self.damping is None:
            object.__setattr__(self, "damping", "auto")
        if self.balance is None:
            object.__setattr__(self, "balance", self.rho is None and not self._restarts)

    @property
    def _restarts(self) -> bool:
        return self.start == "consensus"

    def traits(self) -> Traits:
        exact = self.solver == "lbfgs"
        unused = tuple(f"local.{key}" for key in _SGD_KEYS) if exact else ()
        return Traits(
            increments=True,
            prompt_increments=True,
            needs_loss=exact,
            regularised=bool(self.l1 or self.l2),
            ignores=unused,
            unconstrained="its exact solve and its regulariser know of none" if exact or self.l1 else "",
            no_momentum="" if self._restarts else _TAKES_NO_STEP,
        )

    def init(self, x: Tensor) -> State:
        if self._restarts:
            # Duals are kept unscaled, as rho u, so that a new rho changes none of them.
            return State(x=x, dual=torch.zeros_like(x), rho=x.new_zeros(()))
        # Over the clients seen so far, each with the rho_i of its last visit, `total` is the sum of
        # p_i rho_i (x_i + u_i - start) and `mass` that of p_i rho_i. `unseen` is the others' share.
        # A new rho then needs no second upload from which to rescale the duals.
        zero = x.new_zeros(())
        return State(x=x, start=x, total=torch.zeros_like(x), mass=zero, unseen=zero + 1, rho=zero)

    def init_client(self, message: State, context: Context) -> State:
        if self._restarts:
            return State(dual=torch.zeros_like(message.x))
        return State(x=message.x, u=torch.zeros_like(message.x), rho=message.x.new_zeros(()))

    def client(self, local: Local, mine: State, message: State) -> Reply:
        if self._restarts:
            return self._client_from_consensus(local, mine, message)
        z, rho, new = message.x, float(message.rho), mine.rho == 0
        gap = mine.x - z
        u = mine.u.add_(gap)
        if bool((~new & (mine.rho != rho)).any()):
            u *= (mine.rho / rho)[:, None]
        move = self._solve(local, mine.x, gap.add_(u).mul_(rho), rho)
        x = mine.x.add_(move)
        # Whatever the two rhos, rho_i (x_i + u_i) has changed by rho (x_i - z) + (rho - rho_i) z.
        # The server knows z, so only x_i - z need be sent.
        sent = Moves.of(torch.sub(x, z, out=move))
        scalars = {"squared": sent.norms().square(), "old_rho": mine.rho, "new": new.to(z.dtype)}
        return Reply(State(x=x, u=u, rho=torch.full_like(mine.rho, rho)), increments={"gap": sent}, scalars=scalars)

    def _client_from_consensus(self, local: Local, mine: State, message: State) -> Reply:
        rho = float(message.rho)
        gap = self._solve(local, message.x, mine.dual, rho)
        scalars = {"squared": gap.norm(dim=1).square()}
        return Reply(State(dual=mine.dual.add_(gap, alpha=rho)), increments={"gap": gap}, scalars=scalars)

    def _solve(self, local: Local, x: Tensor, slope: Tensor, rho: float) -> Tensor:
        """The move from x towards the minimum of `f_i(y) + <slope, y - x> + rho/2 |y - x|^2`."""
        tolerance = None if self.local_tolerance is None else self.local_tolerance / local.context.round**2
        if self.solver == "sgd":
            return local.descend(x, shift=slope, pull=rho, tolerance=tolerance).dense()

        def evaluate(move: Tensor) -> tuple[Tensor, Tensor]:
            loss, gradient = local.evaluate(x + move)
            value = loss + ((slope + rho / 2 * move) * move).sum(1)
            return value[:, None], gradient + slope + rho * move

        rounding = 100 * torch.finfo(x.dtype).eps * (1 + slope.norm(dim=1, keepdim=True))
        return lbfgs.minimise(evaluate, torch.zeros_like(slope), rounding.clamp(min=tolerance or 0), LBFGS_ITERATIONS)

    def round(self, server: State, cohort: Cohort) -> State:
        # From the consensus the duals are unscaled, so the default may follow the damping from round to round.
        last_rho = 0.0 if self._restarts and not self.balance else float(server.rho)
        rho = last_rho or self.rho or self._default_rho(cohort)
        got = cohort.aggregate(State(x=server.x, rho=server.x.new_tensor(rho)))
        updated = (self._from_consensus if self._restarts else self._from_previous)(server, got, rho, cohort)
        z = updated.x
        dz, scale = z - server.x, 1 + float(z.norm())
        # The mean of |x_i - z|^2 for the new z, from what the clients measured against the old one.
        squared = got.squared - 2 * got.gap.dot(dz) / got.share + dz.dot(dz)
        primal = float(squared.clamp(min=0).sqrt()) / scale
        dual = rho * float(dz.norm()) / scale / damping_for(cohort, self.damping)
        cohort.note(primal_residual=primal, dual_residual=dual, rho=rho)
        if self.tolerance is not None and max(primal, dual) < self.tolerance:
            cohort.converged()
        if self.balance:
            rho = self._balanced(rho, primal, dual, cohort)
        return updated.replace(rho=z.new_tensor(rho))

    def _from_previous(self, server: State, got: State, rho: float, cohort: Cohort) -> State:
        gained = got.share * (rho - got.old_rho)
        total = server.total + rho * got.gap + gained * (server.x - server.start)
        mass = server.mass + gained
        unseen = (server.unseen - got.share * got.new).clamp(min=0)
        weight = mass + unseen * rho
        z = self._prox(server.start + total / weight, weight, cohort)
        return server.replace(x=z, total=total, mass=mass, unseen=unseen)

    def _from_consensus(self, server: State, got: State, rho: float, cohort: Cohort) -> State:
        dual = server.dual + rho * got.gap
        weight = rho / damping_for(cohort, self.damping)
        return server.replace(x=self._prox(server.x + got.gap / got.share + dual / weight, weight, cohort), dual=dual)

    def _prox(self, z: Tensor, weight: Tensor | float, cohort: Cohort) -> Tensor:
        """Of `g / weight`."""
        if not (self.l1 or self.l2):
            return z
        # A player's own rate scales its operator, and must scale its part of g alike.
        reach = (1 if (rates := cohort.context.domain.rates) is None else rates) / weight
        shrunk: Tensor = z.sign() * (z.abs() - self.l1 * reach).clamp_(min=0) / (1 + self.l2 * reach)
        return shrunk

    def _default_rho(self, cohort: Cohort) -> float:
        if self._restarts and self.solver == "sgd":
            K_eta = float((cohort.lr * cohort.effective_steps).mean())
            return min(damping_for(cohort, self.damping), MOST_AUTOMATIC) / K_eta
        return 1.0 if self.solver == "lbfgs" else 0.5 / float((cohort.lr * cohort.steps).mean())

    def _balanced(self, rho: float, primal: float, dual: float, cohort: Cohort) -> float:
        # With SGD, a larger rho would make the steps unstable, and a smaller one would barely act within them.
        most, least = 0.5 / float(cohort.lr.max()), self._default_rho(cohort) / 8
        if primal > IMBALANCE * dual and (self.solver == "lbfgs" or 2 * rho <= most):
            return 2 * rho
        if dual > IMBALANCE * primal and (self.solver == "lbfgs" or rho / 2 >= least):
            return rho / 2
        return rho
