"""Which client holds which rows, and which of them are for training, validation and testing."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedkeel.core import streams
from fedkeel.core.arrays import Ints, offsets_of, positions_within
from fedkeel.data.examples import Examples, Form, fingerprint


@dataclass(frozen=True)
class Pool:
    """Rows as a source reads them.

    Attributes:
        owner: Each row's client as a position in `ids`, if the data has clients of its own.
        test: A test set that came with the data.
        test_owner: Like `owner`. Without it, all clients share the test set.
    """

    examples: Examples
    owner: Ints | None = None
    ids: Sequence[str] = ()
    test: Examples | None = None
    test_owner: Ints | None = None


@dataclass(frozen=True)
class Split:
    """Some rows of `examples`. Client i holds `rows[offsets[i]:offsets[i + 1]]`, unless all are `shared`."""

    examples: Examples
    rows: Ints
    offsets: Ints
    shared: bool = False

    @classmethod
    def by_owner(cls, examples: Examples, rows: Ints, owner: Ints, clients: int) -> "Split":
        order = np.argsort(owner, kind="stable")
        return cls(examples, rows[order], offsets_of(np.bincount(owner, minlength=clients)))

    @cached_property
    def counts(self) -> Ints:
        return np.diff(self.offsets)

    def of(self, client: int) -> Ints:
        return self.rows if self.shared else self.rows[self.offsets[client] : self.offsets[client + 1]]

    def merged(self) -> "Split":
        """The same rows as those of a single client."""
        return replace(self, offsets=self.offsets[[0, -1]])


@dataclass(frozen=True)
class Federation:
    ids: Sequence[str]
    train: Split
    validation: Split | None
    test: Split | None

    @property
    def splits(self) -> dict[str, Split]:
        named = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in named.items() if split is not None}

    @property
    def tables(self) -> list[Examples]:
        """The distinct sets of examples behind the splits."""
        return list({id(split.examples): split.examples for split in self.splits.values()}.values())

    def to(self, form: Form) -> "Federation":
        converted = {id(examples): examples.to(form) for examples in self.tables}
        splits = {name: replace(s, examples=converted[id(s.examples)]) for name, s in self.splits.items()}
        return Federation(self.ids, splits["train"], splits.get("validation"), splits.get("test"))

    def fingerprint(self) -> str:
        parts = [json.dumps(list(self.ids)).encode(), *(examples.fingerprint() for examples in self.tables)]
        parts += [fingerprint(split.rows, split.offsets) for split in self.splits.values()]
        return hashlib.sha256(b"".join(parts)).hexdigest()


def hold_out(pool: Pool, test_fraction: float, validation_fraction: float, seed: int) -> Federation:
    """Set rows aside within each client, which keeps at least one to train on.

    Test rows are drawn first, so asking for validation rows does not change them.
    """
    assert pool.owner is not None
    clients = len(pool.ids)
    everything = Split.by_owner(pool.examples, np.arange(len(pool.owner)), pool.owner, clients)
    counts, within = everything.counts, positions_within(everything.counts)
    owner = np.repeat(np.arange(clients), counts)
    keys = streams.derive(seed, "hold out", np.array([streams.text_key(name) for name in pool.ids], np.uint64))
    rank = np.empty_like(within)
    rank[np.lexsort((streams.derive(keys[owner], within), owner))] = within
    tested = np.minimum(np.floor(counts * test_fraction + 0.5), counts - 1)
    held = np.minimum(tested + np.floor(counts * validation_fraction + 0.5), counts - 1)
    role = (rank < held[owner]).astype(np.int64) + (rank < tested[owner])
    train, validation, test = (
        Split.by_owner(pool.examples, everything.rows[role == r], owner[role == r], clients) for r in range(3)
    )
    if pool.test is not None:
        rows = np.arange(len(pool.test))
        test = Split(pool.test, rows, np.array([0, len(rows)]), shared=True)
        if pool.test_owner is not None:
            test = Split.by_owner(pool.test, rows, pool.test_owner, clients)
    return Federation(pool.ids, train, validation if len(validation.rows) else None, test if len(test.rows) else None)
