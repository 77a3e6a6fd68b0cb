"""Saving arrays that have an entry for each client, when most clients have never been visited."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedkeel.core.arrays import Bools, Ints
from fedkeel.core.state import State


def sparse_state(visited: Bools, **arrays: NDArray[Any]) -> State:
    """The arrays whole or, if that is smaller, only the entries of the visited clients and their `positions`."""
    if 2 * np.count_nonzero(visited) < len(visited):
        at = np.flatnonzero(visited)
        arrays = {name: array[at] for name, array in arrays.items()} | {"positions": at}
    return State(**{name: torch.tensor(array) for name, array in arrays.items()})


def positions_of(saved: State) -> Ints | slice:
    return saved.positions.numpy() if "positions" in saved else slice(None)
