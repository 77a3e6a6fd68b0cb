"""Memory for tensors that are as large as a model."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_LEAST_BYTES = 1 << 22
_ALIGNMENT = 64


def new_empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """As `like.new_empty`. Faulting in a large tensor's pages takes longer than filling them, so NumPy allocates it,
    which asks the system for huge pages."""
    if not like.is_cpu or (size := math.prod(shape) * like.element_size()) < _LEAST_BYTES:
        return like.new_empty(shape)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + size]).view(like.dtype).view(*shape)
