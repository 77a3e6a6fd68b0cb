"""Seeding the user's code while leaving the caller's generators alone, as far as that code allows."""

import enum
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from fedkeel.core import streams
from fedkeel.core.dispatch import PrivateGenerator
from fedkeel.core.python_calls import Call, traced
from fedkeel.core.torch_settings import without_compiling

Result = TypeVar("Result")


class Randomness(enum.IntEnum):
    """Where some code takes random numbers from. Each kind of seeding serves those before it too."""

    NONE = 0
    TORCH = 1
    """PyTorch's operations alone, which can be given a generator of their own."""
    GLOBAL = 2
    """The process's generators themselves: Python's, NumPy's, or PyTorch's by its state."""

    def seeded(self, key: int, device: torch.device | None = None) -> AbstractContextManager[Any]:
        if self is Randomness.GLOBAL:
            return streams.global_streams(key, device)
        return PrivateGenerator(key) if self is Randomness.TORCH else nullcontext()


@dataclass
class Watched(Generic[Result]):
    """What one call of the user's code gave, the functions that it ran, what it may draw from and whether it did."""

    result: Result
    calls: list[Call] = field(default_factory=list)
    randomness: Randomness = Randomness.NONE
    drew: bool = False


def watch(
    action: Callable[[], Result],
    key: int,
    device: torch.device | None = None,
    on_call: Callable[[Call], None] = lambda call: None,
) -> Watched[Result]:
    """Run `action` as seeded by `key`. It is run a second time if it turns out to need the process's generators."""
    calls: dict[Any, Call] = {}
    state_functions: set[str] = set()

    def note(call: Call) -> None:
        calls.setdefault(call.code, call)
        on_call(call)

    with streams.one_at_a_time, without_compiling():
        restore = streams.saved_global_streams(device)
        before = streams.global_streams_mark(device)
        try:
            with PrivateGenerator(key) as private:
                result = traced(action, note, dict.fromkeys(("torch.random", "random"), state_functions.add))
        finally:
            # Other threads move the process's generators too, so code that cannot reach them is not suspected.
            reaches = bool(state_functions) or any(map(_could_reach_generators, calls.values()))
            moved = reaches and streams.global_streams_mark(device) != before
            if moved:
                restore()
        # Activation checkpointing finds its random numbers again by the state of PyTorch's generator.
        needs_global = moved or bool(private.draws and state_functions)
        if needs_global:
            with streams.global_streams(key, device):
                result = action()
    names_global = any(call.may_draw for call in calls.values())
    randomness = Randomness.TORCH if private.draws else Randomness.NONE
    randomness = Randomness.GLOBAL if needs_global or names_global else randomness
    return Watched(result, list(calls.values()), randomness, moved or bool(private.draws))


def _could_reach_generators(call: Call) -> bool:
    """SciPy, for one, keeps NumPy's generator under the name `_random_state`."""
    return call.may_draw or any("random_state" in name for name in call.code.co_names)
