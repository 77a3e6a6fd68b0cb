"""From a list of the user's rows to a batch's inputs and targets."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fedkeel.core import trees
from fedkeel.core.trees import Fields, Tree
from fedkeel.data.examples import fingerprint
from fedkeel.errors import DataError

Collate = Callable[[list[Any]], Any]

LABELS = "labels"
"""The key under which a batch that is one mapping has its targets, by the convention of Hugging Face's models."""

_DEEPEST_OBJECT = 4


@dataclass(frozen=True)
class RawBatch:
    """With `keywords`, the batch was one mapping, which is `x`."""

    x: Tree
    y: Tree
    keywords: bool

    @classmethod
    def of(cls, batch: Any) -> "RawBatch":
        batch = pytree.tree_map(_walkable, batch)
        if isinstance(batch, Mapping):
            if not all(isinstance(key, str) for key in batch):
                raise ValueError("a batch that is one mapping becomes keyword arguments, so its keys should be text")
            return cls(dict(batch), None, True)
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            found = f"{len(batch)} parts" if isinstance(batch, tuple | list) else f"a {type(batch).__name__}"
            raise ValueError(
                f"it should be a pair (x, y) or one mapping, not {found}. Several inputs go together, as ((a, b), y)"
            )
        return cls(batch[0], batch[1], False)

    def cloned(self) -> "RawBatch":
        return RawBatch(trees.clone(self.x), trees.clone(self.y), self.keywords)

    @property
    def targets(self) -> Tree:
        return self.x.get(LABELS) if self.keywords else self.y


def _walkable(leaf: Any) -> Any:
    """A leaf as something in which the tensors can be found."""
    if isinstance(leaf, Mapping):
        return Fields({key: pytree.tree_map(_walkable, value) for key, value in leaf.items()})
    return torch.tensor(leaf) if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" else leaf


def holds_only_numbers(value: Any) -> bool:
    """Whether this is a list of numbers, or of lists of them. An empty one counts."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float | list | tuple) or getattr(value, "shape", None) == ()


def _stacked(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if isinstance(first, Mapping):
        if any(part.keys() != first.keys() for part in parts):
            raise ValueError("the rows do not have the same keys")
        named = {key: _stacked([part[key] for part in parts]) for key in first}
        return named if isinstance(first, dict) else Fields(named)
    if isinstance(first, tuple) or (isinstance(first, list) and not holds_only_numbers(first)):
        if len({*map(len, parts)}) > 1:
            raise ValueError("the rows do not have the same number of parts")
        columns = map(_stacked, zip(*parts, strict=True))
        return type(first)(*columns) if hasattr(first, "_fields") else type(first)(columns)
    if isinstance(first, str | bytes):
        return [*parts]
    return torch.stack([part if isinstance(part, Tensor) else torch.tensor(np.asarray(part)) for part in parts])


def stack_rows(rows: list[Any]) -> Any:
    """PyTorch's default, except that a list of numbers within a row is one tensor, and a tuple stays a tuple."""
    return _stacked([tuple(row) if isinstance(row, list) else row for row in rows])


class Collator:
    """The user's collate function, whose own generators are seeded for each batch.

    A generator that ran on from batch to batch would make a run depend on the order of its clients, and on resuming.
    """

    def __init__(self, function: Any, whose: str) -> None:
        if not callable(function):
            raise DataError(f"{whose} should be a function from a list of rows to a batch, not {function!r}.")
        self._function = copy.copy(function)

    def __call__(self, rows: list[Any], key: int) -> Any:
        held = getattr(self._function, "__dict__", {})
        for name, value in [*held.items()]:
            if isinstance(value, torch.Generator):
                held[name] = torch.Generator(value.device).manual_seed(key >> 1)
            elif isinstance(value, np.random.Generator):
                held[name] = np.random.default_rng(key)
            elif isinstance(value, np.random.RandomState | random.Random):
                held[name] = type(value)(key >> 32)
        # Many collate functions take entries out of the rows that they are given.
        return self._function([copy.copy(row) if isinstance(row, Mapping) else row for row in rows])


def content_hash(value: Any) -> bytes:
    """The same in every process. Other objects, such as graphs, count by the tensors and texts in their attributes."""
    return b"".join(_pieces(value, _DEEPEST_OBJECT))


def _pieces(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        yield fingerprint(value.to_dense())
    elif isinstance(value, str | bytes | int | float | np.generic | None):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray):
        yield from _pieces(value.tolist(), depth) if value.dtype.hasobject else [value.tobytes()]
    elif isinstance(value, Mapping | Sequence):
        for part in value.items() if isinstance(value, Mapping) else value:
            yield from _pieces(part, depth)
    elif depth:
        yield from _pieces(getattr(value, "__dict__", None), depth - 1)
