"""The server: its state, and the step from one round to the next. It needs no data and no client object."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from fedkeel.attacks.attackers import Attackers
from fedkeel.core import streams
from fedkeel.core.allocation import new_empty
from fedkeel.core.buffered_algorithm import BufferedAlgorithm
from fedkeel.core.discovery import discover
from fedkeel.core.evaluation import Evaluation
from fedkeel.core.messages import FitRequest
from fedkeel.core.model import Model, Models
from fedkeel.core.options import incompatible
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.problem import Participants
from fedkeel.core.state import State, nest, unnest
from fedkeel.core.transform import Pipeline
from fedkeel.core.transport import Transport
from fedkeel.errors import ModelError, blame
from fedkeel.sampling.own import OwnSampler
from fedkeel.sampling.sampler import Sampler
from fedkeel.server.aggregators import Aggregator, EmptyRound, MeanAggregator, RobustAggregator
from fedkeel.server.assignment import Assigner
from fedkeel.server.divergence import DivergenceMonitor
from fedkeel.server.gossip import Topology
from fedkeel.server.history import ClientHistory
from fedkeel.server.log import FirstUploads, RoundLog
from fedkeel.server.parts import Accountant, RoundParts
from fedkeel.server.public_rows import PublicRows
from fedkeel.server.round import ServerRound
from fedkeel.server.scheduler import Scheduler
from fedkeel.server.settings import RoundSettings
from fedkeel.server.time.buffered import Buffered, BufferedMean
from fedkeel.server.time.synchronous import Synchronous

RUNAWAY_NORM = 1e12
OVERFLOW = "the server's step overflowed"
_PERSONALISED_BYTES_KEPT = 128 << 20


@dataclass(frozen=True)
class RoundResult:
    """What may be recorded of a round. `divergence` says why the run cannot usefully go on, if it cannot."""

    metrics: dict[str, Any]
    log: RoundLog
    first_uploads: FirstUploads
    converged: bool
    divergence: str | None


class Server:
    """Runs an algorithm's rounds over a transport. It holds no data and trains nothing itself.

    Attributes:
        round: How many rounds have been run.
        state: The algorithm's, with the global model as `x`.
    """

    def __init__(
        self,
        clients: Participants,
        plan: TrainingPlan,
        settings: RoundSettings,
        transport: Transport,
        public_rows: PublicRows | None = None,
    ) -> None:
        self.public_rows = public_rows
        self.clients = clients
        self.plan = plan
        self.settings = settings
        self.transport = transport
        self.history = ClientHistory(clients, settings.clients)
        self.assigner = Assigner(self.history, settings)
        self.parts = self._with_plugins(self.usual_parts())
        self.attackers = Attackers(settings.attack, clients, plan.model) if settings.attack else None
        self.topology = Topology(settings.graph, self.history, plan) if plan.traits.peer_to_peer else None
        self._monitor = DivergenceMonitor(self.history, plan)

        model = plan.model
        algorithm = plan.algorithm
        self.round = 0
        with blame(ModelError, f"{type(algorithm).__name__}.init failed"):
            self.state = self._checked(algorithm.init(model.domain.project(model.initial.x.clone())))
        self.buffers = plan.server_buffers
        self.aggregator_memory = State()
        self.scheduler = transport.scheduler(self) or self._scheduler()
        self._largest_norm = RUNAWAY_NORM * max(1.0, float(model.initial.x.norm()))

    def usual_parts(self) -> RoundParts:
        """Those that the experiment's own tables choose, before any plugin has had its say."""
        settings = self.settings
        own = settings.sampler and partial(OwnSampler, plug_in=settings.sampler)
        sampler = own or self.transport.sampler or discover("fedkeel.sampling", Sampler)[settings.clients.sampling]
        aggregator: Aggregator = MeanAggregator()
        if (rule := settings.rule) is not None:
            aggregator = RobustAggregator(rule, by_own_weights=rule.name == self.plan.traits.aggregator)
        if isinstance(self.plan.algorithm, BufferedAlgorithm):
            aggregator = BufferedMean()
        return RoundParts(
            sampler(self.history, settings.clients.asked(len(self.history.present)), settings.seed),
            settings.updates.pipeline(),
            aggregator,
            Accountant(),
        )

    def _scheduler(self) -> Scheduler:
        if isinstance(algorithm := self.plan.algorithm, BufferedAlgorithm):
            return Buffered(self, algorithm.buffer)
        return Synchronous(self) if self.settings.clients.timing_keys() else Scheduler(self)

    def _with_plugins(self, parts: RoundParts) -> RoundParts:
        """Two plugins may not replace the same part, since the first one's would be lost without a word."""
        replaced_by: dict[str, str] = {}
        for plugin in self.settings.plugins:
            before = parts
            parts = plugin.plug_in(parts, self)
            for part in ("sampler", "aggregator", "accountant"):
                if getattr(parts, part) is getattr(before, part):
                    continue
                if part in replaced_by:
                    raise incompatible(plugin.name, replaced_by[part], f"each replaces the {part}")
                replaced_by[part] = plugin.name
        return parts

    def _checked(self, state: object) -> State:
        model = self.plan.model
        if not isinstance(state, State) or "x" not in state or state.x.shape != model.initial.x.shape:
            raise TypeError(f"it should return a State whose x has shape [{model.layout.size}], not {state}")
        return state

    @property
    def can_go_on(self) -> bool:
        return self.parts.accountant.allows(self.round + 1)

    @torch.no_grad()
    def step(self) -> RoundResult:
        """Run one round."""
        algorithm = self.plan.algorithm
        cohort = ServerRound(self)
        divergence = None
        with blame(ModelError, f"The server step of {type(algorithm).__name__} failed", spare=OSError):
            try:
                state = self._checked(self.settings.momentum.round(algorithm, self.state, cohort))
            except EmptyRound:
                cohort.metrics["skipped"] = True
            else:
                divergence = self._advance(state, cohort)
        self.round += 1
        log = cohort.log
        self.history.record(log)

        metrics: dict[str, Any] = {"bytes_up": log.bytes_up, "bytes_down": log.bytes_down}
        if self.plan.traits.pooled:
            metrics = dict.fromkeys(metrics, 0)
        if self.plan.allowed.client_statistics:
            metrics |= log.metrics(self.plan.model.has_loss)
            divergence = divergence or self._monitor.divergence(log)
            if self.attackers is not None:
                self.attackers.count_decisions(*log.decisions(self.attackers.members))
        else:
            log = RoundLog(log.round, self.clients, log.work[:0])
            cohort.first_uploads = []
        metrics |= self.scheduler.metrics(log) | cohort.metrics | self.parts.accountant.spent(self.round)
        return RoundResult(metrics, log, cohort.first_uploads, cohort.has_converged, divergence)

    def _advance(self, state: State, cohort: ServerRound) -> str | None:
        """Take over the round's results, unless they overflowed. Returns the sign of divergence, if there is one."""
        if not math.isfinite(norm := float(state.x.norm())):
            return OVERFLOW
        state = state.replace(x=self.plan.model.domain.project(state.x))
        if self.topology is None:
            step = torch.sub(state.x, self.state.x, out=new_empty(state.x, state.x.shape))
            cohort.metrics["step_norm"] = float(step.norm())
        self.state = state
        self.buffers = cohort.buffers
        self.aggregator_memory = cohort.aggregator_memory
        return f"the model's norm grew to {norm:.2g}" if norm > self._largest_norm else None

    @property
    def models(self) -> Models:
        plan = self.plan
        shared = Model(self.state.x, self.buffers)
        if plan.has_one_model:
            return Models(shared)
        # An algorithm with one model may start its clients from a message that is not its server's state.
        reads_state = plan.traits.own_models or plan.algorithm.has_personalise
        fresh = plan.new_client_state(self.state, self.round) if reads_state else nest(buffer=plan.client_buffers)
        round = max(1, self.round)
        message = self.state if plan.algorithm.has_personalise else State()

        def request(client: int) -> FitRequest:
            work, _ = self.assigner.assign(np.array([client]), round)
            work = replace(work, keys=streams.derive(work.keys, "personalise"))
            return FitRequest(round, 0, work, self.clients.keys[work.clients], message, State(), Pipeline())

        def own(client: int) -> Model:
            block = self.transport.store.load(np.array([client]), fresh, plan.model.device)
            model = plan.client_model(shared, State(**{name: rows[0] for name, rows in block.items()}))
            return self.transport.personalise(request(client), block, model) if plan.personalises else model

        beside = Model(shared.x, plan.client_buffers.replace(**shared.buffers)) if plan.has_global_model else None
        if not plan.personalises:
            return Models(None, own, beside)
        # Each set of rows that is scored asks for a client's model again.
        kept = lru_cache(_PERSONALISED_BYTES_KEPT // shared.x.nbytes)
        return Models(None, kept(own), beside, request)

    def evaluate(self, models: Models) -> Evaluation:
        """Only the scores that may be recorded."""
        found = self.transport.evaluate(models)
        allowed = self.plan.allowed
        own = self.settings.own_scores
        scores = allowed.recorded(found.scores | (self.attackers.scores() if self.attackers else {}), own)
        if models.beside is not None:
            beside = allowed.recorded(self.transport.evaluate(Models(models.beside)).scores, own)
            scores |= {f"global_{name}": value for name, value in beside.items()}
        by_client = found.by_client if allowed.single_clients else {}
        return Evaluation(scores | self.parts.accountant.spent(self.round), by_client=by_client)

    def snapshot(self) -> State:
        state = nest(
            state=self.state,
            buffer=self.buffers,
            memory=self.aggregator_memory,
            history=self.history.snapshot(),
            store=self.transport.store.snapshot(),
            accountant=self.parts.accountant.snapshot(),
            scheduler=self.scheduler.snapshot(),
            attackers=self.attackers.snapshot() if self.attackers else {},
        )
        failing = torch.tensor(sorted(self._monitor.failing), dtype=torch.int64)
        return state.replace(round=torch.tensor(self.round), failing=failing)

    def restore(self, saved: State) -> None:
        def placed(group: str, order: State) -> State:
            found = {**order, **unnest(saved, group)}
            return State(**{name: tensor.to(self.plan.model.device, copy=True) for name, tensor in found.items()})

        self.round = int(saved["round"])
        self.state = placed("state", self.state)
        self.buffers = placed("buffer", self.buffers)
        self.aggregator_memory = placed("memory", State())
        self._monitor.failing = set(saved["failing"].tolist())
        self.parts.accountant.restore(unnest(saved, "accountant"))
        if self.attackers is not None:
            self.attackers.restore(unnest(saved, "attackers"))
        self.scheduler.restore(unnest(saved, "scheduler"))
        self.history.restore(unnest(saved, "history"))
        self.transport.store.restore(unnest(saved, "store"))
