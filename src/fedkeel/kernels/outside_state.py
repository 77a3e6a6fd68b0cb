"""State that a copy of the module has no copy of: global and enclosing variables, class attributes, the loss's own."""

from collections import Counter
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch

from fedkeel.core import trees
from fedkeel.core.python_calls import Call
from fedkeel.core.python_state import digest, is_immutable, outside_data
from fedkeel.core.randomness import Watched, watch
from fedkeel.tasks.losses import Loss
from fedkeel.tasks.task import Batch

Result = TypeVar("Result")

_MOST_CALLS_COMPARED = 64
_OF_THE_LOSS = "the loss's own state"

_ORIGINALS: WeakKeyDictionary[CodeType | type, dict[str, bytes | None]] = WeakKeyDictionary()
"""For a function or a class of loss, what each variable held before a trial first changed it.

It outlives the run because the change does: what is set only once would look constant to the next run's trials.
"""

_Entries = dict[tuple[CodeType | type, int, str], bytes | None]
"""The digest of each outside variable as a function was entered: by its code, the number of the call, and its name."""


def _digests(call: Call) -> dict[str, bytes | None]:
    return {name: digest(data) for name, data in outside_data(call).items()}


def noting_changes(
    action: Callable[[], Result], key: int, device: torch.device, loss: Loss | None = None
) -> Watched[Result]:
    """As `watch`, for any trial of the user's code, since the very first may be the one that sets a variable."""
    entered: dict[CodeType, tuple[Call, dict[str, bytes | None]]] = {}

    def note(call: Call) -> None:
        if not call.in_library and call.code not in entered:
            entered[call.code] = call, _digests(call)

    state = loss.state if loss else ()
    state_before = digest(state)
    try:
        return watch(action, key, device, note)
    finally:
        if digest(state) != state_before:
            _ORIGINALS.setdefault(type(state[0]), {_OF_THE_LOSS: state_before})
        for code, (call, before) in entered.items():
            after = _digests(call)
            for name in before | after:
                # A call keeps the object that a variable had, so an assignment to the variable does not show in it.
                if before.get(name) != after.get(name) or name in call.bytecode.assigned:
                    _ORIGINALS.setdefault(code, {}).setdefault(name, before.get(name))


def _changed(before: _Entries, after: _Entries) -> list[tuple[CodeType | type, str]]:
    return [(code, name) for (code, number, name), old in before.items() if after.get((code, number, name), old) != old]


def _settled(entries: _Entries, changing: set[str], calls: list[Call]) -> str | None:
    """A variable that trials changed and now leave as it is, such as one that is set once or a running maximum."""
    read = {name for call in calls for name in outside_data(call).keys() - call.bytecode.logs} | {_OF_THE_LOSS}
    at_the_start: dict[str, tuple[CodeType | type, bytes | None]] = {}
    for (code, _, name), found in entries.items():
        at_the_start.setdefault(name, (code, found))
    for name, (code, found) in at_the_start.items():
        if name in read - changing and _ORIGINALS.get(code, {}).get(name, found) != found:
            return name
    return None


def shared_and_carried(
    step: Callable[[Batch], list[float]], loss: Loss, batch: Batch, calls: list[Call], hooks: list[Any]
) -> tuple[str | None, str | None]:
    """Something outside the module that a step changes, and something that it leaves to the next step.

    The same step is taken after one on other rows, and then after itself. It gives its signature, and makes `calls`.
    """
    own_calls = [call for call in calls if not call.in_library]
    data = [*loss.state, *(value for call in own_calls for value in outside_data(call).values())]
    if all(map(is_immutable, data)) and not any(call.bytecode.assigned for call in own_calls):
        return None, None

    device = trees.device(batch[0])

    def entered() -> tuple[_Entries, list[float]]:
        found: _Entries = {(type(state), 0, _OF_THE_LOSS): digest(loss.state) for state in loss.state}
        counts = Counter[CodeType]()

        def note(call: Call) -> None:
            counts[call.code] += 1
            if not call.in_library and (number := counts[call.code]) <= _MOST_CALLS_COMPARED:
                found.update({(call.code, number, name): held for name, held in _digests(call).items()})

        return found, watch(lambda: step(batch), 0, device, note).result

    rows = trees.count_rows(batch[0])
    watch(lambda: step(trees.rows_of(batch, torch.arange(rows + 2) // 2 % rows)), 0, device)
    after_others, one = entered()
    after_itself, other = entered()
    changing = [name for _, name in _changed(after_others, after_itself)]
    if (settled := _settled(after_itself, {*changing}, own_calls)) is not None:
        return settled, settled
    if not changing:
        return next((name for (_, _, name), found in after_itself.items() if found is None), None), None
    # On an accelerator the same backward pass may round differently.
    if not np.allclose(one, other, rtol=np.array([0, 1e-6, 1e-6]), atol=0, equal_nan=True):
        return changing[0], changing[0]
    # What is only logged, as by a hook that counts its calls, does not come back into the result.
    logs: dict[CodeType | type, frozenset[str]] = {call.code: call.bytecode.logs for call in own_calls}
    hook_codes = {getattr(hook, "__code__", None) for hook in hooks}
    growing = _changed(after_itself, entered()[0])
    read = (name for code, name in growing if code not in hook_codes and name not in logs.get(code, ()))
    return changing[0], next(read, None)
