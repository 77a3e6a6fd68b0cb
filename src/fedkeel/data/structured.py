"""Rows whose batches are anything but a tensor of inputs and a tensor of targets, each of one shape a row."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedkeel.core import streams, trees
from fedkeel.core.arrays import Ints, Keys
from fedkeel.core.trees import BatchInputs, Tree
from fedkeel.data.collating import Collator, RawBatch, content_hash, stack_rows
from fedkeel.data.examples import AS_KEPT, Examples, Form, GivenLabels
from fedkeel.data.row_sets import RowSet
from fedkeel.errors import DataError, blame

_CPU = torch.device("cpu")
_ROWS_COMPARED = 16


@dataclass(frozen=True, kw_only=True)
class Structured(Examples):
    """`take` gives `BatchInputs`. For a batch that is one mapping, the targets are its labels, or else zeros.

    Attributes:
        as_arrays: If the rows hold tuples of equal arrays, gives them stacked, as the first release did.
        unbatchable: Why some rows cannot share a batch, if that is so.
    """

    y: Tensor
    digest: bytes
    keywords: bool
    has_targets: bool
    is_padded: bool = False
    given: GivenLabels = AS_KEPT
    unbatchable: str | None = None
    largest_batch: int | None = None
    collate: Collator | None = None
    form: Form | None = None
    is_plain: bool = False
    as_arrays: Callable[[], Examples] | None = None

    @abstractmethod
    def raw(self, rows: Ints, keys: Keys | None = None) -> RawBatch:
        """A new batch of these rows, in the user's own types."""

    def sizes(self) -> Ints:
        """How many numbers each row has."""
        return np.zeros(len(self), np.int64)

    def take(self, rows: Ints, keys: Keys | None = None) -> tuple[Tree, Tree]:
        def again(positions: Ints) -> tuple[Tree, Tree]:
            positions = positions[: self.largest_batch]
            return self.take(rows[positions], None if keys is None else keys[positions])

        batch = self.raw(rows, keys)
        x, y = BatchInputs(batch.x, len(rows), _CPU, self.keywords, again), batch.targets
        if self.has_targets:
            y = (y if self.is_padded else y.reshape(len(rows), *self.y.shape[1:])).to(self.y.dtype)
        elif self.keywords and not isinstance(y, Tensor):
            y = torch.zeros(len(rows))
        if (form := self.form) is None:
            return x, y
        y = y.to(form.y) if self.has_targets else y
        return trees.cast_floats(x, form.x, form.device), trees.cast_floats(y, form.x, form.device)

    def in_batches_of(self, size: int) -> "Structured":
        if size > 1 and self.unbatchable is not None:
            raise DataError(self.unbatchable)
        return replace(self, largest_batch=size)

    def to(self, form: Form) -> Examples:
        return replace(self, form=form)

    def fingerprint(self) -> bytes:
        return self.digest


@dataclass(frozen=True, kw_only=True)
class Stacked(Structured):
    """Rows in memory, as one batch whose tensors all have their rows first."""

    whole: RawBatch

    def raw(self, rows: Ints, keys: Keys | None = None) -> RawBatch:
        x, y = trees.select((self.whole.x, self.whole.y), torch.as_tensor(rows))
        return RawBatch(x, y, self.keywords)


def collated(sets: Sequence[RowSet], numbers: Sequence[int], key: int) -> RawBatch:
    """A batch of one row from each of these sets, by the first one's collate function. The caller seeds and locks."""
    first = sets[0]
    rows = [each.row(number) for each, number in zip(sets, numbers, strict=True)]
    places = [f"row {number} of {each.name}" for each, number in zip(sets[:3], numbers, strict=False)]
    with blame(DataError, f"No batch can be made of {' and '.join(places)}{' and others' * (len(rows) > 3)}"):
        batch = RawBatch.of(stack_rows(rows) if first.collate is None else first.collate(rows, key))
    # A collate function may hand on the user's own tensors, and a module may change its inputs in place.
    return batch if first.collate is None else batch.cloned()


@dataclass(frozen=True, kw_only=True)
class Collated(Structured):
    """Rows that are fetched and collated at each use."""

    sets: Sequence[RowSet]
    offsets: Ints
    row_sizes: Ints
    random: bool = True

    def _places(self, rows: Ints) -> tuple[list[RowSet], list[int]]:
        owners = np.searchsorted(self.offsets, rows, side="right") - 1
        return [self.sets[owner] for owner in owners], (rows - self.offsets[owners]).tolist()

    def raw(self, rows: Ints, keys: Keys | None = None) -> RawBatch:
        sets, numbers = self._places(rows)
        # Scoring goes by the row's number within its set, so that it draws the same in every round and at a site.
        key = streams.key(0, "scoring", numbers[0]) if keys is None else int(keys[0])
        # This also locks: Datasets and tokenizers were not written for threads.
        with streams.global_streams(key):
            return collated(sets, numbers, streams.key(key, "collate"))

    def sizes(self) -> Ints:
        return self.row_sizes

    def varies(self, rows: Ints) -> bool:
        """A collate function's draws, such as which tokens to mask, are part of the task and do not count."""
        sets, numbers = self._places(rows[np.linspace(0, len(rows) - 1, _ROWS_COMPARED).astype(np.int64)])

        def read(key: int) -> bytes:
            with streams.global_streams(key):
                return hashlib.sha256(content_hash([*map(RowSet.row, sets, numbers)])).digest()

        return read(1) != read(2)
