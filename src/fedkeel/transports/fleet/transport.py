"""The transport to real devices: it sets the run up on the server's own rows, and gives the round their replies."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.config.experiment import Experiment
from fedkeel.core.allocation import Recycler
from fedkeel.core.arrays import Ints
from fedkeel.core.buffered_algorithm import BufferedAlgorithm
from fedkeel.core.evaluation import Evaluation, Evaluator
from fedkeel.core.messages import ClientResult, FitRequest
from fedkeel.core.model import Model, Models
from fedkeel.core.options import Options
from fedkeel.core.phrases import counted
from fedkeel.core.problem import Problem, ProblemInfo
from fedkeel.core.training import Work
from fedkeel.core.transport import Out, Transport
from fedkeel.core.workers import Map, WorkerPool
from fedkeel.factory.memory import MemoryNeed, refuse_excess
from fedkeel.factory.setup import Setup, set_up
from fedkeel.metrics.equilibrium import Equilibrium
from fedkeel.metrics.final.scores import FinalScores
from fedkeel.metrics.held_out import HELD_OUT
from fedkeel.metrics.solutions import Distance
from fedkeel.server.client_settings import Clients
from fedkeel.server.scheduler import Scheduler
from fedkeel.server.server import Server
from fedkeel.transports.devices.transport import exchange_for
from fedkeel.transports.fleet.dispatcher import Dispatcher, Quotas
from fedkeel.transports.fleet.roster import Roster
from fedkeel.transports.fleet.scheduler import RealTime, WhoeverComes
from fedkeel.transports.fleet.settings import FleetSettings, enough_replies
from fedkeel.transports.local import LocalSettings

_NUMBERS_IN_A_BLOCK = 1 << 20


def _quotas(experiment: Experiment, settings: FleetSettings) -> Quotas:
    rule = experiment.round_settings.rule
    return Quotas(
        places=experiment.clients.asked(settings.most_devices) or 0,
        enough=enough_replies(experiment),
        quorum=max(settings.quorum or 1, rule.fewest_replies() if rule else 1),
        deadline=settings.deadline,
        is_buffered=isinstance(experiment.algorithm, BufferedAlgorithm),
    )


class FleetTransport(Transport):
    """The replies have come by the time that the round asks for them, since the scheduler has waited.

    Args:
        own: The problem on the server's own rows, whose held-out ones are scored.
        on_open: Called whenever a round opens.
    """

    sampler = WhoeverComes

    def __init__(
        self, setup: Setup[ProblemInfo], own: Problem, roster: Roster, map_: Map, on_open: Callable[[], None]
    ) -> None:
        assert isinstance(setup.experiment.engine, FleetSettings)
        self.map = map_
        self.exchange = exchange_for(own, setup.plan, setup.predictor)
        self._settings = setup.experiment.engine
        self._roster = roster
        self._evaluator = _on_held_out_rows(own)
        self._quotas = _quotas(setup.experiment, self._settings)
        self.stacks_updates = setup.experiment.round_settings.rule is not None
        self.dispatcher = Dispatcher(self.exchange, roster, self._quotas, on_open)
        replies = self._quotas.enough + (self._quotas.places if self._quotas.is_buffered else 0)
        size = 2 * replies * self.exchange.plan.largest_reply
        need = MemoryNeed(f"{replies:,} replies, as they came and as tensors", size, "lower clients.per_round")
        refuse_excess(setup.experiment, [need], own.model.device)
        self._memory = Recycler()
        # Taking new pages from the system is slower than all that a round does with them, so that is done now.
        self._room_for_a_round().zero_()

    def _room_for_a_round(self) -> Tensor:
        return self._memory.empty((self._quotas.enough, self.exchange.plan.parameters), torch.float32)

    def scheduler(self, server: Server) -> Scheduler:
        self._rounds = RealTime(
            server, self.exchange, self._roster, self.dispatcher, self._quotas, self._settings.most_rows
        )
        return self._rounds

    def facts(self) -> dict[str, Any]:
        return {"clients": len(self._roster)}

    def blocks(self, work: Work, dense_rows: bool) -> list[Ints]:
        """For the mean, blocks that stay in the cache."""
        rows = len(work) if self.stacks_updates else math.ceil(_NUMBERS_IN_A_BLOCK / self.exchange.plan.parameters)
        return np.split(np.arange(len(work)), range(rows, len(work), rows))

    def fit(self, requests: list[FitRequest], receive: Callable[[ClientResult], Out]) -> Iterator[Out]:
        sizes = [len(request.work) for request in requests]
        parts = self._room_for_a_round()[: sum(sizes)].split(sizes)
        return self.map(lambda block: receive(self._result(*block)), zip(requests, parts, strict=True))

    def _result(self, fit: FitRequest, rows: Tensor) -> ClientResult:
        """The replies' bytes are let go once they are in `rows`."""
        visits = [self._rounds.replied.pop(client) for client in fit.work.clients.tolist()]
        replies = [visit.reply for visit in visits if visit.reply is not None]
        np.stack([reply.residual for reply in replies], out=rows.numpy())
        return self.exchange.results(fit, [visit.request for visit in visits], replies, rows)

    def evaluate(self, models: Models) -> Evaluation:
        found = self._evaluator.evaluate(models, self.map)
        # The server's rows are dealt to clients only because a set-up needs some.
        made_up = {f"{key}_{part}" for key in found.by_client for part in ("mean", "std", "worst")}
        made_up |= {f"{name}_worst_client" for name in HELD_OUT}
        return Evaluation({key: value for key, value in found.scores.items() if key not in made_up})

    def final_scores(self, models: Models) -> FinalScores | None:
        if (held_out := self._evaluator.held_out(models, self.map)) is None:
            return None
        found = held_out.final_scores()
        found.scores.pop("by_site", None)
        return found

    def finish(self, models: Models) -> tuple[dict[int, Model] | None, list[str]]:
        self.dispatcher.shut()
        self._rounds.count_only_known()
        settings = self._settings
        warnings = []
        if refusals := self.dispatcher.turned_away:
            warnings.append(
                f"New devices were turned away {counted(refusals, 'time')}, since the run had met "
                f"{settings.most_devices:,}. Raise engine.most_devices."
            )
        if capped := len(self._rounds.capped):
            warnings.append(
                f"{counted(capped, 'device')} reported more rows than engine.most_rows, and counted as having "
                f"{settings.most_rows:,}."
            )
        return None, warnings


def _on_held_out_rows(own: Problem) -> Evaluator:
    """Without the distance to the optimum of the server's training rows, on which nobody trains."""
    metrics = own.evaluator.metrics if isinstance(own.evaluator, Evaluator) else [own.evaluator]
    flat = [part for each in metrics for part in (each.metrics if isinstance(each, Evaluator) else [each])]
    return Evaluator([metric for metric in flat if not isinstance(metric, Distance | Equilibrium)])


@contextmanager
def serve(experiment: Experiment, on_open: Callable[[], None]) -> Iterator[tuple[Setup[Any], FleetTransport]]:
    """`[data]` is read as a simulation would, so that both have the same preprocessing, plan and first model."""
    settings = experiment.engine
    assert isinstance(settings, FleetSettings)
    cpu = torch.device("cpu")
    clients = experiment.clients
    named = [*clients.exclude, *(each for group in clients.groups for each in group.ids or ())]
    roster = Roster(settings.most_devices, map(str, named))
    here = LocalSettings(kernel="loop", memory_mb=settings.memory_mb)
    with WorkerPool(settings.workers, cpu) as pool:
        # Cohorts and aggregators are about the devices, and might be refused for these few clients.
        own = set_up(replace(experiment, engine=here, clients=Clients(), aggregator=Options()), cpu)
        problem = ProblemInfo(
            clients=roster.clients,
            model=own.problem.model,
            kernel="device: each visit ran in the device runtime, on its device",
            fingerprint=lambda: own.problem.fingerprint() | {"engine": settings.name},
        )
        # No device's state is here, so the estimate of the run's memory is to count none.
        settled = replace(experiment, data=own.experiment.data, model=own.experiment.model)
        settled = replace(settled, engine=replace(settings, state_memory_mb=0))
        setup = Setup(settled, problem, own.predictor, own.remarks, faults=own.faults)
        yield setup, FleetTransport(setup, own.problem, roster, pool.map, on_open)
