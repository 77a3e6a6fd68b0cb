"""FedSub, the subspace method that SSF is compared with."""

from dataclasses import dataclass

import torch

from fedkeel.core.algorithm import Algorithm, Cohort, Context, Local, Reply
from fedkeel.core.options import Ratio
from fedkeel.core.state import State
from fedkeel.core.subspace import LEAVES_THE_SUBSPACE, Projector
from fedkeel.core.traits import Traits


@dataclass(frozen=True, kw_only=True)
class FedSub(Algorithm):
    """Training in a random subspace, with duals that live only in it and so forget the rest.

    For a layer of input width m, a client steps `B -= eta ((r/m) Q_t^T F_i(x + Q_t B) + L_i / (eta K))`
    from 0. Then `x += Q_t mean(B)` and `L_i = Q_{t+1}^T Q_t (L_i + B_i - mean(B))`.

    Args:
        ratio: The share of each layer's inputs that the subspace spans.
        projector: Uniformly random directions among each layer's inputs, or a random subset of those inputs.

    Reference: Zhang, Xu and Yuan, arXiv 2509.05213, following the authors' code.
    """

    name = "fedsub"
    ratio: Ratio = 0.2
    projector: Projector = "orthogonal"

    def traits(self) -> Traits:
        reason = "its duals would no longer sum to zero"
        return Traits(
            increments=True,
            plain_sgd=True,
            exact_uploads=reason,
            full_participation=True,
            unconstrained=LEAVES_THE_SUBSPACE,
        )

    def init_client(self, message: State, context: Context) -> State:
        return State(dual=torch.zeros_like(message.mean), round=message.x.new_zeros((), dtype=torch.int64))

    def client(self, local: Local, mine: State, message: State) -> Reply:
        t = local.context.round
        before, Q = (local.context.subspace(self.ratio, draw, self.projector) for draw in (t - 1, t))
        # The last round's update of the dual, now that its mean is known. The duals of those who were in
        # that mean sum to zero, so a client whose reply was rejected starts again from zero.
        dual = Q.project(before.lift(mine.dual - message.mean)) * (mine.round == t - 1)[:, None]
        shares = torch.cat([dual.new_full((n,), share) for n, share in zip(Q.narrow.sizes, Q.shares, strict=True)])
        B = local.descend(message.x, shift=dual / (shares * message.reach), subspace=Q, rates=Q.shares).dense()
        return Reply(State(dual=dual.add_(B), round=torch.full_like(mine.round, t)), updates={"B": B})

    def round(self, server: State, cohort: Cohort) -> State:
        Q = cohort.context.subspace(self.ratio, cohort.context.round, self.projector)
        # One eta K for all, the largest: with each client's own, the corrections would not sum to zero.
        message = State(
            x=server.x, mean=server.get("mean", server.x.new_zeros(Q.size)), reach=(cohort.lr * cohort.steps).max()
        )
        got = cohort.aggregate(message, download=torch.where(cohort.last_round > 0, Q.size, len(server.x)))
        return State(x=server.x + Q.lift(got.B), mean=got.B)
