"""Clients whose rows are made when they train, and dropped afterwards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkeel.core import streams
from fedkeel.core.arrays import Ints
from fedkeel.core.dispatch import PrivateGenerator
from fedkeel.core.randomness import Randomness, watch
from fedkeel.data import python
from fedkeel.data.examples import tensor_examples
from fedkeel.data.federation import Federation, RawData, hold_out, kept_for_training
from fedkeel.data.row_sets import is_one_set, row_set
from fedkeel.errors import DataError, blame

MOST_CLIENTS = 10_000_000
MOST_ROWS_A_CLIENT = 10**9

PANEL_CLIENTS, PANEL_BYTES = 1000, 256 << 20
"""The most that is kept in memory, to set a run up and to score it."""

_CLIENTS_MADE_TWICE = 10

Pair = tuple[NDArray[Any], NDArray[Any]]


class Population:
    """Clients that are made on demand, for a federation that is too large to hold.

    Args:
        make: Gives the `(x, y)` arrays of the client with an index, and the same ones at every call. That index
            is also the client's id.
        sizes: How many rows each client has. The server samples, weights and plans with them.
    """

    def __init__(self, make: Callable[[int], Any], sizes: Sequence[int] | NDArray[Any]) -> None:
        if not callable(make):
            raise DataError(f"A Population's make should be a function, not a {type(make).__name__}.")
        with blame(DataError, "A Population's sizes cannot be read"):
            counts = np.asarray(sizes)
        if counts.ndim != 1 or counts.dtype.kind not in "iu" or not len(counts):
            raise DataError("A Population's sizes should have a whole number for each client, as in [20] * 1000.")
        if len(counts) > MOST_CLIENTS:
            raise DataError(f"This Population has {len(counts):,} clients, and the limit is {MOST_CLIENTS:,}.")
        if len(wrong := np.flatnonzero((counts < 1) | (counts > MOST_ROWS_A_CLIENT))):
            raise DataError(f"Client {wrong[0]} has the size {counts[wrong[0]]}. It needs 1 to a billion rows.")
        self._make, self._sizes = make, counts.astype(np.int64)


def _form(pair: Pair) -> list[tuple[tuple[int, ...], bool, bool]]:
    return [(part.shape[1:], part.dtype.kind == "f", part.dtype.kind in "biu") for part in pair]


def _in_words(pair: Pair) -> str:
    return " and ".join(f"{name} of {part.dtype} {list(part.shape[1:])}" for name, part in zip("xy", pair, strict=True))


class Maker:
    """Calls the user's function, from one thread at a time, and checks what it gives.

    Attributes:
        panel: A fixed random few of the clients, in order, which stand for all of them in the scores.
        row_bytes: What one row takes.
    """

    def __init__(self, population: Population, seed: int) -> None:
        self._make = population._make
        self.sizes = population._sizes
        self._seed = seed
        self._randomness = max(Randomness.TORCH, watch(lambda: self._one(0), 0).randomness)
        self._draws = False
        first = self._twice(0)
        self._first = first[0][:1].copy(), first[1][:1].copy()
        self.row_bytes = sum(part.nbytes for part in self._first)
        drawn = streams.generator(0, "panel").choice(len(self.sizes), min(PANEL_CLIENTS, len(self.sizes)), False)
        fitting = np.count_nonzero(self.sizes[drawn].cumsum() <= PANEL_BYTES // self.row_bytes)
        self.panel: Ints = np.sort(drawn[: max(1, fitting)])
        for client in drawn[: min(fitting, _CLIENTS_MADE_TWICE)].tolist():
            self._twice(client)

    def _twice(self, client: int) -> Pair:
        first, again = self._made([client, client])
        if len({tensor_examples(*pair, f"Client {client}").fingerprint() for pair in (first, again)}) > 1:
            raise DataError(
                f"A Population's function must give the same rows at every call, and for client {client} it does not. "
                "Seed its generator with the client's index."
            )
        return first

    def _one(self, client: int) -> Pair:
        with blame(DataError, f"Making client {client} failed"):
            pair = self._make(client)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise DataError(f"Making client {client} should give a pair of arrays (x, y), and nothing else.")
            # The function may fill the same arrays again for the next client.
            x, y = (np.asarray(part).copy() for part in pair)
        size = self.sizes[client]
        if not x.shape[:1] == y.shape[:1] == (size,):
            shapes = f"x of shape {list(x.shape)} and y of shape {list(y.shape)}"
            raise DataError(f"Client {client} has {shapes}, but its size was given as {size}.")
        return x, y

    def _made(self, clients: list[int]) -> list[Pair]:
        """Seeding can cost more than a client, so it is done for each only once the function has drawn a number."""
        with streams.one_at_a_time:
            if not self._draws:
                with self._randomness.seeded(0) as seeded:
                    before, made = streams.global_streams_mark(), [self._one(client) for client in clients]
                    has_own_generator = isinstance(seeded, PrivateGenerator)
                    if not (seeded.draws if has_own_generator else streams.global_streams_mark() != before):
                        return made
                self._draws = True
            made = []
            for client in clients:
                with self._randomness.seeded(streams.key(self._seed, "data", client)):
                    made.append(self._one(client))
            return made

    def raw_data(self, clients: Ints) -> RawData:
        ids = [*map(str, clients.tolist())]
        made = self._made(clients.tolist())
        form = _form(self._first)
        for name, pair in zip(ids, made, strict=True):
            if _form(pair) != form:
                raise DataError(f"Client {name} has {_in_words(pair)}, but client 0 has {_in_words(self._first)}.")
        x, y = (np.concatenate(side) for side in zip(*made, strict=True))
        owner = np.repeat(np.arange(len(clients)), self.sizes[clients])
        return RawData(tensor_examples(x, y, "The population"), owner, ids, maker=self)


def panel_of(population: Population, test: Any, seed: int) -> RawData:
    """The clients that are kept, with the means to make the others."""
    if test is not None and not is_one_set(test):
        raise DataError("A Population's test set is one (x, y) or Dataset. data.test_fraction holds out clients' rows.")
    maker = Maker(population, seed)
    raw = maker.raw_data(maker.panel)
    return raw if test is None else replace(raw, test=python.join([row_set(test, "the test set", None)]))


@dataclass(frozen=True)
class OnDemand:
    """A population whose clients hold out the rows that they would if all were in memory."""

    maker: Maker
    test_fraction: float
    validation_fraction: float
    seed: int

    def training_rows(self) -> Ints:
        return kept_for_training(self.maker.sizes, self.test_fraction, self.validation_fraction)

    def federation(self, clients: Ints) -> Federation:
        return hold_out(self.maker.raw_data(clients), self.test_fraction, self.validation_fraction, self.seed)
