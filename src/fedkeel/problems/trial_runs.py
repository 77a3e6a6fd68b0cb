"""Running the user's module during set-up, so that nothing of the rows that it sees stays in it."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedkeel.core import streams
from fedkeel.core.randomness import watch
from fedkeel.kernels.copies import copy_module, sparing_the_original

Result = TypeVar("Result")


def made_up_rows(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of the same shapes and types that owe nothing to anyone's values: floats from 0 to 1, or 0 and 1."""
    rng = streams.generator(0, "made-up rows")

    def like(part: Tensor) -> Tensor:
        drawn = torch.from_numpy(rng.random(part.shape, np.float32))
        return (drawn if part.is_floating_point() else drawn > 0.5).to(part)

    return like(x), like(y)


def on_a_copy(template: nn.Module, use: Callable[[nn.Module], Result], device: torch.device, key: int = 0) -> Result:
    """Of what happens to a module in evaluation mode, nothing stays: it may keep the values that it sees."""

    def tried() -> Result:
        with sparing_the_original(copied := copy_module(template, share=False)):
            return use(copied.eval())

    return watch(tried, key, device).result


def first_pass(template: nn.Module, x: Tensor, key: int) -> tuple[Any, nn.Module, dict[str, Any]]:
    """The outputs, the copy that gave them, and the arguments that each lazy layer got, in the order that they ran."""

    def run(module: nn.Module) -> tuple[Any, nn.Module, dict[str, Any]]:
        arguments: dict[str, Any] = {}

        def note(name: str, _: nn.Module, *given: Any) -> None:
            arguments.setdefault(name, given)

        for name, part in module.named_modules():
            own = *part.parameters(recurse=False), *part.buffers(recurse=False)
            if any(map(is_lazy, own)) and hasattr(part, "_infer_parameters"):
                part.register_forward_pre_hook(partial(note, name), prepend=True, with_kwargs=True)
        with torch.no_grad():
            return module(x.clone()), module, arguments

    return on_a_copy(template, run, x.device, key)


def with_shapes(template: nn.Module, x: Tensor) -> Any:
    """The outputs for `x`. Lazy layers and empty buffers take their shapes from it, and nothing else changes."""
    outputs, tried, arguments = first_pass(template, x, 0)
    with torch.no_grad():
        for name, (args, kwargs) in arguments.items():
            lazy: Any = template.get_submodule(name)
            lazy._infer_parameters(lazy, args, kwargs)
    filled = dict(tried.named_buffers())
    for name, buffer in template.named_buffers():
        if not is_lazy(buffer) and not buffer.numel() and name in filled:
            buffer.data = filled[name].detach().clone()
    return outputs


def needs_shapes(module: nn.Module) -> bool:
    return any(map(is_lazy, module.parameters())) or any(is_lazy(b) or not b.numel() for b in module.buffers())
