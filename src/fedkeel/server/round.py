"""The server's side of one round, as its algorithm sees it."""

import itertools
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.algorithm import Accepted, Cohort
from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.batch import BatchFunction
from fedkeel.core.model import Model
from fedkeel.core.options import OptionError
from fedkeel.core.state import State, size_in_bytes
from fedkeel.core.training import Work
from fedkeel.server.aggregators import EmptyRound
from fedkeel.server.collector import Collector, ValidReplies
from fedkeel.server.log import FirstUploads

if TYPE_CHECKING:
    from fedkeel.server.server import Server


class ServerRound(Cohort):
    """One round. Making one samples the cohort.

    It commits the clients' new state. The server's own changes only afterwards, in `Server.step`.

    Attributes:
        buffers: The global buffers: as sent, and after `aggregate` as combined. So too `aggregator_memory`.
    """

    def __init__(self, server: "Server") -> None:
        number = server.round + 1
        self._server = server
        self._allowed = server.plan.allowed
        self.context = server.plan.context(number)
        self.log = server.scheduler.begin(number)
        self.buffers = server.buffers
        self.aggregator_memory = server.aggregator_memory
        self.first_uploads: FirstUploads = []
        self.metrics: dict[str, Any] = {}
        self.has_momentum = server.settings.momentum.is_on
        self.has_converged = False
        self._has_sent = False
        self._valid: list[ValidReplies] | None = None
        self._public_batches = itertools.count()

    @cached_property
    def _shown(self) -> Work:
        """The whole population, if the algorithm may not learn who was sampled."""
        if self._allowed.cohort:
            return self.log.work
        return self._server.assigner.assign(self._server.history.present, self.context.round)[0]

    @cached_property
    def lr(self) -> Tensor:  # type: ignore[override]
        self._check_allowed("lr", self._server.settings.rates_follow_rows, "Choose groups by their ids.")
        return self._tensor(self._shown.lr)

    @cached_property
    def steps(self) -> Tensor:  # type: ignore[override]
        self._check_allowed("steps", self._server.settings.steps_follow_rows, "Set local.steps, and group by ids.")
        return self._tensor(self._shown.steps)

    @cached_property
    def effective_steps(self) -> Tensor:  # type: ignore[override]
        return self._server.plan.step_rule.effective_steps(self.steps)

    @cached_property
    def last_round(self) -> Tensor:  # type: ignore[override]
        if not (self._allowed.cohort or self._server.parts.sampler.takes_everyone):
            complaint = "hides who was sampled, so the algorithm cannot read cohort.last_round."
            raise OptionError(self._allowed.table, complaint)
        return torch.from_numpy(self._server.history.last_round[self._shown.clients])

    def _check_allowed(self, name: str, follows_rows: bool, remedy: str) -> None:
        if follows_rows and not (self._allowed.data_statistics or self._allowed.row_counts):
            complaint = f"does not cover cohort.{name}, which follows the clients' rows. {remedy}"
            raise OptionError(self._allowed.table, complaint)

    def _tensor(self, values: Floats | Ints | float) -> Tensor:
        return torch.from_numpy(np.array(values, np.float64)).to(self.context.device, self.context.dtype)

    def scheduled(self, lr: float) -> float:
        factor = self._server.settings.schedule.factor(self.context.round, self.context.horizon)
        self.metrics["server_lr"] = lr * factor
        return lr * factor

    def note(self, **metrics: float | Tensor) -> None:
        self.metrics |= {name: float(value) for name, value in metrics.items()}

    def converged(self) -> None:
        self.has_converged = True

    def _collector(self, message: State, bytes_down: Floats) -> Collector:
        if self._has_sent:
            raise RuntimeError("a round may call cohort.aggregate or cohort.gossip only once")
        self._has_sent = True
        return self._server.scheduler.collector(self.log, message, bytes_down)

    def gossip(self, message: State) -> None:
        collector = self._collector(message, np.zeros(len(self.log.work)))
        if (topology := self._server.topology) is None:
            raise RuntimeError("it gossips, so its traits() should return Traits(own_models=True, peer_to_peer=True)")
        if not (blocks := collector.collect_all()):
            raise EmptyRound
        self.first_uploads = [(replies.positions, replies.result.updates["dx"]) for replies in blocks]
        self.metrics |= topology.relay(blocks, self.log, self._server.transport)

    def aggregate(self, message: State, *, download: Tensor | None = None) -> State:
        server = self._server
        log = self.log
        sent = np.full(len(log.work), float(message_bytes(message)))
        if download is not None:
            sent = download.cpu().double().numpy() * self.context.dtype.itemsize
        sent += size_in_bytes(self.buffers)
        collector = self._collector(message, sent)
        log.bytes_down = int(sent.sum())

        total = server.parts.aggregator.aggregate(collector, server.scheduler.weights(log))
        self.buffers = self.buffers.replace(**total.buffers)
        self.aggregator_memory = total.memory
        self._valid = collector.valid
        self.first_uploads = total.first_uploads
        shares = server.history.shares[log.work.clients]
        if (first := next(iter((total.updates | total.increments).values()), None)) is not None:
            self.metrics["update_norm"] = float(first.norm())
            log.enter_cosines(total.first_uploads, first, log.weight if total.updates else shares, server.transport.map)
        # Where the replies may not be counted, their expected number stands in.
        expected = server.parts.sampler.size / len(server.history.present)
        replied = shares[log.accepted].sum() if total.share is None else total.share
        share = replied if self._allowed.client_statistics or self._allowed.row_counts else expected
        return State(**total.updates, **total.increments, **total.scalars, share=self._tensor(share))

    def accepted(self) -> list[Accepted]:
        self._server.plan.traits.require("replies", "cohort.accepted")
        if self._valid is None:
            raise RuntimeError("cohort.accepted has replies only after cohort.aggregate")
        clients = self._server.clients
        found = {}
        for replies in self._valid:
            result = replies.result
            uploads = {name: moves.dense() for name, moves in result.uploads.items()} | dict(result.scalars)
            for row, position in enumerate(replies.positions):
                client = self.log.work.clients[position]
                own = [State(**{name: rows[row] for name, rows in part.items()}) for part in (uploads, result.buffers)]
                found[clients.keys[client]] = Accepted(clients.ids[client], float(self.log.weight[position]), *own)
        # In an order that depends neither on when they came nor on how the clients are listed.
        return [found[key] for key in sorted(found)]

    def public_gradient(self, x: Tensor, loss: BatchFunction, batch_size: int) -> Tensor:
        plan = self._server.plan
        plan.traits.require("public rows", "cohort.public_gradient")
        assert plan.model.access is not None and self._server.public_rows is not None
        key = streams.key(plan.seed, "public rows", self.context.round, next(self._public_batches))
        inputs = self._server.public_rows.batch(batch_size, key)
        return plan.model.access.gradient(loss, Model(x.detach(), self.buffers), inputs, key)


def message_bytes(message: State) -> int:
    """Single numbers, such as a learning rate, travel with the framing, which is not counted in either direction."""
    return sum(tensor.nbytes for tensor in message.values() if tensor.dim())
