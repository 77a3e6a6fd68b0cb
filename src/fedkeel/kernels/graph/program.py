"""A step's instructions, compiled and given their memory."""

import ctypes
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from fedkeel.kernels.graph.compiler import compiled
from fedkeel.kernels.graph.instructions import ABSOLUTE, SCRATCH, Instruction, PythonCall
from fedkeel.kernels.graph.views import Array, Buffer

_LINE_BYTES = 64
_WORK_WORTH_SHARING = 40_000
_WORK_WORTH_THREADS = 2_000_000
"""The first is for an instruction, and the second for each thread between two calls to Python."""

_Prepared = tuple[Tensor, list[Callable[[int, int, Fraction], object]]]


def _place_scratch(steps: Sequence[Instruction | PythonCall]) -> int:
    """Give each scratch buffer its start, in the memory that was freed last if it fits. Returns the bytes in all."""
    last_use = {array.buffer: i for i, step in enumerate(steps) for array in step.operands if array.buffer.is_scratch}
    free: dict[int, list[int]] = defaultdict(list)
    total = 0
    for i, step in enumerate(steps):
        # An odd number of lines keeps arrays that a loop reads together from falling on the same sets of the cache.
        sizes = {a.buffer: (a.buffer.nbytes // _LINE_BYTES + 1 | 1) * _LINE_BYTES for a in step.operands}
        for buffer, size in sizes.items():
            if buffer.is_scratch:
                buffer.space, buffer.start = SCRATCH, free[size].pop() if free[size] else total
                total += size * (buffer.start == total)
        for buffer, size in sizes.items():
            if last_use.get(buffer) == i:
                free[size].append(buffer.start)
    return total


def _address(array: Array) -> tuple[int, int]:
    buffer, offset = array.buffer, array.offset * array.dtype.itemsize
    if buffer.constant is not None:
        return ABSOLUTE, buffer.constant.data_ptr() + offset
    assert buffer.space is not None
    return buffer.space, buffer.start + offset


class Program:
    """Any thread may run it."""

    def __init__(self, steps: Sequence[Instruction | PythonCall], runtime: ctypes.CDLL) -> None:
        self.calls_python = any(isinstance(step, PythonCall) for step in steps)
        self.scratch_bytes = _place_scratch(steps)
        self._constants: set[Buffer] = {
            a.buffer for step in steps for a in step.operands if a.buffer.constant is not None
        }
        named = dict.fromkeys(step.function for step in steps if isinstance(step, Instruction))
        loops = {body: f"loop{i}" for i, body in enumerate(body for body in named if not body.isidentifier())}
        source = "".join(f"#define NAME {name}\n{body}\n#undef NAME\n" for body, name in loops.items())
        self._library = compiled(f'#include "elementary.h"\n{source}', "-ffp-contract=off")
        functions = {f: self._library[loops[f]] if f in loops else runtime[f] for f in named}
        self._addresses = {f: ctypes.cast(function, c_void_p).value or 0 for f, function in functions.items()}
        self._run = runtime["run_instructions"]
        self._run.argtypes, self._run.restype = (c_void_p, c_void_p, c_void_p, c_int64), c_int64
        self._stretches: list[PythonCall | tuple[np.ndarray, int]] = []
        for is_python, group in itertools.groupby(steps, lambda step: isinstance(step, PythonCall)):
            listed = list(group)
            self._stretches += (
                [s for s in listed if isinstance(s, PythonCall)] if is_python else [self._encoded(listed)]
            )
        self._threads = threading.local()

    def _encoded(self, steps: Sequence[Instruction | PythonCall]) -> tuple[np.ndarray, int]:
        """As `runtime.c` reads them, and how many threads they are worth."""
        words: list[int] = []
        shared = 0
        for step in steps:
            assert isinstance(step, Instruction)
            is_large = step.extent > 1 and step.work >= _WORK_WORTH_SHARING
            shared += step.work * is_large
            words += [self._addresses[step.function], step.extent, is_large, len(step.operands), len(step.numbers)]
            words += [*itertools.chain.from_iterable(map(_address, step.operands)), *step.numbers]
        return np.array(words, np.int64), max(1, shared // _WORK_WORTH_THREADS)

    def _prepared(self) -> _Prepared:
        """This thread's scratch, and each stretch as a function of the spaces, the threads and `filled`."""
        if not hasattr(self._threads, "prepared"):
            self._threads.prepared = self._prepare()
        prepared: _Prepared = self._threads.prepared
        return prepared

    def _prepare(self) -> _Prepared:
        scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8)

        def tensor(array: Array) -> Tensor:
            base = array.buffer.constant
            if base is None:
                # With a storage of its own, as it had in the trace.
                own = scratch.numpy()[array.buffer.start :][: max(array.buffer.nbytes, _LINE_BYTES)]
                base = torch.from_numpy(own).view(array.dtype)
            return base.as_strided(array.shape, array.strides, int(base.storage_offset()) + array.offset)

        def function(stretch: PythonCall | tuple[np.ndarray, int]) -> Callable[[int, int, Fraction], object]:
            if isinstance(stretch, PythonCall):
                tensors = list(map(tensor, stretch.operands))
                return lambda spaces, threads, filled: stretch.function(tensors, filled)
            words, most = stretch
            first = words.ctypes.data
            return lambda spaces, threads, filled: self._run(first, first + words.nbytes, spaces, min(threads, most))

        return scratch, list(map(function, self._stretches))

    def whole(self, threads: int) -> tuple[int, int, int, int]:
        """For a program that never calls Python: its first and last address, this thread's scratch, and its threads."""
        (stretch,) = self._stretches
        assert not isinstance(stretch, PythonCall)
        words, most = stretch
        return words.ctypes.data, words.ctypes.data + words.nbytes, self._prepared()[0].data_ptr(), min(threads, most)

    def run(self, spaces: "ctypes.Array[c_void_p]", threads: int, filled: Fraction) -> bool:
        """Returns whether it ran to the end, which it does unless an index is out of range or a condition fails.

        Args:
            filled: The share of the batch's rows that are not padding.
        """
        scratch, functions = self._prepared()
        spaces[SCRATCH] = scratch.data_ptr()
        address = ctypes.addressof(spaces)
        return not any(function(address, threads, filled) for function in functions)
