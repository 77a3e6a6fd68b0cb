"""Finding a module's behaviour, from watched steps and from the code that they ran.

A tuned kernel skips the module's Python, or runs it once for many clients. So it needs proof that nothing else happens:
no hooks, no change to a parameter or an attribute, and no code that could make one on a branch that was not taken.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from fedkeel.core.python_calls import Call, is_trusted
from fedkeel.kernels.outside_state import noting_changes, shared_and_carried
from fedkeel.kernels.watched_step import Step, hooks_of, take_step
from fedkeel.tasks.losses import Loss

_READS_VALUES = {"numpy", "tolist", "asarray"}
"""These hand a tensor's values to Python without an operation."""


def _may_act_in_backward(call: Call) -> bool:
    return any("hook" in name or name in ("checkpoint", "apply") for name in call.code.co_names)


def watch_step(template: nn.Module, loss: Loss, x: Tensor, y: Any, training: bool, gives_rows: bool = False) -> Step:
    """`template` is left as it was. `gives_rows` says that its outputs are usually a tensor with the rows first."""

    def step(x: Tensor, y: Any) -> Step:
        return take_step(template, loss, x, y, training, gives_rows)

    watched, hooks = noting_changes(lambda: step(x, y), 0, x.device, loss), hooks_of(template)
    found, calls = watched.result.behaviour, watched.calls
    shared, carried = shared_and_carried(step, loss, x, y, calls, hooks)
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
        plain_backward=found.plain_backward and not (hooks or any(map(_may_act_in_backward, calls))),
    )
    return replace(watched.result, behaviour=behaviour)
