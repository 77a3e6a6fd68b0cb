"""Ways to deal one pool of rows out to clients."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from fedkeel.core import streams
from fedkeel.core.arrays import Ints, positions_within
from fedkeel.core.options import Count, OptionError, Options, Positive
from fedkeel.data.federation import Pool

TARGET_BINS = 10


@dataclass(frozen=True, kw_only=True)
class Partition(Options, ABC):
    clients: Count = 10

    @property
    def fewest_rows(self) -> int:
        """The least that it gives a client."""
        return 1

    @abstractmethod
    def owners(self, pool: Pool, rng: np.random.Generator) -> Ints:
        """Each row's client."""

    def apply(self, pool: Pool, seed: int) -> Pool:
        rows, needed = len(pool.examples), self.clients * self.fewest_rows
        if needed > rows:
            raise OptionError(
                "partition.clients",
                f"= {self.clients} needs {needed} rows, at least {self.fewest_rows} each, but there are {rows}.",
            )
        owner = self.owners(pool, streams.generator(seed, "partition"))
        return replace(pool, owner=owner, ids=[str(i) for i in range(self.clients)], test_owner=None)

    def _labels(self, pool: Pool) -> Ints:
        """Classes from 0. Float targets are cut into bins of equal size."""
        y = pool.examples.y.numpy()
        if y.size != len(y):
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

    def owners(self, pool: Pool, rng: np.random.Generator) -> Ints:
        return rng.permutation(_equal_cuts(len(pool.examples), self.clients))


@dataclass(frozen=True, kw_only=True)
class Shards(Partition):
    """Rows sorted by label and cut into contiguous shards, `per_client` of them to each client."""

    name = "shards"
    per_client: Count = 2

    @property
    def fewest_rows(self) -> int:
        return self.per_client

    def owners(self, pool: Pool, rng: np.random.Generator) -> Ints:
        labels, shards = self._labels(pool), self.clients * self.per_client
        owner = np.empty(len(labels), np.int64)
        shard_owner = rng.permutation(shards) // self.per_client
        owner[np.lexsort((rng.random(len(labels)), labels))] = shard_owner[_equal_cuts(len(labels), shards)]
        return owner


@dataclass(frozen=True, kw_only=True)
class Dirichlet(Partition):
    """Each label shared out in Dirichlet(alpha) proportions: a small alpha skews labels and sizes."""

    name = "dirichlet"
    alpha: Positive = 0.5
    min_rows: Count = 2

    @property
    def fewest_rows(self) -> int:
        return self.min_rows

    def owners(self, pool: Pool, rng: np.random.Generator) -> Ints:
        labels = self._labels(pool)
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


PARTITIONS: dict[str, type[Partition]] = {kind.name: kind for kind in (Iid, Shards, Dirichlet)}
