"""For which sizes of batch compiling repays its time, from counted work alone.

No clock, core count or cache has a say, since the choice changes a run's rounding.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.arrays import Floats, Ints
from fedkeel.core.dispatch import Operation, PrivateGenerator, ThreadMode
from fedkeel.kernels.batches import steps_per_epoch
from fedkeel.kernels.dropout import KeyedStep
from fedkeel.kernels.graph.rewrites import Rewriting
from fedkeel.kernels.network import Network

MOST_SIZES = 4
FEWEST_STEPS = 40
"""With fewer for each core, no model repays compiling, and its work is not even counted."""

_ASSUMED_CORES = 4
_ROWS_COUNTED = 4
_MOST_SIZES_TRIED = 64

# Seconds on one core, fitted to the models of benchmarks/usual.py, and rounded against compiling.
_SAVED_FOR_AN_OPERATION = 4e-6
_SAVED_FOR_A_NUMBER = 1e-9
_FOR_A_NUMBER = 0.5e-9
_FOR_A_MULTIPLICATION = 25e-12
_LOST_IN_A_MATRIX_PRODUCT = 4e-12
"""For each multiplication: on large matrices, PyTorch's library is the faster."""
_TO_START = 2.0
_TO_COMPILE_A_KIND_OF_OPERATION = 0.03
_TO_TRACE_AN_OPERATION = 0.6e-3
_STEPS_IN_TRIALS = 12


@dataclass(frozen=True)
class Schedule:
    """How much local training a run is to do.

    Attributes:
        cohort: The clients in a round. Each takes `steps`, or else `epochs`.
    """

    rounds: int = 1
    cohort: int = 1
    epochs: int = 1
    steps: int | None = None

    def batches(self, rows: Ints, batch_size: int, merge_single: bool) -> dict[int, float]:
        """By their size, how many batches one core is expected to take, if the clients have so many rows."""
        counts, clients = np.unique(rows[rows > 0], return_counts=True)
        per_epoch = steps_per_epoch(counts, batch_size, merge_single)
        steps = per_epoch * self.epochs if self.steps is None else np.full(len(counts), self.steps)
        visits = self.rounds * max(1, self.cohort / _ASSUMED_CORES) * clients / clients.sum()
        found: dict[int, float] = {batch_size: float(visits @ (steps - steps // per_epoch))}
        for size, count in zip(
            (counts - (per_epoch - 1) * batch_size).tolist(), visits * (steps // per_epoch), strict=True
        ):
            found[size] = found.get(size, 0) + float(count)
        return {size: count for size, count in found.items() if count}


class _Counter(ThreadMode):
    """A step's operations by kind and shape, the numbers that they write, and their multiplications."""

    def __init__(self) -> None:
        super().__init__()
        self.kinds = Counter[object]()
        self.numbers = self.multiplications = self.in_matrix_products = 0

    def __torch_dispatch__(
        self, operation: Operation, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = operation(*args, **kwargs or {})
        if operation.is_view:
            return result
        tensors = [each for each in (result if isinstance(result, tuple) else [result]) if isinstance(each, Tensor)]
        self.kinds[operation, *(each.shape for each in tensors)] += 1
        self.numbers += sum(each.numel() for each in tensors if each.is_floating_point())
        name = operation.overloadpacket.__name__
        if name in ("mm", "bmm", "addmm"):
            self.multiplications += result.numel() * args[-1].shape[-2]
            self.in_matrix_products += result.numel() * args[-1].shape[-2]
        elif name == "convolution":
            sides = zip(args[1].shape[2:], args[0].shape[2:], strict=True)
            self.multiplications += 3 * result.numel() * args[1].shape[1] * math.prod(map(min, sides))
        return result


def _counted(network: Network, rows: int, mode: type[KeyedStep]) -> _Counter:
    replica, sample = network.new_replica(training=True), network.sample(rows)
    with torch.enable_grad(), PrivateGenerator(0), _Counter() as counter:
        with mode(streams.derive(0), 0):
            loss = replica.loss(sample)
        torch.autograd.grad(loss, replica.parameters, allow_unused=True)
    return counter


class StepCosts:
    """Estimates in seconds."""

    def __init__(self, network: Network, batch: int) -> None:
        rows = min(batch, _ROWS_COUNTED)
        eager, traced = (_counted(network, rows, mode) for mode in (KeyedStep, Rewriting))
        self._operations = eager.kinds.total()
        self._building = (
            len(traced.kinds) * _TO_COMPILE_A_KIND_OF_OPERATION + traced.kinds.total() * _TO_TRACE_AN_OPERATION
        )
        self._weights = network.layout.size
        self._numbers = max(eager.numbers - self._weights, 0) / rows
        self._multiplications = traced.multiplications / rows
        self._lost = eager.in_matrix_products / rows * _LOST_IN_A_MATRIX_PRODUCT

    def compiled(self, rows: Floats) -> Floats:
        numbers = 2 * self._weights + rows * self._numbers
        return numbers * _FOR_A_NUMBER + rows * self._multiplications * _FOR_A_MULTIPLICATION

    def eager(self, rows: Floats) -> Floats:
        numbers = 2 * self._weights + rows * self._numbers
        saved = self._operations * _SAVED_FOR_AN_OPERATION + numbers * _SAVED_FOR_A_NUMBER
        return self.compiled(rows) + saved - rows * self._lost

    def to_compile(self, rows: Floats) -> Floats:
        return _TO_START + self._building + _STEPS_IN_TRIALS * self.eager(rows)

    def padding_is_repaid(self, size: int, rows: int, count: float) -> bool:
        """Whether so many batches of one size, padded to `rows`, repay a trial."""
        eager, compiled = float(self.eager(np.array(size))), float(self.compiled(np.array(rows)))
        return eager > compiled and count * (eager - compiled) > _STEPS_IN_TRIALS * eager

    def sizes_worth_compiling(self, batches: dict[int, float], pads: bool, at_least_one: bool) -> list[int]:
        """The most rewarding first. With `pads`, a step also serves smaller batches."""
        sizes, counts = np.array(list(batches), np.float64), np.array(list(batches.values()))
        tried = np.unique([sizes.max(), *sizes[np.argsort(-counts * sizes, kind="stable")[:_MOST_SIZES_TRIED]]])
        serves = tried[:, None] >= sizes if pads else tried[:, None] == sizes
        with_each = np.where(serves, self.compiled(tried)[:, None], np.inf)
        found: list[int] = []
        seconds = self.eager(sizes)
        while len(found) < MOST_SIZES:
            gains = (seconds - with_each).clip(min=0) @ counts - self.to_compile(tried)
            best = int(gains.argmax())
            if at_least_one and not found:
                best = int(np.argmax(tried * (serves @ counts)))
            elif gains[best] <= 0:
                break
            found.append(int(tried[best]))
            seconds = np.minimum(seconds, with_each[best])
        return found
