"""Holding a kernel against the plain loop, on the user's own model and rows."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedkeel.kernels.autograd import LoopKernel
from fedkeel.kernels.kernel import Block, Kernel, Unfit
from fedkeel.kernels.optimizer import Descent
from fedkeel.kernels.replica import Network

_TOLERANCE = 0.01
_NUDGE = 100
"""In units of rounding."""


class Trial:
    """`make` makes a small block of unequal clients, the same at every call."""

    def __init__(self, network: Network, make: Callable[[], Block]) -> None:
        self._layout, self._make, self._loop = network.layout, make, LoopKernel(network)
        self._known: dict[tuple[bool, bool], list[Tensor]] = {}
        # What the model itself raises must not pass for a kernel's failing.
        self._expected(False, False)
        self._sizes = [float(start.norm()) for start in make().descent.starts]

    def check(self, kernel: Kernel) -> None:
        """In a deep network, rounding that tips one ReLU grows with every step. So a kernel that differs still passes
        if the loop differs as much from itself when its start is nudged: over all steps, and over the first alone.
        """
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*performance drop.*")
            try:
                found = self._results(kernel)
            except UserWarning:
                raise Unfit("PyTorch cannot batch one of its operations") from None
        if self._agrees(found, one_step=False, nudged=False):
            return
        if not (self._agrees(found, False, True) and self._agrees(self._results(kernel, True), True, True)):
            raise Unfit("its result differed from the plain loop's in a trial")

    def _expected(self, one_step: bool, nudged: bool) -> list[Tensor]:
        if (one_step, nudged) not in self._known:
            self._known[one_step, nudged] = self._results(self._loop, one_step, nudged)
        return self._known[one_step, nudged]

    def _results(self, kernel: Kernel, one_step: bool = False, nudged: bool = False) -> list[Tensor]:
        """Each parameter's moves, then the losses, then each buffer."""
        block = self._make()
        if one_step:
            block.batches.stop(0, slice(None), np.ones(len(block.work), np.bool_))
        if nudged:
            start = block.descent.objective.start
            wobble = torch.arange(len(start)).sin().to(start) * _NUDGE * torch.finfo(start.dtype).eps
            objective = replace(block.descent.objective, start=start + start * wobble)
            block = replace(block, descent=Descent(self._layout, block.descent.rule, objective, block.work.lr))
        outcome = kernel.train(block)
        assert outcome.loss is not None
        return [*self._layout.split(outcome.moves.dense()), outcome.loss, *block.buffers.values()]

    def _agrees(self, found: list[Tensor], one_step: bool, nudged: bool) -> bool:
        expected, others = self._expected(one_step, False), self._expected(one_step, nudged)
        dtype, count = expected[0].dtype, len(self._sizes)
        # Rounding differs between kernels, by an amount that scales with the weights and with the whole move.
        whole_move = float(self._layout.join(moves[0] for moves in expected[:count]).norm())
        scales = [size + 100 * whole_move for size in self._sizes] + [1.0] * (len(found) - count)
        for ours, theirs, other, scale in zip(found, expected, others, scales, strict=True):
            if not torch.equal(ours, theirs):
                ours, theirs, other = ours.to(dtype), theirs.to(dtype), other.to(dtype)
                slack = 16 * torch.finfo(dtype).eps * scale + _TOLERANCE * theirs.norm() + 2 * (other - theirs).norm()
                if not (ours - theirs).norm() <= slack:
                    return False
        return True
