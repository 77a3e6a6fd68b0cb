"""A pool of threads, with one single-threaded worker for each core."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from threading import Barrier, local
from typing import Any, Self, TypeVar

import torch

from fedkeel.core.torch_settings import set_own_threads, without_compiling

In = TypeVar("In")
Out = TypeVar("Out")

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""Like the built-in `map`, but free to use every core."""

MOST_DEFAULT_WORKERS = 8
"""Workers share the interpreter's lock between operations, so beyond some number they only queue for it."""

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


def _start_worker() -> None:
    set_own_threads(1)
    torch.set_grad_enabled(False)


class WorkerPool:
    """While it is open, PyTorch uses one thread for each operation.

    That is faster than threads within operations, above all beside other programs, and it makes the
    order of every sum independent of the number of cores.
    """

    def __init__(self, workers: int | None, device: torch.device) -> None:
        self.cores = torch.get_num_threads()
        self.workers = workers or (min(self.cores, MOST_DEFAULT_WORKERS) if device.type == "cpu" else 1)
        self._settings = ExitStack()

    def __enter__(self) -> Self:
        self._settings.callback(set_own_threads, set_own_threads(1))
        self._settings.enter_context(without_compiling())
        self._settings.enter_context(given_threads(self.workers))
        return self

    def __exit__(self, *_: object) -> None:
        self._settings.close()

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        pool = ThreadPoolExecutor(self.workers, "fedkeel", _start_worker)
        self._settings.callback(pool.shutdown, cancel_futures=True)
        # A starting worker changes the process's thread count for a moment, so none may start late.
        started = Barrier(self.workers + 1)
        self._settings.callback(started.abort)
        for _ in range(self.workers):
            pool.submit(started.wait)
        started.wait()
        return pool

    def map(self, function: Callable[[In], Out], items: Iterable[In]) -> Iterator[Out]:
        """Apply `function` to each item, and yield the results in order."""
        items = list(items)
        if self.workers == 1 or len(items) == 1:
            yield from map(function, items)
            return

        def task(item: In) -> Out:
            with given_threads(max(1, self.workers // len(items))):
                return function(item)

        # Only a few results may wait for their turn, or memory would grow with the cohort.
        waiting: deque[Future[Out]] = deque()
        for item in items:
            waiting.append(self._pool.submit(task, item))
            if len(waiting) > 4 * self.workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
