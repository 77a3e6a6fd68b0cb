"""Checking that the user's Python takes the same course under `vmap`.

There a parameter is a stand-in: it is no `nn.Parameter`, its `requires_grad` is false, and it is in no set of the
module's. So a penalty on chosen parameters can vanish, and one that starts small would pass a trial of the results.
"""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap
from torch.overrides import TorchFunctionMode

from fedkeel.core import streams, trees
from fedkeel.kernels.kernel import Unsupported
from fedkeel.kernels.network import Network
from fedkeel.kernels.trial import TRIAL_SIZES, refusing_fallbacks
from fedkeel.tasks.losses import RowLoss

_CLIENTS = 2
_KEYS = streams.derive(0, np.arange(_CLIENTS))


class _Calls(TorchFunctionMode):
    """Each call to PyTorch that is not fedkeel's own, with any yes or no that an attribute gave."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[Any, bool | None]] = []

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("fedkeel."):
            is_attribute = getattr(function, "__name__", "") == "__get__"
            self.made.append((function, (result is None or result is False) if is_attribute else None))
        return result


def _for_each_client(tree: Any) -> Any:
    return trees.apply(lambda part: torch.stack([part.detach()] * _CLIENTS), tree)


def _compare(found: _Calls, expected: _Calls) -> None:
    if found.made != expected.made:
        raise Unsupported("its code acts otherwise under vmap, as code that looks at requires_grad does")


@torch.enable_grad()
@refusing_fallbacks()
def check_module(network: Network, batch: int) -> None:
    """Check the module with its loss, for a run whose batches have at most `batch` rows."""
    if not network.trial.behaviour.own_code:
        return
    rows = min(batch, max(TRIAL_SIZES))
    sample = network.sample(rows)
    plain = network.new_replica(training=True)
    expected, found = _Calls(), _Calls()
    trained = _for_each_client({name: network.template.get_parameter(name) for name in network.layout.names})
    tensors = {name: each.requires_grad_() for name, each in trained.items()}
    tensors |= _for_each_client(dict(network.initial_buffers()))
    network.losses_under_vmap(tensors, _for_each_client(sample), _KEYS, 0, found)
    with network.keyed(_KEYS[:1], 0, rows), expected:
        plain.loss(sample)
    _compare(found, expected)


@torch.enable_grad()
@refusing_fallbacks()
def check_loss(network: Network, batch: int) -> None:
    """Check the loss alone, for a kernel that runs the layers itself."""
    if isinstance(network.loss, RowLoss):
        return
    x, y = network.sample(min(batch, max(TRIAL_SIZES)))
    expected, found = _Calls(), _Calls()
    with network.keyed(_KEYS[:1], 0, len(x)):
        outputs = network.new_replica(training=True)(x)

    def client_loss(outputs: Tensor, y: Tensor) -> Tensor:
        with found:
            return network.loss(outputs, y)

    vmap(client_loss)(_for_each_client(outputs).requires_grad_(), _for_each_client(y))
    with expected:
        network.loss(outputs, y)
    _compare(found, expected)
