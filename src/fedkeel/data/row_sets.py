"""Recognising one set of rows among Python objects: arrays, a list of rows, a Dataset or a DataLoader."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    default_collate,
    default_convert,
)

from fedkeel.core.trees import Fields
from fedkeel.data.collating import Collate, Collator, RawBatch, holds_only_numbers
from fedkeel.data.examples import UnequalRows, as_tensor
from fedkeel.errors import DataError, blame

FORMS = "a pair (x, y), a mapping of arrays, a list of rows, a Dataset or a DataLoader"


@dataclass(frozen=True)
class RowSet:
    """Rows that can be reached by number.

    Attributes:
        dropped: What their DataLoader asked for that is not used, in words. None if they came in no DataLoader.
    """

    name: str
    rows: Any
    collate: Collator | None = None
    dropped: tuple[str, ...] | None = None

    def row(self, number: int) -> Any:
        with blame(DataError, f"Reading row {number} of {self.name} failed"):
            return self.rows[number]


class Columns:
    """Arrays in dicts and tuples, as a Dataset. A column that is no array, such as one of texts, is a list."""

    def __init__(self, tree: Any, where: str) -> None:
        self.tree = tree
        found, self._structure = pytree.tree_flatten_with_path(tree, lambda part: isinstance(part, list))
        self._columns = [column for _, column in found]
        if not found:
            raise DataError(f"{where} has no rows.")
        names = [pytree.keystr(path) for path, _ in found]
        if isinstance(tree, tuple):
            names = ["xy"[int(name[1])] + name[3:] for name in names]
        for name, column in zip(names, self._columns, strict=True):
            if len(column) != len(self):
                raise DataError(f"{where}: {names[0]} has {len(self)} rows but {name} has {len(column)}.")
        self.are_tensors = all(isinstance(column, Tensor) for column in self._columns)

    @property
    def batch(self) -> RawBatch:
        return RawBatch.of(self.tree)

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, row: int) -> Any:
        return pytree.tree_unflatten([column[row] for column in self._columns], self._structure)


def is_dataset(value: Any) -> bool:
    """Hugging Face's have a shape, as arrays do, and are no `torch.utils.data.Dataset`s."""
    if isinstance(value, Dataset | DataLoader):
        return True
    if isinstance(value, Mapping | Sequence):
        return False
    is_indexed = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return hasattr(value, "column_names") and hasattr(value, "features") if _is_array(value) else is_indexed


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, Mapping)


def _is_column(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and (isinstance(value[0], str) or holds_only_numbers(value))
    return _is_array(value) and len(value.shape) > 0 and not is_dataset(value)


def _counts(value: Any) -> set[int]:
    """How many rows a side of a pair may have: as one column, or as several in a tuple or mapping."""
    if isinstance(value, Mapping):
        return _shared_counts([*value.values()])
    if isinstance(value, tuple):
        return {len(value)} | _shared_counts(value)
    return {len(value)} if isinstance(value, list) or _is_column(value) else set()


def _shared_counts(parts: Sequence[Any]) -> set[int]:
    return set.intersection(*map(_counts, parts)) if parts else set()


def _columns(value: Any, others: set[int], what: str) -> Any:
    """A side of a pair as dicts and tuples of columns. `others` are the numbers of rows that the rest may have."""
    if isinstance(value, Mapping):
        named = {key: _columns(part, others, f"{what}[{key!r}]") for key, part in value.items()}
        return named if isinstance(value, dict) else Fields(named)
    if isinstance(value, tuple | list) and value and all(map(_counts, value)) and not holds_only_numbers(value):
        # Such a sequence may as well hold the rows of one column, as `zip(*rows)` leaves them.
        fits = bool(_shared_counts(value) & others)
        if (fits or len(value) not in others) if isinstance(value, tuple) else (fits and len(value) not in others):
            parts = [_columns(part, others, f"{what}[{i}]") for i, part in enumerate(value)]
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    try:
        return as_tensor(value, what)
    except DataError as failure:
        is_sequence = (isinstance(value, list | tuple) or np.ndim(value) == 1) and len(value) > 0
        if is_sequence and (isinstance(failure, UnequalRows) or isinstance(next(iter(value)), str | Mapping | Tensor)):
            return list(value)
        raise


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _is_row(value: Any) -> bool:
    """Whether this can only be a row, and not a whole client: something in it is a single value."""
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else ()
    return any(isinstance(part, str | int | float) or getattr(part, "shape", None) == () for part in parts)


def _lists_rows(value: Any, has_collate: bool) -> bool:
    """Whether one client's list holds its rows. A list of two may also be `[x, y]`."""
    if not isinstance(value, list):
        return False
    if len(value) != 2 or has_collate or all(isinstance(row, Mapping) for row in value):
        return True
    return all(isinstance(row, tuple) and not all(isinstance(n, int | float) for n in row) for row in value)


def _nesting(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _nesting(part) for key, part in value.items()}
    return tuple(map(_nesting, value)) if isinstance(value, tuple) and not holds_only_numbers(value) else None


def is_one_set(value: Any, client: Any = None) -> bool:
    """Whether this is one set of rows, rather than a collection of them. One client's own set may help to tell."""
    if isinstance(value, Mapping):
        return bool(value) and all(_is_column(part) and not _is_listed_pair(part) for part in value.values())
    if not isinstance(value, tuple | list):
        return is_dataset(value)
    if isinstance(value, list) and value:
        if _is_row(value[0]) or (isinstance(value[0], Mapping) and not isinstance(client, Mapping | None)):
            return True
        if _lists_rows(client, False) and not (isinstance(value[0], list) or is_dataset(value[0])):
            return True
        if is_dataset(client) and _is_pair(value[0]) and not _counts(value[0][0]) & _counts(value[0][1]):
            return True
    if not _is_pair(value) or is_dataset(value[0]):
        return False
    is_like_client = isinstance(value, tuple) and isinstance(client, tuple) and _nesting(value) == _nesting(client)
    has_structure = _nesting(value) != (None, None)
    return _is_array(value[0]) or _holds_targets(value[1]) or (is_like_client and has_structure)


def _is_listed_pair(value: Any) -> bool:
    """Whether this is `[x, y]`, or a list of rows, and not a column of numbers."""
    return isinstance(value, list) and (isinstance(value[0], tuple) or (len(value) == 2 and isinstance(value[0], list)))


def _holds_targets(value: Any) -> bool:
    """Whether this is a `y` of numbers or of lists of numbers. Two lists could as well be a client's pair."""
    if not isinstance(value, list | tuple) or not value:
        return isinstance(value, np.ndarray | Tensor)
    first = value[0][0] if len(value) != 2 and isinstance(value[0], list) and value[0] else value[0]
    return isinstance(first, int | float) or getattr(first, "shape", None) == ()


def _from_loader(loader: DataLoader[Any], name: str, collate: Collate | None) -> RowSet:
    rows = _with_length(loader.dataset, name)
    batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    own = None if loader.collate_fn in (default_collate, default_convert) else loader.collate_fn
    if loader.batch_sampler is None and (own is not None or not isinstance(batches, BatchSampler)):
        raise DataError(f"The DataLoader of {name} has batch_size=None, so its items are batches. It should give rows.")
    if own is not None and collate is not None and own is not collate:
        raise DataError(f"The DataLoader of {name} has a collate_fn, and collate is another function. Give only one.")
    sampler = batches.sampler if isinstance(batches, BatchSampler) else batches
    dropped = [f"batch size of {batches.batch_size}"] if isinstance(batches, BatchSampler) else []
    dropped += ["drop_last"] if getattr(batches, "drop_last", False) else []
    # Such a sampler says which rows of a common data set are this client's.
    chosen = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    chosen = list(sampler) if isinstance(sampler, DistributedSampler) else chosen
    if isinstance(batches, BatchSampler) and isinstance(chosen, list | tuple | range | np.ndarray | Tensor):
        rows = Subset(rows, [int(row) for row in chosen])
    elif type(sampler) not in (RandomSampler, SequentialSampler):
        dropped.append(type(sampler).__name__)
    function = own or collate
    return RowSet(name, rows, None if function is None else Collator(function, "collate"), tuple(dropped))


def _with_length(dataset: Any, name: str) -> Any:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise DataError(f"{name} is a Dataset without a length. Rows must be reachable by number.")
    return dataset


def row_set(data: Any, name: str, collate: Collate | None) -> RowSet:
    collator = None if collate is None else Collator(collate, "collate")
    if isinstance(data, DataLoader):
        found = _from_loader(data, name, collate)
    elif is_dataset(data) or _lists_rows(data, collate is not None):
        found = RowSet(name, _with_length(data, name), collator)
    elif isinstance(data, Mapping):
        found = RowSet(name, Columns(_columns(data, _counts(data), f"{name}: "), name), collator)
    elif _is_pair(data):
        x, y = _columns(data[0], _counts(data[1]), f"{name}: x"), _columns(data[1], _counts(data[0]), f"{name}: y")
        if collate is None and isinstance(y, list) and isinstance(y[0], str):
            raise DataError(f"{name}: y should hold numbers, not texts. Give each class a number, counting from 0.")
        found = RowSet(name, Columns((x, y), name), collator)
    else:
        size = f" of {len(data)}. Groups go only with one array each for x and y" if isinstance(data, tuple) else ""
        raise DataError(f"{name} should be {FORMS}, not a {type(data).__name__}{size}.")
    if not len(found.rows):
        raise DataError(f"{name} has no rows.")
    return found


def note_on_loaders(sets: Sequence[RowSet]) -> list[str]:
    dropped = list(dict.fromkeys(what for each in sets for what in each.dropped or ()))
    if not dropped:
        return []
    return [
        f"Of a DataLoader, only the rows and collate_fn are used, and not its {' or '.join(dropped[:4])}. Each epoch "
        "shuffles all of a client's rows into batches of local.batch_size."
    ]
