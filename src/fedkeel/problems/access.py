"""Running the user's module for an algorithm: its own loss, features and frozen models."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedkeel.core import streams, trees
from fedkeel.core.batch import Batch, BatchFunction, Forward
from fedkeel.core.model import Model
from fedkeel.core.options import OptionError
from fedkeel.core.phrases import some
from fedkeel.core.state import State
from fedkeel.core.training import StepLoss
from fedkeel.core.traits import Traits
from fedkeel.core.trees import Tree
from fedkeel.errors import ModelError
from fedkeel.kernels.network import Network
from fedkeel.kernels.replica import Replica
from fedkeel.kernels.trial_runs import first_pass, layer_inputs
from fedkeel.problems.supervised import Supervised
from fedkeel.tasks.outputs import entry
from fedkeel.tasks.own_loss import OwnLoss

Rows = tuple[Tree, Tree]

_MOST_LAYERS_NAMED = 8


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class ModelAccess:
    """Calls an algorithm's functions on batches. It holds no client's rows, so a server has one too.

    Attributes:
        head: The layer whose input is the features, if the algorithm needs one, and `features` their width.
        classes: How many the model scores, if the algorithm needs labels.
        example: Rows of the right form, from which the form of an upload is worked out.
        is_cross_entropy: The model returns its own loss, and that is the plain cross-entropy of its logits.
        complete: Gives the whole module's numbers from the algorithm's, which lack any personal layers.
    """

    network: Network
    head: str | None
    features: int
    classes: int
    example: Rows
    is_cross_entropy: bool
    complete: Callable[[Model], Model] = _unchanged

    @property
    def gives_own_loss(self) -> bool:
        return isinstance(self.network.loss, OwnLoss)

    def step_loss(self, function: BatchFunction, buffers: Mapping[str, Tensor]) -> StepLoss:
        """`function` as the loss of a block's local steps. `buffers` are the block's from before them."""

        def loss(module: Replica, rows: Rows, client: int, key: int) -> Tensor:
            own = State(**{name: values[client] for name, values in buffers.items()})
            return _one_number(function(_Batch(self, module, own, rows, client, key)))

        return loss

    def value(self, function: BatchFunction, model: Model, rows: Rows, client: int, key: int) -> Tensor:
        """What `function` gives with the model in evaluation mode."""
        with self.network.evaluating(self.complete(model), [trees.count_rows(rows[0])], key, "measuring") as module:
            value = function(_Batch(self, module, model.buffers, rows, client, key))
        if not isinstance(value, Tensor):
            raise TypeError(f"the function given to local.mean should return a tensor, not a {type(value).__name__}")
        return value.detach()

    def gradient(self, function: BatchFunction, model: Model, inputs: Tree, key: int) -> Tensor:
        """That of `function` in the model's weights, `[d]`, in evaluation mode."""
        with self.network.evaluating(model, [trees.count_rows(inputs)], key, "measuring") as module:
            with torch.enable_grad():
                loss = _one_number(function(_Batch(self, module, model.buffers, (inputs, None), 0, key)))
            return self.network.layout.join(torch.autograd.grad(loss, module.parameters, materialize_grads=True))


def _one_number(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.dim():
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise TypeError(f"the algorithm's loss should return one number as a tensor, not {found}")
    if not loss.requires_grad:
        raise ValueError("the algorithm's loss has no gradient. Compute it from batch.forward()")
    return loss


class _Batch(Batch):
    def __init__(self, access: ModelAccess, module: Replica, buffers: State, rows: Rows, client: int, key: int) -> None:
        self.client = client
        self.inputs, self.targets = rows
        self._access = access
        self._module = module
        self._buffers = buffers
        self._key = key

    @cached_property
    def generator(self) -> torch.Generator:  # type: ignore[override]
        return torch.Generator().manual_seed(streams.key(self._key, "own loss") >> 32)

    def _run(self, module: Replica, inputs: Tree) -> Forward:
        # A module may change its inputs in place, and they are needed again.
        inputs = trees.clone(inputs)
        heard: list[Any] = []

        def listen(layer: nn.Module, given: tuple[Any, ...]) -> None:
            heard[:] = given[:1]

        head = self._access.head
        with nullcontext() if head is None else module.module.get_submodule(head).register_forward_pre_hook(listen):
            outputs = module(inputs)
        logits = entry(outputs, "logits") if self._access.gives_own_loss else outputs
        return Forward(outputs, logits, heard[0] if heard else None)

    def forward(self, inputs: Any = None) -> Forward:
        return self._run(self._module, self.inputs if inputs is None else inputs)

    def frozen(self, x: Tensor, buffers: Mapping[str, Tensor] | None = None) -> Forward:
        if x.dim() != 1:
            raise ValueError(f"batch.frozen takes one model's weights, not shape {list(x.shape)}. See batch.client")
        model = self._access.complete(Model(x.detach(), self._buffers.replace(**buffers or {})))
        rows = trees.count_rows(self.inputs)
        with torch.no_grad(), self._access.network.evaluating(model, [rows], self._key) as module:
            return self._run(module, self.inputs)

    def loss(self, outputs: Any, targets: Any = None) -> Tensor:
        if targets is None and self.targets is None:
            raise ValueError("public rows have no targets, so batch.loss needs some")
        targets = self.targets if targets is None else targets
        if self._access.gives_own_loss and isinstance(outputs, Tensor) and outputs.dim() == 2:
            if not self._access.is_cross_entropy:
                raise ModelError(
                    "The algorithm takes the loss of changed logits, but the model returns a loss of its own that is "
                    "not known to be their plain cross-entropy. Give pairs (x, y), and the loss as a function."
                )
            return functional.cross_entropy(outputs, targets)
        if self._access.gives_own_loss and targets is not self.targets:
            raise ValueError("this model returns its own loss, so batch.loss takes other targets only with logits")
        return self._access.network.loss(outputs, targets)


def model_access(problem: Supervised, traits: Traits, algorithm: str) -> ModelAccess:
    """It checks that the model and the rows have what the algorithm needs."""
    head, width = None, 0
    if "features" in traits.needs or "head" in traits.personal:
        head, width = _head(problem, traits, algorithm)
    classes = 0
    is_cross_entropy = False
    if "labels" in traits.needs:
        outputs = problem.outputs
        y = problem.example[1]
        has_labels = isinstance(y, Tensor) and y.dim() == 1 and not y.is_floating_point()
        if not (has_labels and (outputs.kind, outputs.scale) == ("classes", "logits")):
            raise OptionError(
                "algorithm",
                f"cannot be {algorithm} here: it needs one class label for each row, and a model that gives a logit "
                "for each class.",
            )
        given = first_pass(problem.network.template, problem.example[0], 0)[0]
        logits = outputs.logits_and_labels(given, y)[0]
        classes = logits.shape[1]
        if isinstance(loss := problem.network.loss, OwnLoss):
            plain = functional.cross_entropy(logits.float(), y)
            tolerance = max(1e-5, torch.finfo(logits.dtype).eps)
            is_cross_entropy = bool(torch.isclose(loss(given, y).float(), plain, tolerance))
    if "linear head" in traits.needs and not (classes and _gives_the_logits(problem, head, logits)):
        raise OptionError(
            "algorithm",
            f"cannot be {algorithm} here: the head, {head}, should be a Linear layer with a bias and with weights of "
            "its own that train, and its output should be the model's logits.",
        )
    return ModelAccess(problem.network, head, width, classes, problem.example, is_cross_entropy)


def _gives_the_logits(problem: Supervised, head: str | None, logits: Tensor) -> bool:
    template = problem.network.template
    if head is None or not isinstance(layer := template.get_submodule(head), nn.Linear):
        return False
    uses = [name for name, each in template.named_parameters(remove_duplicate=False) if each is layer.weight]
    if len(uses) > 1 or not {f"{head}.weight", f"{head}.bias"} <= {*problem.network.layout.names}:
        return False
    features = layer_inputs(template, problem.example[0], [head])[head].detach()
    own = functional.linear(features.to(layer.weight), layer.weight.detach(), layer.bias.detach())
    return own.shape == logits.shape and torch.allclose(own.log_softmax(1), logits.log_softmax(1).to(own), 1e-3, 1e-4)


def _head(problem: Supervised, traits: Traits, algorithm: str) -> tuple[str, int]:
    """Its name, and the width of its input."""
    template = problem.network.template
    owners = [name for name, layer in template.named_modules() if list(layer.parameters(recurse=False))]
    named = [name for name, _ in template.named_modules() if name == traits.head]
    ran = layer_inputs(template, problem.example[0], [*owners, *named])
    head = next(reversed(ran), "") if traits.head is None else traits.head
    if head not in ran:
        last = some([name for name in ran if name][-_MOST_LAYERS_NAMED:], _MOST_LAYERS_NAMED)
        raise OptionError("algorithm.head", f"should name a layer that runs, and {head!r} is none. The last: {last}.")
    features = ran[head]
    if not (isinstance(features, Tensor) and features.requires_grad):
        raise OptionError(
            "algorithm",
            f"cannot be {algorithm} here: it needs a layer that trains before the head, which is "
            f"{head or 'the whole model'} and should take the features as its first positional argument. Add or "
            "unfreeze a hidden layer, or name another head in algorithm.head.",
        )
    return head, features[0].numel()
