"""Each thread's own copy of the user's module, which computes with whatever tensors it is bound to."""

import copy
import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, is_lazy

from fedkeel.core import streams
from fedkeel.core.arrays import Keys
from fedkeel.core.layout import Layout
from fedkeel.errors import ModelError
from fedkeel.kernels.dropout import KeyedStep
from fedkeel.kernels.losses import Loss

SMALLEST_HELD_ONCE = 1 << 20


def held_once(module: nn.Module) -> dict[int, nn.Parameter]:
    """By their ids, the frozen parameters that are too large to copy. Nothing may write to them."""
    # With max_norm an embedding rescales its own rows.
    rescaled = {id(p) for part in module.modules() if getattr(part, "max_norm", None) for p in part.parameters()}
    frozen = (p for p in module.parameters() if not (p.requires_grad or is_lazy(p) or id(p) in rescaled))
    return {id(p): p for p in frozen if p.nbytes >= SMALLEST_HELD_ONCE}


def copy_module(module: nn.Module, *, share: bool) -> nn.Module:
    """A deep copy that keeps ties. Parameters use the original's memory: with `share` all, and else those held once."""
    memo: dict[int, Any] = {}
    for part in module.modules():
        # Tensors computed from parameters, as weight normalisation leaves behind, refuse to be copied.
        memo |= {id(v): v.detach() for v in vars(part).values() if isinstance(v, Tensor) and not v.is_leaf}
    memo |= {id(b): UninitializedBuffer() for b in module.buffers() if isinstance(b, UninitializedBuffer)}
    shared = module.parameters() if share else held_once(module).values()
    memo |= {id(p): nn.Parameter(p.data, p.requires_grad) for p in shared}
    copied = copy.deepcopy(module, memo)
    # Copying a tensor leaves its gradient hooks behind, and they are part of how the model trains.
    for original, parameter in zip(module.parameters(), copied.parameters(), strict=True):
        for hook in (original._backward_hooks or {}).values():
            parameter.register_hook(hook)
    return copied


def cast(module: nn.Module, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """In place. Unlike `module.to(dtype)`, this leaves complex buffers complex."""
    return (module.double() if dtype == torch.float64 else module.float()).to(device)


def _keep_batch_dimension(module: nn.Module, inputs: tuple[Tensor], outputs: Any) -> Any:
    """Many modules end in `.squeeze()`, which for a batch of one row removes the batch too."""
    squeezed = isinstance(outputs, Tensor) and len(inputs[0]) == 1 and outputs.shape[:1] != (1,)
    return outputs.unsqueeze(0) if squeezed else None


def _parameters_behind(loss: Tensor) -> set[int]:
    """The ids of all parameters that the loss was computed from."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    leaves = (getattr(node, "variable", None) for node in seen)
    return {id(leaf) for leaf in leaves if isinstance(leaf, nn.Parameter)}


def _watch_outputs(module: nn.Module) -> list[int]:
    """A list that fills with the bytes of each new tensor that an innermost layer gives."""
    sizes: list[int] = []

    def note(layer: nn.Module, inputs: tuple[Any, ...], outputs: Any) -> None:
        for output in outputs if isinstance(outputs, tuple) else [outputs]:
            if isinstance(output, Tensor) and not any(output is given or output._base is given for given in inputs):
                sizes.append(output.numel() * output.element_size())

    for layer in module.modules():
        if next(layer.children(), None) is None:
            layer.register_forward_hook(note)
    return sizes


class Replica:
    def __init__(self, template: nn.Module, layout: Layout) -> None:
        self.module = copy_module(template, share=True)
        self.parameters = [self.module.get_parameter(name) for name in layout.names]
        # Where each buffer is registered: in several places, if modules share it.
        names = {id(buffer): name for name, buffer in self.module.named_buffers()}
        self._slots = [
            (names[id(buffer)], part._buffers, key)
            for part in self.module.modules()
            for key, buffer in part._buffers.items()
            if buffer is not None
        ]
        self.module.train()
        self._training = True

    def in_mode(self, training: bool) -> nn.Module:
        if training != self._training:
            self.module.train(training)
            self._training = training
        return self.module

    def bind(self, values: Sequence[Tensor], buffers: Mapping[str, Tensor]) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.data = value
        for name, table, key in self._slots:
            table[key] = buffers[name]

    def collect(self, buffers: Mapping[str, Tensor]) -> None:
        """Copy back the buffers that the module replaced instead of changing in place."""
        for name, table, key in self._slots:
            if (current := table[key]) is not buffers[name] and current is not None:
                buffers[name].copy_(current.detach())


class Network:
    """The user's module and loss, and what one trial step showed about them.

    Attributes:
        has_batch_norm: A last batch of one row is then merged with the batch before it.
        draws_globally: It uses a process-wide random stream for something other than plain dropout.
        signature: The trial's loss, and the norms of its gradient and of its change to the buffers. They tell
            this model and loss from others that have the same weights.
        recomputes: Its backward pass runs layers again, as activation checkpointing does.
        has_special_embedding: It has one with options that `vmap` would apply to only the first client.
        activation_bytes: About what a training step holds for each row: the outputs of all its layers.
    """

    def __init__(self, template: nn.Module, loss: Loss) -> None:
        self.template, self.loss = template, loss
        self.layout = Layout.of((name, p) for name, p in template.named_parameters() if p.requires_grad)
        self.has_batch_norm = self.draws_globally = self.recomputes = self.has_special_embedding = False
        self._has_dropout = self._gives_rows = False
        self.signature: list[float] = []
        self.activation_bytes = 0
        self._threads = threading.local()

    @property
    def replica(self) -> Replica:
        if not hasattr(self._threads, "replica"):
            self._threads.replica = Replica(self.template, self.layout)
            if self._gives_rows:
                self._threads.replica.module.register_forward_hook(_keep_batch_dimension)
        replica: Replica = self._threads.replica
        return replica

    def observe(self, x: Tensor, y: Tensor) -> None:
        """Take one trial step, to learn what later steps must guard against."""
        module = copy_module(self.template, share=False).train()
        sizes = _watch_outputs(module)
        with streams.global_streams(0, x.device), torch.enable_grad():
            before = streams.global_streams_mark(x.device)
            with KeyedStep(streams.derive(0), 0) as mode:
                loss = self.loss(outputs := module(x), y)
            self.activation_bytes = sum(sizes) // len(x)
            self.draws_globally = streams.global_streams_mark(x.device) != before
            if _parameters_behind(loss) - {id(parameter) for parameter in module.parameters()}:
                raise ModelError(
                    "The loss uses parameters that are not being trained: its own, or those of the module that was "
                    "passed in, of which each client trains a copy. Have the module return a penalty on its weights "
                    "among its outputs, or use local.weight_decay."
                )
            for part in module.modules():
                part.register_forward_pre_hook(lambda *_: setattr(self, "recomputes", True))
            if loss.requires_grad:
                loss.backward()
        self.has_batch_norm, self.has_special_embedding = mode.saw_batch_norm, mode.saw_special_embedding
        self._gives_rows = isinstance(outputs, Tensor) and outputs.shape[:1] == x.shape[:1]
        # A recomputed dropout finds its mask again only in the global stream.
        self._has_dropout = mode.dropout_calls > 0 and not self.recomputes
        self.draws_globally |= mode.dropout_calls > 0 and self.recomputes
        gradients = [p.grad.to_dense() for p in module.parameters() if p.grad is not None]
        pairs = zip(module.buffers(), self.template.buffers(), strict=True)
        changes = [(new - old).nan_to_num() for new, old in pairs if new.is_floating_point()]
        norms = [math.hypot(*(float(t.detach().norm()) for t in each)) for each in (gradients, changes)]
        self.signature = [float(loss.detach()), *norms]

    def keyed(self, keys: Keys, step: int, rows: int, position: Tensor | None = None) -> AbstractContextManager[Any]:
        """Intercepting every call costs time, so it is done only for a step that needs it."""
        needed = self._has_dropout or (self.has_batch_norm and rows == 1)
        return KeyedStep(keys, step, position) if needed else nullcontext()

    def seeded(self, keys: Keys, step: int, device: torch.device) -> AbstractContextManager[None]:
        if not self.draws_globally:
            return nullcontext()
        return streams.global_streams(streams.key(keys, "global", step), device)

    def gradients(
        self, values: Sequence[Tensor], buffers: Mapping[str, Tensor], x: Tensor, y: Tensor, keys: Keys, step: int
    ) -> tuple[Tensor, list[Tensor | None]]:
        """One client's loss and gradients on one batch, by plain autograd."""
        replica = self.replica
        replica.bind(values, buffers)
        with torch.enable_grad(), self.seeded(keys, step, x.device), self.keyed(keys, step, len(x)):
            loss = self.loss(replica.in_mode(training=True)(x), y)
        replica.collect(buffers)
        if loss.requires_grad:
            # Recomputation sets and restores the global stream, which other threads must not see.
            with self.seeded(keys, step, x.device) if self.recomputes else nullcontext():
                loss.backward()
        found = [None if p.grad is None else p.grad.to_dense() for p in replica.parameters]
        for parameter in replica.parameters:
            parameter.grad = None
        return loss.detach(), found
