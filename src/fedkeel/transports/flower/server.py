"""The server's step from models that have already arrived, by the code that a simulation uses."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fedkeel.aggregation import mean
from fedkeel.config.experiment import Experiment
from fedkeel.core import streams
from fedkeel.core.algorithm import Cohort, Context
from fedkeel.core.arrays import Ints, Keys
from fedkeel.core.layout import Layout
from fedkeel.core.moves import Moves
from fedkeel.core.problem import Model, Problem, Work
from fedkeel.core.state import State
from fedkeel.core.transport import Delivery
from fedkeel.server.aggregators import EmptyRound, Pool, cosines
from fedkeel.server.collector import Arrival
from fedkeel.server.log import Ledger, Uploads
from fedkeel.transports.flower.arrays import Arrays, Form


@dataclass
class Nodes:
    """The nodes that have been asked so far. It is all that rules and records need of a `Problem`."""

    layout: Layout
    ids: list[str] = field(default_factory=list)
    rows: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    keys: Keys = field(default_factory=lambda: np.zeros(0, np.uint64))
    device = torch.device("cpu")

    @property
    def as_problem(self) -> Problem:
        return cast(Problem, self)

    def positions(self, nodes: list[str]) -> Ints:
        new = sorted(set(nodes) - set(self.ids))
        self.ids += new
        self.rows = np.pad(self.rows, (0, len(new)))
        self.keys = np.concatenate([self.keys, np.array([streams.text_key(node) for node in new], np.uint64)])
        place = {node: position for position, node in enumerate(self.ids)}
        return np.array([place[node] for node in nodes], np.int64)


@dataclass(frozen=True)
class Trained:
    """What one node sent back, in the model's form."""

    node: str
    arrays: Arrays
    examples: float
    loss: float | None


class Round(Cohort):
    """The cohort that an algorithm calls, for replies that have all arrived.

    Attributes:
        result: The next arrays, unless the round was skipped.
        overflowed: Whether that was because the step left the model's number range.
    """

    def __init__(self, server: "Server", number: int, sent: Model, nodes: list[str], local_lr: float) -> None:
        self._server, self._settings, self._sent, self.nodes = server, server.experiment.round_settings, sent, nodes
        where = server.form.layout, sent.x.dtype, sent.x.device
        self.context = Context(number, self._settings.seed, *where, self._settings.horizon)
        clients, n = server.nodes.positions(nodes), len(nodes)
        self.ledger = Ledger(Work(clients, np.full(n, local_lr), np.zeros(n, np.int64), np.zeros(n, np.uint64)))
        self._place, self._examples = {node: place for place, node in enumerate(nodes)}, np.zeros(n)
        self._arrivals: list[Arrival] = []
        self.uploads: Uploads = []
        self.metrics: dict[str, Any] = {}
        self.buffers, self.memory = sent.buffers, server.memory
        self.result: Arrays | None = None
        self.overflowed = False

    def admit(self, trained: Trained) -> None:
        model, sent, at = self._server.form.model(trained.arrays), self._sent, np.array([self._place[trained.node]])
        moves = Moves.of((model.x - sent.x)[None])
        changes = [
            mean.buffer_change(sent.buffers[n], b).mul_(0).sum()
            for n, b in model.buffers.items()
            if mean.is_averaged(b)
        ]
        finite = all(bool(value.isfinite()) for value in (moves.norms(), *changes))
        unknown = np.zeros(1, np.int64)
        delivery = Delivery(
            round=self.context.round,
            block=int(at[0]),
            # These clients do not clip, so the server does it for them.
            updates={"dx": self._settings.uplink.send_update(moves, None, sent.x.itemsize).moves},
            increments={},
            scalars=State(),
            weight=None,
            buffers=State(**{name: buffer[None] for name, buffer in model.buffers.items()}),
            loss=None if trained.loss is None else torch.tensor([trained.loss], dtype=torch.float64),
            steps=unknown,
            calls=unknown,
            starts=None,
            sent_norms=moves.norms(),
            bytes_each=0,
            pending=State(),
        )
        self.ledger.enter(at, delivery, np.array([finite]))
        self._server.nodes.rows[self.ledger.work.clients[at]] = round(trained.examples)
        if finite:
            self._examples[at] = trained.examples
            self._arrivals.append(Arrival(at, delivery, lambda: None))

    def aggregate(self, message: State, *, download: Tensor | None = None) -> State:
        if not self._arrivals:
            raise EmptyRound
        weights = self._examples if self._settings.clients.weighting == "size" else np.sign(self._examples)
        pool = Pool(self.context, self.ledger, weights / weights.sum(), weights / weights.sum(), self.buffers)
        if (rule := self._settings.rule) is None:
            pooled = pool.mean(map(pool.sums, self._arrivals))
        else:
            problem = self._server.nodes.as_problem
            pooled, self.memory = pool.by_rule(self._arrivals, rule, self.memory, message.x, problem, False, map)
        self.buffers, self.uploads = self.buffers.replace(**pooled.buffers), pooled.firsts
        self.note(update_norm=pooled.updates["dx"].norm())
        cosines(pooled.firsts, pooled.updates["dx"], self.ledger, self.ledger.weight, map)
        return State(**pooled.updates)

    def scheduled(self, lr: float) -> float:
        self.note(server_lr=(rate := lr * self._settings.schedule.factor(self.context.round, self.context.horizon)))
        return rate

    def note(self, **metrics: float | Tensor) -> None:
        self.metrics.update({name: float(value) for name, value in metrics.items()})

    def gossip(self, message: State) -> None:
        raise TypeError("a Flower app's clients do not gossip")

    def converged(self) -> None:
        raise TypeError("Flower runs all the rounds that it was asked for")

    def nodes_where(self, chosen: Iterable[Any]) -> list[str]:
        return [node for node, is_chosen in zip(self.nodes, chosen, strict=True) if is_chosen]


class Server:
    """The optimiser's and the rule's state. The model is whatever Flower sends out, which its caller may change."""

    def __init__(self, experiment: Experiment, form: Form, initial: Arrays) -> None:
        self.experiment, self.form, self.nodes = experiment, form, Nodes(form.layout)
        self._state, self.memory = experiment.algorithm.init(form.model(initial).x), State()

    @torch.no_grad()
    def step(self, number: int, arrays: Arrays, nodes: list[str], local_lr: float, replies: Iterable[Trained]) -> Round:
        sent = self.form.model(arrays)
        round = Round(self, number, sent, nodes, local_lr)
        for trained in replies:
            round.admit(trained)
        try:
            state = self.experiment.algorithm.round(self._state.replace(x=sent.x), round)
        except EmptyRound:
            round.metrics["skipped"] = True
            return round
        stepped = self.form.named(Model(state.x, round.buffers))
        if _all_finite(state) and all(np.isfinite(stepped[name]).all() for name in self.form.layout.names):
            self._state, self.memory, round.result = state, round.memory, stepped
            round.note(step_norm=torch.dist(state.x, sent.x))
        else:
            round.metrics["skipped"] = round.overflowed = True
        return round


def _all_finite(state: Mapping[str, Tensor]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in state.values())
