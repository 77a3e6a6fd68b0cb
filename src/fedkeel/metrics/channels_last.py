"""Scoring a convolutional network with the channels last in memory, which on a CPU is up to twice as fast."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedkeel.core import trees
from fedkeel.core.model import Model
from fedkeel.core.trees import Tree
from fedkeel.kernels.network import Network
from fedkeel.kernels.replica import Replica

Forward = Callable[[Tree], Any]

_FEWEST_ACTIVATION_BYTES = 8 << 20
"""Over all the rows to score. With fewer, the trial would cost more than it could save."""
_ROWS_IN_THE_TRIAL = 4
_COPYING: dict[Any, Callable[..., Tensor]] = {Tensor.view: Tensor.reshape, Tensor.view_as: Tensor.reshape_as}


class _ViewsMayCopy(TorchFunctionMode):
    """Many modules flatten their last image with `view`, which this order in memory does not allow."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return function(*args, **kwargs or {})
        except RuntimeError:
            if function not in _COPYING:
                raise
            return _COPYING[function](*args, **kwargs or {})


class ChannelsLast:
    """A convolution's outputs take the order of its filters, so only those are rearranged."""

    def __init__(self, network: Network) -> None:
        self._network = network
        layers = [layer for layer in network.template.modules() if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)]
        own = {id(p) for layer in layers for p in layer.parameters(recurse=False) if p.dim() == 4 and p.is_cpu}
        trained = [network.template.get_parameter(name) for name in network.layout.names]
        self._is_filter = [id(p) in own and p.dtype == torch.float32 for p in trained]
        self._filter_bytes = sum(p.nbytes for p, is_filter in zip(trained, self._is_filter, strict=True) if is_filter)

    def parameters(self, model: Model, rows: int, scored: int) -> list[Tensor] | None:
        """Those of a model that will score `rows` of the `scored`, or None if it should stay as it is."""
        each = self._network.activation_bytes
        repays = 0 < self._filter_bytes <= rows * each and scored * each >= _FEWEST_ACTIVATION_BYTES
        return self._rearranged(self._network.layout.split(model.x)) if repays and self._passes_a_trial else None

    def forward(self, replica: Replica, parameters: list[Tensor] | None, rows: int) -> Forward:
        """For a replica from `Network.evaluating`."""
        if parameters is None or not self._only_computes(rows):
            return replica
        replica.bind(parameters, {})
        return partial(self._outputs, replica, self._network.behaviour(rows, training=False).own_code)

    def _only_computes(self, rows: int) -> bool:
        """Random numbers would be dealt out in another order."""
        found = self._network.behaviour(rows, training=False)
        return found.is_known and not (found.randomness or found.has_half_precision)

    def _rearranged(self, parameters: list[Tensor]) -> list[Tensor]:
        # Not `contiguous`, which leaves a filter with one channel as it is.
        pairs = zip(parameters, self._is_filter, strict=True)
        return [p.clone(memory_format=torch.channels_last) if is_filter else p for p, is_filter in pairs]

    @staticmethod
    def _outputs(replica: Replica, has_own_code: bool, x: Tree) -> Any:
        with _ViewsMayCopy() if has_own_code else nullcontext():
            return replica(x).contiguous()

    @cached_property
    def _passes_a_trial(self) -> bool:
        """A module may depend on the order in memory, as by `as_strided` or by writing through a view."""
        if not self._only_computes(_ROWS_IN_THE_TRIAL):
            return False
        replica, (x, _) = self._network.new_replica(training=False), self._network.sample(_ROWS_IN_THE_TRIAL)
        try:
            with torch.no_grad():
                expected = replica(trees.clone(x))
                parameters = self._rearranged([p.data for p in replica.parameters])
                found = self.forward(replica, parameters, _ROWS_IN_THE_TRIAL)(x)
            # Measured against what tells rows apart, so a last layer that starts at zero proves nothing.
            return bool((found - expected).abs().max() < 1e-2 * (expected - expected.mean(0)).abs().max())
        except Exception:
            return False
