"""Where a simulation's blocks train: on threads, or in forked processes if the counted work repays those.

Costs are in microseconds of a typical core, counted from shapes and never measured. They decide only where a block
trains, and its result is the same bits in either place.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import psutil

from fedkeel.client.runtime import ClientRuntime
from fedkeel.core.messages import ClientResult, FitRequest
from fedkeel.core.phrases import some
from fedkeel.core.problem import Problem
from fedkeel.core.processes.forking import can_fork
from fedkeel.core.processes.pool import ProcessPool, WorkerDied
from fedkeel.core.processes.user_state import UserState
from fedkeel.core.state import State, size_in_bytes
from fedkeel.core.transform import Pipeline
from fedkeel.core.transport import MemoryRoom, StateStore
from fedkeel.core.workers import WorkerPool
from fedkeel.errors import Error

Out = TypeVar("Out")

_OPERATION = 8
"""For how long one of PyTorch's operations holds the lock, with the Python that calls it."""
_OPERATIONS_AROUND_A_STEP = 40
_MULTIPLICATIONS_IN_A_MICROSECOND = 20_000
_BYTES_IN_A_MICROSECOND = 5000
_LEAST_FAULTED_BYTES, _BYTES_FAULTED_IN_A_MICROSECOND = 4 << 20, 2500
"""A thread gives large gradients back to the system after each step, and faults them in again. A worker keeps them."""
_CALL, _EACH_TENSOR = 600, 10
"""Sending a request and taking its result, apart from copying their numbers."""
_START, _FORK = 60_000, 15_000
"""Until new workers are as fast as old ones, and what each adds for the process that forks and ends them."""
_MARGIN = 2

PROCESS_BYTES = 60 << 20
"""What a worker comes to hold besides its clients: the pages that it writes to, and PyTorch's caches."""


class BlockWorkers:
    """Trains a round's blocks, each as `runtime.fit` would.

    Attributes:
        last_round: The start of processes has to pay by then.
        room: What more workers than `pool.threads`, or processes, may take.
    """

    def __init__(self, problem: Problem, runtime: ClientRuntime, store: StateStore, pool: WorkerPool) -> None:
        self._problem = problem
        self._runtime = runtime
        self._store = store
        self._pool = pool
        self._in_c = problem.supervised is not None and not problem.supervised.kernel.needs_lock
        trial = problem.model.trial
        is_in_python = trial.operations > 0 and not self._in_c
        self._may_fork = problem.model.device.type == "cpu" and is_in_python and not trial.changes_outside
        self._processes: ProcessPool[tuple[State, State], tuple[FitRequest, State], ClientResult] | None = None
        self._transforms = Pipeline()
        self.last_round = 0
        self.room = MemoryRoom()

    def fit(self, requests: list[FitRequest], receive: Callable[[ClientResult], Out]) -> Iterator[Out]:
        pool, runtime = self._pool, self._runtime
        processes = self._processes_for(requests)
        if processes is None:
            is_wide = self._in_c and len(requests) > pool.threads
            threads = max(pool.threads, self.room.workers(pool.workers)) if is_wide else pool.threads
            return pool.map(lambda each: receive(runtime.fit(each, runtime.load(each, self._store))), requests, threads)
        call = processes.caller((requests[0].message, requests[0].buffers))

        def fit_one(request: FitRequest) -> Out:
            bare = replace(request, message=State(), buffers=State(), transforms=Pipeline())
            try:
                result = call((bare, runtime.load(request, self._store)))
            except WorkerDied as death:
                names = self._problem.clients.names(request.work.clients)
                raise Error(
                    f"In round {request.round}, the worker process for client {some(names)} {death}. Fewer "
                    "engine.workers need less memory, and 1 trains in this process. A run folder can be resumed."
                ) from None
            return receive(result)

        # Each process has a thread that waits for it, and then reduces its result on the core that it leaves free.
        # Their number is rounded up, or each cohort that is larger than the last would start a new set of threads.
        return pool.map(fit_one, requests, min(pool.workers, 1 << (len(processes) - 1).bit_length()))

    def _fit_bare(self, common: tuple[State, State], own: tuple[FitRequest, State]) -> ClientResult:
        request = replace(own[0], message=common[0], buffers=common[1], transforms=self._transforms)
        return self._runtime.fit(request, own[1])

    def _processes_for(
        self, requests: list[FitRequest]
    ) -> ProcessPool[tuple[State, State], tuple[FitRequest, State], ClientResult] | None:
        """Those that are to train these, started if need be."""
        if self._processes is not None:
            if self._processes.has_given_up:
                self._may_fork = False
                self.close()
            elif self._processes.state.has_changed() or (requests and requests[0].transforms is not self._transforms):
                # It may happen after every round, so from now on one round has to repay a start.
                self.last_round = 0
                self.close()
        if not (self._may_fork and (count := self._count(requests)) > 1 and can_fork()):
            return None
        if self._processes is None:
            self._transforms = requests[0].transforms
            self._processes = ProcessPool(self._fit_bare, UserState(self._runtime, self._transforms))
            self._may_fork = self._processes.state.is_visible
            count = self._count(requests) if self._may_fork else 0
        self._processes.grow(count)
        return self._processes if len(self._processes) else None

    def _count(self, requests: list[FitRequest]) -> int:
        """How many processes these would keep busy, or 0 if threads would be as fast."""
        pool, model, processes = self._pool, self._problem.model, self._processes
        if (most := min(pool.workers, len(requests))) < 2:
            return 0
        first = requests[0]
        if any(each.message is not first.message or each.buffers is not first.buffers for each in requests):
            return 0
        # A process has a copy of its request and its result, and keeps what it frees. All share a copy of the message,
        # and the server's state as it was when they were forked.
        clients = max(len(request.work) for request in requests)
        room = replace(self.room, spare=self.room.spare - 2 * size_in_bytes(first.message))
        most = room.workers(most, PROCESS_BYTES + 2 * clients * self.room.each_result)
        locked = self._locked(requests)
        copied = sum(len(request.work) for request in requests) * self.room.each_result / _BYTES_IN_A_MICROSECOND
        copied += len(requests) * (processes.state.size if processes is not None else 0)
        tensors = len(model.layout.names) + len(model.initial.buffers)
        feeding = len(requests) * (_CALL + _EACH_TENSOR * tensors)
        fewest = min(pool.threads, len(requests))
        if most < fewest:
            return 0
        # Threads wait for one another while the lock is held, and processes only while they are fed.
        saved = locked * (1 - 1 / most) - _MARGIN * feeding - copied / most
        started = 0 if processes is None else len(processes)
        if started >= most or saved <= 0:
            return started if saved > 0 else 0
        saved *= max(1, self.last_round - first.round + 1)
        # A fork copies the page tables.
        fork = _FORK + psutil.Process().memory_info().rss / 100_000 if saved > _START else _FORK
        count = min(most, started + int((saved / _MARGIN - (0 if started else _START)) / fork))
        return count if count >= fewest else 0

    def _locked(self, requests: list[FitRequest]) -> float:
        """For how long training these keeps other threads waiting."""
        problem = self._problem
        trial = problem.model.trial
        one_by_one = problem.kernel.startswith(("loop", "graph"))
        steps = sum(int(each.work.steps.sum() if one_by_one else each.work.steps.max()) for each in requests)
        step: float = _OPERATION * (trial.operations + _OPERATIONS_AROUND_A_STEP + 3 * len(problem.model.layout.names))
        if (size := problem.model.initial.x.nbytes) > _LEAST_FAULTED_BYTES:
            step += size / _BYTES_FAULTED_IN_A_MICROSECOND
        if not trial.runs_alone:
            return steps * step
        batch = min(self._runtime.plan.step_rule.batch_size, int(problem.clients.rows[requests[-1].work.clients].min()))
        return steps * (step + 3 * batch * problem.model.layout.size / _MULTIPLICATIONS_IN_A_MICROSECOND)

    def close(self) -> None:
        if self._processes is not None:
            self._processes.close()
            self._processes = None
