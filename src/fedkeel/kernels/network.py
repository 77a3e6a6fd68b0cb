"""The user's module and loss, run for one client as plain PyTorch would run a copy of them."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fedkeel.core import streams
from fedkeel.core.arrays import Keys
from fedkeel.core.layout import Layout
from fedkeel.core.model import Model
from fedkeel.core.randomness import Randomness
from fedkeel.core.state import State
from fedkeel.errors import describe_failure
from fedkeel.kernels.behaviour import Behaviour, unknown
from fedkeel.kernels.dropout import KeyedStep
from fedkeel.kernels.replica import Replica
from fedkeel.kernels.watched_step import Step
from fedkeel.kernels.watching import watch_step
from fedkeel.tasks.losses import Loss

Kept = dict[int, Replica]
"""By a client's position in its block, the copy of the module that it has for the rest of its local training."""


class Network:
    """A module whose behaviour is known has one copy for each thread. Any other has a new one for each client.

    Attributes:
        template: Never run, so that nothing of any rows stays in it.
        trial: What a training step on a few rows showed.
    """

    def __init__(self, template: nn.Module, loss: Loss) -> None:
        self.template, self.loss = template, loss
        self.layout = Layout.of((name, p) for name, p in template.named_parameters() if p.requires_grad)
        self.trial = Step()
        self._behaviours: dict[tuple[int, bool], Behaviour] = {}
        self._threads = threading.local()

    def observe(self, x: Tensor, y: Any) -> None:
        """Watch a training step on these rows. They also serve, repeated, when another size of batch is first met."""
        self.trial = watch_step(self.template, self.loss, x, y, training=True)
        self._rows, self._behaviours = (x, y), {(len(x), True): self.trial.behaviour}

    def observe_made_up(self, x: Tensor, y: Any) -> None:
        """Forget what real rows showed. If the module fails on these, it is allowed to do anything."""
        try:
            self.observe(x, y)
        except Exception:
            worst = unknown(self.template, "it cannot be tried on made-up rows")
            self.trial = Step(worst, self.trial.gives_rows)
            self._rows, self._behaviours = (x, y), {(len(x), True): worst, (len(x), False): worst}

    @property
    def has_batch_norm(self) -> bool:
        return self.trial.behaviour.has_batch_norm

    @property
    def activation_bytes(self) -> int:
        return self.trial.activation_bytes

    @property
    def _gives_rows(self) -> bool:
        return self.trial.gives_rows == [True]

    def initial_buffers(self) -> State:
        """Frozen parameters that the module itself changes, such as a codebook's running means, count as buffers."""
        tensors: dict[str, Tensor] = dict(self.template.named_buffers())
        written = self.trial.behaviour.written - {*self.layout.names}
        tensors |= {name: p for name, p in self.template.named_parameters() if name in written}
        return State(**{name: tensor.detach().clone() for name, tensor in tensors.items()})

    def sample(self, rows: int) -> tuple[Tensor, Any]:
        """A batch of any size, from the rows of the trial."""
        chosen = torch.arange(rows) % len(self._rows[0])
        found: tuple[Tensor, Any] = pytree.tree_map(lambda part: part[chosen], self._rows)
        return found

    def behaviour(self, rows: int, training: bool) -> Behaviour:
        usual = self._watched(len(self._rows[0]), training)
        return self._watched(rows, training) if usual.is_known and usual.branches else usual

    def _watched(self, rows: int, training: bool) -> Behaviour:
        if (rows, training) not in self._behaviours:
            with streams.one_at_a_time:
                if (rows, training) not in self._behaviours:
                    try:
                        step = watch_step(self.template, self.loss, *self.sample(rows), training, self._gives_rows)
                    except Exception as failure:
                        step = Step(unknown(self.template, f"a trial step raised {describe_failure(failure)}"))
                    self._behaviours[rows, training] = step.behaviour
        return self._behaviours[rows, training]

    def acts_as_in_the_trial(self, rows: int) -> bool:
        """Whether a training batch of this size has no obstacle for a tuned kernel, and no operation that is new."""
        usual, found = self.trial.behaviour, self.behaviour(rows, training=True)
        return (
            found.obstacle is None and found.operations <= usual.operations and found.has_dropout <= usual.has_dropout
        )

    def new_replica(self, training: bool) -> Replica:
        replica = Replica(self.template, self.layout.names, self._gives_rows)
        replica.module.train(training)
        return replica

    def _reused(self, purpose: str, training: bool) -> Replica:
        """This thread's copy for one purpose."""
        if (replica := getattr(self._threads, purpose, None)) is None:
            replica = self.new_replica(training)
            setattr(self._threads, purpose, replica)
        return replica

    @contextmanager
    def substituted(self, tensors: Mapping[str, Tensor]) -> Iterator[Replica]:
        """The module in training mode, with tensors that `vmap` has batched for its parameters and buffers."""
        is_new = not hasattr(self._threads, "batched")
        replica = self._reused("batched", training=True)
        if is_new:
            replica.spoil(tensors)
        with replica.substituting(tensors):
            yield replica

    def keyed(self, keys: Keys, step: int, rows: int, position: Tensor | None = None) -> AbstractContextManager[Any]:
        """Intercepting every call costs time, so it is done only for a step that may need it."""
        found = self.behaviour(rows, training=True)
        masks = (found.has_dropout or not found.is_known) and not found.recomputes
        single = found.has_batch_norm and rows == 1
        return KeyedStep(keys, step, position, masks) if masks or single else nullcontext()

    @contextmanager
    def running(self, behaviours: Iterable[Behaviour], keys: Keys, step: int, device: torch.device) -> Iterator[None]:
        """Seeded, and alone if it has to be."""
        randomness, alone = Randomness.NONE, False
        for found in behaviours:
            randomness = max(randomness, found.randomness, Randomness.NONE if found.is_known else Randomness.TORCH)
            alone |= found.shares_state
        seeded = randomness.seeded(streams.key(keys, "global", step), device) if randomness else nullcontext()
        with streams.one_at_a_time if alone else nullcontext(), seeded:
            yield

    def gradients(
        self,
        values: Sequence[Tensor],
        buffers: Mapping[str, Tensor],
        x: Tensor,
        y: Any,
        keys: Keys,
        step: int,
        kept: Kept,
        client: int,
    ) -> tuple[Tensor, list[Tensor | None]]:
        """One client's loss and gradients on one batch, by plain autograd. The module may change values and buffers."""
        found = self.behaviour(len(x), training=True)
        with ExitStack() as stack:
            if not found.is_known or found.randomness:
                stack.enter_context(self.running([found], keys, step, x.device))
            if found.is_known and client not in kept:
                (replica := self._reused("training", training=True)).bind(values, buffers)
            elif client in kept:
                # What it has put in the place of its buffers stays there.
                (replica := kept[client]).bind(values, {})
                stack.enter_context(replica.guarding_frozen())
            else:
                replica = kept[client] = Replica(self.template, self.layout.names, self._gives_rows, buffers)
                stack.enter_context(replica.guarding_frozen())
                replica.bind(values, buffers)
                replica.module.train()
            with torch.enable_grad(), self.keyed(keys, step, len(x)):
                loss = self.loss(replica(x), y)
            if found.plain_backward and not found.shares_state:
                stack.close()
            if loss.requires_grad:
                loss.backward()
        gradients = replica.gradients()
        if client in kept:
            replica.check_frozen()
            # As in torch.optim, a parameter that has been put in another's place is not stepped.
            replaced = replica.collect(values, buffers)
            gradients = [None if is_new else gradient for gradient, is_new in zip(gradients, replaced, strict=True)]
        return loss.detach(), gradients

    @contextmanager
    def evaluating(self, model: Model, sizes: Iterable[int], key: int) -> Iterator[Replica]:
        """The module in evaluation mode, for batches of these sizes. `model` stays as it is."""
        behaviours = [self.behaviour(rows, training=False) for rows in set(sizes)]
        buffers = {name: buffer.clone() for name, buffer in model.buffers.items()}
        with self.running(behaviours, streams.derive(key), 0, model.x.device):
            if all(found.is_known for found in behaviours):
                (replica := self._reused("evaluation", training=False)).bind(self.layout.split(model.x), buffers)
                yield replica
                return
            copied = {name for found in behaviours for name in found.written} | buffers.keys()
            replica = Replica(self.template, self.layout.names, self._gives_rows, copied)
            replica.bind(self.layout.split(model.x.clone()), buffers)
            with replica.guarding_frozen():
                replica.module.eval()
                yield replica
            replica.check_frozen()
