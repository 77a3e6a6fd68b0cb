"""The clients' side of a round: load their state, run the algorithm's step, and prepare the upload."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.algorithm import Algorithm, Context, Local, Reply
from fedkeel.core.engine import Delivery, Order
from fedkeel.core.moves import Moves
from fedkeel.core.problem import Objective, Problem, Work
from fedkeel.core.state import State, nest, size_in_bytes, unnest
from fedkeel.core.subspace import Subspace
from fedkeel.errors import ModelError, blame
from fedkeel.rounds.settings import RoundSettings
from fedkeel.rounds.store import ClientStore


class _Visit(Local):
    """It also keeps the loss and the steps for the records.

    Those are the first descent's. A visit without one counts its evaluations, and gives the last one's loss.
    """

    def __init__(self, problem: Problem, work: Work, context: Context, buffers: dict[str, Tensor]) -> None:
        self._problem, self._work, self._buffers = problem, work, buffers
        self.context = context
        self.lr, self.steps = torch.tensor(
            np.stack([work.lr, work.steps])[:, :, None], dtype=context.dtype, device=context.device
        )
        self.loss: Tensor | None = None
        self.taken = np.zeros(len(work), np.int64)
        self._descents = 0

    def descend(
        self,
        start: Tensor,
        *,
        shift: Tensor | None = None,
        pull: float = 0.0,
        anchor: Tensor | None = None,
        tolerance: float | None = None,
        subspace: Subspace | None = None,
        rates: list[float] | None = None,
    ) -> Moves:
        d = self.context.layout.size
        widths = {"start": d, "anchor": d, "shift": d if subspace is None else subspace.size}
        for name, tensor in (("start", start), ("anchor", anchor), ("shift", shift)):
            allowed = [widths[name]], [len(self._work), widths[name]]
            if tensor is not None and list(tensor.shape) not in allowed:
                raise ValueError(f"{name} should have shape {allowed[0]} or {allowed[1]}, not {list(tensor.shape)}")
        work = replace(self._work, keys=streams.derive(self._work.keys, self._descents))
        objective = Objective(start, shift, pull, anchor, tolerance, subspace, rates)
        outcome = self._problem.descend(work, objective, self._buffers)
        if not self._descents:
            self.loss, self.taken = outcome.loss, outcome.steps
        self._descents += 1
        return outcome.moves

    def evaluate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        losses, gradients = self._problem.gradients(self._work, points.expand(len(self._work), -1), self._buffers)
        if not self._descents:
            self.loss = losses.clone() if self._problem.has_loss else None
            self.taken += 1
        return losses, gradients


@dataclass(frozen=True)
class Site:
    problem: Problem
    algorithm: Algorithm
    settings: RoundSettings
    store: ClientStore

    def context(self, round: int) -> Context:
        problem = self.problem
        return Context(round, self.settings.seed, problem.layout, problem.dtype, problem.device)

    def fresh(self, message: State, context: Context) -> State:
        """All that a client holds before its first visit."""
        buffers = self.problem.initial.buffers if self.settings.local_buffers else {}
        return nest(algorithm=self.algorithm.init_client(message, context), buffer=buffers)

    def visit(self, order: Order) -> Delivery:
        k, context = len(order.work), self.context(order.round)
        what = f"The client step of {type(self.algorithm).__name__} failed"
        with blame(ModelError, what):
            fresh = self.fresh(order.message, context)
        held = self.store.load(order.work.clients, fresh, context.device)
        shared = {name: buffer.expand(k, *buffer.shape).clone() for name, buffer in order.buffers.items()}
        own_buffers = unnest(held, "buffer")
        visit = _Visit(self.problem, order.work, context, shared | dict(own_buffers))
        with blame(ModelError, what):
            reply = self.algorithm.client(visit, unnest(held, "algorithm"), order.message)
            self._check(reply, k, unnest(fresh, "algorithm"))

        uploads = {name: Moves.of(rows) for name, rows in {**reply.updates, **reply.increments}.items()}
        uplink, residuals = self.settings.uplink, unnest(held, "residual")
        sent = {
            name: (uplink.send_update if name in reply.updates else uplink.send_increment)(
                moves, residuals.get(name), context.dtype.itemsize
            )
            for name, moves in uploads.items()
        }
        left = {name: upload.residual for name, upload in sent.items() if upload.residual is not None}
        return Delivery(
            round=order.round,
            block=order.block,
            updates={name: sent[name].moves for name in reply.updates},
            increments={name: sent[name].moves for name in reply.increments},
            scalars=State(**{name: values.reshape(k) for name, values in reply.scalars.items()}),
            weight=None if reply.weight is None else reply.weight.reshape(k),
            buffers=State(**shared),
            loss=visit.loss,
            steps=visit.taken,
            sent_norms=next(iter(uploads.values())).norms() if uploads else None,
            bytes_each=sum(upload.bytes_each for upload in sent.values()) + size_in_bytes(order.buffers),
            pending=nest(algorithm=reply.state, buffer=own_buffers, residual=left),
        )

    def _check(self, reply: Reply, k: int, fresh: Mapping[str, Tensor]) -> None:
        """The slips that are easy to make in a new algorithm, and that would otherwise broadcast."""
        if not isinstance(reply, Reply):
            raise TypeError(f"it should return a Reply, not a {type(reply).__name__}")
        if reply.increments and not self.algorithm.traits().increments:
            raise ValueError("it uploads increments, so its traits() should return Traits(increments=True)")
        names = [*reply.updates, *reply.increments, *reply.scalars, "share"]
        if len(set(names)) < len(names):
            raise ValueError(f"its uploads need names that differ from one another and from share: {names[:-1]}")
        for name, rows in {**reply.updates, **reply.increments}.items():
            if isinstance(rows, Tensor) and (rows.dim() != 2 or len(rows) != k):
                raise ValueError(f"{name} should have a row for each of {k} clients, not shape {list(rows.shape)}")
        expected = {name: [k, *tensor.shape] for name, tensor in fresh.items()}
        if (found := {name: list(rows.shape) for name, rows in reply.state.items()}) != expected:
            raise ValueError(f"the reply's state has shapes {found}, but init_client implies {expected}")
