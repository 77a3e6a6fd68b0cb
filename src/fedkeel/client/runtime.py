"""The clients' side of a round: load their state, run the algorithm's step, and prepare the upload."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedkeel.aggregation.mean import buffer_change
from fedkeel.client.local_update import Visit
from fedkeel.client.store import ClientStore
from fedkeel.core.algorithm import Algorithm, Context, Reply
from fedkeel.core.moves import Moves
from fedkeel.core.problem import Problem, Work
from fedkeel.core.state import State, nest, size_in_bytes, unnest
from fedkeel.core.transport import Delivery, Order
from fedkeel.errors import ModelError, blame
from fedkeel.privacy.mechanisms import Budget
from fedkeel.privacy.settings import clip_together
from fedkeel.server.settings import RoundSettings


@dataclass(frozen=True)
class Site:
    problem: Problem
    algorithm: Algorithm
    settings: RoundSettings
    store: ClientStore
    budget: Budget | None = None
    _forms: list[tuple[dict[str, int], int]] = field(default_factory=list)

    def context(self, round: int) -> Context:
        problem, settings = self.problem, self.settings
        where = problem.layout, problem.dtype, problem.device
        return Context(round, settings.seed, *where, settings.horizon, problem.domain, self.budget is not None)

    @cached_property
    def own_buffers(self) -> State:
        """The initial values of those that each client keeps for itself."""
        everything = self.settings.local_buffers or self.algorithm.traits().own_models
        initial, private = self.problem.initial.buffers, self.problem.private
        return State(**{name: buffer for name, buffer in initial.items() if everything or name in private})

    def fresh(self, message: State, context: Context) -> State:
        """All that a client holds before its first visit."""
        return nest(algorithm=self.algorithm.init_client(message, context), buffer=self.own_buffers)

    def upload_form(self, work: Work, message: State, round: int) -> tuple[dict[str, int], int]:
        """The width of each update and the bytes of a reply, from one trial step whose values are thrown away."""
        if not self._forms:
            shared = {n: b for n, b in self.problem.initial.buffers.items() if n not in self.own_buffers}
            trial = self.visit(Order(round, 0, replace(work, steps=np.ones_like(work.steps)), message, State(**shared)))
            self._forms.append(({name: moves.width for name, moves in trial.updates.items()}, trial.bytes_each))
        return self._forms[0]

    def visit(self, order: Order) -> Delivery:
        return self.train(order, self.held(order))

    def _blamed(self) -> AbstractContextManager[None]:
        return blame(ModelError, f"The client step of {type(self.algorithm).__name__} failed")

    def held(self, order: Order) -> State:
        """All that the order's clients hold, as new `[k, ...]` tensors."""
        context = self.context(order.round)
        with self._blamed():
            fresh = self.fresh(order.message, context)
        return self.store.load(order.work.clients, fresh, context.device)

    def train(self, order: Order, held: State) -> Delivery:
        """It may change `held` and leaves the store alone, so it can run anywhere, and again from the same state."""
        k, context = len(order.work), self.context(order.round)
        shapes = {name: list(rows.shape) for name, rows in unnest(held, "algorithm").items()}
        shared = {name: buffer.expand(k, *buffer.shape).clone() for name, buffer in order.buffers.items()}
        own_buffers = unnest(held, "buffer")
        before = {name: rows.clone() for name, rows in held.items()} if self.budget is not None else {}
        if self.budget is not None and not self.budget.central:
            # Error feedback then holds noise, and taking that back would show in later uploads.
            before = {name: rows for name, rows in before.items() if not name.startswith("residual/")}
        visit = Visit(self.problem, order.work, context, shared | dict(own_buffers), self.settings.local.rule)
        starts = held["algorithm/x"].clone() if self.algorithm.traits().peer_to_peer else None
        with self._blamed():
            reply = self.algorithm.client(visit, unnest(held, "algorithm"), order.message)
            self._check(reply, k, shapes)
        visit.check_optimiser_was_used(self.algorithm)

        uploads = {name: Moves.of(rows) for name, rows in {**reply.updates, **reply.increments}.items()}
        if self.budget is not None:
            uploads, shared = self._privatised(self.budget, uploads, order), {}
        uplink, residuals = self.settings.uplink, unnest(held, "residual")
        sent = {
            name: (uplink.send_update if name in reply.updates else uplink.send_increment)(
                moves, residuals.get(name), context.dtype.itemsize
            )
            for name, moves in uploads.items()
        }
        left = {name: upload.residual for name, upload in sent.items() if upload.residual is not None}
        loss, steps, calls = visit.account()
        pending = nest(algorithm=reply.state, buffer=own_buffers, residual=left)
        return Delivery(
            round=order.round,
            block=order.block,
            updates={name: sent[name].moves for name in reply.updates},
            increments={name: sent[name].moves for name in reply.increments},
            scalars=State(**{name: values.reshape(k) for name, values in reply.scalars.items()}),
            weight=None if reply.weight is None else reply.weight.reshape(k),
            buffers=State(**shared),
            loss=loss,
            steps=steps,
            calls=calls,
            starts=starts,
            sent_norms=next(iter(uploads.values())).norms() if uploads else None,
            bytes_each=sum(upload.bytes_each for upload in sent.values()) + size_in_bytes(shared) // k,
            pending=_unspoilt(pending, before) if before else pending,
        )

    def _privatised(self, budget: Budget, uploads: dict[str, Moves], order: Order) -> dict[str, Moves]:
        clipped = clip_together({name: moves.formed() for name, moves in uploads.items()}, budget.privacy.clip)
        if budget.central:
            return clipped
        keys, noised = self.problem.keys[order.work.clients].tolist(), {}
        for name, moves in clipped.items():
            # Dropping out on a spoilt update would tell the server something that no noise covers.
            rows = torch.where(moves.norms().isfinite()[:, None], moves.dense(), 0)
            noise = torch.stack([budget.draw(rows[0], name, order.round, key) for key in keys])
            noised[name] = Moves.of(rows.add_(noise))
        return noised

    def _check(self, reply: Reply, k: int, expected: dict[str, list[int]]) -> None:
        """The slips that are easy to make in a new algorithm, and that would otherwise broadcast."""
        if not isinstance(reply, Reply):
            raise TypeError(f"it should return a Reply, not a {type(reply).__name__}")
        if reply.increments and not self.algorithm.traits().increments:
            raise ValueError("it uploads increments, so its traits() should return Traits(increments=True)")
        if self.budget is not None and (reply.scalars or reply.weight is not None):
            raise ValueError("privacy covers only updates, so with context.private it may send no scalars or weight")
        if self.algorithm.traits().peer_to_peer and [*reply.updates, *reply.increments] != ["dx"]:
            raise ValueError("a peer uploads the move of its own x as the update dx, and nothing else")
        names = [*reply.updates, *reply.increments, *reply.scalars, "share"]
        if len(set(names)) < len(names):
            raise ValueError(f"its uploads need names that differ from one another and from share: {names[:-1]}")
        for name, rows in {**reply.updates, **reply.increments}.items():
            if isinstance(rows, Tensor) and (rows.dim() != 2 or len(rows) != k):
                raise ValueError(f"{name} should have a row for each of {k} clients, not shape {list(rows.shape)}")
        if (found := {name: list(rows.shape) for name, rows in reply.state.items()}) != expected:
            raise ValueError(f"the reply's state has shapes {found}, but init_client implies {expected}")


def _unspoilt(pending: State, before: dict[str, Tensor]) -> State:
    """Under privacy a client goes back to its old state in silence: a rejected reply would give it away."""
    changes = {
        name: buffer_change(before[name], rows)
        for name, rows in pending.items()
        if name in before and rows.is_floating_point()
    }
    sizes = [change.reshape(len(change), -1).square().sum(1) for change in changes.values()]
    if not sizes or (sound := torch.stack(sizes).isfinite().all(0)).all():
        return pending
    for name, rows in pending.items():
        if name in before:
            rows[~sound] = before[name][~sound]
    return pending
