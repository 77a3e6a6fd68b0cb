"""A copy of the user's module that computes with whatever tensors it is bound to."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fedkeel.core.dispatch import CallWriteWatch, WriteWatch
from fedkeel.core.trees import Tree
from fedkeel.errors import ModelError
from fedkeel.kernels.copies import copy_module
from fedkeel.tasks.task import Batch, Task

_Place = tuple[nn.Module, str]


def _places(module: nn.Module) -> dict[int, list[_Place]]:
    """By a tensor's id, where it is registered: in several places, if layers share it."""
    found: dict[int, list[_Place]] = {}
    for part in module.modules():
        for key, tensor in (*part._parameters.items(), *part._buffers.items()):
            if tensor is not None:
                found.setdefault(id(tensor), []).append((part, key))
    return found


def _is_view_of(tensor: Tensor, other: Tensor) -> bool:
    return tensor.data_ptr() == other.data_ptr() and (tensor.shape, tensor.stride()) == (other.shape, other.stride())


def _refuse_change(name: str) -> None:
    raise ModelError(
        f"The model changes or unfreezes its frozen parameter {name} at some steps, but did not in a trial. "
        "Register it as a buffer, or set its requires_grad before training."
    )


class Replica:
    """A copy of the template. It shares the template's frozen parameters, apart from those in `copied`.

    Args:
        trained: The names of the parameters that `bind` is given.

    Attributes:
        is_split: Its large layers may run on several threads.
    """

    def __init__(self, template: nn.Module, trained: Sequence[str], task: Task, copied: Collection[str] = ()) -> None:
        self.module = copy_module(template, share=True)
        self.is_split = False
        self._task = task
        self._trained = trained
        self._tensors: dict[str, Tensor] = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        places = _places(self.module)
        self._places = {name: places[id(tensor)] for name, tensor in self._tensors.items()}
        self.parameters = [self._tensors[name] for name in trained]
        rest = {name: p for name, p in self.module.named_parameters() if name not in {*trained}}
        for name in rest.keys() & {*copied}:
            rest[name].data = rest[name].data.clone()
        self._shared = {name: parameter.data for name, parameter in rest.items() if name not in copied}
        self._versions = {name: rest[name]._version for name in self._shared}

    def __call__(self, inputs: Tree) -> Any:
        return self._task.outputs(self.module, inputs)

    def loss(self, batch: Batch) -> Tensor:
        return self._task.loss(self.module, batch)

    def bind(self, values: Sequence[Tensor], buffers: Mapping[str, Tensor]) -> None:
        """The module keeps its own tensors, which it may hold in other attributes too, and they get new memory."""
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.data = value
        for name, buffer in buffers.items():
            self._tensors[name].data = buffer

    @contextmanager
    def substituting(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Other tensors stand in the places of the module's own, as `vmap` needs."""
        try:
            self._place(tensors)
            yield
        finally:
            self._place({name: self._tensors[name] for name in tensors})

    def _place(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            for part, key in self._places[name]:
                table: dict[str, Any] = part._parameters if key in part._parameters else part._buffers
                table[key] = tensor

    def poison(self, names: Iterable[str]) -> None:
        """Make its own tensors NaN, so that a trial fails if it gets past their substitutes by another attribute."""
        for own in (self._tensors[name] for name in names):
            if own.is_floating_point():
                own.data = own.new_full((), torch.nan).expand(own.shape)

    def _current(self, name: str) -> Tensor | None:
        """What stands in a tensor's place now."""
        own = self._tensors[name]
        for part, key in self._places[name]:
            # A module finds its parameters only after a failed look-up, which would show in a small step.
            is_registered = part._parameters.get(key) is own and key not in vars(part)
            if not is_registered and (found := getattr(part, key, None)) is not own:
                return found
        return own

    def gradients(self) -> list[Tensor | None]:
        """The trained parameters' gradients, which they no longer hold afterwards."""
        found = [None if p.grad is None else p.grad.to_dense() for p in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        return found

    def collect(self, values: Sequence[Tensor], buffers: Mapping[str, Tensor]) -> list[bool]:
        """Copy back what the module assigned instead of changing it in place. Returns which parameters it replaced."""
        for name, held in (*zip(self._trained, values, strict=True), *buffers.items()):
            if (current := self._current(name)) is None or _is_view_of(current, held):
                continue
            if current.shape == held.shape:
                held.copy_(current.detach())
            elif not any(key in part._non_persistent_buffers_set for part, key in self._places[name]):
                raise ModelError(
                    f"The model changes the shape of {name} as it trains, from {list(held.shape)} to "
                    f"{list(current.shape)}, so the clients' copies could not be averaged. If it is only a cache, "
                    "register it with persistent=False."
                )
        return [self._current(name) is not self._tensors[name] for name in self._trained]

    @cached_property
    def _guard(self) -> AbstractContextManager[Any]:
        if not self._shared:
            return nullcontext()
        watch = WriteWatch(self._shared.items(), _refuse_change)
        is_scripted = any(isinstance(part, torch.jit.ScriptModule) for part in self.module.modules())
        return watch if is_scripted else CallWriteWatch(watch)

    def guarding_frozen(self) -> AbstractContextManager[Any]:
        """All clients share the frozen parameters that no trial step changed, so a later change is refused."""
        return self._guard

    def check_frozen(self) -> None:
        """Refuse a change to a frozen parameter that got past the guard, as one does that writes to no memory."""
        for name, memory in self._shared.items():
            if self._tensors[name]._version != self._versions[name]:
                _refuse_change(name)
            if (current := self._current(name)) is None or current.grad is not None or not _is_view_of(current, memory):
                _refuse_change(name)
