"""A run's actors. Whichever is free takes the next job, and one that is lost is replaced."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayTaskError

from fedkeel.errors import Error
from fedkeel.transports.ray.actor import Actor, ClientFactory
from fedkeel.transports.ray.failures import LOSSES, MOST_LOSSES, as_error, too_many_losses
from fedkeel.transports.ray.payload import Payload
from fedkeel.transports.ray.session import Resources

SECONDS_WITHOUT_ACTORS = 300
"""Time enough for an autoscaler to bring up a node."""

_SECONDS_BETWEEN_LOOKS = 0.2


@dataclass(frozen=True)
class PooledActor:
    """`released` are the tickets of uploads that the actor has yet to be told to forget."""

    actor: Any
    released: deque[int] = field(default_factory=deque)


@dataclass
class _Job:
    call: Callable[[PooledActor], Any]
    outcome: Future[tuple[PooledActor, Any]] = field(default_factory=Future)
    losses: int = 0


class ActorPool:
    """A thread attends each actor. Ray decides where actors live, and holds a new one back until there is room."""

    def __init__(self, factory: Payload[ClientFactory], resources: Resources) -> None:
        self._factory = ray.put(factory)
        self._resources = resources
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._ready: set[int] = set()
        self._failure: BaseException | None = None
        self._closed = False
        self._threads = [threading.Thread(target=self._attend, daemon=True) for _ in range(resources.count)]
        for thread in self._threads:
            thread.start()

    @property
    def ready(self) -> int:
        return len(self._ready)

    def close(self) -> None:
        self._closed = True
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def do(self, call: Callable[[PooledActor], Any]) -> tuple[PooledActor, Any]:
        """Who did it, and the result. `call` starts an actor's method, and is repeated if that actor is lost."""
        self._jobs.put(job := _Job(call))
        last_ready = time.monotonic()
        while self._failure is None and not self._closed:
            try:
                return job.outcome.result(_SECONDS_BETWEEN_LOOKS)
            except TimeoutError:
                last_ready = time.monotonic() if self._ready else last_ready
            if time.monotonic() - last_ready > SECONDS_WITHOUT_ACTORS:
                raise self._resources.lacking(SECONDS_WITHOUT_ACTORS)
        raise self._failure or Error("The Ray engine has been closed.")

    def _attend(self) -> None:
        false_starts = 0
        while not self._closed and self._failure is None:
            pooled = None
            try:
                # A second thread answers questions about one block while the next is in training.
                pooled = PooledActor(ray.remote(Actor).options(**self._resources.each, max_concurrency=2).remote())
                false_starts += 1
                self._await(pooled.actor.prepare.remote(self._factory, self._resources.gpu))
                false_starts = 0
                self._ready.add(threading.get_ident())
                self._serve(pooled)
            except LOSSES as loss:
                if false_starts >= MOST_LOSSES:
                    self._failure = too_many_losses(loss)
            except BaseException as failure:
                self._failure = self._failure or as_error(failure)
            finally:
                self._ready.discard(threading.get_ident())
                if pooled is not None:
                    ray.kill(pooled.actor)

    def _serve(self, pooled: PooledActor) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                # A node takes all its actors with it, and meeting one after another is not the job's fault.
                if job.losses:
                    self._await(pooled.actor.ping.remote())
                job.losses += 1
                job.outcome.set_result((pooled, self._await(job.call(pooled))))
            except LOSSES as loss:
                if job.losses < MOST_LOSSES:
                    self._jobs.put(job)
                else:
                    job.outcome.set_exception(too_many_losses(loss))
                raise
            except RayTaskError as failure:
                job.outcome.set_exception(as_error(failure))
            # Otherwise an idle thread would keep the job's data, and its result, alive.
            del job

    def _await(self, reference: Any) -> Any:
        while not self._closed:
            try:
                return ray.get(reference, timeout=_SECONDS_BETWEEN_LOOKS)
            except GetTimeoutError:
                continue
        raise Error("The Ray engine has been closed.")
