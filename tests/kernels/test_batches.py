"""Which rows a client sees, and the dropout masks that it draws."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fedkeel.core import streams
from fedkeel.core.arrays import offsets_of
from fedkeel.core.training import Work
from fedkeel.data.examples import TensorExamples
from fedkeel.data.federation import Split
from fedkeel.kernels.batches import Batches, steps_per_epoch
from fedkeel.kernels.dropout import KeyedStep
from fedkeel.kernels.kernel import Capacity, cut_into_blocks


def work_for(steps, seed=0):
    clients = np.arange(len(steps))
    return Work(clients, np.ones(len(steps)), np.array(steps), streams.derive(seed, clients))


def batches_of(sizes, work, batch_size, merge=False):
    """For each client of `work`, its batches as lists of row numbers."""
    rows = torch.arange(sum(sizes))
    split = Split(TensorExamples(rows, rows), rows.numpy(), offsets_of(np.array(sizes)))
    batches = Batches(split, work, batch_size, merge)
    return [[batches.take(s, slice(i, i + 1))[0][0].tolist() for s in range(work.steps[i])] for i in range(len(work))]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(1, 12), st.booleans())
def test_each_epoch_shows_each_row_once_whoever_shares_the_block(sizes, batch_size, merge):
    per_epoch = steps_per_epoch(np.array(sizes), batch_size, merge)
    work = work_for(2 * per_epoch)
    together = batches_of(sizes, work, batch_size, merge)
    for i, batches in enumerate(together):
        for epoch in (batches[: per_epoch[i]], batches[per_epoch[i] :]):
            assert sorted(row for batch in epoch for row in batch) == list(range(sum(sizes[:i]), sum(sizes[: i + 1])))
            assert all(len(batch) == batch_size for batch in epoch[:-1])
        assert batches_of(sizes, work[i : i + 1], batch_size, merge) == [batches]


def test_shuffles_are_uniform_and_new_each_epoch():
    (batches,) = batches_of([3], work_for([6000]), 3)
    counts = np.unique(batches, axis=0, return_counts=True)[1]
    # The 99.9% point of chi-squared with five degrees of freedom.
    assert len(counts) == 6
    assert ((counts - 1000) ** 2 / 1000).sum() < 20.52


@pytest.mark.parametrize(("function", "shape"), [(F.dropout, (200, 50)), (F.dropout2d, (100, 100, 2, 2))])
def test_keyed_dropout_drops_its_share_and_keeps_the_mean(function, shape):
    with KeyedStep(streams.derive(0), 0):
        first, second = (function(torch.ones(shape), 0.25) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.015)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.0625, abs=0.01)
    assert first.dim() == 2 or torch.equal(first.amin((2, 3)), first.amax((2, 3)))


@given(st.lists(st.integers(1, 300), min_size=1, max_size=60), st.integers(1, 40), st.booleans())
def test_blocks_hold_each_client_once_longest_first(steps, most, padded):
    class Sized:
        def capacity(self, *_):
            return Capacity(most, padded)

    blocks = cut_into_blocks(Sized(), work_for(steps), np.array(steps), 1, dense_rows=False)
    assert sorted(np.concatenate(blocks)) == list(range(len(steps)))
    assert [steps[i] for i in np.concatenate(blocks)] == sorted(steps, reverse=True)
    assert all(1 <= len(block) <= most for block in blocks)
