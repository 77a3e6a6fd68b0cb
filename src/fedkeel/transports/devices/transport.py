"""Simulated devices: each visit runs in the C runtime in this process, from a request's bytes to a reply's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.algorithms.lippax_adaptive import LippaxAdaptive
from fedkeel.core import streams
from fedkeel.core.arrays import Ints
from fedkeel.core.messages import ClientResult, FitRequest
from fedkeel.core.plan import TrainingPlan
from fedkeel.core.problem import Problem
from fedkeel.core.state import State, nest
from fedkeel.core.training import Work
from fedkeel.core.transport import Out, StateStore, Transport
from fedkeel.core.workers import WorkerPool
from fedkeel.data.examples import TensorExamples
from fedkeel.errors import DataError, ModelError
from fedkeel.ondevice import library
from fedkeel.prediction.predictor import Predictor
from fedkeel.problems.row_trainer import RowTrainer
from fedkeel.server.collector import Collector
from fedkeel.server.log import RoundLog
from fedkeel.server.server import Server
from fedkeel.transports.devices import format
from fedkeel.transports.devices.exchange import Exchange
from fedkeel.transports.devices.format import Ask, Method, Request
from fedkeel.transports.devices.planning import plan_for, targets_for
from fedkeel.transports.devices.rows import row_form
from fedkeel.transports.local import LocalTransport


def exchange_for(problem: Problem, plan: TrainingPlan, predictor: Predictor | None) -> Exchange:
    """It refuses a model or rows that devices cannot train as the simulation does."""
    if (supervised := problem.supervised) is None or predictor is None:
        raise ModelError("The device runtime trains a model on rows, and this run has none.")
    if supervised.train.examples.random:
        raise DataError("The device runtime cannot augment rows. Remove data.augment, or the Dataset's random changes.")
    planned = plan_for(supervised.network, plan.step_rule.batch_size, row_form(predictor))
    return Exchange(planned, plan, streams.key(plan.seed, "device run"))


def _entropy(fit: FitRequest, request: Request) -> bytes:
    """From the run's hidden randomness, so that a round that is run again releases nothing new."""
    if not request.noise:
        return b""
    noising: Any = next(each for each in fit.transforms.transforms if each.noise_multiplier)
    entropy: bytes = noising.randomness.generator("device entropy", fit.round, request.key).bytes(library.ENTROPY_BYTES)
    return entropy


class DeviceTransport(LocalTransport):
    """Scoring stays in PyTorch. The store keeps the devices' state in the form that the other engines do."""

    def __init__(
        self, problem: Problem, plan: TrainingPlan, predictor: Predictor | None, store: StateStore, pool: WorkerPool
    ) -> None:
        super().__init__(problem, plan, store, pool)
        self.exchange = exchange_for(problem, plan, predictor)
        self._peak_bytes = 0

    def start(self, server: Server) -> None:
        """The block does not depend on the rows or the round, so its largest size is known now."""
        work, _ = server.assigner.assign(server.history.present[:1], 1)
        message = State(x=server.state.x, last_step=server.state.x)
        fit = Collector(server, RoundLog(1, server.clients, work), message).example()
        request = self.exchange.request(fit)
        if any(group.precision == "float16" for group in server.settings.clients.groups):
            request = replace(request, flags=request.flags | Ask.HALF_STEPS)
        self._peak_bytes = library.block_bytes(self.exchange.plan.content, self.exchange.content(fit, request))

    def facts(self) -> dict[str, Any]:
        plan = self.exchange.plan
        device = {"peak_bytes": self._peak_bytes, "plan": f"{plan.id:016x}", "plan_bytes": len(plan.content)}
        return {"device": device}

    def blocks(self, work: Work, dense_rows: bool) -> list[Ints]:
        return Transport.blocks(self, work, dense_rows)

    def fit(self, requests: list[FitRequest], receive: Callable[[ClientResult], Out]) -> Iterator[Out]:
        return self.map(lambda request: receive(self.fit_one(request)), requests)

    def rows_of(self, work: Work) -> tuple[Tensor, Tensor]:
        """One client's inputs and targets, as a device would hold them."""
        assert isinstance(self.problem.trainer, RowTrainer)
        train, placed = self.problem.trainer.rows_for(work)
        examples, rows = train.examples, train.of(placed.clients[0])
        if isinstance(examples, TensorExamples) and examples.scales_bytes:
            examples = TensorExamples(examples.x, examples.y)
        x, y = examples.take(rows)
        return x, targets_for(self.exchange.plan, y)

    def fit_one(self, request: FitRequest) -> ClientResult:
        exchange, plan = self.exchange, self.exchange.plan
        asked = exchange.request(request)
        state = b""
        if isinstance(exchange.training.algorithm, LippaxAdaptive):
            held = self.runtime.load(request, self.store)
            state = format.write_state(asked, int(held["algorithm/visits"]), held["algorithm/norms"][0].tolist())
        x, y = self.rows_of(request.work)
        message = request.message
        if not x.isfinite().all():
            # A real device would refuse these rows and send nothing. A round needs a result for each client, so this
            # visit is made to overflow, as the plain simulation's does: its reply is dropped, or is the noise alone.
            x = torch.zeros_like(x)
            message = message.replace(x=torch.full_like(message["x"], math.nan))
        content = exchange.content(replace(request, message=message), asked)
        try:
            visited = library.visit(plan.content, content, x.numpy(), y.numpy(), state, _entropy(request, asked))
        except library.Refusal as refusal:
            client = self.problem.clients.ids[int(request.work.clients[0])]
            raise DataError(f"The device runtime refused the visit of client {client}. {refusal}") from None
        result = exchange.result(request, asked, format.read_reply(visited.reply, plan, asked))
        if asked.method is not Method.LIPPAX_ADAPTIVE:
            return result
        visits, norms = (
            torch.from_numpy(np.array(each, np.float32, ndmin=2)) for each in format.read_state(visited.state)
        )
        return replace(result, pending=nest(algorithm=State(norms=norms, visits=visits)))
