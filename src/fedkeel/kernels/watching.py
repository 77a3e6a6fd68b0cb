"""Finding a module's behaviour, from watched steps and from the code that they ran.

A tuned kernel skips the module's Python, or runs it once for many clients. So it needs proof that nothing else happens:
no hooks, no change to a parameter or an attribute, and no code that could make one on a branch that was not taken.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fedkeel.core.python_calls import Call, is_trusted
from fedkeel.core.python_state import digest, is_immutable, outside_data
from fedkeel.core.randomness import Watched, watch
from fedkeel.kernels.losses import Loss
from fedkeel.kernels.watched_step import Step, hooks_of, take_step

_READS_VALUES = {"numpy", "tolist", "asarray"}
"""These hand a tensor's values to Python without an operation."""

_MOST_CALLS_COMPARED = 64


_Outside = dict[tuple[Any, int, str], bytes | None]
"""The digest of each outside variable as a function was entered: by its code, the number of the call, and its name."""


def _changed(before: _Outside, after: _Outside) -> Iterator[tuple[Any, str]]:
    return ((code, name) for (code, number, name), old in before.items() if after.get((code, number, name), old) != old)


def _outside_state(
    step: Callable[[Tensor, Any], Step], loss: Loss, x: Tensor, y: Any, first: Watched[Step], hooks: list[Any]
) -> tuple[str | None, str | None]:
    """Something outside the module that a step changes, and something that it leaves to the next step.

    The same step is taken after one on other rows, and then after itself.
    """
    own_calls = [call for call in first.calls if not call.in_library]
    data = [*loss.state, *(value for call in own_calls for value in outside_data(call).values())]
    if all(map(is_immutable, data)) and not any(call.bytecode.assigned for call in own_calls):
        return None, None

    def entered(x: Tensor, y: Any) -> tuple[_Outside, float]:
        found: _Outside = {(None, 0, "the loss's own state"): digest(loss.state)}
        counts = Counter[Any]()

        def note(call: Call) -> None:
            counts[call.code] += 1
            if not call.in_library and (number := counts[call.code]) <= _MOST_CALLS_COMPARED:
                found.update({(call.code, number, name): digest(data) for name, data in outside_data(call).items()})

        return found, watch(lambda: step(x, y), 0, x.device, note).result.signature[0]

    others = torch.arange(len(x) + 2) // 2 % len(x)
    watch(lambda: step(x[others], pytree.tree_map(lambda part: part[others], y)), 0, x.device)
    (after_others, one_loss), (after_itself, other_loss) = entered(x, y), entered(x, y)
    if (shared := next(_changed(after_others, after_itself), None)) is None:
        hidden = (name for (_, _, name), found in after_itself.items() if found is None)
        return next(hidden, None), None
    if one_loss != other_loss and not (math.isnan(one_loss) and math.isnan(other_loss)):
        return shared[1], shared[1]
    # What is only logged, as by a hook that counts its calls, does not come back into the result.
    logs = {call.code: call.bytecode.logs for call in own_calls}
    hook_codes = {getattr(hook, "__code__", None) for hook in hooks} - {None}
    growing = _changed(after_itself, entered(x, y)[0])
    read = (name for code, name in growing if code not in hook_codes and name not in logs.get(code, ()))
    return shared[1], next(read, None)


def watch_step(template: nn.Module, loss: Loss, x: Tensor, y: Any, training: bool, gives_rows: bool = False) -> Step:
    """`template` is left as it was. `gives_rows` says that its outputs are usually a tensor with the rows first."""

    def step(x: Tensor, y: Any) -> Step:
        return take_step(template, loss, x, y, training, gives_rows)

    watched, hooks = watch(lambda: step(x, y), 0, x.device), hooks_of(template)
    found, calls = watched.result.behaviour, watched.calls
    shared, carried = _outside_state(step, loss, x, y, watched, hooks)
    reasons = ["it has hooks" if hooks else None, found.side_effect, shared and f"it may change {shared} as it runs"]
    # Layers that stay in evaluation mode are commonly arranged by assignments in `train`, whose effect was seen.
    reasons += [call.side_effect for call in calls if call.code.co_name not in ("train", "eval")]
    behaviour = replace(
        found,
        side_effect=next(filter(None, reasons), None),
        randomness=max(found.randomness, watched.randomness),
        reads_values=found.reads_values or any(_READS_VALUES & {*call.code.co_names} for call in calls),
        branches=any(call.bytecode.branches for call in calls),
        own_code=bool(calls),
        shares_state=shared is not None or not all(is_trusted(getattr(hook, "__module__", None)) for hook in hooks),
        carried=carried,
    )
    return replace(watched.result, behaviour=behaviour)
