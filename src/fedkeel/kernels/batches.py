"""Which rows each client of a block sees at each of its steps."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedkeel.core import streams
from fedkeel.core.arrays import Bools, Ints, Keys, offsets_of, positions_within
from fedkeel.core.training import Work
from fedkeel.data.federation import Split
from fedkeel.tasks.task import Batch

_SHUFFLE_BITS = 36


def steps_per_epoch(rows: Ints, batch_size: int, merge_single: bool) -> Ints:
    """Batches in an epoch. With `merge_single` a last one of one row joins the one before, as BatchNorm needs."""
    steps: Ints = -(-rows // batch_size)
    if merge_single:
        steps[(rows % batch_size == 1) & (steps > 1)] -= 1
    return steps


class Batches:
    """A block's batches. Each epoch is a fresh shuffle by the client's key alone, and steps run on across epochs.

    Attributes:
        sizes: Rows in each client's batch at each step, `[steps, k]`; 0 once the client has finished.
        order: Rows of the examples, as shuffled. Each batch is a stretch of it that starts at `begins`.
    """

    def __init__(self, split: Split, work: Work, batch_size: int, merge_single: bool) -> None:
        self.examples = split.examples
        self._keys = work.keys
        rows = split.counts[work.clients]
        per_epoch = steps_per_epoch(rows, batch_size, merge_single)
        epochs = -(-work.steps // per_epoch)

        # One sort shuffles every epoch of every client: the high bits keep the epochs apart.
        lengths = np.repeat(rows, epochs)
        epoch_keys = streams.derive(np.repeat(work.keys, epochs), positions_within(epochs))
        within = positions_within(lengths)
        noise = streams.derive(np.repeat(epoch_keys, lengths), within) >> np.uint64(64 - _SHUFFLE_BITS)
        apart = np.repeat(np.arange(len(lengths), dtype=np.uint64) << np.uint64(_SHUFFLE_BITS), lengths)
        first_row = np.repeat(split.offsets[work.clients], rows * epochs)
        self.order = split.rows[first_row + within[np.argsort(apart | noise)]]

        epoch, batch = np.divmod(np.arange(work.steps.max())[:, None], per_epoch)
        active = epoch * per_epoch + batch < work.steps
        sizes = np.where(batch == per_epoch - 1, rows - batch * batch_size, batch_size)
        self.sizes: Ints = np.where(active, sizes, 0)
        self.begins = offsets_of(rows * epochs)[:-1] + np.where(active, epoch * rows + batch * batch_size, 0)

    def only(self, step: int, keys: Keys) -> "Batches":
        """One step of the first clients, as if it were their whole local training and `keys` were its keys."""
        one = copy.copy(self)
        one._keys = keys
        one.sizes = self.sizes[step : step + 1, : len(keys)].copy()
        one.begins = self.begins[step : step + 1, : len(keys)].copy()
        return one

    def stop(self, step: int, who: slice, stopped: Bools) -> None:
        """Take away these clients' steps after this one."""
        self.sizes[step + 1 :, who][:, stopped] = 0

    def distinct_sizes(self) -> set[int]:
        return {*self.sizes.ravel().tolist()} - {0}

    def active(self, step: int) -> int:
        """How many clients from the front of the block include all that still have a step to take."""
        remaining = np.flatnonzero(self.sizes[step])
        return int(remaining[-1]) + 1 if len(remaining) else 0

    def equal_runs(self, step: int) -> Iterator[slice]:
        """Neighbouring clients whose batches at this step have the same size."""
        sizes = self.sizes[step]
        edges = [0, *(np.flatnonzero(np.diff(sizes)) + 1).tolist(), len(sizes)]
        return (slice(edges[i], edges[i + 1]) for i in range(len(edges) - 1) if sizes[edges[i]])

    def take(self, step: int, who: slice) -> Batch:
        """Inputs and targets, `[clients, widest batch, ...]`. A short batch repeats its own first row."""
        return self._take(who, np.array([step]), np.arange(self.sizes[step, who].max()))

    def take_one(self, step: int, client: int, part: slice = slice(None)) -> Batch:
        """One client's batch, or a part of it, without an axis for clients."""
        if not self.examples.random:
            begin = self.begins[step, client]
            return self.examples.take(self.order[begin : begin + self.sizes[step, client]][part].copy(), None)
        slots = np.arange(self.sizes[step, client])[part]
        rows, keys = self._rows(slice(client, client + 1), np.array([step]), slots)
        return self.examples.take(rows[0], None if keys is None else keys[0])

    def take_padded(self, clients: Ints, steps: Ints, widths: Ints) -> Batch:
        """The batch of each client at the step beside it, end to end. Each is padded to its width, as in `take`."""
        clients, steps, slots = np.repeat(clients, widths), np.repeat(steps, widths), positions_within(widths)
        rows = self.order[self.begins[steps, clients] + np.where(slots < self.sizes[steps, clients], slots, 0)]
        keys = streams.derive(self._keys[clients], "augment", steps, slots) if self.examples.random else None
        return self.examples.take(rows, keys)

    def take_all(self) -> Batch:
        """What `take` would give for the whole block at every step, side by side."""
        widths = self.sizes.max(1)
        return self._take(slice(None), np.repeat(np.arange(len(widths)), widths), positions_within(widths))

    def each_row(self) -> tuple[Ints, Keys, Ints]:
        """All batches' rows, client by client, with the keys that augment them, and where each batch begins."""
        sizes = self.sizes.T.ravel()
        clients, steps = np.divmod(np.repeat(np.arange(len(sizes)), sizes), len(self.sizes))
        slots = positions_within(sizes)
        begins = offsets_of(sizes)[:-1].reshape(-1, len(self.sizes)).T
        keys = streams.derive(self._keys[clients], "augment", steps, slots)
        return self.order[self.begins[steps, clients] + slots], keys, begins

    def _take(self, who: slice, steps: Ints, slots: Ints) -> Batch:
        return self.examples.take_by_client(*self._rows(who, steps, slots))

    def _rows(self, who: slice, steps: Ints, slots: Ints) -> tuple[Ints, Keys | None]:
        rows = self.order[self.begins[steps, who].T + np.where(slots < self.sizes[steps, who].T, slots, 0)]
        keys = None
        if self.examples.random:
            keys = streams.derive(self._keys[who, None], "augment", steps, slots)
        return rows, keys


class Minibatches:
    """The same batches as `Batches`, one at a time, for a solver that does not say how many it will need."""

    def __init__(self, split: Split, work: Work, batch_size: int, merge_single: bool) -> None:
        self._split, self._work = split, work
        self.batch_size = batch_size
        self._merge_single = merge_single
        self._drawn: Batches | None = None

    def at(self, batch: int, clients: int) -> tuple[Work, Batches]:
        """One step at learning rate 1 for the first `clients`, with keys of its own."""
        if self._drawn is None or batch >= len(self._drawn.sizes):
            work = self._work[:clients]
            longer = replace(work, steps=np.full(clients, 2 * max(batch, int(work.steps[-1]))))
            self._drawn = Batches(self._split, longer, self.batch_size, self._merge_single)
        keys = streams.derive(self._work.keys[:clients], "batch", batch)
        step = Work(self._work.clients[:clients], np.ones(clients), np.ones(clients, np.int64), keys)
        return step, self._drawn.only(batch, keys)
