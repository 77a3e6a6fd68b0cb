"""A client's part in the second half of a peer-to-peer round: mixing in some of its neighbours' models."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedkeel.aggregation.mean import buffer_change
from fedkeel.core.domain import Domain
from fedkeel.core.messages import MixRequest, MixResult
from fedkeel.core.model import Model
from fedkeel.core.peers import PeerEvaluation, Peers, Trust
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.state import State, nest, unnest
from fedkeel.core.training import PeerEvaluator, Trainer
from fedkeel.errors import ModelError, blame

HUGE = 1e3
"""A model this many times further away than the receiver's own is large is not shown to any rule."""


@dataclass(kw_only=True)
class _Neighbours(Peers):
    """`gaps` and `buffer_gaps` are the neighbours' numbers less the client's own."""

    round: int
    horizon: int
    distances: Tensor
    metropolis: Tensor
    own_norm: float
    own_move: float
    client: int
    own: Model
    gaps: Tensor
    buffer_gaps: Mapping[str, Tensor]
    evaluator: PeerEvaluator | None
    domain: Domain

    def _evaluate(self, model: Model, features: bool) -> PeerEvaluation:
        if self.evaluator is None:
            raise ValueError("it examines models, so its traits() should say how in `examines`")
        return self.evaluator(self.client, model, features)

    def examine(self, peer: int | None) -> PeerEvaluation:
        own = self.own
        if peer is None:
            return self._evaluate(own, features=True)
        buffers = {name: own.buffers[name] + gaps[peer] for name, gaps in self.buffer_gaps.items()}
        return self._evaluate(Model(own.x + self.gaps[peer], own.buffers.replace(**buffers)), features=True)

    def mixed(self, weights: Tensor) -> Model:
        own = self.own
        gaps = self.buffer_gaps
        buffers = {name: own.buffers[name] + torch.tensordot(weights.to(g.dtype), g, 1) for name, g in gaps.items()}
        return Model(self.domain.project(torch.addmv(own.x, self.gaps.T, weights)), own.buffers.replace(**buffers))

    def rehearse(self, weights: Tensor) -> PeerEvaluation:
        return self._evaluate(self.mixed(weights), features=False)


class Mixer:
    """Making one checks that the model can be examined as the algorithm asks."""

    def __init__(self, plan: TrainingPlan, trainer: Trainer) -> None:
        self._plan = plan
        examines = plan.traits.examines
        self._evaluator = None if examines is None else trainer.peer_evaluator(examines)
        judges = [] if examines is None else trainer.judging_rows()
        self._cannot_judge = {client for client, rows in enumerate(judges) if rows == "none"}
        self._least_norm = max(1.0, float(plan.model.initial.x.norm()))

    def mix(self, request: MixRequest) -> tuple[MixResult, State]:
        """The result, and the client's new state as a block of one."""
        plan = self._plan
        rows = request.rows
        held = request.pending
        own = Model(held["algorithm/x"], unnest(held, "buffer"))
        gaps = request.models[rows].sub_(own.x)
        buffer_gaps = {
            name: buffer_change(own.buffers[name], request.buffers[name][rows]) for name in plan.peer_buffers
        }
        distances = gaps.norm(dim=1)
        own_norm = float(own.x.norm())
        near = distances <= HUGE * max(own_norm, self._least_norm)
        for name, gap in buffer_gaps.items():
            near &= gap.unsqueeze(1).flatten(1).norm(dim=1) <= HUGE * max(1.0, float(own.buffers[name].norm()))
        shown = np.flatnonzero(near.cpu().numpy())
        trust = None
        if not near.all():
            gaps = gaps[near]
            distances = distances[near]
            buffer_gaps = {name: gap[near] for name, gap in buffer_gaps.items()}
        if len(shown) and request.client in self._cannot_judge:
            # What it cannot check may come from an attacker.
            trust = Trust(torch.zeros_like(distances), torch.zeros_like(distances, dtype=torch.bool))
        elif len(shown):
            neighbours = _Neighbours(
                round=request.round,
                horizon=plan.horizon,
                distances=distances,
                metropolis=distances.new_tensor(request.metropolis[shown]),
                own_norm=own_norm,
                own_move=request.moved,
                client=request.client,
                own=own,
                gaps=gaps,
                buffer_gaps=buffer_gaps,
                evaluator=self._evaluator,
                domain=plan.model.domain,
            )
            with blame(ModelError, f"The mix of {type(plan.algorithm).__name__} failed"):
                trust = plan.algorithm.mix(neighbours)
                own = neighbours.mixed(trust.weights)
        new = held.replace(**nest(algorithm={"x": own.x}, buffer=own.buffers))
        return MixResult(shown, trust), State(**{name: tensor[None] for name, tensor in new.items()})
