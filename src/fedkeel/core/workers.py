"""A pool of threads, with one single-threaded worker for each core."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Barrier, get_ident, local
from typing import Any, Self, TypeVar

import torch

from fedkeel.core.torch_settings import set_own_threads, without_compiling

In = TypeVar("In")
Out = TypeVar("Out")

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""Like the built-in `map`, but free to use every core."""

MOST_DEFAULT_THREADS = 8
"""Threads share the interpreter's lock between operations, so beyond some number they only queue for it."""

THREAD_NAME = "fedkeel"
_MOST_HELPERS = 1024

_opened_by: list[int] = []
_this_thread = local()


def spare_threads() -> int:
    """How many threads the task that calls this may use, itself included. No result may depend on the answer."""
    return getattr(_this_thread, "spare", 1)


@contextmanager
def given_threads(count: int) -> Iterator[None]:
    """A context in which `spare_threads` gives this count."""
    earlier, _this_thread.spare = spare_threads(), count
    try:
        yield
    finally:
        _this_thread.spare = earlier


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """It starts a thread only when none is idle. A fork has none of its parent's threads, and so needs its own."""
    return ThreadPoolExecutor(_MOST_HELPERS, THREAD_NAME, _start_worker)


def side_by_side(tasks: Sequence[Callable[[], object]]) -> None:
    """Run the tasks on this thread and its spare ones, with the first ones first."""
    waiting = deque(tasks)

    def work() -> None:
        while True:
            try:
                task = waiting.popleft()
            except IndexError:
                return
            task()

    helping = [_helpers(os.getpid()).submit(work) for _ in range(min(spare_threads(), len(tasks)) - 1)]
    work()
    for future in helping:
        # One that has not begun by now, as on a busy machine, has nothing left to do.
        if not future.cancel():
            future.result()


def _end_idle_helpers() -> None:
    if not _opened_by and _helpers.cache_info().currsize:
        helpers = _helpers(os.getpid())
        _helpers.cache_clear()
        helpers.shutdown()


def threads_with_a_pool() -> set[int]:
    """The identities of the threads in which a run is under way."""
    return {*_opened_by}


def _usable(cores: int) -> int:
    """PyTorch counts the machine's cores, though a container may have the time of only a few."""
    if cores <= MOST_DEFAULT_THREADS:
        return cores
    import joblib

    return min(cores, max(MOST_DEFAULT_THREADS, int(joblib.cpu_count())))


def _start_worker() -> None:
    set_own_threads(1)
    torch.set_grad_enabled(False)


class WorkerPool:
    """While it is open, PyTorch uses one thread for each operation.

    That is faster than threads within operations, above all beside other programs, and it makes the
    order of every sum independent of the number of cores.

    Attributes:
        workers: How many cores it may keep busy.
        threads: How many of those it uses for work that needs the interpreter's lock.
    """

    def __init__(self, workers: int | None, device: torch.device) -> None:
        self.cores = torch.get_num_threads()
        self.workers = workers or (_usable(self.cores) if device.type == "cpu" else 1)
        self.threads = workers or min(self.workers, MOST_DEFAULT_THREADS)
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._settings = ExitStack()

    def __enter__(self) -> Self:
        self._settings.callback(set_own_threads, set_own_threads(1))
        self._settings.enter_context(without_compiling())
        self._settings.enter_context(given_threads(self.workers))
        self._settings.callback(_end_idle_helpers)
        _opened_by.append(get_ident())
        self._settings.callback(_opened_by.remove, get_ident())
        return self

    def __exit__(self, *_: object) -> None:
        self._settings.close()

    def _pool(self, threads: int) -> ThreadPoolExecutor:
        if threads in self._pools:
            return self._pools[threads]
        pool = self._pools[threads] = ThreadPoolExecutor(threads, THREAD_NAME, _start_worker)
        self._settings.callback(pool.shutdown, cancel_futures=True)
        # A starting worker changes the process's thread count for a moment, so none may start late.
        started = Barrier(threads + 1)
        self._settings.callback(started.abort)
        for _ in range(threads):
            pool.submit(started.wait)
        started.wait()
        return pool

    def map(self, function: Callable[[In], Out], items: Iterable[In], threads: int | None = None) -> Iterator[Out]:
        """Apply `function` to each item, and yield the results in order.

        Args:
            threads: For a function that hardly needs the lock, how many calls may be under way.
        """
        items = list(items)
        threads = threads or self.threads
        if self.workers == 1 or len(items) == 1:
            yield from map(function, items)
            return

        def task(item: In) -> Out:
            with given_threads(max(1, self.workers // len(items))):
                return function(item)

        # Only a few results may wait for their turn, or memory would grow with the cohort.
        waiting: deque[Future[Out]] = deque()
        for item in items:
            waiting.append(self._pool(threads).submit(task, item))
            if len(waiting) > 4 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
