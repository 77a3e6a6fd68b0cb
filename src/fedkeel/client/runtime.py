"""The clients' side of a round: run the algorithm's step on their state, and prepare the upload."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedkeel.aggregation.mean import buffer_change, finite_clients
from fedkeel.client.local_update import LocalUpdate
from fedkeel.core import streams
from fedkeel.core.algorithm import Reply
from fedkeel.core.arrays import Bools
from fedkeel.core.messages import ClientResult, ClientStatistics, FitRequest
from fedkeel.core.model import Model
from fedkeel.core.moves import Moves
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.state import State, nest, size_in_bytes, unnest
from fedkeel.core.training import Trainer
from fedkeel.core.transport import StateStore
from fedkeel.errors import ModelError, blame


@dataclass(frozen=True)
class ClientRuntime:
    """It keeps no state and needs no server, so it can run anywhere, and run a request again."""

    plan: TrainingPlan
    trainer: Trainer
    ids: Sequence[str]
    min_rows: int = 1

    def _blamed(self) -> AbstractContextManager[None]:
        return blame(ModelError, f"The client step of {type(self.plan.algorithm).__name__} failed")

    def load(self, request: FitRequest, store: StateStore) -> State:
        """All that the request's clients hold, as new `[k, ...]` tensors."""
        with self._blamed():
            fresh = self.plan.new_client_state(request.message, request.round)
        return store.load(request.work.clients, fresh, self.plan.model.device)

    def fit(self, request: FitRequest, held: State) -> ClientResult:
        """It may change `held` in place. Only what is on the allow-list goes into the result."""
        return self.fit_with_statistics(request, held)[0]

    def fit_with_statistics(self, request: FitRequest, held: State) -> tuple[ClientResult, ClientStatistics]:
        """Also the statistics, even where they may not be sent, for a site's own checks."""
        plan = self.plan
        allowed = self.plan.allowed
        k = len(request.work)
        before = {} if allowed.client_statistics else _copy_to_roll_back(held, request)
        starts = held["algorithm/x"].clone() if plan.traits.peer_to_peer else None
        shapes = {name: list(rows.shape) for name, rows in unnest(held, "algorithm").items()}
        shared_buffers = {name: buffer.expand(k, *buffer.shape).clone() for name, buffer in request.buffers.items()}
        own_buffers = unnest(held, "buffer")

        local = self._local(request, shared_buffers | dict(own_buffers), unnest(held, "optimizer"))
        with self._blamed():
            reply = plan.algorithm.client(local, unnest(held, "algorithm"), request.message)
            self._check(reply, k, shapes)
        local.check_optimiser_was_used()

        uploads = {name: Moves.of(rows) for name, rows in {**reply.updates, **reply.increments}.items()}
        sent, residuals = request.transforms.at_client(uploads, reply.increments, unnest(held, "residual"), request)
        codec = request.transforms.codec
        item_bytes = plan.model.dtype.itemsize
        buffers = State(**shared_buffers) if allowed.buffers else State()
        result = ClientResult(
            round=request.round,
            block=request.block,
            updates={name: sent[name] for name in reply.updates},
            increments={name: sent[name] for name in reply.increments},
            scalars=State(**{name: values.reshape(k) for name, values in reply.scalars.items()}),
            weight=None if reply.weight is None else reply.weight.reshape(k),
            buffers=buffers,
            starts=starts,
            bytes_each=sum(codec.wire_bytes(m.width, item_bytes) for m in sent.values()) + size_in_bytes(buffers) // k,
            pending=nest(algorithm=reply.state, buffer=own_buffers, optimizer=local.moments, residual=residuals),
        )
        norms = next(iter(uploads.values())).norms() if uploads else None
        statistics = ClientStatistics(*local.totals(), norms, self._state_is_finite(result, k))
        if allowed.client_statistics:
            return replace(result, statistics=statistics), statistics
        _roll_back_non_finite(result.pending, before)
        return result, statistics

    def _local(self, request: FitRequest, buffers: dict[str, Tensor], moments: State) -> LocalUpdate:
        ids = [self.ids[client] for client in request.work.clients.tolist()]
        trainer = self.trainer.permitted(request.permit)
        return LocalUpdate(self.plan, trainer, request, buffers, moments, ids, self.min_rows)

    @torch.no_grad()
    def personalise(self, request: FitRequest, held: State, model: Model) -> Model:
        """What one client makes of its model before it is scored. The request's message is the server's state."""
        algorithm = self.plan.algorithm
        x = model.x[None]
        buffers = model.stacked_buffers(1)
        if algorithm.has_personalise:
            with blame(ModelError, f"{type(algorithm).__name__}.personalise failed"):
                x = algorithm.personalise(
                    self._local(request, buffers, State()), unnest(held, "algorithm"), request.message
                )
                if not isinstance(x, Tensor) or x.shape != (1, *model.x.shape):
                    raise ValueError(f"it should return weights of shape [k, {len(model.x)}]")
        if (tuning := self.plan.fine_tuning) is not None:
            work = request.work
            steps = self.trainer.steps_per_epoch(work) * tuning.epochs if tuning.epochs else np.full(1, tuning.steps)
            work = replace(work, lr=np.full(1, tuning.lr), steps=steps, keys=streams.derive(work.keys, "fine-tuning"))
            x = x + self._local(replace(request, work=work), buffers, State()).descend(x).dense()
        return Model(x[0], State(**{name: rows[0] for name, rows in buffers.items()}))

    def _state_is_finite(self, result: ClientResult, k: int) -> Bools:
        finite = finite_clients(self.plan.model.initial.buffers, unnest(result.pending, "buffer"), k)
        for rows in unnest(result.pending, "optimizer").values():
            finite &= np.isfinite(rows.reshape(k, -1).sum(1).cpu().numpy())
        if not result.uploads or self.plan.traits.own_models:
            for rows in unnest(result.pending, "algorithm").values():
                finite &= np.isfinite(rows.reshape(k, -1).square().sum(1).cpu().numpy())
        return finite

    def _check(self, reply: Reply, k: int, expected: dict[str, list[int]]) -> None:
        """The slips that are easy to make in a new algorithm, and that would otherwise broadcast."""
        traits = self.plan.traits
        allowed = self.plan.allowed
        if not isinstance(reply, Reply):
            raise TypeError(f"it should return a Reply, not a {type(reply).__name__}")
        if not isinstance(reply.state, Mapping) or not all(isinstance(rows, Tensor) for rows in reply.state.values()):
            raise TypeError("a Reply's first argument is the clients' state. Uploads go in updates={...}")
        if reply.increments and not traits.increments:
            raise ValueError("it uploads increments, so its traits() should return Traits(increments=True)")
        if not allowed.scalars and (reply.scalars or reply.weight is not None):
            raise ValueError(f"{allowed.table} covers only updates, so it may send no scalars or weight")
        if traits.peer_to_peer and [*reply.updates, *reply.increments] != ["dx"]:
            raise ValueError("a peer uploads the move of its own x as the update dx, and nothing else")
        names = [*reply.updates, *reply.increments, *reply.scalars, "share"]
        if len(set(names)) < len(names):
            raise ValueError(f"its uploads need names that differ from one another and from share: {names[:-1]}")
        for name, rows in {**reply.updates, **reply.increments}.items():
            if isinstance(rows, Tensor) and (rows.dim() != 2 or len(rows) != k):
                raise ValueError(f"{name} should have a row for each of {k} clients, not shape {list(rows.shape)}")
        if (found := {name: list(rows.shape) for name, rows in reply.state.items()}) != expected:
            raise ValueError(f"the reply's state has shapes {found}, but init_client implies {expected}")


def _copy_to_roll_back(held: State, request: FitRequest) -> dict[str, Tensor]:
    """Residuals that hold noise are left out, since taking that back would show in later uploads."""
    keeps_residuals = request.transforms.noise_multiplier is not None
    return {name: rows.clone() for name, rows in held.items() if not (keeps_residuals and name.startswith("residual/"))}


def _roll_back_non_finite(pending: State, before: dict[str, Tensor]) -> None:
    """A client that may not report that its state is not finite goes back to its old state by itself."""
    # An optimiser's state first appears in a client's first reply.
    before = {name: torch.zeros_like(rows) for name, rows in pending.items() if name.startswith("optimizer/")} | before
    restorable = {name: rows for name, rows in pending.items() if name in before}
    changes = [buffer_change(before[name], rows) for name, rows in restorable.items() if rows.is_floating_point()]
    if not changes:
        return
    finite = torch.stack([change.reshape(len(change), -1).square().sum(1) for change in changes]).isfinite().all(0)
    if not finite.all():
        for name, rows in restorable.items():
            rows[~finite] = before[name][~finite]
