"""The loss and gradients of a batch of one size, compiled."""

import ctypes
from collections.abc import Mapping
from ctypes import c_void_p
from fractions import Fraction
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.workers import spare_threads
from fedkeel.kernels.graph import instructions
from fedkeel.kernels.graph.compiler import runtime
from fedkeel.kernels.graph.formulas import C_TYPES
from fedkeel.kernels.graph.program import Program
from fedkeel.kernels.graph.schedule import schedule
from fedkeel.kernels.graph.tracing import trace
from fedkeel.kernels.graph.weights import Weights, starts_of
from fedkeel.kernels.network import Network


class CompiledStep:
    """It can also take fewer rows with padding, if rows do not affect one another.

    Attributes:
        reached: Which parameters get a gradient.
        draws: It takes numbers from PyTorch's generator.
    """

    def __init__(self, network: Network, rows: int) -> None:
        dtype = network.template.get_parameter(network.layout.names[0]).dtype
        self.rows = rows
        self.runtime = runtime(C_TYPES[dtype])
        graph = trace(network, rows, starts_of(network.layout)[:-1])
        self.program = Program(schedule(graph, self.runtime.vector_bytes()).steps, self.runtime)
        self.parameters = graph.parameters
        self.reached = [gradient is not None for gradient in graph.gradients]
        self.draws = bool(graph.draws)
        self._forms = [(each.shape[1:], each.dtype) for each in network.sample(1)]
        self.shares = cache(lambda size: ((torch.arange(rows) < size).to(dtype) / size, Fraction(size, rows)))

    def takes(self, x: Tensor, y: Tensor) -> bool:
        """C checks no bounds."""
        return [(each.shape[1:], each.dtype) for each in (x, y)] == self._forms


class StepRunner:
    """Runs compiled steps on one thread's weights, and leaves their gradients there."""

    def __init__(self, weights: Weights, buffer_names: list[str]) -> None:
        self.weights = weights
        self._buffer_names = buffer_names
        self._loss, self._key, self._fault = weights.values.new_zeros(1).numpy(), *np.zeros((2, 1), np.uint64)
        self._spaces: ctypes.Array[c_void_p] = (c_void_p * (instructions.FIRST_BUFFER + len(buffer_names)))()
        self._spaces[instructions.VALUES] = weights.values.data_ptr()
        self._spaces[instructions.GRADIENTS] = weights.gradients.data_ptr()
        for space, array in (
            (instructions.LOSS, self._loss),
            (instructions.KEY, self._key),
            (instructions.FAULT, self._fault),
        ):
            self._spaces[space] = array.ctypes.data

    def bind(self, buffers: Mapping[str, Tensor], client: int) -> None:
        for space, name in enumerate(self._buffer_names, instructions.FIRST_BUFFER):
            rows = buffers[name]
            self._spaces[space] = rows.data_ptr() + client * rows.stride(0) * rows.element_size()

    def run(self, step: CompiledStep, x: Tensor, y: Tensor, first: int, size: int, key: int) -> float | None:
        """The loss of `size` rows from the `first` on, which padding follows. None if an index is out of range.

        Args:
            key: That of the step's dropout masks.
        """
        spaces = self._spaces
        shares, filled = step.shares(size)
        spaces[instructions.INPUTS] = x.data_ptr() + first * (x.nbytes // len(x))
        spaces[instructions.TARGETS] = y.data_ptr() + first * (y.nbytes // len(y))
        spaces[instructions.SHARES] = shares.data_ptr()
        self._key[0], self._fault[0] = key, 0
        return float(self._loss[0]) if step.program.run(spaces, spare_threads(), filled) else None
