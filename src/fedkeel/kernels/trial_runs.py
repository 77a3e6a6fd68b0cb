"""Running the user's module during set-up, so that nothing of the rows that it sees stays in it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils import _pytree as pytree

from fedkeel.core import streams, trees
from fedkeel.core.trees import BatchInputs, Tree
from fedkeel.kernels.copies import computed_attributes, copy_module, sparing_the_original
from fedkeel.kernels.outside_state import noting_changes
from fedkeel.kernels.watching import graph_of
from fedkeel.tasks.task import Task

Result = TypeVar("Result")


def made_up_rows(x: Tree, y: Tree) -> tuple[Tree, Tree]:
    """Rows of the same shapes and types that owe nothing to anyone's values: floats from 0 to 1, or 0 and 1."""
    rng = streams.generator(0, "made-up rows")

    def like(part: Tensor) -> Tensor:
        drawn = torch.from_numpy(rng.random(part.shape, np.float32))
        return (drawn if part.is_floating_point() else drawn > 0.5).to(part)

    if not isinstance(x, BatchInputs):
        return trees.apply(like, x), like(y)

    def made_up(leaf: Any) -> Any:
        """Integers may be masks or lengths, for which 1 is safer than 0."""
        if trees.is_packed(leaf):
            return leaf._replace(data=made_up(leaf.data))
        if isinstance(leaf, Tensor):
            return like(leaf) if leaf.is_floating_point() else torch.ones_like(leaf)
        return "made up" if isinstance(leaf, str) else type(leaf)(1) if isinstance(leaf, int | float) else leaf

    inputs, targets = pytree.tree_map(made_up, (x, y), is_leaf=trees.is_packed)
    return replace(inputs, again=lambda positions: made_up_rows(*x.again(positions))), targets


def on_a_copy(template: nn.Module, use: Callable[[nn.Module], Result], device: torch.device, key: int = 0) -> Result:
    """What `use` gives for a new copy in evaluation mode. The copy is dropped: it may keep the values that it saw."""

    def tried() -> Result:
        with sparing_the_original(copied := copy_module(template, share=False)):
            return use(copied.eval())

    return noting_changes(tried, key, device).result


def outputs_of(module: nn.Module, x: Tree) -> Any:
    """Its outputs for a clone of `x`, since a module may change its inputs in place."""
    return Task().outputs(module, trees.clone(x))


def first_pass(template: nn.Module, x: Tree, key: int) -> tuple[Any, nn.Module, dict[str, Any]]:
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
            return outputs_of(module, x), module, arguments

    return on_a_copy(template, run, trees.device(x), key)


def layer_inputs(template: nn.Module, x: Tree, layers: Iterable[str]) -> dict[str, Any]:
    """The first input of each of these layers that runs, in the order of their last runs."""
    ran: dict[str, Any] = {}
    layers = list(dict.fromkeys(layers))

    def note(name: str, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        ran.pop(name, None)
        ran[name] = inputs[0] if inputs else None

    def run(module: nn.Module) -> None:
        for name in layers:
            module.get_submodule(name).register_forward_pre_hook(partial(note, name))
        with torch.enable_grad():
            outputs_of(module, x)

    on_a_copy(template, run, trees.device(x))
    return ran


def stale_attribute(original: nn.Module, template: nn.Module, x: Tree) -> str | None:
    """An attribute that was computed from parameters outside the forward pass, and that the outputs depend on."""
    places = [(path, key) for path, layer in original.named_modules() for key in computed_attributes(layer)]

    def run(module: nn.Module) -> str | None:
        marked = {f"{path}.{key}": getattr(module.get_submodule(path), key).requires_grad_() for path, key in places}
        with torch.enable_grad():
            outputs = trees.tensors(outputs_of(module.train(), x))
        reached = {id(getattr(node, "variable", None)) for output in outputs for node in graph_of(output)}
        return next((name.lstrip(".") for name, tensor in marked.items() if id(tensor) in reached), None)

    return on_a_copy(template, run, trees.device(x)) if places else None


def unsaved_buffer(template: nn.Module, x: Tree) -> str | None:
    """A buffer with `persistent=False` that training changes, and that the outputs in evaluation then depend on."""
    saved = template.state_dict(keep_vars=True)
    unsaved = {name: buffer for name, buffer in template.named_buffers() if name not in saved}

    @torch.no_grad()
    def run(module: nn.Module) -> str | None:
        def evaluated() -> list[Tensor]:
            with streams.global_streams(0):
                outputs = outputs_of(copy_module(module, share=True).eval(), x)
            return [leaf.nan_to_num() for leaf in trees.tensors(outputs)]

        outputs_of(module.train(), x)
        after = dict(module.named_buffers())
        trained = None
        for name, initial in unsaved.items():
            # One that changes its shape is a cache, and is not averaged.
            if name in after and after[name].shape == initial.shape and not torch.equal(after[name], initial):
                trained = evaluated() if trained is None else trained
                after[name].data = initial.clone()
                if not all(map(torch.equal, trained, evaluated())):
                    return name
        return None

    return on_a_copy(template, run, trees.device(x)) if unsaved else None


def with_shapes(template: nn.Module, x: Tree) -> Any:
    """The outputs for `x`. Lazy layers and buffers take their shapes from it, and nothing else changes."""
    outputs, tried, arguments = first_pass(template, x, 0)
    with torch.no_grad():
        for name, (args, kwargs) in arguments.items():
            lazy: Any = template.get_submodule(name)
            lazy._infer_parameters(lazy, args, kwargs)
    for name in _resized(template, tried):
        template.get_buffer(name).data = tried.get_buffer(name).detach().clone()
    return outputs


def _resized(template: nn.Module, tried: nn.Module) -> list[str]:
    """The saved buffers that have another shape in a copy that has run, as those of quantisation by channel do."""
    saved, buffers = tried.state_dict(keep_vars=True), template.named_buffers()
    return [name for name, b in buffers if name in saved and not is_lazy(b) and b.shape != saved[name].shape]


def needs_shapes(template: nn.Module, tried: nn.Module) -> bool:
    return any(map(is_lazy, (*template.parameters(), *template.buffers()))) or bool(_resized(template, tried))
