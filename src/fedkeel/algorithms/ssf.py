"""Subspace SCAFFOLD."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from fedkeel.algorithms.scaffold import ControlVariates
from fedkeel.core.algorithm import Cohort, Context, Local, Reply
from fedkeel.core.options import Count, Ratio
from fedkeel.core.state import State
from fedkeel.core.subspace import LEAVES_THE_SUBSPACE, Projector, Subspace
from fedkeel.core.traits import Traits

_Rounds = TypeVar("_Rounds", int, Tensor)


@dataclass(frozen=True, kw_only=True)
class SSF(ControlVariates):
    """SCAFFOLD within a random subspace that changes, so that only a share of the numbers is sent.

    With P this round's r by d projector, a client steps `w -= eta (P F_i(x + P^T w) - P c_i + P c)` from 0.
    It uploads w and `e_i = -w / (K eta) - P c`, and backfills `c_i += P^T e_i`, which leaves the rest of
    c_i as it was. The server sets `x += lr P^T mean(w)` and `c += P^T sum p_i e_i`.

    Args:
        ratio: The subspace's share of the numbers, r / d. At 1 this is SCAFFOLD.
        refresh: Rounds between draws of P. By default 1.
        projector: Uniformly random directions among each layer's inputs, or a random subset of those inputs.

    Reference: Zhu, Huang, Xu and Li, arXiv 2604.25467, reconstructed from its abstract and summaries.
    """

    name = "ssf"
    upload_names = "w", "e"
    network_keys: ClassVar[Mapping[str, Any]] = {"damping": 0.1, "single_upload": True, "refresh": 20}

    ratio: Ratio = 0.2
    refresh: Count | None = None
    projector: Projector = "orthogonal"

    def check(self) -> None:
        super().check()
        object.__setattr__(self, "refresh", self.refresh or 1)

    def traits(self) -> Traits:
        reason = "what an increment lost could not be sent later, when the subspace is another"
        return Traits(increments=True, sgd=True, exact_uploads=reason, unconstrained=LEAVES_THE_SUBSPACE)

    def _subspace(self, context: Context) -> Subspace:
        return context.subspace(self.ratio, self._draw(context.round), self.projector)

    def _draw(self, round: _Rounds) -> _Rounds:
        return (round - 1) // (self.refresh or 1)

    def client(self, local: Local, mine: State, message: State) -> Reply:
        P = self._subspace(local.context)
        correction = message.Pc - P.project(mine.c)
        w = local.descend(message.x, shift=correction, subspace=P).joined()
        e = self._change(local, w, message.Pc, message, out=correction)
        return self._reply(local, State(c=P.add_lifted(mine.c, e)), w, e)

    def round(self, server: State, cohort: Cohort) -> State:
        P = self._subspace(cohort.context)
        download = self._catch_up(cohort, P.size, len(server.x)) + P.size
        Pc = P.project(server.c)
        message = self._message(cohort, x=server.x, Pc=Pc)
        w, e = self._received(cohort.aggregate(message, download=download), Pc, message)
        c = server.c + P.lift(e)
        cohort.note(control_norm=c.norm())
        return State(x=server.x.add(P.lift(w), alpha=cohort.scheduled(self.lr)), c=c)

    def _catch_up(self, cohort: Cohort, r: int, d: int) -> Tensor:
        """What brings each client's x up to date: r numbers for each subspace that x has moved in since its last visit.

        It gets x itself if that is less, or if it is new. With momentum at the server, a client keeps the velocity too,
        and replays each round from that round's r numbers.
        """
        last = cohort.last_round
        round = cohort.context.round
        if cohort.has_momentum:
            whole = d if round == 1 else 2 * d
            return torch.where(last > 0, ((round - last) * r).clamp(max=whole), whole)
        subspaces = self._draw(round - 1) - self._draw(last) + 1
        return torch.where(last > 0, (subspaces * r).clamp(max=d), d)
