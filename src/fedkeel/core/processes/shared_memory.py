"""Objects on their way between a run and the workers that it forked, with their tensors in shared memory.

What is not a tensor is pickled. That is safe here as it is with Ray: both ends are the same program, and the bytes go
through a pipe that has no name. Nothing from a file or from another party comes this way.
"""

import ctypes
import io
import mmap
import os
import pickle
import threading
import weakref
from bisect import insort
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bytes = NDArray[np.uint8]

_ALIGNMENT = 64
"""A tensor keeps its address modulo this, and its strides, since the order of a vectorised sum can follow from both."""


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Slot(NamedTuple):
    offset: int
    size: int


class SharedMemory:
    """Memory that grows as needed. Only the process that made it hands out slots, and its forks may use them.

    It is no file in /dev/shm, so a container's limit on that does not apply, and a kill leaves nothing behind.
    """

    def __init__(self) -> None:
        self._file = os.memfd_create("fedkeel")
        weakref.finalize(self, os.close, self._file)
        self._mapped: Bytes = np.empty(0, np.uint8)
        self._lock = threading.Lock()
        self._free = [Slot(0, 1 << 62)]
        # A finaliser may run at any moment, even inside `reserve`, so it must not need the lock.
        self._released: deque[Slot] = deque()
        self._size = 0

    def reserve(self, size: int) -> Slot:
        """The lowest that fits, since memory that has been used before costs no page faults."""
        size = _aligned(size) or _ALIGNMENT
        with self._lock:
            while self._released:
                self._merge(self._released.pop())
            index, free = next(each for each in enumerate(self._free) if each[1].size >= size)
            if free.offset + size > self._size:
                os.ftruncate(self._file, larger := 2 * (free.offset + size))
                self._size = larger
            self._free[index : index + 1] = [Slot(free.offset + size, free.size - size)] * (free.size > size)
        return Slot(free.offset, size)

    def _merge(self, slot: Slot) -> None:
        insort(self._free, slot)
        merged = self._free[:1]
        for free in self._free[1:]:
            if sum(merged[-1]) == free.offset:
                merged[-1] = Slot(merged[-1].offset, merged[-1].size + free.size)
            else:
                merged.append(free)
        self._free = merged

    def release(self, slot: Slot) -> None:
        self._released.append(slot)

    def at(self, slot: Slot) -> Bytes:
        if sum(slot) > len(self._mapped):
            self._mapped = np.frombuffer(mmap.mmap(self._file, 0), np.uint8)
        return self._mapped[slot.offset : sum(slot)]

    def lent(self, slot: Slot) -> Bytes:
        """The slot's bytes. It is released when they and all tensors on them are gone."""
        content = self.at(slot)
        weakref.finalize(content, self.release, slot).atexit = False
        return content


class Packed(NamedTuple):
    """An object without its tensors' numbers.

    Attributes:
        origins: For each storage, where its stretch is in the slot, and where that began and ended in the storage.
    """

    pickled: bytes
    origins: list[tuple[int, int, int]]

    def opened(self, content: Bytes) -> Any:
        """Its tensors are views of `content`."""
        return _Unpacker(self, content).load()


class Packer(pickle.Pickler):
    """Pickles an object, and works out the `size` of the slot that its tensors need.

    Views of one storage stay so, and only the stretch of it that they cover is copied.
    """

    def __init__(self, value: Any) -> None:
        file = io.BytesIO()
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        # By a storage's address: its number, a tensor that keeps it alive, and the first and last byte in use.
        self._stretches: dict[int, tuple[int, Tensor, int, int]] = {}
        self.dump(value)
        self.size = 0
        origins = []
        for address, (_, _, begin, end) in self._stretches.items():
            at = self.size + (address + begin) % _ALIGNMENT
            origins.append((at, begin, end))
            self.size = _aligned(at + end - begin)
        self.packed = Packed(file.getvalue(), origins)

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Tensor:
            return None
        if value.layout != torch.strided or value.requires_grad or value.is_quantized or not value.numel():
            return None
        value = value.resolve_conj().resolve_neg()
        shape, strides, item = tuple(value.shape), value.stride(), value.element_size()
        begin = int(value.storage_offset()) * item
        span = value.numel() if value.is_contiguous() else 1 + sum(map(int.__mul__, shape, strides)) - sum(strides)
        address, end = value.data_ptr() - begin, begin + span * item
        number, _, first, last = self._stretches.get(address, (len(self._stretches), value, begin, end))
        self._stretches[address] = number, value, min(first, begin), max(last, end)
        return number, begin, span, value.dtype, shape, strides

    def write(self, content: Bytes) -> None:
        assert len(content) >= self.size
        start = content.ctypes.data
        for (at, begin, end), address in zip(self.packed.origins, self._stretches, strict=True):
            ctypes.memmove(start + at, address + begin, end - begin)


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: Packed, content: Bytes) -> None:
        super().__init__(io.BytesIO(packed.pickled))
        self._origins = packed.origins
        self._content = content

    def persistent_load(self, view: Any) -> Tensor:
        number, begin, span, dtype, shape, strides = view
        at, first, _ = self._origins[number]
        flat = torch.frombuffer(self._content, dtype=dtype, count=span, offset=at + begin - first)
        return flat.as_strided(shape, strides)
