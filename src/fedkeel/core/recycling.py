"""Memory for the large tensors that each block of clients needs anew."""

import math
import weakref
from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_FEWEST_BYTES = 1 << 17
"""The C library's allocator keeps anything smaller by itself."""


class Recycler:
    """Hands out memory again once nothing uses it. Fresh pages from the system would cost a quarter of a round."""

    def __init__(self) -> None:
        self._spare: dict[Hashable, list[NDArray[np.uint8]]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, purpose: Hashable = None) -> Tensor:
        """As `torch.empty`. Tensors of one `purpose` should be of about the same size."""
        size = math.prod(shape) * dtype.itemsize
        if size < _FEWEST_BYTES:
            return torch.empty(shape, dtype=dtype)
        spare = self._spare[purpose]
        try:
            memory = spare.pop()
        except IndexError:
            memory = np.empty(0, np.uint8)
        memory = memory if len(memory) >= size else np.empty(size, np.uint8)
        used = memory[:size]
        # The tensor and all its views keep `used` alive.
        weakref.finalize(used, spare.append, memory)
        return torch.from_numpy(used).view(dtype).view(shape)
