"""Clients given as Python objects: `(x, y)` or `(x, y, group)` arrays, or `torch.utils.data.Dataset`s."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from fedkeel.core import streams
from fedkeel.core.arrays import Ints, Keys, offsets_of
from fedkeel.core.dispatch import PrivateGenerator
from fedkeel.core.randomness import Randomness, watch
from fedkeel.data.examples import (
    AS_KEPT,
    Examples,
    Form,
    GivenLabels,
    TensorExamples,
    check_alike,
    fingerprint,
    tensor_examples,
)
from fedkeel.data.federation import RawData
from fedkeel.data.groups import Groups
from fedkeel.data.words import positions_in
from fedkeel.errors import DataError, blame

LARGEST_COPIED_DATASETS = 2 << 30
"""Datasets that give the same rows every time are read into memory once, up to this many bytes in all."""

_READS_THAT_AGREE = 8
"""Two reads would miss an augmentation that is applied half of the time in half of all runs."""

_ROWS_COMPARED = 64


def _item(dataset: Any, row: int, where: str) -> tuple[Tensor, Tensor]:
    with blame(DataError, f"Reading row {row} of {where} failed"):
        item = dataset[row]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise DataError(f"Row {row} of {where} should be a pair (x, y), not a {type(item).__name__}.")
        x, y = (part if isinstance(part, Tensor) else torch.tensor(np.asarray(part)) for part in item)
    return x, y


@dataclass(frozen=True)
class _Fetched(Examples):
    """Rows that are asked of their Datasets at each use, because those are large or augment at random."""

    datasets: Sequence[Any]
    names: Sequence[str]
    offsets: Ints
    y: Tensor
    digest: bytes
    randomness: Randomness
    random: bool
    given: GivenLabels = AS_KEPT
    form: Form | None = None

    def take(self, rows: Ints, keys: Keys | None = None) -> tuple[Tensor, Tensor]:
        owners = np.searchsorted(self.offsets, rows, side="right") - 1
        keys = streams.derive(0, rows) if keys is None else keys
        items = []
        for row, owner, key in zip((rows - self.offsets[owners]).tolist(), owners, keys.tolist(), strict=True):
            # Datasets were not written for threads, and this lock keeps them from being shared.
            with streams.one_at_a_time, self.randomness.seeded(key):
                items.append(_item(self.datasets[owner], row, self.names[owner]))
        x, y = torch.stack([x for x, _ in items]), torch.stack([y for _, y in items])
        y = y.view(len(y), *self.y.shape[1:])
        if self.form is None:
            return x, y.to(self.y.dtype)
        return x.to(self.form.x).to(self.form.device), y.to(self.form.y).to(self.form.device)

    def varies(self, rows: Ints) -> bool:
        some = rows[np.linspace(0, len(rows) - 1, _ROWS_COMPARED).astype(np.int64)]
        return self.random and len({fingerprint(*self.take(some, streams.derive(n, some))) for n in (1, 2)}) > 1

    def to(self, form: Form) -> Examples:
        return replace(self, form=form)

    def fingerprint(self) -> bytes:
        return self.digest


def _read_once(dataset: Any, where: str, keep_inputs: bool) -> tuple[TensorExamples, bytes]:
    """All targets, the inputs if they are to be kept, and otherwise a hash of those."""
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2 and keep_inputs:
        return tensor_examples(dataset.tensors[0], dataset.tensors[1], where), b""
    inputs = []
    targets = []
    digest = b""
    shapes = None
    for row in range(len(dataset)):
        x, y = _item(dataset, row, where)
        shapes = shapes or (list(x.shape), list(y.shape))
        if (found := (list(x.shape), list(y.shape))) != shapes:
            raise DataError(f"Row {row} of {where} has shapes {found}, but its first row has {shapes}.")
        digest = digest if keep_inputs else fingerprint(x, np.frombuffer(bytearray(digest + b"."), np.uint8))
        inputs.append(x if keep_inputs else torch.empty(0))
        targets.append(y)
    return tensor_examples(torch.stack(inputs), torch.stack(targets), where), digest


def _as_dataset(data: Any, where: str) -> Any:
    if isinstance(data, Dataset):
        if isinstance(data, IterableDataset) or not hasattr(data, "__len__"):
            raise DataError(f"{where} is a Dataset without a length. Rows must be reachable by number.")
        if not len(data):
            raise DataError(f"{where} has no rows.")
        return data
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise DataError(f"{where} should be a pair (x, y) or a Dataset, not a {type(data).__name__}.")
    examples = tensor_examples(data[0], data[1], where)
    return TensorDataset(examples.x, examples.given.restored(examples.y))


def _probe(dataset: Any, where: str) -> tuple[Randomness, bool, bool]:
    """What it may draw from, and whether its first row and any of some later ones are random."""
    found = []
    for rows in ([0] * _READS_THAT_AGREE, [*np.linspace(0, len(dataset) - 1, _READS_THAT_AGREE).astype(int)] * 2):

        def read(rows: list[int] = rows) -> bool:
            # A generator of the Dataset's own shows only in the rows that it gives.
            return len({(row, fingerprint(*_item(dataset, int(row), where))) for row in rows}) > len({*rows})

        found.append(watch(read, 0))
    first, later = (each.result or each.drew for each in found)
    return max(each.randomness for each in found), first, later


def join(sets: Sequence[Any], names: Sequence[str]) -> tuple[Examples, Ints]:
    """Everyone's rows end to end, and which of the data sets each came from."""
    datasets = [_as_dataset(data, name) for data, name in zip(sets, names, strict=True)]
    counts = np.array([len(dataset) for dataset in datasets])
    unread = [(d, name) for d, name in zip(datasets, names, strict=True) if type(d) is not TensorDataset]
    probes = [_probe(dataset, name) for dataset, name in unread]
    randomness = max([Randomness.TORCH, *(probe[0] for probe in probes)])
    with randomness.seeded(0) if unread else nullcontext() as seeded:
        firsts = [_item(dataset, 0, name)[0] for dataset, name in unread]
        size = sum(len(dataset) * first.nbytes for (dataset, _), first in zip(unread, firsts, strict=True))
        keep = not any(probe[1] for probe in probes) and size <= LARGEST_COPIED_DATASETS
        parts, digests = zip(*(_read_once(d, n, keep) for d, n in zip(datasets, names, strict=True)), strict=True)
    random = any(any(probe[1:]) for probe in probes) or (isinstance(seeded, PrivateGenerator) and seeded.draws > 0)
    check_alike(parts, names)
    y = torch.cat([part.y for part in parts])
    owner = np.repeat(np.arange(len(counts)), counts)
    given = GivenLabels.in_all([part.given for part in parts])
    digest = b"".join(digests) + fingerprint(y)
    if keep:
        examples = TensorExamples(torch.cat([part.x for part in parts]), y, given=given)
        if not random:
            return examples, owner
        digest = examples.fingerprint()
    with randomness.seeded(0):
        shapes = [list(_item(dataset, 0, name)[0].shape) for dataset, name in zip(datasets, names, strict=True)]
    for name, shape in zip(names, shapes, strict=True):
        if shape != shapes[0]:
            raise DataError(f"The inputs of {name} have shape {shape}, but those of {names[0]} have {shapes[0]}.")
    return _Fetched(datasets, names, offsets_of(counts), y, digest, randomness, random, given), owner


def is_one_dataset(value: Any) -> bool:
    """Whether this is a Dataset or one `(x, y)` pair, rather than a collection of them."""
    pair = isinstance(value, tuple | list) and len(value) == 2
    return isinstance(value, Dataset) or (pair and (hasattr(value[0], "shape") or _holds_targets(value[1])))


def _holds_targets(value: Any) -> bool:
    """Whether this is a `y` of numbers or of lists of numbers. Two lists could as well be a client's pair."""
    if not isinstance(value, list | tuple) or not value:
        return isinstance(value, np.ndarray | Tensor)
    first = value[0][0] if len(value) != 2 and isinstance(value[0], list) and value[0] else value[0]
    return isinstance(first, int | float) or getattr(first, "shape", None) == ()


def _by_id(clients: Any, what: str) -> dict[str, Any]:
    if is_one_dataset(clients) or not isinstance(clients, Mapping | list | tuple):
        raise DataError(f"{what} should be a list or a mapping with an (x, y) pair or a Dataset for each client.")
    pairs = clients.items() if isinstance(clients, Mapping) else enumerate(clients)
    named = {str(name): data for name, data in pairs}
    if not named or len(named) != len(clients):
        raise DataError(f"{what} should hold at least one client, and no two with the same name.")
    return named


def is_triple(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 3 and hasattr(value[0], "shape")


def _without_groups(given: Any, what: str) -> tuple[Any, tuple[list[str], Ints] | None]:
    """The same data sets as pairs, and their groups' names and positions if they have any."""
    if is_triple(given):
        pairs, groups = _without_groups({"": given}, what)
        return pairs[""], groups
    if not isinstance(given, Mapping | list | tuple):
        return given, None
    held = dict(given.items() if isinstance(given, Mapping) else enumerate(given))
    if not any(map(is_triple, held.values())):
        return given, None
    columns = []
    for name, data in held.items():
        whose = f"{what} {name}".strip()
        if not is_triple(data):
            raise DataError(f"{whose} should be (x, y, group), as others are.")
        column = np.asarray(data[2])
        if column.shape != tuple(data[0].shape[:1]):
            raise DataError(f"{whose} should have one group for each row, not shape {list(column.shape)}.")
        # So that one client's 1.0 is another's 1.
        columns.append((column.astype(np.float64) if column.dtype.kind in "biuf" else column).astype(str))
    names, positions = np.unique(np.concatenate(columns), return_inverse=True)
    pairs = {name: tuple(data[:2]) for name, data in held.items()}
    return pairs, ([name.removesuffix(".0") for name in names.tolist()], positions)


def from_clients(clients: Any, test: Any) -> RawData:
    """`test` is None, one data set that all clients share, or data sets by client like `clients`."""
    clients, groups = _without_groups(clients, "Client")
    test, test_groups = _without_groups(test, "The test set")
    if test is not None and (groups is None) != (test_groups is None):
        raise DataError("The clients and the test set should both be (x, y, group), or neither.")
    raw = from_pairs(clients, test)
    return raw if groups is None else replace(raw, groups=Groups.joined(groups, test_groups))


def from_pairs(clients: Any, test: Any) -> RawData:
    """As `from_clients`, without groups."""
    named = _by_id(clients, "clients")
    examples, owner = join(list(named.values()), [f"client {name}" for name in named])
    raw = RawData(examples, owner, list(named))
    if test is None:
        return raw
    if is_one_dataset(test):
        return replace(raw, test=join([test], ["the test set"])[0])
    tests = _by_id(test, "test")
    if strangers := [name for name in tests if name not in named]:
        raise DataError(f"test has rows for {strangers[0]}, which is not one of the clients.")
    test_examples, test_owner = join(list(tests.values()), [f"client {name}'s test set" for name in tests])
    return replace(raw, test=test_examples, test_owner=positions_in(raw.ids, tests)[test_owner])
