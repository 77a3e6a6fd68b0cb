"""Holding a kernel against the plain loop, on the user's own model and rows.

Equal results are not enough under `vmap`. There a parameter is a stand-in: it is no `nn.Parameter`, its
`requires_grad` is false, and it is in no set of the module's. So a penalty on chosen parameters can vanish, and one
that starts small would pass. The user's Python must therefore also make the same calls.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap
from torch.overrides import TorchFunctionMode

from fedkeel.core import streams, trees
from fedkeel.kernels.autograd import LoopKernel
from fedkeel.kernels.kernel import Block, Kernel, Unsupported
from fedkeel.kernels.network import Network
from fedkeel.kernels.optimizer import Descent
from fedkeel.tasks.losses import RowLoss

TRIAL_SIZES = 2, 3
"""Of the batches in a trial, unless the run's are smaller."""

_TOLERANCE_OF_STEPS = 1e-2
_TOLERANCE_OF_ONE_EVALUATION = 1e-3
"""Both are relative. Rounding grows from step to step, and a game's kernel takes no steps of its own."""
_DIFFERED = "its result differed from the plain loop's in a trial"
_NUDGE = 100
"""In units of rounding."""

_CLIENTS = 2
_KEYS = streams.derive(0, np.arange(_CLIENTS))


def buffer_move(old: Tensor, new: Tensor) -> Tensor:
    """How a buffer changed. A running mean may move by a thousandth of its value, so the move must agree."""
    return torch.where(new == old, 0, new - old) if new.is_floating_point() or new.is_complex() else new


@contextmanager
def refusing_fallbacks() -> Iterator[None]:
    """A context that refuses an operation for which `vmap` has no rule, and would warn and loop over the clients."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*performance drop.*")
        try:
            yield
        except UserWarning:
            raise Unsupported("PyTorch cannot batch one of its operations") from None


def _is_close(ours: Tensor, theirs: Tensor, tolerance: float, rounding: float | Tensor) -> bool:
    return bool((ours - theirs).norm() <= tolerance * theirs.norm() + rounding)


def check_evaluation(evaluate: Callable[[], list[Tensor]], expected: list[Tensor]) -> None:
    """Refuse a kernel whose one evaluation of an operator differs from the plain loop's."""
    with refusing_fallbacks():
        found = evaluate()
    for ours, theirs in zip(found, expected, strict=True):
        if not _is_close(ours.cpu().double(), theirs.cpu().double(), _TOLERANCE_OF_ONE_EVALUATION, 1e-6):
            raise Unsupported(_DIFFERED)


class KernelTrial:
    """A few steps of local training. `make` makes a small block of unequal clients, the same at every call."""

    def __init__(self, network: Network, make: Callable[[], Block]) -> None:
        self._layout = network.layout
        self._make = make
        self._loop = LoopKernel(network)
        self._known: dict[tuple[bool, bool], list[Tensor]] = {}
        # What the model itself raises must not pass for a kernel's failing.
        self._expected(False, False)
        block = make()
        self._sizes = [float(start.norm()) for start in block.descent.starts]
        self._buffer_sizes = [float((buffer * 1.0).nan_to_num(0, 0, 0).norm()) for buffer in block.buffers.values()]

    def check(self, kernel: Kernel) -> None:
        """Refuse a kernel whose results differ from the loop's.

        In a deep network, rounding that tips one ReLU grows with every step. So a kernel that differs still passes
        if the loop differs as much from itself when its start is nudged: over all steps, and over the first alone.
        """
        with refusing_fallbacks():
            found = self._results(kernel)
        if self._agrees(found, one_step=False, nudged=False):
            return
        if not (self._agrees(found, False, True) and self._agrees(self._results(kernel, True), True, True)):
            raise Unsupported(_DIFFERED)

    def _expected(self, one_step: bool, nudged: bool) -> list[Tensor]:
        if (one_step, nudged) not in self._known:
            self._known[one_step, nudged] = self._results(self._loop, one_step, nudged)
        return self._known[one_step, nudged]

    def _results(self, kernel: Kernel, one_step: bool = False, nudged: bool = False) -> list[Tensor]:
        """Each parameter's moves, then the losses, then each buffer's move."""
        block = self._make()
        before = {name: buffer.clone() for name, buffer in block.buffers.items()}
        if one_step:
            block.batches.stop(0, slice(None), np.ones(len(block.work), np.bool_))
        if nudged:
            start = block.descent.objective.start
            wobble = torch.arange(len(start)).sin().to(start) * _NUDGE * torch.finfo(start.dtype).eps
            objective = replace(block.descent.objective, start=start + start * wobble)
            block = replace(block, descent=Descent(self._layout, block.descent.rule, objective, block.work.lr))
        outcome = kernel.train(block)
        assert outcome.loss is not None
        moves = [buffer_move(before[name], buffer) for name, buffer in block.buffers.items()]
        return [*self._layout.split(outcome.moves.dense()), outcome.loss, *moves]

    def _agrees(self, found: list[Tensor], one_step: bool, nudged: bool) -> bool:
        expected, others = self._expected(one_step, False), self._expected(one_step, nudged)
        dtype = expected[0].dtype
        count = len(self._sizes)
        # Rounding differs between kernels, by an amount that scales with the weights and with the whole move.
        whole_move = float(self._layout.join(moves[0] for moves in expected[:count]).norm())
        scales = [size + 100 * whole_move for size in self._sizes] + [1.0] + self._buffer_sizes
        for ours, theirs, other, scale in zip(found, expected, others, scales, strict=True):
            if not torch.equal(ours, theirs):
                ours = ours.to(dtype)
                theirs = theirs.to(dtype)
                other = other.to(dtype)
                rounding = 16 * torch.finfo(dtype).eps * scale + 2 * (other - theirs).norm()
                if not _is_close(ours, theirs, _TOLERANCE_OF_STEPS, rounding):
                    return False
        return True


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
def check_module_under_vmap(network: Network, batch: int) -> None:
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
def check_loss_under_vmap(network: Network, batch: int) -> None:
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
