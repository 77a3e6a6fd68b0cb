"""Keeping the caller's PyTorch settings out of a run, and the run's out of the caller's other threads."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

_lock = threading.RLock()
_holders = Counter[str]()
_earlier: dict[str, Any] = {}


@contextmanager
def _for_the_process(name: str, change: Callable[[], Callable[[], object]]) -> Iterator[None]:
    """`change` returns what undoes it. Of runs that overlap in threads, the first makes it and the last undoes it."""
    with _lock:
        if not _holders[name]:
            _earlier[name] = change()
        _holders[name] += 1
    try:
        yield
    finally:
        with _lock:
            _holders[name] -= 1
            if not _holders[name]:
                _earlier.pop(name)()


@contextmanager
def single_precision_by_default() -> Iterator[None]:
    """The same seed gives other numbers in another type."""

    def change() -> Callable[[], None]:
        earlier = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        return lambda: torch.set_default_dtype(earlier)

    with ExitStack() as stack:
        with _lock:
            if _holders["dtype"] or torch.get_default_dtype() != torch.float32:
                stack.enter_context(_for_the_process("dtype", change))
        yield


def overrides_default_dtype() -> bool:
    """Whether the caller's default is another than the one that holds now."""
    return _holders["dtype"] > 0


@contextmanager
def without_compiling() -> Iterator[None]:
    """Whatever `torch.compile` has wrapped runs as it is written. The compiler would trace fedkeel's own code too."""

    def change() -> Callable[[], None]:
        stack = ExitStack()
        stack.callback(torch.compiler.set_stance("force_eager").__exit__, None, None, None)
        return stack.close

    with ExitStack() as stack:
        # Importing it takes seconds, and nothing can have been compiled without.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(_for_the_process("stance", change))
        yield


@contextmanager
def plain_modes() -> Iterator[None]:
    """This thread, whatever the caller has set for it, computes as a new one would."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(np.errstate(divide="warn", over="warn", under="ignore", invalid="warn"))
        for device in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


def _in_a_new_thread(action: Callable[[], Any]) -> Any:
    found: list[Any] = []
    thread = threading.Thread(target=lambda: found.append(action()))
    thread.start()
    thread.join()
    return found[0]


def set_own_threads(count: int) -> int:
    """Set how many threads this thread's operations use. Returns how many they did."""
    with _lock:
        earlier = torch.get_num_threads()
        for_new_threads = _in_a_new_thread(torch.get_num_threads)
        torch.set_num_threads(count)
        # That call also decides what threads started later begin with.
        _in_a_new_thread(lambda: torch.set_num_threads(for_new_threads))
    return earlier
