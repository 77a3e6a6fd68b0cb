"""Memory for tensors that are as large as a model."""

import math
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_LEAST_BYTES = 1 << 22
_LEAST_RECYCLED_BYTES = 1 << 17
_ALIGNMENT = 64


def new_empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """As `like.new_empty`. Faulting in a large tensor's pages takes longer than filling them, so NumPy allocates it,
    which asks the system for huge pages."""
    if not like.is_cpu or (size := math.prod(shape) * like.element_size()) < _LEAST_BYTES:
        return like.new_empty(shape)
    return torch.from_numpy(_aligned(size)).view(like.dtype).view(*shape)


def _aligned(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]


class Recycler:
    """Hands out memory again once nothing uses it, for tensors that each block of clients needs anew."""

    def __init__(self) -> None:
        self._spare: dict[Hashable, list[NDArray[np.uint8]]] = defaultdict(list)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, purpose: Hashable = None) -> Tensor:
        """As `torch.empty`. Tensors of one `purpose` should be of about the same size."""
        if (size := math.prod(shape) * dtype.itemsize) < _LEAST_RECYCLED_BYTES:
            return torch.empty(shape, dtype=dtype)
        spare = self._spare[purpose]
        try:
            memory = spare.pop()
        except IndexError:
            memory = _aligned(size)
        memory = memory if len(memory) >= size else _aligned(size)
        used = memory[:size]
        # The tensor and all its views keep `used` alive.
        weakref.finalize(used, spare.append, memory)
        return torch.from_numpy(used).view(dtype).view(*shape)
