"""Ways to partition one set of rows among clients."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from fedkeel.core import streams
from fedkeel.core.arrays import Floats, Ints, positions_within
from fedkeel.core.options import Count, NonNegative, OptionError, Options, Positive
from fedkeel.data.federation import RawData

TARGET_BINS = 10
_NUMBERS_AT_ONCE = 1 << 22
_POWER_ITERATIONS = 30


@dataclass(frozen=True, kw_only=True)
class Partition(Options, ABC):
    """What the choices share.

    Args:
        clients: How many clients to deal the rows to.
    """

    clients: Count = 10

    @property
    def fewest_rows(self) -> int:
        """The least that it gives a client."""
        return 1

    @abstractmethod
    def owners(self, raw: RawData, rng: np.random.Generator) -> Ints:
        """Each row's client."""

    def apply(self, raw: RawData, seed: int) -> RawData:
        rows, needed = len(raw.examples), self.clients * self.fewest_rows
        if needed > rows:
            raise OptionError(
                "partition.clients",
                f"= {self.clients} needs {needed} rows, at least {self.fewest_rows} each, but there are {rows}.",
            )
        owner = self.owners(raw, streams.generator(seed, "partition"))
        return replace(raw, owner=owner, ids=[str(i) for i in range(self.clients)], test_owner=None)

    def _labels(self, raw: RawData) -> Ints:
        """Classes from 0. Float targets are cut into bins of equal size."""
        y = raw.examples.y.numpy()
        if y.size != len(y) or not raw.examples.has_targets:
            raise OptionError("partition.name", f'= "{self.name}" needs one label a row. Use "iid".')
        y = y.reshape(-1)
        if y.dtype.kind == "f" and len(np.unique(y)) > TARGET_BINS:
            y = np.argsort(np.argsort(y, kind="stable"), kind="stable") * TARGET_BINS // len(y)
        return np.unique(y, return_inverse=True)[1]


def _equal_cuts(rows: int, parts: int) -> Ints:
    return np.arange(rows) * parts // rows


@dataclass(frozen=True, kw_only=True)
class Iid(Partition):
    """Equal random shares."""

    name = "iid"

    def owners(self, raw: RawData, rng: np.random.Generator) -> Ints:
        return rng.permutation(_equal_cuts(len(raw.examples), self.clients))


@dataclass(frozen=True, kw_only=True)
class Shards(Partition):
    """Rows sorted by label and cut into contiguous shards, `per_client` of them to each client.

    Args:
        per_client: Shards for each client.
    """

    name = "shards"
    per_client: Count = 2

    @property
    def fewest_rows(self) -> int:
        return self.per_client

    def owners(self, raw: RawData, rng: np.random.Generator) -> Ints:
        labels, shards = self._labels(raw), self.clients * self.per_client
        owner = np.empty(len(labels), np.int64)
        shard_owner = rng.permutation(shards) // self.per_client
        owner[np.lexsort((rng.random(len(labels)), labels))] = shard_owner[_equal_cuts(len(labels), shards)]
        return owner


@dataclass(frozen=True, kw_only=True)
class _Skewed(Partition):
    """Shares drawn from a Dirichlet distribution.

    Args:
        alpha: The concentration. The smaller it is, the more the shares differ.
        min_rows: The fewest rows that a client gets.
    """

    alpha: Positive = 0.5
    min_rows: Count = 2

    @property
    def fewest_rows(self) -> int:
        return self.min_rows


@dataclass(frozen=True, kw_only=True)
class Dirichlet(_Skewed):
    """Each label shared out in Dirichlet(alpha) proportions: a small alpha skews labels and sizes."""

    name = "dirichlet"

    def owners(self, raw: RawData, rng: np.random.Generator) -> Ints:
        labels = self._labels(raw)
        dealt = [
            np.repeat(np.arange(self.clients), rng.multinomial(count, rng.dirichlet(np.full(self.clients, self.alpha))))
            for count in np.bincount(labels)
        ]
        owner = np.empty(len(labels), np.int64)
        owner[np.lexsort((rng.random(len(labels)), labels))] = np.concatenate(dealt)
        return top_up(owner, labels, self.clients, self.min_rows, rng)


def top_up(owner: Ints, labels: Ints, clients: int, least: int, rng: np.random.Generator) -> Ints:
    """Move spare rows to clients that have too few. Drawing again until all have enough may never end."""
    counts = np.bincount(owner, minlength=clients)
    spare = np.lexsort((rng.random(len(owner)), owner))[positions_within(counts) >= least]
    takers = np.repeat(np.arange(clients), np.maximum(least - counts, 0))
    moved = rng.choice(spare, len(takers), replace=False)
    # In label order, so that a client that is topped up stays as skewed as the rest.
    owner[moved[np.argsort(labels[moved], kind="stable")]] = takers
    return owner


@dataclass(frozen=True, kw_only=True)
class Quantity(_Skewed):
    """Random rows in shares of Dirichlet(alpha) sizes: a small alpha makes a few clients large."""

    name = "quantity"

    def owners(self, raw: RawData, rng: np.random.Generator) -> Ints:
        spare = len(raw.examples) - self.clients * self.min_rows
        counts = self.min_rows + rng.multinomial(spare, rng.dirichlet(np.full(self.clients, self.alpha)))
        return rng.permutation(np.repeat(np.arange(self.clients), counts))


@dataclass(frozen=True, kw_only=True)
class Features(Partition):
    """Equal slices along the direction in which the inputs vary most. `mixing` blurs their borders.

    Args:
        mixing: Standard deviations of noise added to that direction before it is sliced.
    """

    name = "features"
    mixing: NonNegative = 0.0

    def owners(self, raw: RawData, rng: np.random.Generator) -> Ints:
        examples = raw.examples if raw.inputs is None else raw.inputs()
        rows = len(examples)
        if not examples.is_plain:
            raise OptionError("partition.name", f'= "{self.name}" needs inputs that are one array. Use "iid".')

        def inputs(chosen: Ints) -> Floats:
            return np.asarray(examples.take(chosen)[0].reshape(len(chosen), -1).double().nan_to_num(0, 0, 0))

        chunk = max(2, _NUMBERS_AT_ONCE // inputs(np.arange(1)).size)
        sample = inputs(np.sort(rng.permutation(rows)[:chunk]))
        sample -= sample.mean(0)
        direction = rng.standard_normal(sample.shape[1:])
        for _ in range(_POWER_ITERATIONS):
            direction = sample.T @ (sample @ direction)
            direction /= np.linalg.norm(direction) or 1
        along = np.concatenate([inputs(np.arange(i, min(i + chunk, rows))) @ direction for i in range(0, rows, chunk)])
        owner = np.empty(rows, np.int64)
        order = np.argsort(along + self.mixing * along.std() * rng.standard_normal(rows), kind="stable")
        owner[order] = _equal_cuts(rows, self.clients)
        return owner


@dataclass(frozen=True, kw_only=True)
class ByColumn(Partition):
    """A client for each value of a table's `column`, or `clients` ranges of its values. It stays an input.

    Args:
        column: The column's name.
        clients: How many ranges. Without it, each value is a client.
    """

    name = "column"
    column: str
    clients: Count | None = None  # type: ignore[assignment]

    def _values(self, raw: RawData) -> tuple[list[str], Ints]:
        if raw.column is None:
            raise OptionError("partition.name", '= "column" needs a table, and this data has no named columns.')
        return raw.column(self.column)

    def owners(self, raw: RawData, rng: np.random.Generator) -> Ints:
        return self._dealt(raw)[1]

    def apply(self, raw: RawData, seed: int) -> RawData:
        ids, owner = self._dealt(raw)
        return replace(raw, owner=owner, ids=ids, test_owner=None)

    def _dealt(self, raw: RawData) -> tuple[list[str], Ints]:
        values, value_of = self._values(raw)
        if self.clients is None:
            return values, value_of
        if self.clients > len(values):
            raise OptionError("partition.clients", f"is {self.clients}, but {self.column} has {len(values)} values.")
        counts, steps = np.bincount(value_of), np.arange(self.clients)
        starts = np.searchsorted(np.cumsum(counts) - counts / 2, steps * len(value_of) / self.clients)
        # Rows with one value stay together, and every range has a value however unequal their counts.
        starts = np.minimum(np.maximum.accumulate(starts - steps), len(values) - self.clients) + steps
        ends = np.append(starts[1:], len(values)) - 1
        ids = [values[a] if a == b else f"{values[a]} to {values[b]}" for a, b in zip(starts, ends, strict=True)]
        return ids, np.searchsorted(starts, value_of, side="right") - 1


PARTITIONS: dict[str, type[Partition]] = {
    kind.name: kind for kind in (Iid, Shards, Dirichlet, Quantity, Features, ByColumn)
}
