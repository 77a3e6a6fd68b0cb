"""Names for the NumPy arrays that hold bookkeeping. Model numbers are always tensors."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Keys = NDArray[np.uint64]


def offsets_of(counts: Ints) -> Ints:
    """Where each of several runs of `counts` items starts, followed by where the last one ends."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(counts)])


def positions_within(counts: Ints) -> Ints:
    """0 .. count - 1 for each count, end to end."""
    offsets = offsets_of(counts)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)
