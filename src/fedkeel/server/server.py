"""A federation in motion: the server's state, and the step from one round to the next."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fedkeel.attacks.attackers import Adversary
from fedkeel.client.runtime import Site
from fedkeel.client.store import ClientStore
from fedkeel.core.algorithm import Algorithm
from fedkeel.core.options import OptionError
from fedkeel.core.problem import Model, Problem
from fedkeel.core.state import State, nest, unnest
from fedkeel.core.transport import Engine
from fedkeel.errors import ModelError, blame
from fedkeel.privacy.mechanisms import Budget
from fedkeel.server.aggregators import EmptyRound
from fedkeel.server.divergence import Watch
from fedkeel.server.gossip import Mesh
from fedkeel.server.history import Roster
from fedkeel.server.log import Ledger, Uploads
from fedkeel.server.round import Exchange, Parties
from fedkeel.server.settings import RoundSettings

RUNAWAY_NORM = 1e12
_BY_CLIENT = ("_mean", "_std", "_worst", "worst_client")


@dataclass(frozen=True)
class Report:
    """One round's outcome. `divergence` says why the run cannot usefully go on, if it cannot."""

    metrics: dict[str, Any]
    ledger: Ledger
    uploads: Uploads
    converged: bool
    divergence: str | None


class Simulation:
    def __init__(
        self, problem: Problem, algorithm: Algorithm, settings: RoundSettings, engine: Engine, store: ClientStore
    ) -> None:
        self.problem, self.algorithm, self.engine, self.store = problem, algorithm, engine, store
        traits, self.roster = algorithm.traits(), Roster(problem, settings)
        self.budget = Budget(settings.privacy, settings, self.roster) if settings.privacy else None
        self.site = Site(problem, algorithm, settings, store, self.budget)
        self.adversary = Adversary(settings.attack, problem) if settings.attack and not traits.pooled else None
        scored = self.roster.included & ~(self.adversary.members if self.adversary else np.False_)
        if not scored.any():
            raise OptionError("clients.exclude", "leaves only attackers.")
        if not scored.all():
            problem.score_only(scored)
        mesh = Mesh(self.site, self.roster.present) if traits.peer_to_peer else None
        self._parties = Parties(self.site, self.roster, engine, self.adversary, mesh)
        self._memory = State()
        self.round = 0
        with blame(ModelError, f"{type(algorithm).__name__}.init failed"):
            self.server = self._checked(algorithm.init(problem.domain.project(problem.initial.x.clone())))
        self.buffers = State(**{n: b for n, b in problem.initial.buffers.items() if n not in self.site.own_buffers})
        self._watch = Watch(problem, self.roster, traits.peer_to_peer)
        self._largest_norm = RUNAWAY_NORM * max(1.0, float(problem.initial.x.norm()))

    def _checked(self, server: object) -> State:
        if not isinstance(server, State) or "x" not in server or server.x.shape != self.problem.initial.x.shape:
            raise TypeError(f"it should return a State whose x has shape [{self.problem.layout.size}], not {server}")
        return server

    @torch.no_grad()
    def step(self) -> Report:
        exchange = Exchange(self._parties, self.round + 1, self.buffers, self._memory)
        divergence = None
        with blame(ModelError, f"The server step of {type(self.algorithm).__name__} failed", spare=OSError):
            try:
                server = self._checked(self.algorithm.round(self.server, exchange))
            except EmptyRound:
                exchange.metrics["skipped"] = True
            else:
                divergence = self._take(server, exchange)
        self.round += 1
        ledger = exchange.ledger
        self.roster.record(ledger.work.clients, self.round, ledger.accepted, ledger.spoilt, ledger.agreement)
        self._tally(ledger)
        if self.budget is not None:
            # What became of each client is not covered, and neither would be a decision that rests on it.
            metrics = {"bytes_up": ledger.bytes_up, "bytes_down": ledger.bytes_down} | exchange.metrics
            metrics["epsilon"] = self.budget.spent(self.round)
            return Report(metrics, Ledger(ledger.work[:0]), [], exchange.has_converged, divergence)
        divergence = divergence or self._watch.divergence(ledger)
        return Report(self._metrics(exchange), ledger, exchange.uploads, exchange.has_converged, divergence)

    def _tally(self, ledger: Ledger) -> None:
        if self.adversary is None or self.budget is not None:
            return
        if (links := ledger.links) is not None:
            counted = links.decided & ~self.adversary.members[links.client]
            self.adversary.tally(links.peer[counted], ~links.accepted[counted])
        elif ledger.judged or ledger.spoilt.any():
            arrived = ledger.accepted | ledger.spoilt
            self.adversary.tally(ledger.work.clients[arrived], (ledger.spoilt | ledger.distrusted)[arrived])

    def scores(self, model: Model | Callable[[int], Model]) -> dict[str, Any]:
        scores = self.problem.score(model, self.engine.map)
        if self.budget is None:
            return scores | (self.adversary.scores() if self.adversary else {})
        withheld = self.problem.measures_training_rows
        kept = {key: value for key, value in scores.items() if key not in withheld and not key.endswith(_BY_CLIENT)}
        return kept | {"epsilon": self.budget.spent(self.round)}

    @property
    def can_go_on(self) -> bool:
        """Whether the privacy budget, if there is one, allows another round."""
        return self.budget is None or self.budget.allows(self.round + 1)

    def _take(self, server: State, exchange: Exchange) -> str | None:
        if not math.isfinite(norm := float(server.x.norm())):
            return "the server's step overflowed"
        server = server.replace(x=self.problem.domain.project(server.x))
        if self._parties.mesh is None:
            exchange.metrics["step_norm"] = float(torch.dist(server.x, self.server.x))
        self.server, self.buffers, self._memory = server, exchange.buffers, exchange.memory
        return f"the model's norm grew to {norm:.2g}" if norm > self._largest_norm else None

    def _metrics(self, exchange: Exchange) -> dict[str, Any]:
        ledger, pooled = exchange.ledger, self.algorithm.traits().pooled
        metrics: dict[str, Any] = {
            "bytes_up": 0 if pooled else ledger.bytes_up,
            "bytes_down": 0 if pooled else ledger.bytes_down,
            "clients": len(ledger.work),
            "accepted": int(ledger.accepted.sum()),
            "operator_calls": int(ledger.calls.sum()),
        }
        if ledger.judged:
            metrics["distrusted"] = int(ledger.distrusted.sum())
        if ledger.too_few.any():
            metrics["too_few"] = int(ledger.too_few.sum())
        if self.problem.has_loss:
            counted = ledger.accepted & ~ledger.distrusted
            rows = self.problem.rows[ledger.work.clients[counted]]
            metrics["train_loss"] = float(ledger.loss[counted] @ rows / rows.sum()) if len(rows) else None
        if ledger.spoilt.any():
            metrics["rejected"] = [self.problem.ids[client] for client in ledger.work.clients[ledger.spoilt]]
        if ledger.set_aside:
            metrics["set_aside"] = {self.problem.ids[client]: why for client, why in sorted(ledger.set_aside.items())}
        return metrics | exchange.metrics

    @property
    def has_one_model(self) -> bool:
        return not (self.algorithm.traits().own_models or self.site.own_buffers)

    @property
    def model(self) -> Model | Callable[[int], Model]:
        """The global model, or a function that gives each client's own."""
        if self.has_one_model:
            return Model(self.server.x, self.buffers)
        # An algorithm with one model may start its clients from a message that is not its server's state.
        fresh = nest(buffer=self.site.own_buffers)
        if self.algorithm.traits().own_models:
            fresh = self.site.fresh(self.server, self.site.context(self.round))

        def own(client: int) -> Model:
            held = self.store.load(np.array([client]), fresh, self.problem.device)
            x = held["algorithm/x"][0] if self.algorithm.traits().own_models else self.server.x
            return Model(x, self.buffers.replace(**{name: rows[0] for name, rows in unnest(held, "buffer").items()}))

        return own

    def snapshot(self) -> State:
        state = nest(
            server=self.server,
            buffer=self.buffers,
            memory=self._memory,
            roster=self.roster.snapshot(),
            store=self.store.snapshot(),
            budget=self.budget.snapshot() if self.budget else {},
            adversary=self.adversary.snapshot() if self.adversary else {},
        )
        return state.replace(
            round=torch.tensor(self.round), failing=torch.tensor(sorted(self._watch.failing), dtype=torch.int64)
        )

    def restore(self, saved: State) -> None:
        def placed(group: str, order: State) -> State:
            found = {**order, **unnest(saved, group)}
            return State(**{name: tensor.to(self.problem.device, copy=True) for name, tensor in found.items()})

        self.server, self.buffers = placed("server", self.server), placed("buffer", self.buffers)
        self.round, self._watch.failing = int(saved["round"]), set(saved["failing"].tolist())
        self._memory = placed("memory", State())
        for name, part in (("budget", self.budget), ("adversary", self.adversary)):
            if part is not None:
                part.restore(unnest(saved, name))
        self.roster.restore(unnest(saved, "roster"))
        self.store.restore(unnest(saved, "store"))
