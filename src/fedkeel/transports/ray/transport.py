"""Requests go to Ray's actors with their clients' state, so any actor can take any request, or take it again."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast

import ray

from fedkeel.config.experiment import Experiment
from fedkeel.core.messages import ClientResult, FitRequest
from fedkeel.core.problem import Problem
from fedkeel.core.state import State
from fedkeel.core.transport import Out, StateStore
from fedkeel.core.workers import WorkerPool
from fedkeel.data.source import Loaded
from fedkeel.data.sources.affine import AffineOperators
from fedkeel.factory.setup import Setup
from fedkeel.server.server import Server
from fedkeel.transports.local import LocalTransport
from fedkeel.transports.ray import client
from fedkeel.transports.ray.actor import Steps, UploadHandle
from fedkeel.transports.ray.failures import LOSSES, MOST_LOSSES, in_one_line, too_many_losses
from fedkeel.transports.ray.payload import Payload
from fedkeel.transports.ray.pool import ActorPool, PooledActor
from fedkeel.transports.ray.remote_moves import RemoteMoves
from fedkeel.transports.ray.session import session
from fedkeel.transports.ray.settings import RaySettings

MOST_SENT_BYTES = 1 << 20
"""Sending this much takes about as long as the calls that would ask about it."""

_tickets = itertools.count()


class RayTransport(LocalTransport):
    """Only training goes to the actors. Scoring, mixing and the clients' state stay in this process.

    Args:
        experiment: As it was before the set-up, which each actor repeats on `data`.
    """

    def __init__(
        self,
        settings: RaySettings,
        experiment: Experiment,
        data: Loaded | AffineOperators,
        setup: Setup[Problem],
        store: StateStore,
        pool: WorkerPool,
    ) -> None:
        super().__init__(setup.problem, setup.plan, store, pool)
        self.local_workers = 0
        self._settings = settings
        self._cores = pool.cores
        self._wanted_device = experiment.general.device
        self._device = setup.problem.model.device
        self._factories = [client.client_factory(experiment, data, setup.problem)]
        self._stack = ExitStack()
        self._common: tuple[Any, Any] = None, None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._common = None, None
        self._stack.close()

    def start(self, server: Server) -> None:
        """Returns once an actor is ready. The others join as they become so."""
        super().start(server)
        workers = self._settings.workers
        cohort = server.settings.clients.per_round or len(server.clients)
        resources = self._stack.enter_context(
            session(self._settings.address, workers or self._cores, self._wanted_device)
        )
        resources = replace(resources, count=workers or min(resources.count, cohort))
        traits = server.plan.traits
        needs_rows = server.settings.rule is not None or traits.peer_to_peer or "replies" in traits.needs
        self._most_sent_bytes = None if needs_rows else MOST_SENT_BYTES
        # While one thread takes in a result, another has the next request waiting.
        self._senders = self._stack.enter_context(WorkerPool(2 * resources.count, self._device))
        with in_one_line():
            self.actors = ActorPool(self._factories.pop(), resources)
        self._stack.callback(self.actors.close)
        self.actors.do(lambda pooled: pooled.actor.ping.remote())

    def fit(self, requests: list[FitRequest], receive: Callable[[ClientResult], Out]) -> Iterator[Out]:
        broadcasts = {
            (id(request.message), id(request.buffers)): (request.message, request.buffers) for request in requests
        }
        with in_one_line():
            stored = {key: ray.put(Payload.of(content)) for key, content in broadcasts.items()}
        return self._senders.map(
            lambda request: receive(self._result(request, stored[id(request.message), id(request.buffers)])), requests
        )

    def _result(self, request: FitRequest, broadcast: Any) -> ClientResult:
        task = Payload.of((replace(request, message=State(), buffers=State()), self.runtime.load(request, self.store)))
        fit_task = _FitTask(self.actors, broadcast, task, self._most_sent_bytes)
        result = fit_task.run().opened(self._device)
        uploads: dict[str, Any] = result.uploads
        for name, upload in uploads.items():
            if isinstance(upload, UploadHandle):
                uploads[name] = RemoteMoves(upload, partial(self._ask, fit_task, name))
        return result.with_uploads(uploads)

    def _ask(self, fit_task: "_FitTask", name: str, steps: Steps, common: Steps) -> Any:
        with in_one_line():
            return fit_task.ask(name, Payload.of(steps), self._stored(common)).opened(self._device)

    def _stored(self, common: Steps) -> Any:
        """The aggregate goes to each node once, however many blocks are compared with it."""
        if not common:
            return Payload.of(common)
        key = [(method, id(tensor), tensor._version) for method, tensor in common]
        with self._lock:
            if self._common[0] != key:
                # Holding the tensors keeps their ids from being used again.
                self._common = key, (ray.put(Payload.of(common)), common)
            return self._common[1][0]


class _FitTask:
    """One request, with its clients' state from before the round, for as long as it may have to be run again."""

    def __init__(
        self, actors: ActorPool, broadcast: Any, task: Payload[tuple[FitRequest, State]], most_sent: int | None
    ) -> None:
        self._actors = actors
        self._arguments = (broadcast, task, most_sent)
        self._ticket = next(_tickets)
        self._lock = threading.Lock()

    def run(self) -> Payload[ClientResult]:
        def call(pooled: PooledActor) -> Any:
            released = [pooled.released.popleft() for _ in range(len(pooled.released))]
            return pooled.actor.train.remote(self._ticket, *self._arguments, released)

        self._actor, result = self._actors.do(call)
        weakref.finalize(self, self._actor.released.append, self._ticket)
        return cast(Payload[ClientResult], result)

    def ask(self, name: str, steps: Payload[Steps], common: Any) -> Payload[Any]:
        with self._lock:
            for losses in itertools.count(1):
                try:
                    answer: Payload[Any] = ray.get(self._actor.actor.answer.remote(self._ticket, name, steps, common))
                except LOSSES as loss:
                    if losses == MOST_LOSSES:
                        raise too_many_losses(loss) from None
                    self.run()
                else:
                    break
        return answer
