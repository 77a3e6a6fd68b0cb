"""The server's own rows, for scoring. The tabs draw theirs in the same way, in worker.js."""

import numpy as np
from numpy.typing import NDArray

SIDE = 8
KINDS = 4


def rows(count: int = 500) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Noisy pictures of one stroke each: across, down, falling or rising."""
    rng = np.random.default_rng(0)
    kinds = np.arange(count) % KINDS
    offsets = rng.integers(-2, 3, (count, 1, 1))
    y, x = np.indices((SIDE, SIDE))
    from_the_middle = np.stack([y - SIDE // 2, x - SIDE // 2, y - x, y + x - SIDE + 1])
    pictures = 0.5 * (from_the_middle[kinds] == offsets) + 0.5 * rng.random((count, SIDE, SIDE))
    return (4 * pictures - 1.25).astype(np.float32), kinds
