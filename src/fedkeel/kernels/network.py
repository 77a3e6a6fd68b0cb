"""The user's module and loss, run for one client as plain PyTorch would run a copy of them."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap

from fedkeel.core import own_generator, streams, trees
from fedkeel.core.arrays import Keys
from fedkeel.core.dispatch import backward
from fedkeel.core.layout import Layout
from fedkeel.core.model import Model
from fedkeel.core.randomness import Randomness
from fedkeel.core.state import State
from fedkeel.core.training import StepLoss
from fedkeel.core.trees import Tree
from fedkeel.errors import describe_failure
from fedkeel.kernels.behaviour import Behaviour, unknown
from fedkeel.kernels.dropout import KeyedStep
from fedkeel.kernels.replica import Replica
from fedkeel.kernels.splitting import Splitter
from fedkeel.kernels.watching import WatchedStep, watch_step
from fedkeel.tasks.losses import Loss
from fedkeel.tasks.task import Batch, Task

ClientReplicas = dict[int, Replica]
"""By a client's position in its block, the copy of the module that it has for the rest of its local training."""


class Network:
    """A module and its loss, with what is known of their behaviour.

    A module whose behaviour is known has one copy for each thread. Any other has a new one for each client.

    Attributes:
        template: Never run, so that nothing of any rows stays in it.
        trial: What a training step on a few rows showed.
    """

    def __init__(self, template: nn.Module, loss: Loss) -> None:
        self.template = template
        self.loss = loss
        self.layout = Layout.of((name, p) for name, p in template.named_parameters() if p.requires_grad)
        self.trial = WatchedStep()
        self._behaviours: dict[tuple[int, bool], Behaviour] = {}
        self._threads = threading.local()
        self._splitter = Splitter()

    def observe(self, x: Tree, y: Tree) -> None:
        """Watch a training step on these rows. They also serve, repeated, when another size of batch is first met."""
        self._keep(x, y, watch_step(self.template, Task(self.loss), (x, y), training=True))

    def observe_made_up(self, x: Tree, y: Tree) -> None:
        """Forget what real rows showed. If the module fails on these, it is allowed to do anything."""
        try:
            self.observe(x, y)
        except Exception:
            worst = unknown(self.template, "it cannot be tried on made-up rows")
            self._keep(x, y, WatchedStep(worst, self.trial.gives_rows))
            self._behaviours[self._row_count, False] = worst

    def _keep(self, x: Tree, y: Tree, trial: WatchedStep) -> None:
        self.trial = trial
        self._rows = x, y
        self._row_count = trees.count_rows(x)
        self._behaviours = {(self._row_count, True): trial.behaviour}
        if trial.behaviour.randomness or not trial.behaviour.is_known:
            # It changes PyTorch's tables, which is best done before any worker reads them.
            own_generator.is_available()

    @property
    def has_batch_norm(self) -> bool:
        return self.trial.behaviour.has_batch_norm

    @property
    def activation_bytes(self) -> int:
        return self.trial.activation_bytes

    @property
    def task(self) -> Task:
        return Task(self.loss, gives_rows=self.trial.gives_rows == [True])

    def initial_buffers(self) -> State:
        """Frozen parameters that the module itself changes, such as a codebook's running means, count as buffers."""
        tensors: dict[str, Tensor] = dict(self.template.named_buffers())
        written = self.trial.behaviour.written - {*self.layout.names}
        tensors |= {name: p for name, p in self.template.named_parameters() if name in written}
        return State(**{name: tensor.detach().clone() for name, tensor in tensors.items()})

    def sample(self, rows: int) -> Batch:
        """A batch of any size, from the rows of the trial."""
        return trees.rows_of(self._rows, torch.arange(rows) % self._row_count)

    def behaviour(self, rows: int, training: bool) -> Behaviour:
        usual = self._watched(self._row_count, training)
        return self._watched(rows, training) if usual.is_known and usual.branches else usual

    def _watched(self, rows: int, training: bool) -> Behaviour:
        if (rows, training) not in self._behaviours:
            with streams.one_at_a_time:
                if (rows, training) not in self._behaviours:
                    try:
                        step = watch_step(self.template, self.task, self.sample(rows), training)
                    except Exception as failure:
                        step = WatchedStep(unknown(self.template, f"a trial step raised {describe_failure(failure)}"))
                    self._behaviours[rows, training] = step.behaviour
        return self._behaviours[rows, training]

    def acts_as_in_the_trial(self, rows: int) -> bool:
        """Whether a training batch of this size has no obstacle for a tuned kernel, and no operation that is new."""
        usual, found = self.trial.behaviour, self.behaviour(rows, training=True)
        has_new_dropout = found.has_dropout and not usual.has_dropout
        return found.obstacle is None and found.operations <= usual.operations and not has_new_dropout

    def new_replica(self, training: bool) -> Replica:
        replica = Replica(self.template, self.layout.names, self.task)
        replica.module.train(training)
        return replica

    def _reused(self, purpose: str, training: bool) -> Replica:
        """This thread's copy for one purpose."""
        if (replica := getattr(self._threads, purpose, None)) is None:
            replica = self.new_replica(training)
            setattr(self._threads, purpose, replica)
        return replica

    def losses_under_vmap(
        self,
        tensors: dict[str, Tensor],
        batches: Batch,
        keys: Keys,
        step: int,
        inside: AbstractContextManager[Any] | None = None,
    ) -> Tensor:
        """The training losses of k clients, whose parameters, buffers and batches are all `[k, ...]`.

        Args:
            inside: A context for the user's code alone.
        """
        is_new = not hasattr(self._threads, "batched")
        replica = self._reused("batched", training=True)
        if is_new:
            replica.poison(tensors)

        def client_loss(own: dict[str, Tensor], batch: Batch, position: Tensor) -> Tensor:
            keyed = self.keyed(keys, step, trees.count_rows(batch[0]), position)
            with replica.substituting(own), keyed, inside or nullcontext():
                return replica.loss(batch)

        losses: Tensor = vmap(client_loss)(tensors, batches, torch.arange(len(keys), device=trees.device(batches[0])))
        return losses

    def keyed(self, keys: Keys, step: int, rows: int, position: Tensor | None = None) -> AbstractContextManager[Any]:
        """A context for keyed dropout. Intercepting every call costs time, so only a step that may need it has one."""
        found = self.behaviour(rows, training=True)
        masks = (found.has_dropout or not found.is_known) and not found.recomputes
        single = found.has_batch_norm and rows == 1
        return KeyedStep(keys, step, position, masks) if masks or single else nullcontext()

    @contextmanager
    def running(self, behaviours: Iterable[Behaviour], keys: Keys, step: int, device: torch.device) -> Iterator[None]:
        """A context in which a module with these behaviours is seeded, and runs alone if it has to."""
        randomness = Randomness.NONE
        alone = False
        for found in behaviours:
            randomness = max(randomness, found.randomness, Randomness.NONE if found.is_known else Randomness.TORCH)
            alone |= found.shares_state
        key = streams.key(keys, "global", step) if randomness else 0
        is_own = randomness is Randomness.TORCH and device.type == "cpu" and own_generator.is_available()
        seeded = own_generator.OwnGenerator(key) if is_own else randomness.seeded(key, device)
        with streams.one_at_a_time if alone else nullcontext(), seeded:
            yield

    def gradients(
        self,
        values: Sequence[Tensor],
        buffers: Mapping[str, Tensor],
        x: Tree,
        y: Tree,
        keys: Keys,
        step: int,
        replicas: ClientReplicas,
        client: int,
        own_loss: StepLoss | None = None,
    ) -> tuple[Tensor, list[Tensor | None]]:
        """One client's loss and gradients on one batch, by plain autograd. The module may change values and buffers."""
        rows = trees.count_rows(x)
        found = self.behaviour(rows, training=True)
        if own_loss is not None:
            # It may run frozen models, and their trial must not happen inside this step's own contexts.
            self.behaviour(rows, training=False)
        with ExitStack() as stack:
            if not found.is_known or found.randomness:
                stack.enter_context(self.running([found], keys, step, trees.device(x)))
            if client in replicas:
                replica = replicas[client]
                # What it has put in the place of its buffers stays there.
                replica.bind(values, {})
                stack.enter_context(replica.guarding_frozen())
            elif found.is_known:
                replica = self._reused("training", training=True)
                replica.bind(values, buffers)
            else:
                replica = replicas[client] = Replica(self.template, self.layout.names, self.task, buffers)
                stack.enter_context(replica.guarding_frozen())
                replica.bind(values, buffers)
                replica.module.train()
            # A layer that is run again in the backward pass would run inside the splitter.
            splits = self._splitter.has_threads() and not found.recomputes
            if splits and not replica.is_split:
                self._splitter.attach_to_layers(replica.module)
                replica.is_split = True
            with torch.enable_grad(), self.keyed(keys, step, rows):
                if own_loss is None:
                    loss = replica.loss((x, y))
                else:
                    loss = own_loss(replica, (x, y), client, streams.key(keys, step))
            if found.plain_backward and not found.shares_state:
                stack.close()
            if loss.requires_grad:
                if splits:
                    self._splitter.attach_to_graph(loss, rows)
                backward(loss)
        gradients = replica.gradients()
        if client in replicas:
            replica.check_frozen()
            # As in torch.optim, a parameter that has been put in another's place is not stepped.
            replaced = replica.collect(values, buffers)
            gradients = [None if is_new else gradient for gradient, is_new in zip(gradients, replaced, strict=True)]
        return loss.detach(), gradients

    @contextmanager
    def evaluating(
        self, model: Model, sizes: Iterable[int], key: int, purpose: str = "evaluation"
    ) -> Iterator[Replica]:
        """The module in evaluation mode, for batches of these sizes. `model` stays as it is.

        Args:
            purpose: Two that are open at once in one thread need different ones.
        """
        behaviours = [self.behaviour(rows, training=False) for rows in set(sizes)]
        buffers = {name: buffer.clone() for name, buffer in model.buffers.items()}
        with self.running(behaviours, streams.derive(key), 0, model.x.device):
            if all(found.is_known for found in behaviours):
                replica = self._reused(purpose, training=False)
                replica.bind(self.layout.split(model.x), buffers)
                yield replica
                return
            copied = {name for found in behaviours for name in found.written} | buffers.keys()
            replica = Replica(self.template, self.layout.names, self.task, copied)
            replica.bind(self.layout.split(model.x.clone()), buffers)
            with replica.guarding_frozen():
                replica.module.eval()
                yield replica
            replica.check_frozen()
