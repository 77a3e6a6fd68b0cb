"""Clients given as Python objects: arrays, lists of rows, `torch.utils.data.Dataset`s or `DataLoader`s."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from fedkeel.core import streams, trees
from fedkeel.core.arrays import Ints, Keys, offsets_of
from fedkeel.core.dispatch import PrivateGenerator
from fedkeel.core.randomness import Randomness, watch
from fedkeel.data.collating import Collate, holds_only_numbers
from fedkeel.data.examples import (
    AS_KEPT,
    Examples,
    Form,
    GivenLabels,
    TensorExamples,
    UnequalRows,
    check_alike,
    fingerprint,
    tensor_examples,
)
from fedkeel.data.federation import RawData
from fedkeel.data.groups import Groups
from fedkeel.data.row_sets import FORMS, Columns, RowSet, is_dataset, is_one_set, note_on_loaders, row_set
from fedkeel.data.structured import Structured
from fedkeel.data.surveying import LARGEST_COPIED_DATASETS, structured
from fedkeel.data.words import positions_in
from fedkeel.errors import DataError, blame

_READS_THAT_AGREE = 8
"""Two reads would miss an augmentation that is applied half of the time in half of all runs."""

_ROWS_COMPARED = 64


def _item(dataset: Any, row: int, where: str) -> tuple[Tensor, Tensor]:
    with blame(DataError, f"Reading row {row} of {where} failed"):
        item = dataset[row]
        if not isinstance(item, tuple | list) or len(item) != 2:
            advice = " Several inputs go together, as ((a, b), y)." if isinstance(item, tuple | list) else ""
            size = f" of {len(item)}" if advice else ""
            raise DataError(f"Row {row} of {where} should be a pair (x, y), not a {type(item).__name__}{size}.{advice}")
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
            raise UnequalRows(f"Row {row} of {where} has shapes {found}, but its first row has {shapes}.")
        digest = digest if keep_inputs else fingerprint(x, np.frombuffer(bytearray(digest + b"."), np.uint8))
        inputs.append(x if keep_inputs else torch.empty(0))
        targets.append(y)
    return tensor_examples(torch.stack(inputs), torch.stack(targets), where), digest


def _is_plain(given: RowSet, stacking: bool = False) -> bool:
    """Whether a row is one array of inputs and one of targets, going by the first.

    Args:
        stacking: A tuple of equal arrays counts as one.
    """
    if given.collate is not None:
        return False
    if isinstance(given.rows, Columns):
        return isinstance(given.rows.tree, tuple) and all(isinstance(side, Tensor) for side in given.rows.tree)

    def is_array(part: Any) -> bool:
        if not isinstance(part, list | tuple):
            return not isinstance(part, Mapping | str)
        if isinstance(part, list) and holds_only_numbers(part):
            return True
        # A bare Dataset's tuple of Python numbers, or list of equal arrays, has always been one array.
        if given.dropped is not None or isinstance(given.rows, list) or hasattr(part, "_fields"):
            return False
        shapes = {getattr(each, "shape", None) for each in part}
        if isinstance(part, tuple) and not (stacking and None not in shapes):
            return shapes == {None} and holds_only_numbers(part) and not trees.tensors(part)
        return len(shapes) == 1 and None not in shapes

    row = watch(lambda: given.row(0), 0).result if type(given.rows) is not TensorDataset else given.row(0)
    return not isinstance(row, Mapping) and (not isinstance(row, tuple | list) or all(map(is_array, row)))


def _as_dataset(given: RowSet) -> Any:
    if not isinstance(given.rows, Columns):
        return given.rows
    x, y = given.rows.tree
    examples = tensor_examples(x, y, given.name)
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


def join(sets: Sequence[RowSet]) -> Examples:
    """Everyone's rows end to end."""
    with suppress(UnequalRows):
        if all(map(_is_plain, sets)):
            return _join_plain([*map(_as_dataset, sets)], [each.name for each in sets])
    return _structured(sets)


def _structured(sets: Sequence[RowSet]) -> Structured:
    if not all(_is_plain(each, stacking=True) for each in sets):
        return structured(sets)
    return replace(structured(sets), as_arrays=lambda: _join_plain([*map(_as_dataset, sets)], [s.name for s in sets]))


def _owners(sets: Sequence[RowSet]) -> Ints:
    return np.repeat(np.arange(len(sets)), [len(each.rows) for each in sets])


def _join_plain(datasets: Sequence[Any], names: Sequence[str]) -> Examples:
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
    given = GivenLabels.in_all([part.given for part in parts])
    digest = b"".join(digests) + fingerprint(y)
    if keep:
        examples = TensorExamples(torch.cat([part.x for part in parts]), y, given=given)
        if not random:
            return examples
        digest = examples.fingerprint()
    with randomness.seeded(0):
        shapes = [list(_item(dataset, 0, name)[0].shape) for dataset, name in zip(datasets, names, strict=True)]
    for name, shape in zip(names, shapes, strict=True):
        if shape != shapes[0]:
            raise DataError(f"The inputs of {name} have shape {shape}, but those of {names[0]} have {shapes[0]}.")
    return _Fetched(datasets, names, offsets_of(counts), y, digest, randomness, random, given)


def _by_id(clients: Any, what: str) -> dict[str, Any]:
    if is_one_set(clients) or not isinstance(clients, Mapping | list | tuple):
        raise DataError(f"{what} should be a list or a mapping with rows for each client: {FORMS}.")
    pairs = clients.items() if isinstance(clients, Mapping) else enumerate(clients)
    named = {str(name): data for name, data in pairs}
    if not named or len(named) != len(clients):
        raise DataError(f"{what} should hold at least one client, and no two with the same name.")
    return named


def is_triple(value: Any) -> bool:
    is_three = isinstance(value, tuple | list) and len(value) == 3
    return is_three and hasattr(value[0], "shape") and not is_dataset(value[0])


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


def from_clients(clients: Any, test: Any, collate: Collate | None = None) -> RawData:
    """`test` is None, one data set that all clients share, or data sets by client like `clients`."""
    if collate is not None:
        # A list of three rows is then no `(x, y, group)`.
        return from_pairs(clients, test, collate)
    clients, groups = _without_groups(clients, "Client")
    test, test_groups = _without_groups(test, "The test set")
    if test is not None and (groups is None) != (test_groups is None):
        raise DataError("The clients and the test set should both be (x, y, group), or neither.")
    raw = from_pairs(clients, test)
    return raw if groups is None else replace(raw, groups=Groups.joined(groups, test_groups))


def _test_set(data: Any, name: str, collate: Collate | None, train: Examples) -> RowSet:
    """Rows that are no arrays and come in no DataLoader are collated as the first client's are."""
    found = row_set(data, name, collate)
    inherits = not (isinstance(data, DataLoader) or isinstance(found.rows, Columns))
    return replace(found, collate=train.collate) if inherits else found


def further_test_set(data: Any, name: str, collate: Collate | None, train: Examples) -> Examples:
    """One more set to score, whose batches are made as those of `train` are."""
    rows = _test_set(data, name, collate, train)
    return join([rows]) if train.is_plain else structured([rows]).in_batches_of(train.largest_batch or 1)


def from_pairs(clients: Any, test: Any, collate: Collate | None = None) -> RawData:
    """As `from_clients`, without groups."""
    named = _by_id(clients, "clients")
    first = next(iter(named.values()))
    sets = [row_set(data, f"client {name}", collate) for name, data in named.items()]
    raw = RawData(join(sets), _owners(sets), list(named), notes=note_on_loaders(sets))
    if test is None:
        return raw

    if is_one_set(test, first):
        tests = [_test_set(test, "the test set", collate, raw.examples)]
    else:
        by_client = _by_id(test, "test")
        if strangers := [name for name in by_client if name not in named]:
            raise DataError(f"test has rows for {strangers[0]}, which is not one of the clients.")
        names = [f"client {name}'s test set" for name in by_client]
        tests = [_test_set(*each, collate, raw.examples) for each in zip(by_client.values(), names, strict=True)]
        raw = replace(raw, test_owner=positions_in(raw.ids, by_client)[_owners(tests)])
    # Training and scoring take their batches in one way.
    tested = join(tests) if raw.examples.is_plain else _structured(tests)
    if raw.examples.is_plain and not tested.is_plain:
        raw = replace(raw, examples=_structured(sets))
    return replace(raw, test=tested)
