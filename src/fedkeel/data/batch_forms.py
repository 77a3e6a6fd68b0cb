"""What a site tells of its structured batches, so that a party without rows can make one up and build the model on it.

It tells their parts, types and shapes, for a row of median size. Of the values it tells only those that follow from
the shapes in every row that was tried, as lengths and offsets do.
"""

import math
from collections import namedtuple
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from fedkeel.core import streams, trees
from fedkeel.core.arrays import Ints, Keys
from fedkeel.data.agreement import BatchForms, NumberType, Part
from fedkeel.data.collating import RawBatch
from fedkeel.data.examples import GivenLabels
from fedkeel.data.federation import Split
from fedkeel.data.structured import Structured
from fedkeel.errors import DataError, SiteError

_FEWEST_ROWS_TRIED = 12
_MOST_NUMBERS = 1 << 27
_SINGLE = {"none": None, "bool": True, "int": 1, "float": 0.5, "str": "made up"}


def _sizes(tree: Any) -> list[int]:
    return [0, *(size for part in trees.tensors(tree) for size in part.shape)]


def _few_integers(leaf: Any) -> list[int]:
    if isinstance(leaf, Tensor) and leaf.dtype in (torch.int32, torch.int64) and leaf.numel() <= 2:
        return [int(value) for value in leaf.flatten()]
    return [leaf] if type(leaf) is int else []


def _from_shapes(batches: list[Any], alone: list[Any], with_zeros: bool) -> Iterator[list[int] | None]:
    """For each leaf of the first of these inputs, its integers if each is 0, or one same size of its row, in all.

    A leaf of nothing but 0 and 1 may as well be a label that these rows share. So it is told only `with_zeros`.
    """
    leaves = [pytree.tree_leaves(batch, trees.is_packed) for batch in batches]
    sizes = [_sizes(row) for row in alone]
    is_regular = len({*map(len, leaves)}) == len({*map(len, sizes)}) == 1
    for i, leaf in enumerate(leaves[0]):
        values = [_few_integers(each[i]) for each in leaves] if is_regular else [[]]
        if not values[0] or len({*map(len, values)}) > 1 or not (np.max(values) > 1 or with_zeros):
            yield None
        else:
            equal = np.array(values)[:, :, None] == np.array(sizes)[:, None, :]
            yield _few_integers(leaf) if equal.all(0).any(1).all() else None


def _part(value: Any, told: Iterator[list[int] | None]) -> Part:
    if trees.is_packed(value):
        next(told, None)
        rows, positions = int(value.batch_sizes[0]), len(value.batch_sizes)
        return Part(kind="packed", shape=[positions, rows], parts=[_part(value.data, iter(()))])
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        kind: Any = "fields" if isinstance(value, trees.Fields) else "dict"
        return Part(kind=kind, names=[*value], parts=[_part(part, told) for part in value.values()])
    if isinstance(value, tuple | list):
        kind = "list" if isinstance(value, list) else "tuple"
        return Part(kind=kind, names=[*getattr(value, "_fields", ())], parts=[_part(part, told) for part in value])
    values = next(told, None)
    if isinstance(value, Tensor) and (kind := str(value.dtype).removeprefix("torch.")) in get_args(NumberType):
        return Part(kind="tensor", type=kind, shape=[*value.shape], values=values)
    if (kind := "none" if value is None else type(value).__name__) in _SINGLE:
        return Part(kind=kind, values=values)
    raise DataError(
        f"A batch holds a {type(value).__name__}. Across sites it may hold only tensors, packed sequences, numbers "
        "and texts, in tuples, lists and dicts of names, because the coordinator builds the model on a made-up one."
    )


def batch_forms(train: Split, min_rows: int) -> BatchForms:
    examples = train.examples
    assert isinstance(examples, Structured)
    by_size = train.rows[np.argsort(examples.sizes()[train.rows], kind="stable")]
    spread = np.unique(np.linspace(0, len(by_size) - 1, max(min_rows, _FEWEST_ROWS_TRIED)).astype(np.int64))
    tried = by_size[[len(by_size) // 2, *spread]]
    alone = [examples.raw(np.array([row])) for row in tried]
    twice = [] if examples.unbatchable else [examples.raw(np.array([row, row])) for row in tried]
    forms: list[Part] = []
    has_offsets = False
    for batches in filter(None, (twice, alone)):
        told = list(_from_shapes([each.x for each in batches], [each.x for each in alone], has_offsets))
        has_offsets = any(0 in values for values in told if values)
        forms.insert(0, _part((batches[0].x, batches[0].y), iter(told)))
    return BatchForms(keywords=examples.keywords, has_targets=examples.has_targets, batches=forms)


def outline(part: Part) -> str:
    """Without its shapes, which may differ between sites."""
    if part.kind in ("tensor", *_SINGLE):
        return part.kind if part.type is None else "floats" if "float" in part.type else "integers"
    named = [f"{name}: {outline(each)}" for name, each in zip(part.names, part.parts, strict=False)]
    # A list may have an entry for each position of its row.
    listed = dict.fromkeys(map(outline, part.parts)) if part.kind == "list" else map(outline, part.parts)
    return f"{part.kind}({', '.join(sorted(named) or listed)})"


def _numbers(part: Part) -> int:
    return math.prod(part.shape) + sum(map(_numbers, part.parts))


def _made_up(part: Part, rng: np.random.Generator, integer: int) -> Any:
    parts = [_made_up(each, rng, integer) for each in part.parts]
    if part.kind == "tensor":
        dtype = getattr(torch, str(part.type))
        if dtype.is_floating_point:
            return torch.from_numpy(np.asarray(rng.random(part.shape, np.float32))).to(dtype)
        told = torch.full(part.shape, integer) if part.values is None else torch.tensor(part.values).view(part.shape)
        return told.to(dtype)
    if part.kind == "packed":
        positions, rows = part.shape
        if len(parts[0]) != positions * rows:
            raise ValueError("a packed sequence does not have its number of positions")
        return PackedSequence(parts[0], torch.full((positions,), rows))
    if part.kind in ("dict", "fields"):
        return (dict if part.kind == "dict" else trees.Fields)(zip(part.names, parts, strict=True))
    if part.kind in ("tuple", "list"):
        named: Any = namedtuple
        return named("Batch", part.names)(*parts) if part.names else (tuple if part.kind == "tuple" else list)(parts)
    return part.values[0] if part.values else _SINGLE[part.kind]


@dataclass(frozen=True, kw_only=True)
class MadeUp(Structured):
    """`batches` has one of one row, and perhaps one of two."""

    batches: list[RawBatch]

    def raw(self, rows: Ints, keys: Keys | None = None) -> RawBatch:
        return self.batches[len(rows) - 1].cloned()

    def in_batches_of(self, size: int) -> "Structured":
        return super().in_batches_of(min(size, len(self.batches)))


def made_up(forms: BatchForms, y: Tensor, given: GivenLabels) -> MadeUp:
    """Rows of this form, as many as `y` has. Integers are 1, which suits tokens, masks and lengths, and labels 0."""
    if max(map(_numbers, forms.batches)) > _MOST_NUMBERS:
        raise SiteError(f"The sites' batches of two rows are over the limit of {_MOST_NUMBERS:,} numbers.")
    rng = streams.generator(0, "made up")
    try:
        pairs = [form.parts for form in forms.batches]
        batches = [RawBatch(_made_up(x, rng, 1), _made_up(targets, rng, 0), forms.keywords) for x, targets in pairs]
    except (ValueError, TypeError, IndexError, AttributeError, RuntimeError) as failure:
        raise SiteError(f"No batch can be made up from what the sites told of theirs: {failure}.") from None
    return MadeUp(
        y=y,
        digest=b"",
        keywords=forms.keywords,
        has_targets=forms.has_targets,
        is_padded=y.dim() > 1,
        given=given,
        largest_batch=len(batches),
        batches=batches,
    )
