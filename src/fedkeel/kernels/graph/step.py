"""The loss and gradients of a batch of one size, compiled."""

import ctypes
from collections.abc import Mapping
from ctypes import c_void_p
from fractions import Fraction
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import trees
from fedkeel.core.workers import spare_threads
from fedkeel.kernels.graph import instructions
from fedkeel.kernels.graph.compiler import runtime
from fedkeel.kernels.graph.formulas import C_TYPES
from fedkeel.kernels.graph.program import Program
from fedkeel.kernels.graph.schedule import schedule
from fedkeel.kernels.graph.tracing import trace
from fedkeel.kernels.graph.weights import Weights, starts_of
from fedkeel.kernels.network import Network
from fedkeel.tasks.task import Batch


class CompiledStep:
    """It can also take fewer rows with padding, if rows do not affect one another.

    Attributes:
        reached: Which parameters get a gradient.
        draws: It takes numbers from PyTorch's generator.
        has_conditions: The module's Python branches on tensors, and the step holds only for one outcome.
        form: The shape of a row, and the type, of each of a batch's tensors.
    """

    def __init__(self, network: Network, rows: int) -> None:
        dtype = network.template.get_parameter(network.layout.names[0]).dtype
        self.rows = rows
        self.runtime = runtime(C_TYPES[dtype])
        self.graph = graph = trace(network, rows, starts_of(network.layout)[:-1])
        self.program = Program(schedule(graph, self.runtime.vector_bytes()).steps, self.runtime)
        self.parameters = graph.parameters
        self.reached = [gradient is not None for gradient in graph.gradients]
        self.draws = bool(graph.draws)
        self.has_conditions = bool(graph.conditions)
        self.is_all_in_c = not (self.has_conditions or self.program.calls_python)
        self.form = _form(network.sample(rows))
        self.shares = cache(lambda size: ((torch.arange(rows) < size).to(dtype) / size, Fraction(size, rows)))


def _form(batch: trees.Tree) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape[1:], tensor.dtype) for tensor in trees.tensors(batch)]


class StepRunner:
    """Runs compiled steps on one thread's weights, and leaves their gradients there."""

    def __init__(self, network: Network, step: CompiledStep) -> None:
        self.weights = weights = Weights(network.layout, step.parameters, step.runtime)
        self._buffer_names = list(network.initial_buffers())
        self._form = step.form
        self.row_size = max(1, sum(shape.numel() for shape, _ in step.form))
        self._first_of_batch = instructions.FIRST_TENSOR + len(self._buffer_names)
        self._loss, self._key, self._fault = weights.values.new_zeros(1).numpy(), *np.zeros((2, 1), np.uint64)
        self.spaces: ctypes.Array[c_void_p] = (c_void_p * (self._first_of_batch + len(step.form)))()
        self.spaces[instructions.VALUES] = weights.values.data_ptr()
        self.spaces[instructions.GRADIENTS] = weights.gradients.data_ptr()
        self.spaces[instructions.LOSS] = self._loss.ctypes.data
        self.spaces[instructions.KEY] = self._key.ctypes.data
        self.spaces[instructions.FAULT] = self._fault.ctypes.data

    def bind(self, buffers: Mapping[str, Tensor], client: int) -> None:
        for space, name in enumerate(self._buffer_names, instructions.FIRST_TENSOR):
            rows = buffers[name]
            self.spaces[space] = rows.data_ptr() + client * rows.stride(0) * rows.element_size()

    def take(self, batches: Batch) -> bool:
        """Hold some batches, end to end. Returns whether their rows are as in the trace, since C checks no bounds."""
        self._tensors = [tensor.contiguous() for tensor in trees.tensors(batches)]
        self._rows = [(tensor.data_ptr(), tensor.nbytes // len(tensor)) for tensor in self._tensors]
        return _form(self._tensors) == self._form

    def run(self, step: CompiledStep, first: int, size: int, key: int) -> float | None:
        """The loss of `size` rows from the `first` on, which padding follows, or None if autograd has to take them.

        Args:
            key: That of the step's dropout masks.
        """
        shares, filled = step.shares(size)
        self.point_at(first, shares)
        self._key[0] = key
        return float(self._loss[0]) if step.program.run(self.spaces, spare_threads(), filled) else None

    def point_at(self, first: int, shares: Tensor) -> None:
        """Begin a step at this one of the rows that are held."""
        for space, (address, row_bytes) in enumerate(self._rows, self._first_of_batch):
            self.spaces[space] = address + first * row_bytes
        self.spaces[instructions.SHARES] = shares.data_ptr()
        self._fault[0] = 0

    def strides(self, buffers: Mapping[str, Tensor]) -> list[int]:
        """The bytes from one client to the next in each buffer, and from row to row in each tensor that is held."""
        of_buffers = [buffers[name].stride(0) * buffers[name].element_size() for name in self._buffer_names]
        return of_buffers + [row_bytes for _, row_bytes in self._rows]
