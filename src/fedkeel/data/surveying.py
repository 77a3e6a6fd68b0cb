"""Reading every row of structured data once: for its hash and its targets, and to find a batch that cannot be made."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fedkeel.core import streams, trees
from fedkeel.core.arrays import offsets_of
from fedkeel.data.collating import RawBatch, content_hash
from fedkeel.data.examples import NO_TARGET, tensor_examples
from fedkeel.data.row_sets import Columns, RowSet
from fedkeel.data.structured import Collated, Stacked, Structured, collated
from fedkeel.errors import DataError

LARGEST_COPIED_DATASETS = 2 << 30
"""Datasets that give the same rows every time are read into memory once, up to this many bytes in all."""

_MOST_PADDED_TARGETS = 1 << 26
_ADVICE = "Rows of unequal shape need a collate function that pads them, or local.batch_size = 1."


def _kind(batch: RawBatch) -> str:
    return f"a mapping with the keys {', '.join(sorted(batch.x))}" if batch.keywords else "a pair (x, y)"


def _shapes(batch: RawBatch) -> tuple[Any, ...]:
    """Of one row."""
    leaves, structure = pytree.tree_flatten((batch.x, batch.y))
    return structure, *(leaf.shape[1:] if isinstance(leaf, Tensor) else type(leaf) for leaf in leaves)


def _has_rows_first(targets: Any, rows: int) -> bool:
    return isinstance(targets, Tensor) and targets.shape[:1] == (rows,)


@dataclass
class _Survey:
    """What the rows so far have shown.

    Attributes:
        kept: The batches, for as long as they could all be joined into one.
        targets: Each batch's, for as long as they are one tensor with the rows first.
        labelled: For each batch, which of its rows have a label in some position.
    """

    kept: list[RawBatch] | None
    first: tuple[str, RawBatch] | None = None
    targets: list[Tensor] | None = field(default_factory=list)
    labelled: list[Tensor] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    digest: Any = field(default_factory=hashlib.sha256)
    kept_bytes: int = 0
    unbatchable: str | None = None

    def add(self, batch: RawBatch, rows: int, place: str) -> None:
        first_place, first = self.first = self.first or (place, batch)
        if _kind(batch) != _kind(first):
            raise DataError(f"A batch of {place} is {_kind(batch)}, but one of {first_place} is {_kind(first)}.")
        self.digest.update(content_hash((batch.x, batch.y)))
        self.sizes += [trees.count_numbers((batch.x, batch.y)) // rows] * rows
        y = batch.targets
        is_label = _has_rows_first(y, rows) and not (batch.keywords and y.numel() != rows)
        self.targets = self.targets if is_label else None
        if self.targets is not None:
            self.targets.append(y)
        has_positions = batch.keywords and _has_rows_first(y, rows)
        self.labelled.append((y != NO_TARGET).reshape(rows, -1).any(1) if has_positions else torch.ones(rows).bool())
        if self.kept is not None:
            self.kept.append(batch)
            self.kept_bytes += sum(part.nbytes for part in trees.tensors((batch.x, batch.y))) if rows == 1 else 0
            shapes = _shapes(batch)
            is_tensors = all(isinstance(shape, torch.Size) or shape is NoneType for shape in shapes[1:])
            if not is_tensors or shapes != _shapes(first) or self.kept_bytes > LARGEST_COPIED_DATASETS:
                self.kept = None

    def try_together(self, sets: Sequence[RowSet], numbers: Sequence[int]) -> None:
        if self.unbatchable is not None:
            return
        try:
            batch = collated(sets, numbers, 0)
        except DataError as failure:
            self.unbatchable = f"{str(failure).rstrip('.')}. {_ADVICE}"
        else:
            # A batch of one row cannot tell rows that come first from a single position.
            self.targets = self.targets if _has_rows_first(batch.targets, len(numbers)) else None

    def read(self, rows: RowSet) -> None:
        """Row by row, and each row of a new shape together with the first."""
        seen = set()
        for number in range(len(rows.rows)):
            batch = collated([rows], [number], 0)
            self.add(batch, 1, f"row {number} of {rows.name}")
            if (shapes := trees.described((batch.x, batch.y))) not in seen:
                seen.add(shapes)
                self.try_together([rows, rows], [0, number])
        if self.kept is not None and content_hash(rows.row(0)) != content_hash(rows.row(0)):
            self.kept = None


def _padded(targets: list[Tensor]) -> Tensor:
    """Each row's targets, flattened. Very long rows are cut, since only counts and checks of labels go by these."""
    rows = [row.flatten() for part in targets for row in part]
    width = max(2, min(max(map(len, rows)), _MOST_PADDED_TARGETS // len(rows)))
    is_float = any(row.is_floating_point() for row in rows)
    padded = torch.full((len(rows), width), torch.nan if is_float else NO_TARGET)
    for place, row in zip(padded, rows, strict=True):
        place[: len(row)] = row[:width]
    return padded


def _facts(survey: _Survey) -> dict[str, Any]:
    assert survey.first is not None
    facts = {"digest": survey.digest.digest(), "keywords": survey.first[1].keywords, "unbatchable": survey.unbatchable}
    if (targets := survey.targets) is None:
        return facts | {"has_targets": False, "y": torch.where(torch.cat(survey.labelled), 0.0, torch.nan)}
    if len({part.shape[1:] for part in targets}) > 1:
        return facts | {"has_targets": True, "y": _padded(targets), "is_padded": True}
    y = torch.cat(targets)
    labels = tensor_examples(y, y, "The targets")
    return facts | {"has_targets": True, "y": labels.y, "given": labels.given}


def structured(sets: Sequence[RowSet]) -> Structured:
    """Everyone's rows end to end."""
    survey = _Survey([] if all(each.collate is None for each in sets) else None)
    with streams.global_streams(0):
        before = streams.global_streams_mark()
        for each in sets:
            if each.collate is not None:
                # A collator may make its generator at its first call, and only from then on is that seeded.
                collated([each], [0], 0)
            if each.collate is None and isinstance(each.rows, Columns) and each.rows.are_tensors:
                survey.add(each.rows.batch, len(each.rows), each.name)
            else:
                survey.read(each)
            if each.collate is None and sets[0].collate is None and survey.kept is None:
                survey.try_together([sets[0], each], [0, 0])
        drew = streams.global_streams_mark() != before
    if survey.kept is None or drew:
        offsets = offsets_of(np.array([len(each.rows) for each in sets]))
        sizes = np.array(survey.sizes)
        return Collated(sets=sets, offsets=offsets, row_sizes=sizes, collate=sets[0].collate, **_facts(survey))
    first = survey.kept[0]
    parts = zip(*(trees.tensors((batch.x, batch.y)) for batch in survey.kept), strict=True)
    x, y = trees.apply(lambda _: torch.cat(next(parts)), (first.x, first.y))
    return Stacked(whole=RawBatch(x, y, first.keywords), **_facts(survey))
