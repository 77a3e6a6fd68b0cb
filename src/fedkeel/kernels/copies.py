"""Copies of the user's module, which share its large frozen parameters."""

import copy
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, is_lazy

from fedkeel.core.dispatch import WriteWatch
from fedkeel.core.python_calls import untraced

SMALLEST_HELD_ONCE = 1 << 20
HALF = torch.float16, torch.bfloat16


def held_once(module: nn.Module) -> dict[int, nn.Parameter]:
    """By their ids, the frozen parameters that are too large to copy."""
    frozen = (p for p in module.parameters() if not (p.requires_grad or is_lazy(p) or p.is_inference()))
    return {id(p): p for p in frozen if p.nbytes >= SMALLEST_HELD_ONCE}


def computed_attributes(layer: nn.Module) -> dict[str, Tensor]:
    """Tensors computed from parameters, as weight normalisation leaves behind. A copy has only their values."""
    return {key: value for key, value in vars(layer).items() if isinstance(value, Tensor) and not value.is_leaf}


def copy_module(module: nn.Module, *, share: bool) -> nn.Module:
    """A deep copy that keeps ties. Parameters use the original's memory: with `share` all, and else those held once."""
    memo: dict[int, Any] = {}
    lazy: Any = UninitializedBuffer
    for part in module.modules():
        memo |= {id(tensor): tensor.detach().clone() for tensor in computed_attributes(part).values()}
        # Every layer has a dozen empty tables for hooks, over which `deepcopy` would take most of its time.
        memo |= {id(table): OrderedDict() for table in vars(part).values() if type(table) is OrderedDict and not table}
    memo |= {id(b): lazy(dtype=b.dtype) for b in module.buffers() if isinstance(b, UninitializedBuffer)}
    shared = [p for p in module.parameters() if type(p) is nn.Parameter] if share else held_once(module).values()
    memo |= {id(p): nn.Parameter(p.data, p.requires_grad) for p in shared}
    with untraced():
        copied = copy.deepcopy(module, memo)
    # Copying a parameter leaves its gradient hooks and attributes behind, and they are part of how the model trains.
    for original, parameter in zip(module.parameters(), copied.parameters(), strict=True):
        vars(parameter).update(copy.deepcopy(vars(original), memo) if vars(original) else {})
        for hook in (original._backward_hooks or {}).values() if parameter.requires_grad else ():
            parameter.register_hook(hook)
        for hook in (original._post_accumulate_grad_hooks or {}).values() if parameter.requires_grad else ():
            parameter.register_post_accumulate_grad_hook(hook)
    return copied


def frozen_in_half(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters() if p.dtype in HALF and not p.requires_grad]


def cast(module: nn.Module, dtype: torch.dtype, device: torch.device, spared: Iterable[Tensor] = ()) -> nn.Module:
    """Cast and move a module in place. Unlike `module.to(dtype)`, this leaves complex buffers complex.

    Args:
        spared: Its tensors that keep their type.
    """
    if not (kept := {*map(id, spared)}):
        return (module.double() if dtype == torch.float64 else module.float()).to(device)
    module._apply(lambda t: t.to(dtype) if t.is_floating_point() and id(t) not in kept else t)
    return module.to(device)


@contextmanager
def sparing_the_original(copied: nn.Module) -> Iterator[None]:
    """A context after which a change to a parameter that is held once is only in this copy."""
    held = held_once(copied)
    parameters = {name: p for name, p in copied.named_parameters() if id(p) in held}
    memory = {name: parameter.data for name, parameter in parameters.items()}
    originals: dict[str, Tensor] = {}

    def keep(name: str) -> None:
        if name not in originals:
            originals[name] = memory[name].clone()

    try:
        with WriteWatch(memory.items(), keep) if memory else nullcontext():
            yield
    finally:
        for name, original in originals.items():
            parameters[name].data = parameters[name].data.clone()
            memory[name].copy_(original)
