"""Each thread's own copy of the user's module, which computes with whatever tensors it is bound to."""

import copy
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fedkeel.core import streams
from fedkeel.core.arrays import Keys
from fedkeel.core.layout import Layout
from fedkeel.kernels.dropout import KeyedStep
from fedkeel.kernels.losses import Loss, RowLoss


def copy_module(module: nn.Module, *, share: bool) -> nn.Module:
    """A deep copy that keeps ties. With `share`, its parameters use the original's memory."""
    memo: dict[int, Any] = {}
    for part in module.modules():
        # Tensors computed from parameters, as weight normalisation leaves behind, refuse to be copied.
        memo |= {id(v): v.detach() for v in vars(part).values() if isinstance(v, Tensor) and not v.is_leaf}
    if share:
        memo |= {id(p): nn.Parameter(p.data, p.requires_grad) for p in module.parameters()}
    copied = copy.deepcopy(module, memo)
    # Copying a tensor leaves its gradient hooks behind, and they are part of how the model trains.
    for original, parameter in zip(module.parameters(), copied.parameters(), strict=True):
        for hook in (original._backward_hooks or {}).values():
            parameter.register_hook(hook)
    return copied


def _keep_batch_dimension(module: nn.Module, inputs: tuple[Tensor], outputs: Any) -> Any:
    """Many modules end in `.squeeze()`, which for a batch of one row removes the batch too."""
    squeezed = isinstance(outputs, Tensor) and len(inputs[0]) == 1 and outputs.shape[:1] != (1,)
    return outputs.unsqueeze(0) if squeezed else None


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
    """

    def __init__(self, template: nn.Module, loss: Loss) -> None:
        self.template, self.loss = template, loss
        self.layout = Layout.of((name, p) for name, p in template.named_parameters() if p.requires_grad)
        self.has_batch_norm = self.draws_globally = False
        self._has_dropout = False
        self._threads = threading.local()

    @property
    def replica(self) -> Replica:
        if not hasattr(self._threads, "replica"):
            self._threads.replica = Replica(self.template, self.layout)
            if isinstance(self.loss, RowLoss):
                self._threads.replica.module.register_forward_hook(_keep_batch_dimension)
        replica: Replica = self._threads.replica
        return replica

    def observe(self, x: Tensor, y: Tensor) -> float:
        """Take one forward pass, to learn what later steps must guard against. Returns its loss."""
        module = copy_module(self.template, share=False).train()
        with streams.global_streams(0, x.device), KeyedStep(streams.derive(0), 0) as mode:
            before = streams.global_streams_mark(x.device)
            loss = self.loss(module(x), y)
            self.draws_globally = streams.global_streams_mark(x.device) != before
        self.has_batch_norm, self._has_dropout = mode.saw_batch_norm, mode.dropout_calls > 0
        return float(loss.detach())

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
        if not loss.requires_grad:
            return loss, [None] * len(values)
        found = torch.autograd.grad(loss, replica.parameters, allow_unused=True)
        return loss.detach(), [g.to_dense() if g is not None and g.is_sparse else g for g in found]
