"""The weighted mean, summed block by block so that a cohort's updates are never all in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.arrays import Bools
from fedkeel.core.options import Options
from fedkeel.core.state import State


@dataclass(frozen=True, kw_only=True)
class Mean(Options):
    """The weighted mean of the accepted updates."""

    name = "mean"


def is_averaged(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _finite_part(old: Tensor) -> Tensor:
    """A running minimum starts at infinity, and a mask stays there."""
    return torch.where(old.isfinite(), old, 0)


def buffer_change(old: Tensor, new: Tensor) -> Tensor:
    """`new - old`. It is finite wherever `new` is, and zero where nothing changed."""
    return torch.where(new == old, 0, new - _finite_part(old))


def _joined(old: State, new: State) -> Iterator[tuple[list[str], Tensor, Tensor]]:
    """For each type of float, the names of its buffers, their old values `[n]` and their new ones `[k, n]`.

    A network with BatchNorm has dozens of tiny buffers, on which the number of calls is all that takes time.
    """
    for dtype in dict.fromkeys(rows.dtype for rows in new.values() if is_averaged(rows)):
        names = [name for name, rows in new.items() if rows.dtype == dtype]
        rows = torch.cat([new[name].reshape(len(new[name]), old[name].numel()) for name in names], 1)
        yield names, torch.cat([old[name].reshape(-1) for name in names]), rows


def finite_clients(initial: State, buffers: State, k: int) -> Bools:
    """Which of k clients have buffers, `[k, ...]`, that are finite wherever they differ from the initial ones."""
    finite = np.ones(k, np.bool_)
    for _, before, rows in _joined(initial, buffers):
        finite &= buffer_change(before, rows).isfinite().all(1).cpu().numpy()
    return finite


def sum_buffers(old: State, new: State, weights: Tensor) -> dict[str, Tensor]:
    """One block's part: for floats the weighted sums of the changes and of the values, and for the rest the largest."""
    found: dict[str, Tensor] = {}
    for names, before, rows in _joined(old, new):
        sums = torch.stack([weights.to(rows.dtype) @ each for each in (rows - _finite_part(before), rows)])
        parts = sums.split([old[name].numel() for name in names], 1)
        found |= {name: part.reshape(2, *old[name].shape) for name, part in zip(names, parts, strict=True)}
    return {name: found[name] if name in found else rows.amax(0) for name, rows in new.items()}


def accumulate(total: dict[str, Tensor], part: dict[str, Tensor]) -> None:
    for name, value in part.items():
        if name not in total:
            total[name] = value
        else:
            total[name] = total[name].add_(value) if is_averaged(value) else total[name].maximum(value)


def finish_buffers(old: State, total: dict[str, Tensor], weight: float) -> State:
    """Buffers are averaged, never stepped: a server optimiser could make a variance negative."""

    def averaged(before: Tensor, change: Tensor, value: Tensor) -> Tensor:
        # Adding the change keeps a constant exact, but would round away a running minimum that starts at 1e10.
        return torch.where(value.abs() < before.abs() / 256, value, before + change)

    means = {n: averaged(_finite_part(old[n]), *(sums / weight)) for n, sums in total.items() if is_averaged(sums)}
    return old.replace(**total | means)


def middle(votes: Tensor) -> Tensor:
    """The median along the first dimension. For integers and Booleans, the lower of two middle values."""
    if votes.is_complex():
        return torch.view_as_complex(middle(torch.view_as_real(votes)))
    ordered = votes.sort(0).values
    lower, upper = ordered[(len(votes) - 1) // 2], ordered[len(votes) // 2]
    return lower + buffer_change(lower, upper) / 2 if is_averaged(votes) else lower
