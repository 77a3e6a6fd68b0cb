"""Finding a module's behaviour, from watched steps and from the code that they ran.

A tuned kernel skips the module's Python, or runs it once for many clients. So it needs proof that nothing else happens:
no hooks, no change to a parameter or an attribute, and no code that could make one on a branch that was not taken.
"""

from dataclasses import replace

from torch import nn

from fedkeel.core import trees
from fedkeel.core.python_calls import Call, is_trusted
from fedkeel.kernels.outside_state import noting_changes, shared_and_carried
from fedkeel.kernels.watched_step import Step, hooks_of, take_step
from fedkeel.tasks.task import Batch, Task

_READS_VALUES = {"numpy", "tolist", "asarray"}
"""These hand a tensor's values to Python without an operation."""


def _may_act_in_backward(call: Call) -> bool:
    return any("hook" in name or name in ("checkpoint", "apply") for name in call.code.co_names)


def watch_step(template: nn.Module, task: Task, batch: Batch, training: bool) -> Step:
    """What a step of a copy of `template` shows on this batch."""

    def step(rows: Batch) -> Step:
        return take_step(template, task, rows, training)

    watched = noting_changes(lambda: step(batch), 0, trees.device(batch), task.criterion)
    found = watched.result.behaviour
    calls = watched.calls
    hooks = hooks_of(template)
    shared, carried = shared_and_carried(step, task.criterion, batch, calls, hooks)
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
