"""Clipped gradients of many units in one forward and one backward pass.

The module runs under `vmap`, so that no unit can reach another's values. Each unit has its own view of the parameters,
in which autograd leaves its own gradient. Linear layers, convolutions and embeddings are given the shared weight
instead, and their inputs and their outputs' gradients are kept as the factors of each unit's gradient.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.func import vmap
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fedkeel.core import trees
from fedkeel.core.arrays import Ints, Keys
from fedkeel.core.trees import BatchInputs
from fedkeel.kernels.kernel import Unsupported
from fedkeel.kernels.network import Network
from fedkeel.kernels.replica import Replica
from fedkeel.plugins.privacy.rows.factors import Outer, UnitGradients, patches
from fedkeel.plugins.privacy.rows.plain import Step, clipping_factors, row_keys
from fedkeel.tasks.task import Batch

Factoring = Callable[[Tensor, Tensor], Outer]
"""From a layer's inputs and the gradient of its outputs, both with the units first."""

_CONVOLUTIONS = {functional.conv1d: 1, functional.conv2d: 2, functional.conv3d: 3}
_CONVOLUTION_DEFAULTS: dict[str, Any] = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}


def _of_linear(inputs: Tensor, gradient: Tensor) -> Outer:
    return Outer(*(part.reshape(len(part), -1, part.shape[-1]) for part in (gradient, inputs)))


def _of_embedding(padding: int | None, inputs: Tensor, gradient: Tensor) -> Outer:
    indices = inputs.reshape(len(inputs), -1).long()
    gradient = gradient.reshape(*indices.shape, -1)
    return Outer(indices, gradient if padding is None else gradient.masked_fill((indices == padding)[:, :, None], 0))


def _of_convolution(geometry: list[list[int]], inputs: Tensor, gradient: Tensor) -> Outer:
    return Outer(gradient.movedim(2, -1).flatten(1, -2), patches(inputs, *geometry))


def _factoring(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Factoring | None:
    """For a call whose first two arguments are its inputs and its weight, if it is of a kind that has factors."""
    inputs, weight = args[:2]
    if function is functional.linear:
        return _of_linear if weight.dim() == 2 else None
    if function is functional.embedding:
        if kwargs["max_norm"] is not None or kwargs["scale_grad_by_freq"]:
            raise Unsupported("an embedding has max_norm or scale_grad_by_freq")
        return partial(_of_embedding, None if kwargs["padding_idx"] is None else kwargs["padding_idx"] % len(weight))
    axes = _CONVOLUTIONS[function]
    given = _CONVOLUTION_DEFAULTS | dict(zip(_CONVOLUTION_DEFAULTS, args[2:], strict=False)) | kwargs
    if given["groups"] != 1 or isinstance(given["padding"], str) or inputs.dim() != axes + 2:
        return None
    sizes = (
        torch.Size([size] if isinstance(size := given[key], int) else size) for key in ("stride", "padding", "dilation")
    )
    return partial(_of_convolution, [list(weight.shape[2:]), *([*each] * (axes // len(each)) for each in sizes)])


@dataclass(frozen=True)
class _Use:
    """One call of a layer. `version` shows whether the module changed its inputs afterwards."""

    parameter: int
    factoring: Factoring
    inputs: Tensor
    version: int
    outputs: GradientEdge


@dataclass
class _Uses:
    """`anchor` is a zero that needs a gradient, since a first layer's outputs would otherwise get none."""

    units: int
    anchor: Tensor
    found: list[_Use] = field(default_factory=list)

    def note(self, parameter: int, factoring: Factoring, inputs: Tensor, outputs: Tensor, level: int) -> Tensor:
        """Inside the `vmap` of this level, it returns the outputs to go on with.

        It takes all units' values out and puts them back as `vmap` itself does. The public way, a function with a rule
        of its own, costs as much as the rest of a small model's step.
        """
        inputs, outputs = (_functorch._remove_batch_dim(part, level, self.units, 0) for part in (inputs, outputs))
        # A tensor of its own, whose place in the graph survives an activation that works in place.
        outputs = outputs + self.anchor
        self.found.append(_Use(parameter, factoring, inputs.detach(), inputs._version, get_gradient_edge(outputs)))
        return _functorch._add_batch_dim(outputs, 0, level)


class _SharingWeights(TorchFunctionMode):
    """Gives the layers that have factors the `shared` value of a parameter in place of the unit's `own` view."""

    def __init__(self, own: list[Tensor], shared: list[Tensor], uses: _Uses, position: Tensor) -> None:
        super().__init__()
        self._places = {id(view): place for place, view in enumerate(own)}
        self._shared = shared
        self._uses = uses
        self._level = _functorch.maybe_get_level(position)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.multi_head_attention_forward and not kwargs["need_weights"]:
            # Its fused attention has no rule for vmap, and is not used when the weights are wanted.
            kwargs = kwargs | {"need_weights": True}
            return function(*args, **kwargs)[0], None
        if function is functional.scaled_dot_product_attention:
            return torch._scaled_dot_product_attention_math(*args, **kwargs)[0]
        is_layer = function is functional.linear or function is functional.embedding or function in _CONVOLUTIONS
        place = self._places.get(id(args[1])) if is_layer and len(args) > 1 and torch.is_grad_enabled() else None
        if place is None or (factoring := _factoring(function, args, kwargs)) is None:
            return function(*args, **kwargs)
        outputs = function(args[0], self._shared[place], *args[2:], **kwargs)
        return self._uses.note(place, factoring, args[0], outputs, self._level)


class BatchedGradients:
    """Gives what `PlainGradients` gives, or raises.

    Args:
        is_stacked: A batch is its rows' tensors stacked. Otherwise each unit is collated by itself.
    """

    def __init__(self, network: Network, is_stacked: bool, training: bool = True) -> None:
        self._network = network
        self._is_stacked = is_stacked
        self._training = training
        self._threads = threading.local()

    def _replica(self) -> Replica:
        if not hasattr(self._threads, "replica"):
            self._threads.replica = self._network.new_replica(self._training)
            self._threads.replica.poison(self._network.layout.names)
        replica: Replica = self._threads.replica
        return replica

    def add(self, total: Tensor, step: Step, rows: Ints, keys: Keys) -> None:
        """As `PlainGradients.add`. If it raises, it has added nothing."""
        parts = self.gradients(step, rows, keys)
        squares = sum((part.squared_norms() for part in parts), total.new_zeros(len(rows)))
        factors = clipping_factors(squares.sqrt(), step.clip)
        if not factors.all():
            # Zero times what is not finite would not be zero.
            (kept,) = factors.nonzero(as_tuple=True)
            parts = [part.only(kept) for part in parts]
            factors = factors[kept]
        for part, target in zip(parts, self._network.layout.split(total), strict=True):
            part.add_to(target, factors)

    def _batches(self, step: Step, rows: Ints, keys: Keys) -> Batch:
        """Every tensor has the units first, and then what a batch of that unit's rows has."""
        units, size = rows.shape
        augmenting = row_keys(keys, size)
        if self._is_stacked:
            batch = step.take(rows.ravel(), augmenting)
            x, y = (trees.apply(lambda part: part.unflatten(0, (units, size)), each) for each in batch)
            return replace(x, rows=size) if isinstance(x, BatchInputs) else x, y
        batches = [step.take(own, key) for own, key in zip(rows, augmenting.reshape(units, size), strict=True)]
        contents = [(x.content, y) for x, y in batches]
        content, y = pytree.tree_map(lambda *parts: torch.stack(parts), *contents)
        return replace(batches[0][0], content=content), y

    @torch.enable_grad()
    def gradients(self, step: Step, rows: Ints, keys: Keys) -> list[UnitGradients]:
        """By parameter."""
        network = self._network
        units, size = rows.shape
        behaviour = network.behaviour(size, training=True)
        if behaviour.side_effect or behaviour.recomputes or behaviour.has_half_precision:
            raise Unsupported(behaviour.side_effect or behaviour.obstacle)
        replica = self._replica()
        shared = [value.detach() for value in step.values]
        views = [value.expand(units, *value.shape).requires_grad_() for value in shared]
        buffers = {name: buffer.clone() for name, buffer in step.buffers.items()}
        uses = _Uses(units, shared[0].new_zeros((), requires_grad=True))
        device = shared[0].device

        def loss(own: list[Tensor], batch: Batch, position: Tensor) -> Tensor:
            tensors = dict(zip(network.layout.names, own, strict=True)) | buffers
            keyed = network.keyed(keys, 0, size, position)
            with replica.substituting(tensors), keyed, _SharingWeights(own, shared, uses, position):
                return replica.loss(batch)

        batches = self._batches(step, rows, keys)
        is_seeded = behaviour.randomness or not behaviour.is_known
        with network.running([behaviour], keys[:1], 0, device) if is_seeded else nullcontext():
            losses = vmap(loss, randomness="different")(views, batches, torch.arange(units, device=device))
        wanted: list[Any] = [*views, *(use.outputs for use in uses.found)]
        found = torch.autograd.grad(losses.sum(), wanted, allow_unused=True)
        outers = defaultdict(list)
        for use, gradient in zip(uses.found, found[len(views) :], strict=True):
            if use.inputs._version != use.version:
                raise Unsupported("it changes a layer's inputs after the layer has run")
            if gradient is not None:
                outers[use.parameter].append(use.factoring(use.inputs, gradient))
        return [UnitGradients.of(value, found[place], outers[place]) for place, value in enumerate(shared)]
